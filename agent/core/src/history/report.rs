//! What an agent tells `status`, `paths` and `explain`.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Claim, History, PodName, SPAN, named, pods_of};
use crate::{
    diagnose::{BlindSpot, Finding, Kind},
    engine::Engine,
    record::{BackendRef, Query},
    time::Time,
    wire::packet::Transport,
};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ReportRequest {
    pub since: Duration,
    /// Only this pod's queries and findings.
    pub pod: Option<PodName>,
}

/// How many queries got how far, as their own node saw it.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Hops {
    pub asked: u64,
    pub translated: u64,
    /// Went out of an uplink, or to a resolver on the node.
    pub left: u64,
    /// A reply reached the node.
    pub came_back: u64,
    /// And the client.
    pub returned: u64,
    pub failed: u64,
    /// Had no verdict.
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

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PathCount {
    pub backend: Option<BackendRef>,
    pub transport: Transport,
    pub queries: u64,
    pub failed: u64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PodPath {
    pub nameserver: Option<IpAddr>,
    pub backend: Option<BackendRef>,
    pub transport: Transport,
    /// The pod's address beyond the node, if its queries left it.
    pub source: Option<IpAddr>,
    pub hops: Hops,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NodeReport {
    pub now: Timestamp,
    /// Later than was asked for, if the agent's memory does not reach so far.
    pub covers_from: Timestamp,
    /// Open ones, and those resolved in that time.
    pub findings: Vec<Finding>,
    pub blind_spots: Vec<BlindSpot>,
    pub paths: Vec<PathCount>,
    pub claims: Vec<Claim>,
    /// These two only for a pod.
    pub pod_paths: Vec<PodPath>,
    pub samples: Vec<Query>,
}

impl History {
    pub fn report(&self, request: &ReportRequest, now: Time, engine: &Engine) -> NodeReport {
        let facts = &engine.facts;
        let pod = &request.pod;
        let from = now.before(request.since.min(SPAN)).max(self.started);
        let mut paths = BTreeMap::<_, Hops>::new();
        let mut pod_paths = BTreeMap::<_, Hops>::new();
        for (owner, row, hops) in self.counts.since(from) {
            paths.entry((row.backend, row.transport)).or_default().add(&hops);
            if pod.is_some() && owner == pod.as_ref() {
                pod_paths
                    .entry((row.nameserver, row.backend, row.transport, row.source))
                    .or_default()
                    .add(&hops);
            }
        }

        let involves = |pods: &[PodName]| pod.as_ref().is_none_or(|pod| pods.contains(pod));
        let open = engine
            .findings
            .open()
            .filter(|update| involves(&pods_of(update, facts)))
            .map(|update| &update.finding);
        let resolved = self.resolved.iter().filter(|(time, it, pods)| {
            *time >= from && it.kind != Kind::BlindSpot && involves(pods)
        });
        let own = |ip| pod.is_none() || pod_paths.keys().any(|&(.., source)| source == Some(ip));
        let samples = self.samples.get(pod).filter(|_| pod.is_some()).into_iter().flatten();
        NodeReport {
            now: facts.calendar.date(now),
            covers_from: facts.calendar.date(from),
            findings: open.chain(resolved.map(|(_, finding, _)| finding)).cloned().collect(),
            blind_spots: engine.findings.blind_spots(),
            claims: self.sent.claims(facts.calendar.date(from).as_second(), now, facts, own),
            samples: samples
                .filter(|(sent, _)| *sent >= from)
                .map(|(_, query)| query.clone())
                .collect(),
            paths: (paths.into_iter())
                .map(|((backend, transport), hops)| PathCount {
                    backend: named(backend, facts),
                    transport,
                    queries: hops.asked,
                    failed: hops.failed,
                })
                .collect(),
            pod_paths: (pod_paths.into_iter())
                .map(|((nameserver, backend, transport, source), hops)| PodPath {
                    nameserver,
                    backend: named(backend, facts),
                    transport,
                    source,
                    hops,
                })
                .collect(),
        }
    }
}
