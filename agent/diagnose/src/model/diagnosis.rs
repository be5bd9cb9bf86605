//! The answer to a question. Commands print its parts as JSON, so add fields and change none.

use std::{net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};
use whydns_core::{
    correlate::Direction,
    counts::{Latencies, Row},
    facts::BackendRef,
    health::Health,
    history::{Arrivals, AskedName, AskingWorkload, Claim, Dependant, WorkloadCounts},
    observe::{LastAnswer, Verdict, lookups::LookupOutcome},
    phrases::latency,
    probe::{Libc, ServerRole},
    record::Query,
    versions::Word,
    wire::packet::Transport,
};

use super::{
    audit::NodeAudit,
    change::ClusterChange,
    cluster::{Absence, DnsServiceState},
    coverage::{Coverage, SilentNode},
    finding::Finding,
    readings::Reading,
};

/// Every command renders this, and decides nothing itself.
#[derive(Default)]
pub struct Diagnosis {
    /// What the kubeconfig calls the cluster. Only `report` says so.
    pub cluster: Option<String>,
    pub healthy: Health,
    pub coverage: Coverage,
    pub traffic: TrafficSeen,
    /// Each cause is followed by its symptoms.
    pub findings: Vec<Finding>,
    /// Whose lookups keep failing for what, as a clause for the first line.
    pub failing_lookups: Option<String>,
    /// What was checked of the pod's settings, of cluster DNS or of the node.
    pub checks: Vec<Check>,
    /// Why each thing that the diagnosis wanted could not be read.
    pub not_checked: Vec<String>,
    pub dns_service: Option<Reading<DnsServiceState>>,
    pub dns_pods: Vec<DnsPod>,
    pub missing_agents: Vec<MissingAgents>,
    /// Where the Prometheus is that gave the counts, if they did not come from each node.
    pub prometheus: Option<String>,
    pub paths: Vec<MatrixCell>,
    pub timeline: Vec<Row>,
    /// What changed in the cluster, in order, if that was read.
    pub changes: Option<Vec<ClusterChange>>,
    /// Each of these is set only for the topic that it belongs to, and only if that was found.
    pub investigation: Option<Investigation>,
    pub pod: Option<PodDiagnosis>,
    pub lookup: Option<LookupDiagnosis>,
    pub probe: Option<ProbeDiagnosis>,
    pub audit: Option<NodeAudit>,
    pub names: Option<NamesSummary>,
    /// The worst come first.
    pub risks: Vec<super::Risk>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    /// It was checked, and is in order.
    Ok,
    /// It is worth knowing, but it is no fault of DNS.
    Note,
    /// A finding says what is wrong.
    Fault,
    /// It could not be read or was not understood, or it does not apply.
    Skipped,
}

/// One thing that was looked at.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Grade,
    pub message: String,
}

impl Check {
    pub fn new(name: &'static str, status: Grade, message: impl Into<String>) -> Self {
        Self { name, status, message: message.into() }
    }

    pub fn skipped(name: &'static str, why: impl std::fmt::Display) -> Self {
        Self::new(name, Grade::Skipped, format!("not checked: {why}"))
    }
}

/// The queries that an answer rests on.
#[derive(Default, Serialize)]
pub struct TrafficSeen {
    pub queries: u64,
    pub failed: u64,
    /// The lookups that those queries decided, and those that failed or found no name that used to resolve.
    pub lookups: u64,
    pub failed_lookups: u64,
    /// How many nodes sent any.
    pub nodes: usize,
    /// The time in which they were sent.
    pub seconds: u64,
    #[serde(flatten)]
    pub percentiles: Percentiles,
}

/// How long replies took. Both are `None` if there was no reply, or none was timed.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Percentiles {
    pub p50_us: Option<u64>,
    pub p99_us: Option<u64>,
}

impl Percentiles {
    pub fn of(latencies: &Latencies) -> Self {
        let at = |share| latencies.quantile(share).map(|latency| latency.as_micros() as u64);
        Self { p50_us: at(0.5), p99_us: at(0.99) }
    }

    /// The two as people read them, such as "0.42 ms" and "3.1 ms".
    pub fn each(self) -> Option<[String; 2]> {
        Some([self.p50_us?, self.p99_us?].map(|time| latency(Duration::from_micros(time))))
    }

    /// Both in one phrase, such as "p50 0.42 ms, p99 3.1 ms".
    pub fn phrase(self) -> Option<String> {
        self.each().map(|[p50, p99]| format!("p50 {p50}, p99 {p99}"))
    }
}

/// A pod of cluster DNS.
#[derive(Clone, Debug, Serialize)]
pub struct DnsPod {
    pub name: String,
    pub node: Option<String>,
    pub ip: Option<IpAddr>,
    /// Why it is not ready, as a phrase such as "is Pending".
    pub trouble: Option<String>,
}

