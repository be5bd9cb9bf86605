//! Gathers the answer of `paths`: the failures of each node group towards each DNS backend.

use std::collections::BTreeMap;

use anyhow::Result;
use whydns_core::{
    facts::BackendRef,
    history::{PathCount, ReportRequest},
    versions::Word,
};

use super::{Fleet, NodeGroups, prometheus::PrometheusServer, status};
use crate::protocol::{
    answers::{MatrixCell, PathMatrix, ServiceCheck},
    probe::ServerRole,
};

/// The group of the nodes that have none.
const UNGROUPED: &str = "(ungrouped)";

/// Takes the counts from `prometheus` if that is given, and otherwise from the agents.
pub async fn gather(
    fleet: &impl Fleet,
    request: ReportRequest,
    prometheus: Option<&PrometheusServer>,
) -> Result<PathMatrix> {
    let (status, counts) = status::gather_with_counts(fleet, request, prometheus).await?;
    let counts = counts.into_iter().map(|(node, count)| (node, None, count));
    let mut paths = cells(fleet.nodes(), counts);
    // If the DNS pods were not found, the absence of one proves nothing.
    let are_listed =
        !status.dns_pods.is_empty() && matches!(status.dns_service, ServiceCheck::Checked { .. });
    for cell in paths.iter_mut().filter(|_| are_listed) {
        let pod = cell.count.backend.as_ref().and_then(|backend| backend.pod.as_deref());
        cell.is_removed =
            pod.is_some_and(|name| status.dns_pods.iter().all(|pod| pod.name != name));
    }
    Ok(PathMatrix { status, paths })
}

/// Adds up the nodes' counts for each group. Each comes with its node, and perhaps its server's role.
pub(super) fn cells(
    groups: &NodeGroups,
    counts: impl Iterator<Item = (String, Option<Word<ServerRole>>, PathCount)>,
) -> Vec<MatrixCell> {
    let mut sums = BTreeMap::new();
    for (node, role, count) in counts {
        let group = groups.get(&node).cloned().flatten().unwrap_or(UNGROUPED.into());
        let backend = count.backend.as_ref().map(BackendRef::endpoint);
        let add = |sum: &mut PathCount| {
            sum.queries += count.queries;
            sum.failed += count.failed;
            sum.latencies.merge(&count.latencies);
        };
        let key = (backend, count.transport.clone(), role, group);
        sums.entry(key).and_modify(add).or_insert_with(|| count.clone());
    }
    let cells = sums
        .into_iter()
        .map(|((.., role, group), count)| MatrixCell { role, ..MatrixCell::new(group, count) });
    cells.collect()
}
