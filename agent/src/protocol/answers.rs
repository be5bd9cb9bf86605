//! The answers of `status`, `paths` and `explain`, which `-o json` prints as they are.

use std::{fmt, net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Serialize, Serializer, ser::Error};
use serde_json::json;
use whydns_core::{
    diagnose::{FindingRecord, Kind},
    facts::BackendRef,
    health::Health,
    history::{Arrivals, Claim, Latencies, MissedName, PathCount, TimeSlice},
    phrases::latency,
    record::Query,
    versions::Word,
    wire::packet::Transport,
};

pub use super::coverage::{
    Coverage, NodeGap, SharedBlindSpot, SharedEnvironment, SilentNode, by_reason,
};
use super::{audit::Item, probe::ServerRole};

/// The answer of `status`.
#[derive(Serialize)]
pub struct Status {
    pub healthy: Health,
    #[serde(flatten)]
    pub coverage: Coverage,
    pub traffic: TrafficSeen,
    /// Each cause is followed by its symptoms.
    pub findings: Vec<FleetFinding>,
    pub dns_service: ServiceCheck,
    pub dns_pods: Vec<DnsPod>,
    /// What the Corefile and the DNS pods' logs add. They are read only for a fault of the resolver.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub configuration: Vec<Item>,
    /// Why nodes have no running agent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing_agents: Vec<MissingAgents>,
    /// Where the Prometheus is that gave the counts, if they did not come from each node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prometheus: Option<String>,
    /// It is empty unless it was asked for, as `report` does.
    #[serde(skip)]
    pub timeline: Vec<TimeSlice>,
}

/// One reason for which some nodes have no running agent.
#[derive(Debug, Serialize)]
pub struct MissingAgents {
    pub cause: Absence,
    pub nodes: Vec<String>,
    pub message: String,
    pub next_step: String,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Absence {
    NotInstalled,
    NotSelected,
    PodSecurity,
    Quota,
    /// Something else in the API server refuses the pods, such as a webhook.
    Refused,
    Scheduling,
    ImagePull,
    Crashing,
    Starting,
    Unknown,
}

/// The queries that an answer rests on.
#[derive(Serialize)]
pub struct TrafficSeen {
    pub queries: u64,
    pub failed: u64,
    /// How many nodes sent any.
    pub nodes: usize,
    /// The time in which they were sent.
    pub seconds: u64,
    #[serde(flatten)]
    pub percentiles: Percentiles,
}

/// How long replies took. Both are `None` if there was no reply, or none was timed.
#[derive(Clone, Copy, Serialize)]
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

/// What the Kubernetes API says of the DNS Service.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum ServiceCheck {
    Checked {
        namespace: String,
        name: String,
        ready_endpoints: usize,
    },
    /// It could not be checked, for this reason.
    Unchecked {
        unchecked: String,
    },
}

/// The answer of `paths`.
#[derive(Serialize)]
pub struct PathMatrix {
    #[serde(flatten)]
    pub status: Status,
    pub paths: Vec<MatrixCell>,
}

/// The queries that one node group sent to one backend.
#[derive(Serialize)]
pub struct MatrixCell {
    pub group: String,
    /// What the server is to its clients. Only `probe` says so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<Word<ServerRole>>,
    #[serde(flatten)]
    pub count: PathCount,
    #[serde(flatten)]
    pub percentiles: Percentiles,
    /// What those were taken from, so that cells can be added up.
    #[serde(skip)]
    pub latencies: Latencies,
    /// Whether its backend is a DNS pod that no longer exists.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_removed: bool,
}

impl MatrixCell {
    pub fn new(group: String, mut count: PathCount) -> Self {
        let latencies = std::mem::take(&mut count.latencies);
        Self {
            group,
            role: None,
            count,
            percentiles: Percentiles::of(&latencies),
            latencies,
            is_removed: false,
        }
    }
}

