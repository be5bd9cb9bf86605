//! The report that an agent gives to `status`, `paths` and `explain`.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Claim, History, Latencies, MissedName, PodName, SPAN, THE_NODE, name_of, pods_of};
use crate::{
    diagnose::{BlindSpot, Findings, Kind, ReportedFinding},
    engine::Engine,
    facts::{BackendRef, Facts, Inside, PodFacts},
    record::Query,
    time::Time,
    versions::{ExtraFields, Word},
    wire::{
        dns::Name,
        packet::{Endpoint, Transport},
    },
};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ReportRequest {
    /// How far back to look.
    pub since: Duration,
    /// If this is set, the report has only that pod's findings, and also has its paths and samples.
    pub pod: Option<PodName>,
    /// Whether that pod is on the node's own network, so that the node's queries stand for its own.
    #[serde(default)]
    pub host_network: bool,
}

impl ReportRequest {
    /// Asks about all of a node's clients together.
    pub fn of_node(since: Duration) -> Self {
        Self { since, pod: None, host_network: false }
    }
}

/// A pod's resolv.conf, as it was when the agent last read it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ResolvConfReport {
    pub nameservers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub options: Vec<String>,
    /// What some resolver library reads otherwise than it was meant, in words.
    pub quirks: Vec<String>,
    #[serde(flatten)]
    pub extra: ExtraFields,
}

impl ResolvConfReport {
    fn of(pod: &PodName, facts: &Facts) -> Option<Self> {
        let is_it = |it: &&PodFacts| it.identity.as_deref().map(name_of).as_ref() == Some(pod);
        let newest = facts.pods.values().filter(is_it).max_by_key(|it| it.inspected)?;
        Self::inside(newest.inside.as_ref()?, facts)
    }

    pub fn inside(inside: &Inside, facts: &Facts) -> Option<Self> {
        let file = inside.resolv_conf.as_ref()?;
        Some(Self {
            nameservers: file.nameservers.clone(),
            search: file.search.suffixes.iter().map(Name::typed).collect(),
            options: file.options.clone(),
            quirks: facts.remarks_on_resolv_conf(inside),
            extra: ExtraFields::default(),
        })
    }
}

/// How many queries got how far, as their own node saw it.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Hops {
    pub asked: u64,
    /// Those that the node sent on to another address than the one that was asked.
    pub translated: u64,
    /// Those that went out of an uplink, or to a resolver on the node.
    pub left: u64,
    /// Those whose reply reached the node.
    pub came_back: u64,
    /// Those whose reply reached the client.
    pub returned: u64,
    pub failed: u64,
    /// Those whose end could not be seen.
    pub unknown: u64,
}

impl Hops {
    pub fn add(&mut self, other: &Self) {
        self.asked += other.asked;
        self.translated += other.translated;
        self.left += other.left;
        self.came_back += other.came_back;
        self.returned += other.returned;
        self.failed += other.failed;
        self.unknown += other.unknown;
    }
}

/// The queries that all of a node's clients sent to one backend over one transport.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PathCount {
    /// This is `None` for queries that did not get as far as a backend.
    pub backend: Option<BackendRef>,
    pub transport: Word<Transport>,
    pub queries: u64,
    pub failed: u64,
    /// How long the replies took. An older agent sends none.
    #[serde(default, skip_serializing_if = "Latencies::is_empty")]
    pub latencies: Latencies,
    #[serde(flatten)]
    pub extra: ExtraFields,
}

/// How long one of a node's resolvers took to answer clients on other nodes.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Served {
    pub ip: IpAddr,
    pub latencies: Latencies,
}

/// The queries that one pod sent along one way.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PodPath {
    pub nameserver: Option<IpAddr>,
    pub backend: Option<BackendRef>,
    pub transport: Word<Transport>,
    /// The pod's address beyond the node, if its queries left the node.
    pub source: Option<IpAddr>,
    pub hops: ReportedHops,
    #[serde(default)]
    pub latencies: Latencies,
    #[serde(flatten)]
    pub extra: ExtraFields,
}

