//! The report that an agent gives to `status`, `paths` and `explain`.

use std::{net::IpAddr, ops::Range, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Claim, EXCERPT, History, Latencies, MissedName, PathSums, PodName, PodPathSums, ReportRequest,
    SPAN, TimeSlice, Timeline, counts::Row, name_of, pods_of,
};
use crate::{
    diagnose::{BlindSpot, Findings, Kind, ReportedFinding},
    engine::Engine,
    facts::{BackendRef, Facts, Inside, PodFacts, environment::EnvironmentReport},
    record::Query,
    time::Time,
    versions::Word,
    wire::{dns::Name, packet::Transport},
};

/// The shortest step of a timeline, since older counts are kept by the minute.
const SHORTEST_STEP: Duration = super::COARSE;

/// A pod's resolv.conf, as it was when the agent last read it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ResolvConfReport {
    pub nameservers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub options: Vec<String>,
    /// What some resolver library reads otherwise than it was meant, in words.
    pub quirks: Vec<String>,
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
    /// How long the replies took.
    #[serde(default, skip_serializing_if = "Latencies::is_empty")]
    pub latencies: Latencies,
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
    pub hops: Hops,
    #[serde(default)]
    pub latencies: Latencies,
}

/// A time in which no agent was watching the node, or whose history was lost.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Unwatched {
    pub from: Timestamp,
    pub until: Timestamp,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct NodeReport {
    pub now: Timestamp,
    /// When the report begins. That is later than was asked if the agent's memory is too short.
    pub covers_from: Timestamp,
    pub covers_until: Timestamp,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<Unwatched>,
    /// What is wrong with the node's stored history, in words.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history_notes: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<TimeSlice>,
    /// The findings that are open, and those that resolved in that time.
    pub findings: Vec<ReportedFinding>,
    pub blind_spots: Vec<BlindSpot>,
    pub paths: Vec<PathCount>,
    pub served: Vec<Served>,
    pub claims: Vec<Claim>,
    /// These two lists are empty unless the request named a pod.
    pub pod_paths: Vec<PodPath>,
    pub samples: Vec<Query>,
    /// The names that did not resolve for that pod, if the request named one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lookups: Option<Vec<MissedName>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolv_conf: Option<ResolvConfReport>,
    pub environment: EnvironmentReport,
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
        let pod = &request.owner();
        let since = self.grid.calendar.time(request.since);
        let from = since.max(now.before(SPAN)).max(self.started).min(now);
        let until = request.until.map_or(Time::NEVER, |date| self.grid.calendar.time(date));
        // An exact request begins where the last excerpt ended.
        let edge = self.grid.floor(since, EXCERPT);
        let counted_from = if request.is_exact { edge } else { from };
        let rows: Vec<_> = match counted_from..until {
            span if span.is_empty() => Vec::new(),
            span if request.is_exact => self.counts.starting_in(span).collect(),
            span => self.counts.during(span).collect(),
        };
        let mut paths = PathSums::default();
        let mut pod_paths = PodPathSums::default();
        for (owner, row, hops, latencies) in
            rows.into_iter().filter(|(owner, ..)| request.counts(*owner))
        {
            let path = pod_path(row, hops, latencies, facts);
            paths.add(PathCount::from(&path));
            if pod.is_some() && owner == pod.as_ref() {
                pod_paths.add(path);
            }
        }
        let pod_paths = pod_paths.into_vec();

        let is_wanted_source =
            |ip| pod.is_none() || pod_paths.iter().any(|path| path.source == Some(ip));
        let covers_from = facts.calendar.date(from);
        let seconds = (covers_from.as_second(), facts.calendar.second(until.min(now)));
        let claims = self.sent.claims(seconds, now, facts, is_wanted_source);

        let samples = self.samples.get(pod).filter(|_| pod.is_some()).into_iter().flatten();
        let samples = samples
            .filter(|(sent, _)| (from..until).contains(sent))
            .map(|(_, query)| query.clone());

        let served = self.served.during(from..until).into_iter();
        let served = served.map(|(backend, latencies)| Served { ip: backend.ip, latencies });
        NodeReport {
            now: facts.calendar.date(now),
            covers_from,
            covers_until: facts.calendar.date(until.min(now)),
            gaps: Vec::new(),
            history_notes: Vec::new(),
            timeline: self.timeline(
                request,
                counted_from.max(self.grid.floor(from, EXCERPT))..until.min(now),
            ),
            findings: self.findings_during(from..until, request, findings, facts),
            blind_spots: findings.blind_spots(),
            paths: paths.into_vec(),
            served: served.collect(),
            claims,
            pod_paths,
            samples: samples.collect(),
            lookups: pod.as_ref().map(|pod| self.missed.of(pod, from..until, facts)),
            resolv_conf: pod.as_ref().and_then(|pod| ResolvConfReport::of(pod, facts)),
            environment: EnvironmentReport::of(facts),
        }
    }

    fn timeline(&self, request: &ReportRequest, span: Range<Time>) -> Vec<TimeSlice> {
        let mut timeline = Timeline::new(request.step);
        let mut from = span.start;
        while request.step.is_some() && from < span.end {
            let second = self.grid.calendar.second(from);
            let until = self.grid.floor(from + SHORTEST_STEP, SHORTEST_STEP).min(span.end);
            for (owner, _, hops, latencies) in self.counts.starting_in(from..until) {
                if request.counts(owner) {
                    timeline.add(second, hops.asked, hops.failed, &latencies);
                }
            }
            from = until;
        }
        timeline.into_vec()
    }

    /// The wanted findings that overlap `span`: first the open ones, and then those that have resolved.
    fn findings_during(
        &self,
        span: Range<Time>,
        request: &ReportRequest,
        findings: &Findings,
        facts: &Facts,
    ) -> Vec<ReportedFinding> {
        let wanted = |finding, pods: &[PodName]| {
            let reported = ReportedFinding::from(finding);
            let began_in_time =
                request.until.is_none() || reported.record.since <= facts.calendar.date(span.end);
            Some(reported).filter(|it| began_in_time && request.wants(&it.record, pods))
        };
        let open = findings.open().filter_map(|it| wanted(&it.finding, &pods_of(it, facts)));
        let resolved = self
            .resolved
            .iter()
            .filter(|past| past.time >= span.start && past.finding.cause.kind() != Kind::BlindSpot);
        open.chain(resolved.filter_map(|past| wanted(&past.finding, &past.pods))).collect()
    }
}

pub(super) fn pod_path(row: Row, hops: Hops, latencies: Latencies, facts: &Facts) -> PodPath {
    PodPath {
        nameserver: row.nameserver,
        backend: row.backend.map(|backend| BackendRef::new(backend, facts)),
        transport: row.transport.into(),
        source: row.source,
        hops,
        latencies,
    }
}
