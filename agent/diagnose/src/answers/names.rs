//! What `names` says: who asks most and for what, added up over the nodes.

use std::{cmp::Reverse, collections::BTreeMap};

use whydns_core::history::{AskedName, AskingWorkload, NameCounts, WorkloadCounts};

use crate::{
    model::{NamesSummary, SilentNode},
    reader::Reader,
    survey::Survey,
};

/// The most names in an answer.
const MAX_NAMES: usize = 200;

pub fn add_up<'a>(named: &'a [String], reader: &Reader<'a>) -> NamesSummary {
    let nodes = Survey::default().named_or_all(reader, named);
    let mut summary = NamesSummary { nodes_total: nodes.len(), ..NamesSummary::default() };
    let mut names = BTreeMap::<_, NameCounts>::new();
    let mut workloads = BTreeMap::<_, WorkloadCounts>::new();
    let mut dependants = Vec::new();
    for node in nodes {
        let report = match reader.names(node) {
            Ok(answer) => &answer.report,
            Err(why) => {
                summary
                    .silent_nodes
                    .push(SilentNode { node: node.into(), reason: why.to_string() });
                continue;
            }
        };
        summary.nodes_reporting += 1;
        dependants.extend_from_slice(&report.dependants);
        summary.error = summary.error.saturating_add(report.error);
        summary.seconds = summary
            .seconds
            .max(report.now.duration_since(report.covers_from).unsigned_abs().as_secs());
        for it in &report.names {
            names.entry((it.name.clone(), it.namespace.clone())).or_default().add(&it.counts);
        }
        for it in &report.workloads {
            summary.total.add(&it.counts);
            workloads
                .entry((it.namespace.clone(), it.workload.clone()))
                .or_default()
                .add(&it.counts);
        }
    }

    dependants.sort_by_key(|it| {
        (it.name.clone(), it.namespace.clone(), it.workload.clone(), Reverse(it.time))
    });
    summary.dependants = reader.question.window.name.is_some().then_some(dependants);
    summary.names = names
        .into_iter()
        .map(|((name, namespace), counts)| AskedName { name, namespace, counts })
        .collect();
    summary.names.sort_by_key(|it| Reverse(it.counts.queries));
    summary.names.truncate(MAX_NAMES);
    summary.workloads = workloads
        .into_iter()
        .map(|((namespace, workload), counts)| AskingWorkload { namespace, workload, counts })
        .collect();
    summary.workloads.sort_by_key(|it| Reverse(it.counts.queries));
    summary
}