/// The answer of `explain`.
#[derive(Serialize)]
pub struct Explanation {
    pub pod: String,
    pub node: String,
    pub healthy: Health,
    #[serde(flatten)]
    pub coverage: Coverage,
    pub traffic: TrafficSeen,
    /// How the pod and cluster DNS are set up.
    pub configuration: Vec<Item>,
    pub policies: Vec<PolicyDenial>,
    /// The names that did not resolve, with the most frequent first. It is `None` if the pod's
    /// node did not answer.
    pub lookups: Option<Vec<MissedName>>,
    /// The ways that the pod's queries took, with those that failed most first.
    pub paths: Vec<PodRoute>,
    pub findings: Vec<FleetFinding>,
    /// The pod's latest failures.
    pub samples: Vec<Query>,
    /// What the cloud's rules say of each path. It is `None` unless `--aws` was given.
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
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, strum::Display, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum PolicySide {
    Egress,
    Ingress,
}

/// One cause, however many nodes have a finding for it.
#[derive(Clone, Debug)]
pub struct FleetFinding {
    /// The words of the hardest-hit node's finding, with the figures of all the nodes.
    pub record: FindingRecord,
    /// The nodes, with the hardest hit first.
    pub nodes: Vec<String>,
    /// The node group that all of them are in, if the cluster has other groups too.
    pub group: Option<String>,
    /// What the victims have in common, in words.
    pub shared: Option<String>,
    pub cause: Option<LossCause>,
}

impl FleetFinding {
    pub fn is_open_fault(&self) -> bool {
        self.record.is_open() && self.record.is_fault()
    }

    /// Whether it is an open fault that the resolver's own configuration or log could explain.
    pub fn may_be_the_resolvers(&self) -> bool {
        use Kind::{ErrorAnswer, LookupFailed, ResolverUnavailable, SlowResolver, WrongAnswer};
        let kinds = [ErrorAnswer, LookupFailed, ResolverUnavailable, SlowResolver, WrongAnswer];
        self.is_open_fault() && kinds.iter().any(|kind| self.record.kind == *kind)
    }
}

/// It is written as one flat object, like a finding in a trace but with `nodes` in place of `node`.
impl Serialize for FleetFinding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serde_json::to_value(&self.record).map_err(S::Error::custom)?;
        if let Some(fields) = object.as_object_mut() {
            fields.remove("node");
            fields.insert("type".into(), json!("finding"));
            fields.insert("nodes".into(), json!(self.nodes));
            fields.insert("group".into(), json!(self.group));
            fields.insert("shared".into(), json!(self.shared));
            fields.insert("cause".into(), json!(self.cause));
        }
        object.serialize(serializer)
    }
}

/// Why queries that left their node were not answered, as the backend's agent has shown.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LossCause {
    PathBlocked,
    ReturnPathBlocked,
    DroppedOnBackendNode,
    SilentResolver,
}

/// A pod of cluster DNS, as the Kubernetes API describes it.
#[derive(Clone, Debug, Serialize)]
pub struct DnsPod {
    #[serde(skip)]
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    pub ip: Option<String>,
    /// Why it is not ready, if it is not.
    pub trouble: Option<PodTrouble>,
    /// When it last became ready or unready.
    #[serde(skip)]
    pub since: Option<Timestamp>,
}

/// Why a pod is not ready. It is displayed, and written as JSON, as a phrase such as "is Pending".
#[derive(Clone, Debug)]
pub enum PodTrouble {
    /// It has no node, for the reason that the scheduler gives.
    Unschedulable(Option<String>),
    /// A container has ended with an error, and is not running again.
    Crashing { exit_code: i32, reason: Option<String>, restarts: i32 },
    /// A container is not ready. It has the reason that the container is waiting, if it is.
    Unready(Option<String>),
    /// Nothing is known but the pod's phase, or the reason for that phase.
    Phase(String),
}

impl PodTrouble {
    /// Whether the pod has yet to be started on a node.
    pub fn is_pending(&self) -> bool {
        match self {
            Self::Unschedulable(_) => true,
            Self::Phase(phase) => phase == "Pending",
            Self::Crashing { .. } | Self::Unready(_) => false,
        }
    }
}

impl fmt::Display for PodTrouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unschedulable(why) => {
                write!(f, "is Pending: {}", why.as_deref().unwrap_or("it cannot be scheduled"))
            }
            Self::Crashing { exit_code, reason, restarts } => write!(
                f,
                "is crashing: it ended with status {exit_code} ({}), and has restarted {restarts} times",
                reason.as_deref().unwrap_or("Error")
            ),
            Self::Unready(why) => {
                write!(
                    f,
                    "is not ready ({})",
                    why.as_deref().unwrap_or("its readiness probe fails")
                )
            }
            Self::Phase(phase) => write!(f, "is {phase}"),
        }
    }
}

impl Serialize for PodTrouble {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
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
    pub transport: Word<Transport>,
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
}
