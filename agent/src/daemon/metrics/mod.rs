//! The Prometheus metrics. The capture thread keeps them as plain counts, and a scrape takes a copy.

mod scrape;

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use whydns_core::{
    correlate::Journey,
    diagnose::{Asker, Judged, Leg, Lookup, LookupOutcome, Outcome, Verdict},
    facts::Facts,
    time::Time,
    wire::{
        dns::Rcode,
        packet::{Endpoint, Transport},
    },
};

pub use scrape::Scrape;

const MAX_NAMESPACES: usize = 128;
/// The most backends that get a label of their own. Those of cluster DNS may use twice as many.
const MAX_BACKENDS: usize = 64;
/// The label that stands for all the values past a limit.
const OVERFLOW: &str = "_other";
/// How long series outlive their namespace's last pod or their backend's last query.
const KEEP: Duration = Duration::from_secs(600);
const BUCKETS: [f64; 13] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 5.0];
/// Each backend has a histogram of its own on every node, so that has fewer buckets.
const BACKEND_BUCKETS: [f64; 7] = [0.0005, 0.0025, 0.01, 0.05, 0.25, 1.0, 5.0];

/// Where events were lost.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LossStage {
    /// The ring buffer was full, or a pod had used its share of it.
    Ring,
    /// A table of queries, connections or fragments was full.
    Table,
    /// A hook was removed or displaced. The events cannot be counted, so each time counts as one.
    Hook,
}

/// The value of a label that may have only so many different values.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
enum Capped<T> {
    Absent,
    Value(T),
    Overflow,
}

impl<T: Clone + Eq + std::hash::Hash + fmt::Display> Capped<T> {
    /// Gives `value` a label of its own if it has one already, or if `used` has `room` for another.
    /// `used` has each value with the time at which it was last seen.
    fn admit(value: Option<&T>, used: &mut HashMap<T, Time>, room: usize, now: Time) -> Self {
        let Some(value) = value else { return Self::Absent };
        if let Some(last) = used.get_mut(value) {
            *last = now;
        } else if used.len() < room {
            used.insert(value.clone(), now);
        } else {
            return Self::Overflow;
        }
        Self::Value(value.clone())
    }

    fn is_in(&self, used: &HashMap<T, Time>) -> bool {
        !matches!(self, Self::Value(value) if !used.contains_key(value))
    }

    fn label(&self) -> String {
        match self {
            Self::Absent => String::new(),
            Self::Value(value) => value.to_string(),
            Self::Overflow => OVERFLOW.into(),
        }
    }
}

/// A histogram's counts. One with fewer buckets leaves the last counts unused.
#[derive(Clone, Debug, Default)]
struct Latency {
    counts: [u64; BUCKETS.len() + 1],
    sum: f64,
}

impl Latency {
    fn add(&mut self, bounds: &[f64], seconds: f64) {
        self.counts[bounds.partition_point(|&bound| bound < seconds)] += 1;
        self.sum += seconds;
    }
}

/// The series that have one value of the label `namespace`.
#[derive(Clone, Debug, Default)]
struct NamespaceCounts {
    last_seen: Time,
    queries: HashMap<(Leg, Outcome), u64>,
    lookups: HashMap<(LookupOutcome, Option<&'static str>), u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Metrics {
    namespaces: HashMap<Arc<str>, NamespaceCounts>,
    /// The counts of clients that have no namespace, and of the namespaces past the limit.
    unnamed: NamespaceCounts,
    overflow: NamespaceCounts,
    replies: HashMap<(Leg, &'static str, &'static str), u64>,
    latency: BTreeMap<Leg, Latency>,
    backend_latency: HashMap<(Leg, Capped<IpAddr>), Latency>,
    paths: HashMap<(Leg, Capped<IpAddr>, Transport, Verdict), u64>,
    lost: [u64; 3],
    backends: HashMap<IpAddr, Time>,
}

impl Metrics {
    pub fn query(&mut self, judged: &Judged<'_>, facts: &Facts) {
        let Judged { journey, leg, backend, outcome } = *judged;
        self.count_for(Asker::of(journey), journey.sent, facts, |counts| {
            *counts.queries.entry((leg, outcome)).or_default() += 1;
        });

        let backend = self.admit_backend(backend, journey, facts);
        *self
            .paths
            .entry((leg, backend.clone(), journey.transport, outcome.verdict()))
            .or_default() += 1;

        if let Some(reply) = &journey.reply {
            let qtype = journey.question.as_ref().and_then(|question| question.qtype.known());
            let rcode = reply.status.rcode.and_then(Rcode::known);
            *self
                .replies
                .entry((leg, qtype.unwrap_or(OVERFLOW), rcode.unwrap_or(OVERFLOW)))
                .or_default() += 1;
            let seconds = reply.last_seen.since(journey.sent).as_secs_f64();
            self.latency.entry(leg).or_default().add(&BUCKETS, seconds);
            self.backend_latency.entry((leg, backend)).or_default().add(&BACKEND_BUCKETS, seconds);
        }
    }