/// One reason for which some nodes have no running agent.
#[derive(Debug, Serialize)]
pub struct MissingAgents {
    pub cause: Absence,
    pub nodes: Vec<String>,
    pub message: String,
    pub next_step: String,
}

/// The queries that one node group sent to one backend.
#[derive(Serialize)]
pub struct MatrixCell {
    pub group: String,
    /// What the server is to its clients. Only `probe` says so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<Word<ServerRole>>,
    /// This is `None` for queries that did not get as far as a backend.
    pub backend: Option<BackendRef>,
    pub transport: Option<Word<Transport>>,
    pub queries: u64,
    pub failed: u64,
    #[serde(flatten)]
    pub percentiles: Percentiles,
    /// What the percentiles were taken from, so that cells can be added up.
    #[serde(skip)]
    pub latencies: Latencies,
    /// Whether its backend is a DNS pod that no longer exists.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_removed: bool,
}

/// What a pod was last told for a name, and whether it still acts on an older answer.
#[derive(Clone, Debug, Serialize)]
pub struct HeldAnswer {
    pub name: String,
    pub time: Timestamp,
    pub address: IpAddr,
    pub ttl: u32,
    /// Those of the name's addresses, past or present, that the pod has a TCP connection to.
    pub connected: Vec<IpAddr>,
    /// Those of them that the name no longer gives.
    pub stale: Vec<IpAddr>,
    pub message: String,
}

/// What `diagnose` says besides its findings.
#[derive(Serialize)]
pub struct Investigation {
    pub summary: String,
    /// What shows that the lookup works, if it does.
    pub evidence: Vec<String>,
    pub experiments: Vec<Experiment>,
    /// The last answers of the pod that was asked about.
    pub answers: Vec<HeldAnswer>,
    /// What to tell the cluster's operator, if the fault is beyond the reach of whoever asked.
    pub handover: Option<String>,
}

/// One trial and its result, in words.
#[derive(Clone, Serialize)]
pub struct Experiment {
    pub from: String,
    pub server: String,
    pub name: String,
    pub qtype: String,
    /// How it differs from the application's own query.
    pub varied: &'static str,
    pub transport: Transport,
    pub result: String,
    pub queries: usize,
    pub lost: usize,
}

/// What `explain` and `resolve` say about their pod.
#[derive(Default)]
pub struct PodDiagnosis {
    pub pod: String,
    pub node: String,
    /// The policies that deny its queries, unless those were seen to pass.
    pub policies: Vec<PolicyDenial>,
    /// The names that did not resolve, with the most frequent first. It is `None` if the pod's node did
    /// not answer.
    pub lookups: Option<Vec<FailedLookup>>,
    /// The ways that its queries took, with those that failed most first.
    pub paths: Vec<PodRoute>,
    /// Its latest failures.
    pub samples: Vec<Query>,
    /// Its last answers, with those that it should no longer act on first.
    pub answers: Vec<HeldAnswer>,
    /// What AWS's rules say of each path, if they were asked for.
    pub aws: Option<Vec<CloudVerdict>>,
}

/// NetworkPolicies that keep a pod from its nameserver.
#[derive(Clone, Debug, Serialize)]
pub struct PolicyDenial {
    pub side: PolicySide,
    /// The policies that select the pod for that side, each as `namespace/name`.
    pub policies: Vec<String>,
    pub transports: Vec<Transport>,
    pub message: String,
    pub next_step: String,
    /// The lines of YAML for a rule that would let the queries through.
    pub rule: Vec<String>,
}

/// The client's way out, or the DNS pods' way in.
#[derive(Clone, Copy, Debug, Display, Eq, IntoStaticStr, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PolicySide {
    Egress,
    Ingress,
}

/// A name that did not resolve for a pod, and why.
#[derive(Clone, Debug, Serialize)]
pub struct FailedLookup {
    pub name: String,
    pub qtype: String,
    pub outcome: Word<LookupOutcome>,
    pub count: u64,
    pub cause: Option<String>,
    pub message: String,
    pub next_step: String,
    pub last_seen: Timestamp,
    pub tried: Vec<String>,
    pub was_denied_first: bool,
    pub has_since_resolved: bool,
    /// When the name last resolved on its node, if it ever did.
    pub last_answer: Option<LastAnswer>,
    /// The ID of the finding that says why, if one does.
    pub finding: Option<String>,
}

/// One way that a pod's queries took.
#[derive(Serialize)]
pub struct PodRoute {
    /// The cache on the pod's node whose way this is, if it is not the pod's own. Its counts are then
    /// those of all the node's pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<IpAddr>,
    pub nameserver: Option<IpAddr>,
    pub backend: Option<BackendRef>,
    pub transport: Option<Word<Transport>>,
    /// The pod's address beyond its node, if the queries left the node.
    pub source: Option<IpAddr>,
    pub hops: RouteHops,
    pub failed: u64,
    #[serde(flatten)]
    pub percentiles: Percentiles,
    pub witness: Option<Witness>,
}