/// [`Hops`], with any further hops that a newer agent counts.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ReportedHops {
    #[serde(flatten)]
    pub counts: Hops,
    #[serde(flatten)]
    pub extra: ExtraFields,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NodeReport {
    pub now: Timestamp,
    /// When the report begins. That is later than was asked if the agent's memory is too short.
    pub covers_from: Timestamp,
    /// The findings that are open, and those that resolved in that time.
    pub findings: Vec<ReportedFinding>,
    pub blind_spots: Vec<BlindSpot>,
    pub paths: Vec<PathCount>,
    #[serde(default)]
    pub served: Vec<Served>,
    pub claims: Vec<Claim>,
    /// These two lists are empty unless the request named a pod.
    pub pod_paths: Vec<PodPath>,
    pub samples: Vec<Query>,
    /// The names that did not resolve for that pod. An older agent sends `None`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lookups: Option<Vec<MissedName>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolv_conf: Option<ResolvConfReport>,
    #[serde(flatten)]
    pub extra: ExtraFields,
}

impl History {
    pub fn report(&self, request: &ReportRequest, now: Time, engine: &Engine) -> NodeReport {
        self.report_of(request, now, &engine.findings, &engine.facts)
    }

    /// The report of the queries in this history, for which `findings` are open.
    pub fn report_of(
        &self,
        request: &ReportRequest,
        now: Time,
        findings: &Findings,
        facts: &Facts,
    ) -> NodeReport {
        let pod = &if request.host_network { Some(THE_NODE.clone()) } else { request.pod.clone() };
        let from = now.before(request.since.min(SPAN)).max(self.started);
        let mut paths = BTreeMap::new();
        let mut pod_paths = BTreeMap::new();
        for (owner, row, hops, latencies) in self.counts.since(from) {
            let add_to = |sum: &mut (Hops, Latencies)| {
                sum.0.add(&hops);
                sum.1.merge(&latencies);
            };
            add_to(paths.entry((row.backend, row.transport)).or_default());
            if pod.is_some() && owner == pod.as_ref() {
                let way = (row.nameserver, row.backend, row.transport, row.source);
                add_to(pod_paths.entry(way).or_default());
            }
        }

        let is_wanted_source =
            |ip| pod.is_none() || pod_paths.keys().any(|&(.., source)| source == Some(ip));
        let covers_from = facts.calendar.date(from);
        let claims = self.sent.claims(covers_from.as_second(), now, facts, is_wanted_source);

        let samples = self.samples.get(pod).filter(|_| pod.is_some()).into_iter().flatten();
        let samples = samples.filter(|(sent, _)| *sent >= from).map(|(_, query)| query.clone());

        let named = |backend: Option<Endpoint>| Some(BackendRef::new(backend?, facts));
        let paths = paths.into_iter().map(|((backend, transport), (hops, latencies))| PathCount {
            backend: named(backend),
            transport: transport.into(),
            queries: hops.asked,
            failed: hops.failed,
            latencies,
            extra: ExtraFields::default(),
        });
        let pod_paths = pod_paths.into_iter().map(
            |((nameserver, backend, transport, source), (counts, latencies))| PodPath {
                nameserver,
                backend: named(backend),
                transport: transport.into(),
                source,
                hops: ReportedHops { counts, extra: ExtraFields::default() },
                latencies,
                extra: ExtraFields::default(),
            },
        );
        let served = self.served.since(from).into_iter();
        let served = served.map(|(backend, latencies)| Served { ip: backend.ip, latencies });
        NodeReport {
            now: facts.calendar.date(now),
            covers_from,
            findings: self.findings_since(from, pod.as_ref(), findings, facts),
            blind_spots: findings.blind_spots(),
            paths: paths.collect(),
            served: served.collect(),
            claims,
            pod_paths: pod_paths.collect(),
            samples: samples.collect(),
            lookups: pod.as_ref().map(|pod| self.missed.of(pod, from, facts)),
            resolv_conf: pod.as_ref().and_then(|pod| ResolvConfReport::of(pod, facts)),
            extra: ExtraFields::default(),
        }
    }

    /// The open findings and then those that resolved since `from`, of one pod or of all.
    fn findings_since(
        &self,
        from: Time,
        pod: Option<&PodName>,
        findings: &Findings,
        facts: &Facts,
    ) -> Vec<ReportedFinding> {
        let is_wanted = |pods: &[PodName]| pod.is_none_or(|pod| pods.contains(pod));
        let open = findings.open().filter(|update| is_wanted(&pods_of(update, facts)));
        let resolved = self.resolved.iter().filter(|past| {
            past.time >= from
                && past.finding.cause.kind() != Kind::BlindSpot
                && is_wanted(&past.pods)
        });
        let all = open.map(|update| &update.finding).chain(resolved.map(|past| &past.finding));
        all.map(ReportedFinding::from).collect()
    }
}
