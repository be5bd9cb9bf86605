//! Gathers the answer of `names`: who asks most and for what, added up over the nodes.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::Result;
use whydns_core::history::{
    AskedName, AskingWorkload, NameCounts, NamesReport, ReportRequest, WorkloadCounts,
};

use super::{Fleet, survey::ask_history};
use crate::protocol::{api, review::NamesSummary};

/// The most names in an answer.
const MAX_NAMES: usize = 200;

pub async fn gather(
    fleet: &impl Fleet,
    nodes: Vec<String>,
    request: &ReportRequest,
) -> Result<NamesSummary> {
    let nodes_total = nodes.len();
    let (answers, silent_nodes) =
        ask_history::<NamesReport>(fleet, nodes, api::NAMES, request).await?;
    let nodes_reporting = answers.len();
    let mut names = BTreeMap::<_, NameCounts>::new();
    let mut workloads = BTreeMap::<_, WorkloadCounts>::new();
    let mut total = WorkloadCounts::default();
    let mut error = 0_u64;
    let mut seconds = 0;
    for report in answers.into_iter().map(|timed| timed.answer.report) {
        error = error.saturating_add(report.error);
        seconds =
            report.now.duration_since(report.covers_from).unsigned_abs().as_secs().max(seconds);
        for it in report.names {
            names.entry((it.name, it.namespace)).or_default().add(&it.counts);
        }
        for it in report.workloads {
            total.add(&it.counts);
            workloads.entry((it.namespace, it.workload)).or_default().add(&it.counts);
        }
    }
    let names =
        names.into_iter().map(|((name, namespace), counts)| AskedName { name, namespace, counts });
    let mut names: Vec<_> = names.collect();
    names.sort_by_key(|it| Reverse(it.counts.queries));
    names.truncate(MAX_NAMES);
    let workloads = workloads.into_iter().map(|((namespace, workload), counts)| AskingWorkload {
        namespace,
        workload,
        counts,
    });
    let mut workloads: Vec<_> = workloads.collect();
    workloads.sort_by_key(|it| Reverse(it.counts.queries));
    Ok(NamesSummary {
        nodes_total,
        nodes_reporting,
        silent_nodes,
        seconds,
        total,
        names,
        error,
        workloads,
    })
}
