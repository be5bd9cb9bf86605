//! Counts the queries that an answer rests on, from the agents' reports or from Prometheus.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use serde::de::DeserializeOwned;
use whydns_core::{
    diagnose::Verdict,
    facts::BackendRef,
    history::{Latencies, PathCount, ReportRequest},
    versions::Word,
};

use super::{
    prometheus::{self, PrometheusSeries, PrometheusServer},
    survey::Survey,
};
use crate::protocol::answers::{DnsPod, Percentiles, TrafficSeen};

/// Each node's name with its counts, one for each of its paths.
pub type NodeCounts = Vec<(String, PathCount)>;

pub fn from_agents(survey: &Survey) -> NodeCounts {
    let mut counts = Vec::new();
    for (node, reported) in &survey.reports {
        counts.extend(reported.report.paths.iter().map(|count| (node.clone(), count.clone())));
    }
    counts
}

/// These counts have no latencies, because the metrics' buckets are too wide for percentiles.
pub async fn from_prometheus(
    server: &PrometheusServer,
    request: &ReportRequest,
    dns_pods: &[DnsPod],
) -> Result<NodeCounts> {
    let all_series = prometheus::path_counts(server, request).await?;
    Ok(all_series.iter().filter_map(|series| read(series, dns_pods)).collect())
}

/// The totals of `counts`, which cover the time `span`.
pub fn summarise(counts: &NodeCounts, span: Duration) -> TrafficSeen {
    let in_use = || counts.iter().filter(|(_, count)| count.queries > 0);
    let mut latencies = Latencies::default();
    counts.iter().for_each(|(_, count)| latencies.merge(&count.latencies));
    TrafficSeen {
        queries: in_use().map(|(_, count)| count.queries).sum(),
        failed: in_use().map(|(_, count)| count.failed).sum(),
        nodes: in_use().map(|(node, _)| node).collect::<BTreeSet<_>>().len(),
        seconds: span.as_secs_f64().round() as u64,
        percentiles: Percentiles::of(&latencies),
    }
}

/// Reads a node's name and one of its counts from a series. Metrics have only a backend's address,
/// so its names come from the DNS pods, and its port is taken to be 53.
fn read(series: &PrometheusSeries, dns_pods: &[DnsPod]) -> Option<(String, PathCount)> {
    let backend = series.label("backend").and_then(|address| {
        let pod = dns_pods.iter().find(|pod| pod.ip.as_deref() == Some(address));
        Some(BackendRef {
            ip: address.parse().ok()?,
            port: 53,
            pod: pod.map(|pod| pod.name.as_str().into()),
            node: pod.and_then(|pod| pod.node.as_deref()).map(Into::into),
        })
    });
    let verdict: Word<Verdict> = word(series, "verdict")?;
    let queries = series.count();
    let count = PathCount {
        backend,
        transport: word(series, "transport")?,
        queries,
        failed: if verdict.is_failure() { queries } else { 0 },
        latencies: Latencies::default(),
    };
    Some((series.label("node")?.into(), count))
}

fn word<T: DeserializeOwned>(series: &PrometheusSeries, label: &str) -> Option<Word<T>> {
    serde_json::from_value(series.label(label)?.into()).ok()
}
