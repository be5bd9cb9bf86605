//! Gathers the answer of `paths`: the failures of each node group towards each DNS backend.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use hyper::Uri;
use whydns_core::{facts::BackendRef, history::PathCount, versions::ExtraFields};

use super::{Fleet, status};
use crate::protocol::answers::{MatrixCell, PathMatrix, Percentiles};

/// The group of the nodes that have none.
const UNGROUPED: &str = "(ungrouped)";

/// Takes the counts from `prometheus` if that is given, and otherwise from the agents.
pub async fn gather(
    fleet: &impl Fleet,
    since: Duration,
    prometheus: Option<&Uri>,
) -> Result<PathMatrix> {
    let (status, counts) = status::gather_with_counts(fleet, since, prometheus).await?;
    let mut sums = BTreeMap::new();
    for (node, count) in counts {
        let group = fleet.nodes().get(&node).cloned().flatten().unwrap_or(UNGROUPED.into());
        let backend = count.backend.as_ref().map(BackendRef::endpoint);
        let add = |sum: &mut PathCount| {
            sum.queries += count.queries;
            sum.failed += count.failed;
            sum.latencies.merge(&count.latencies);
        };
        // Fields that this version does not know cannot be added up. The coverage has them.
        let first = || PathCount { extra: ExtraFields::default(), ..count.clone() };
        sums.entry((backend, count.transport.clone(), group)).and_modify(add).or_insert_with(first);
    }
    let cells = sums.into_iter().map(|((.., group), mut count)| {
        let latencies = std::mem::take(&mut count.latencies);
        MatrixCell { group, count, percentiles: Percentiles::of(&latencies), latencies }
    });
    Ok(PathMatrix { status, paths: cells.collect() })
}
