//! Gathers the answer of `paths`: the failures of each node group towards each DNS backend.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use hyper::Uri;
use serde::de::DeserializeOwned;
use whydns_core::{
    diagnose::Verdict,
    facts::BackendRef,
    history::PathCount,
    versions::{ExtraFields, Word},
};

use super::{
    Fleet,
    prometheus::{self, PrometheusSeries},
    status,
};
use crate::protocol::answers::{DnsPod, MatrixCell, PathMatrix};

/// The group of the nodes that have none.
const UNGROUPED: &str = "(ungrouped)";

/// Takes the counts from `prometheus` if that is given, and otherwise from the agents.
pub async fn gather(
    fleet: &impl Fleet,
    since: Duration,
    prometheus: Option<&Uri>,
) -> Result<PathMatrix> {
    let (status, survey) = status::gather_with_survey(fleet, since, prometheus).await?;
    let mut counts = Vec::new();
    if let Some(url) = prometheus {
        let all_series = prometheus::path_counts(url, since).await?;
        counts.extend(all_series.iter().filter_map(|series| read(series, &status.dns_pods)));
    } else {
        for (node, reported) in survey.reports {
            counts.extend(reported.report.paths.into_iter().map(|count| (node.clone(), count)));
        }
    }

    let mut cells = BTreeMap::new();
    for (node, count) in counts {
        let group = fleet.nodes().get(&node).cloned().flatten().unwrap_or(UNGROUPED.into());
        let backend = count.backend.as_ref().map(BackendRef::endpoint);
        let key = (backend, count.transport.clone(), group.clone());
        // Fields that this version does not know cannot be added up. The coverage has them.
        let nothing = PathCount { queries: 0, failed: 0, extra: ExtraFields::default(), ..count };
        let sum = &mut cells.entry(key).or_insert(MatrixCell { group, count: nothing }).count;
        sum.queries += count.queries;
        sum.failed += count.failed;
    }
    Ok(PathMatrix { status, paths: cells.into_values().collect() })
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
            extra: ExtraFields::default(),
        })
    });
    let verdict: Word<Verdict> = word(series, "verdict")?;
    let queries = series.count();
    let count = PathCount {
        backend,
        transport: word(series, "transport")?,
        queries,
        failed: if verdict.is_failure() { queries } else { 0 },
        extra: ExtraFields::default(),
    };
    Some((series.label("node")?.into(), count))
}

fn word<T: DeserializeOwned>(series: &PrometheusSeries, label: &str) -> Option<Word<T>> {
    serde_json::from_value(series.label(label)?.into()).ok()
}