    pub fn lookup(&mut self, lookup: &Lookup<'_>, facts: &Facts) {
        self.count_for(lookup.asker, lookup.deciding.sent, facts, |counts| {
            *counts.lookups.entry((lookup.end.outcome(), lookup.end.cause())).or_default() += 1;
        });
    }

    /// Lets `count` add to the series of a client's namespace.
    fn count_for(
        &mut self,
        asker: Asker,
        now: Time,
        facts: &Facts,
        count: impl FnOnce(&mut NamespaceCounts),
    ) {
        let Some(pod) = asker.identity(facts) else { return count(&mut self.unnamed) };
        let has_room = self.namespaces.len() < MAX_NAMESPACES;
        let counts = match self.namespaces.get_mut(&pod.namespace) {
            Some(counts) => counts,
            None if has_room => self.namespaces.entry(pod.namespace.clone()).or_default(),
            None => &mut self.overflow,
        };
        counts.last_seen = now;
        count(counts);
    }

    /// Each value of the label `namespace`, with its series.
    fn by_namespace(&self) -> impl Iterator<Item = (&str, &NamespaceCounts)> {
        let named = self.namespaces.iter().map(|(name, counts)| (&**name, counts));
        named.chain([("", &self.unnamed), (OVERFLOW, &self.overflow)])
    }

    /// Times a reply that came after its query's timeout. Without these, a backend would look the
    /// quicker the more of its replies were late.
    pub fn late_reply(&mut self, journey: &Journey, time: Time, facts: &Facts) {
        let backend = self.admit_backend(journey.backend(facts), journey, facts);
        let latency = self.backend_latency.entry((Leg::of(journey, facts), backend)).or_default();
        latency.add(&BACKEND_BUCKETS, time.since(journey.sent).as_secs_f64());
    }

    fn admit_backend(
        &mut self,
        backend: Option<Endpoint>,
        journey: &Journey,
        facts: &Facts,
    ) -> Capped<IpAddr> {
        let room = MAX_BACKENDS * if facts.is_cluster_dns(journey.asked.to.ip) { 2 } else { 1 };
        Capped::admit(backend.as_ref().map(|it| &it.ip), &mut self.backends, room, journey.sent)
    }

    pub fn events_lost(&mut self, stage: LossStage, count: u64) {
        self.lost[stage as usize] += count;
    }

    /// Removes the series of namespaces and backends that have gone away.
    pub fn expire(&mut self, now: Time, facts: &Facts) {
        let before = self.backends.len();
        if self.namespaces.values().any(|counts| counts.last_seen + KEEP < now) {
            let present: HashSet<_> = facts
                .pods
                .values()
                .filter_map(|pod| Some(&pod.identity.as_ref()?.namespace))
                .collect();
            self.namespaces.retain(|namespace, NamespaceCounts { last_seen: last, .. }| {
                *last = if present.contains(namespace) { now } else { *last };
                now <= *last + KEEP
            });
        }
        self.backends
            .retain(|&ip, last| now <= *last + KEEP || facts.cluster.backend(ip).is_some());
        if self.backends.len() < before {
            self.paths.retain(|(_, backend, ..), _| backend.is_in(&self.backends));
            self.backend_latency.retain(|(_, backend), _| backend.is_in(&self.backends));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::hub::Hub;
    use whydns_core::{
        facts::{PodId, PodIdentity},
        testing::rig::{Rig, ms},
    };

    #[test]
    fn series_are_capped_and_go_after_their_namespaces_and_backends() {
        let mut rig = Rig::default();
        let mut hub = Hub::default();
        hub.metrics = Some(Metrics::default());
        for n in 0..2000_u32 {
            let identity =
                PodIdentity { namespace: format!("job-{n}").into(), ..Default::default() };
            rig.engine.facts.pods.entry(PodId(1)).or_default().identity = Some(identity.into());
            let backend = format!("10.1.{}.{}:53", n / 256, n % 256);
            let sent = rig.ask_of(1, "172.20.0.10:53", &backend);
            rig.answer(&sent);
            rig.now += ms(50);
            rig.engine.advance(rig.now, &mut hub);
        }
        rig.engine.facts.pods.remove(&PodId(1));
        let mut metrics = hub.metrics.unwrap();
        // In each family, one of the series is the overflow's.
        let sizes = |it: &Metrics| {
            let queries = it.by_namespace().map(|(_, counts)| counts.queries.len()).sum();
            [queries, it.paths.len(), it.backend_latency.len()]
        };
        assert_eq!(sizes(&metrics), [129; 3]);
        metrics.expire(rig.now + KEEP, &rig.engine.facts);
        assert_eq!(sizes(&metrics), [1; 3]);
    }
}