/// How many of a pod's queries passed each hop. A count is `None` if nobody saw that hop.
#[derive(Serialize)]
pub struct RouteHops {
    pub asked: u64,
    pub translated: u64,
    pub left: u64,
    pub arrived: Option<u64>,
    pub answered: Option<u64>,
    pub returned: u64,
}

/// The lost queries that the backend's agent was asked about, and what it saw of them.
#[derive(Serialize)]
pub struct Witness {
    pub claim: Claim,
    pub seen: Arrivals,
}

/// What the cloud's rules say of one path.
#[derive(Clone, Debug, Serialize)]
pub struct CloudVerdict {
    pub source: IpAddr,
    pub backend: IpAddr,
    pub transport: Transport,
    /// This is `None` if an end of the path is not on a network interface of the VPC, or its node
    /// cannot be found in EC2.
    pub allowed: Option<bool>,
    pub message: String,
    pub denials: Vec<Denial>,
    /// Whether a finding says all this already, so that text need not repeat it.
    #[serde(skip)]
    pub confirms_a_finding: bool,
}

/// A rule of the cloud that is missing or in the way.
#[derive(Clone, Debug, Serialize)]
pub struct Denial {
    /// The ID of the security group or network ACL.
    pub id: String,
    pub message: String,
    /// A command that would let the path through. whydns never runs it.
    pub command: String,
    /// Whether it stops the query or the reply.
    pub direction: Direction,
}

/// How the lookup of `resolve` went.
#[derive(Serialize)]
pub struct LookupDiagnosis {
    pub name: String,
    /// The library whose way of searching was followed.
    pub libc: Word<Libc>,
    pub resolved: bool,
    pub resolved_as: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub duration_us: u64,
    /// It is `None` only if the name resolved on every path.
    pub cause: Option<String>,
    pub message: String,
    pub next_step: Option<String>,
    /// The ID of the finding that has these words, if one has.
    pub finding: Option<String>,
    pub tried: Vec<Query>,
    pub backends: Vec<BackendAnswer>,
    /// What the tests left out, in words.
    pub notes: Vec<String>,
}

/// What one backend said when it was asked directly over one transport.
#[derive(Serialize)]
pub struct BackendAnswer {
    #[serde(flatten)]
    pub backend: BackendRef,
    pub transport: Word<Transport>,
    /// That of the deciding query. A denial is `ok` too.
    pub verdict: Word<Verdict>,
    /// Whether every query got an address.
    pub resolved: bool,
    pub queries: usize,
    pub failed: usize,
    /// The first query that got no address, or else the first of all.
    pub query: Query,
}

/// What `probe` says besides its matrix.
#[derive(Default, Serialize)]
pub struct ProbeDiagnosis {
    pub failures: Vec<FailedTests>,
    pub origins: Vec<ProbeOrigin>,
    /// The greatest share of loss that so few queries would miss one time in twenty.
    pub undetected_loss: f64,
    pub notes: Vec<String>,
    pub gate: Option<GateResult>,
}

/// How the queries of `probe --duration` fared.
#[derive(Serialize)]
pub struct GateResult {
    pub queries: u64,
    pub failed: u64,
    #[serde(flatten)]
    pub percentiles: Percentiles,
    /// Each budget that was exceeded, in a sentence.
    pub breaches: Vec<String>,
}

/// The tests for one name that failed in the same way at one server.
#[derive(Serialize)]
pub struct FailedTests {
    pub name: String,
    pub server: BackendRef,
    /// The verdict, or for an answer that was a denial its reply code.
    pub result: String,
    /// Whether the server did answer, but denied the name.
    pub denied: bool,
    pub nodes: Vec<String>,
}

/// A place that a node's queries were sent from.
#[derive(Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ProbeOrigin {
    pub node: String,
    /// The pod whose network namespace was used, or `None` for the node's own.
    pub pod: Option<String>,
}

/// The answer of `names`.
#[derive(Default, Serialize)]
pub struct NamesSummary {
    pub nodes_total: usize,
    pub nodes_reporting: usize,
    pub silent_nodes: Vec<SilentNode>,
    /// The longest time that any node's counts cover.
    pub seconds: u64,
    pub total: WorkloadCounts,
    /// Both lists have those with the most queries first.
    pub names: Vec<AskedName>,
    /// The most by which any name's queries are too few.
    pub error: u64,
    pub workloads: Vec<AskingWorkload>,
    /// With `--name`, each pod that asks for such a name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dependants: Option<Vec<Dependant>>,
}
