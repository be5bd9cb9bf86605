//! The Prometheus metrics. Capture keeps plain counts, and a scrape encodes a copy of them.

use std::{collections::BTreeMap, fmt, net::IpAddr, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};

use crate::{
    diagnose::{Asker, Judged, Leg, Reason, Verdict},
    engine::Engine,
    facts::Facts,
    time::Time,
    wire::{dns::Rcode, packet::Transport},
};

const MAX_NAMESPACES: usize = 128;
/// Backends of cluster DNS, and as many others.
const MAX_BACKENDS: usize = 64;
const OVERFLOW: &str = "_other";
/// How long series outlive their namespace's last pod or their backend's last query.
const KEEP: Duration = Duration::from_secs(600);
const BUCKETS: [f64; 13] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 2.5, 5.0];

/// Where events were lost.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum LossStage {
    /// The ring buffer was full.
    Ring,
    /// A table of queries, connections or fragments was full.
    Table,
    /// A hook was removed or displaced; one for each time.
    Hook,
}

/// A label's value, of which there is a limited number.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
enum Capped<T> {
    Absent,
    Value(T),
    Overflow,
}

impl<T: Clone + Eq + std::hash::Hash + fmt::Display> Capped<T> {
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

#[derive(Clone, Debug, Default)]
struct Latency {
    counts: [u64; BUCKETS.len() + 1],
    sum: f64,
}

type QueryLabels = (Leg, Capped<Arc<str>>, Verdict, Option<Reason>);

#[derive(Clone, Debug, Default)]
pub struct Metrics {
    queries: HashMap<QueryLabels, u64>,
    replies: HashMap<(Leg, &'static str, &'static str), u64>,
    latency: BTreeMap<Leg, Latency>,
    paths: HashMap<(Leg, Capped<IpAddr>, Transport, Verdict), u64>,
    lost: [u64; 3],
    namespaces: HashMap<Arc<str>, Time>,
    backends: HashMap<IpAddr, Time>,
}

impl Metrics {
    pub fn query(&mut self, judged: &Judged<'_>, facts: &Facts) {
        let Judged { journey, leg, backend, outcome } = *judged;
        let identity =
            Asker::of(journey).pod().and_then(|pod| facts.pods.get(&pod)?.identity.as_ref());
        let namespace = Capped::admit(
            identity.map(|it| &it.namespace),
            &mut self.namespaces,
            MAX_NAMESPACES,
            journey.sent,
        );
        *self.queries.entry((leg, namespace, outcome.verdict, outcome.reason)).or_default() += 1;

        let room =
            MAX_BACKENDS * if facts.cluster_dns().contains(&journey.asked.to.ip) { 2 } else { 1 };
        let backend = Capped::admit(
            backend.as_ref().map(|it| &it.ip),
            &mut self.backends,
            room,
            journey.sent,
        );
        *self.paths.entry((leg, backend, journey.transport, outcome.verdict)).or_default() += 1;

        if let Some(reply) = &journey.reply {
            let qtype = journey.question.as_ref().and_then(|question| question.qtype.known());
            let rcode = reply.status.rcode.and_then(Rcode::known);
            *self
                .replies
                .entry((leg, qtype.unwrap_or(OVERFLOW), rcode.unwrap_or(OVERFLOW)))
                .or_default() += 1;
            let seconds = reply.last_seen.since(journey.sent).as_secs_f64();
            let latency = self.latency.entry(leg).or_default();
            latency.counts[BUCKETS.partition_point(|&bound| bound < seconds)] += 1;
            latency.sum += seconds;
        }
    }

    pub fn events_lost(&mut self, stage: LossStage, count: u64) {
        self.lost[stage as usize] += count;
    }

    /// Removes the series of namespaces and backends that have gone away.
    pub fn expire(&mut self, now: Time, facts: &Facts) {
        let before = self.namespaces.len() + self.backends.len();
        if self.namespaces.values().any(|&last| last + KEEP < now) {
            let present: HashSet<_> = facts
                .pods
                .values()
                .filter_map(|pod| Some(&pod.identity.as_ref()?.namespace))
                .collect();
            self.namespaces.retain(|namespace, last| {
                *last = if present.contains(namespace) { now } else { *last };
                now <= *last + KEEP
            });
        }
        self.backends
            .retain(|&ip, last| now <= *last + KEEP || facts.cluster.backend(ip).is_some());
        if self.namespaces.len() + self.backends.len() < before {
            self.queries.retain(|(_, namespace, ..), _| namespace.is_in(&self.namespaces));
            self.paths.retain(|(_, backend, ..), _| backend.is_in(&self.backends));
        }
    }
}

/// Everything that one scrape reports.
#[derive(Debug)]
pub struct Scrape {
    counts: Metrics,
    findings: BTreeMap<(String, String), u64>,
    interfaces: Vec<(&'static str, &'static str, u64)>,
    node: [String; 2],
}

impl Scrape {
    /// `interfaces` has each role, state and count.
    pub fn new(
        counts: Metrics,
        engine: &Engine,
        interfaces: Vec<(&'static str, &'static str, u64)>,
    ) -> Self {
        let mut findings = BTreeMap::new();
        for finding in engine
            .findings
            .open()
            .map(|update| &update.finding)
            .chain(engine.findings.blind_findings())
        {
            *findings
                .entry((finding.kind.to_string(), finding.reason.clone().unwrap_or_default()))
                .or_default() += 1;
        }
        let node = &engine.facts.node;
        let node = [
            node.name.as_deref().unwrap_or_default().to_owned(),
            node.group.clone().unwrap_or_default(),
        ];
        Self { counts, findings, interfaces, node }
    }

    /// The OpenMetrics text.
    pub fn encode(self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("whydns"), String::new());
        registry.register_collector(Box::new(self));
        text::encode(&mut text, &registry).map(|()| text).unwrap_or_default()
    }
}

fn family<const N: usize>(
    encoder: &mut DescriptorEncoder<'_>,
    (name, help, kind): (&str, &str, MetricType),
    labels: [&str; N],
    series: impl Iterator<Item = ([String; N], u64)>,
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    for (values, count) in series.collect::<BTreeMap<_, _>>() {
        // Real values have none of these, and the encoder would write them as they are.
        let values = values
            .map(|value| value.replace(|c: char| c == '"' || c == '\\' || c.is_control(), "_"));
        let labels: Vec<_> = labels.into_iter().zip(values).collect();
        match kind {
            MetricType::Counter => {
                ConstCounter::new(count).encode(family.encode_family(&labels)?)?
            }
            _ => ConstGauge::new(count.cast_signed()).encode(family.encode_family(&labels)?)?,
        }
    }
    Ok(())
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        use MetricType::{Counter, Gauge, Histogram};
        let (counts, encoder) = (&self.counts, &mut encoder);
        family(
            encoder,
            ("queries", "DNS queries, by how they ended.", Counter),
            ["leg", "namespace", "verdict", "reason"],
            counts.queries.iter().map(|((leg, namespace, verdict, reason), &count)| {
                let reason = reason.map(|reason| reason.to_string()).unwrap_or_default();
                ([leg.to_string(), namespace.label(), verdict.to_string(), reason], count)
            }),
        )?;
        family(
            encoder,
            ("replies", "DNS replies, by type asked and reply code.", Counter),
            ["leg", "qtype", "rcode"],
            counts.replies.iter().map(|(&(leg, qtype, rcode), &count)| {
                ([leg.into(), qtype, rcode].map(String::from), count)
            }),
        )?;
        family(
            encoder,
            ("path_queries", "DNS queries, by the backend that they went to.", Counter),
            ["leg", "backend", "transport", "verdict"],
            counts.paths.iter().map(|((leg, backend, transport, verdict), &count)| {
                (
                    [leg.to_string(), backend.label(), transport.to_string(), verdict.to_string()],
                    count,
                )
            }),
        )?;
        let mut durations = encoder.encode_descriptor(
            "query_duration_seconds",
            "Time from a query to its reply.",
            None,
            Histogram,
        )?;
        for (&leg, Latency { counts, sum }) in &counts.latency {
            let buckets: Vec<_> = BUCKETS.into_iter().chain([f64::INFINITY]).zip(*counts).collect();
            let labels = [("leg", <&str>::from(leg))];
            durations.encode_family(&labels)?.encode_histogram::<NoLabelSet>(
                *sum,
                counts.iter().sum(),
                &buckets,
                None,
            )?;
        }
        family(
            encoder,
            ("findings", "Findings that are open now.", Gauge),
            ["kind", "reason"],
            self.findings
                .iter()
                .map(|((kind, reason), &count)| ([kind.clone(), reason.clone()], count)),
        )?;
        let stages = [LossStage::Ring, LossStage::Table, LossStage::Hook];
        family(
            encoder,
            ("events_lost", "Events that whydns could not take in.", Counter),
            ["stage"],
            stages
                .into_iter()
                .map(|stage| ([<&str>::from(stage).to_owned()], counts.lost[stage as usize])),
        )?;
        family(
            encoder,
            ("interfaces", "Interfaces that whydns watches.", Gauge),
            ["role", "state"],
            self.interfaces
                .iter()
                .map(|&(role, state, count)| ([role, state].map(String::from), count)),
        )?;
        family(
            encoder,
            ("node_info", "This node and its group.", Gauge),
            ["node", "group"],
            [(self.node.clone(), 1)].into_iter(),
        )?;
        family(
            encoder,
            ("build_info", "The agent's version.", Gauge),
            ["version"],
            [([crate::VERSION.to_owned()], 1)].into_iter(),
        )
    }
}
