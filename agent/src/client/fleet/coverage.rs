//! Works out how much of the cluster, and of the time that was asked for, a survey covers.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use whydns_core::{
    diagnose::FindingRecord,
    history::{NodeReport, ReportRequest},
    versions::ExtraFields,
};

use super::survey::Survey;
use crate::protocol::answers::{Coverage, NodeGap, SharedBlindSpot, SharedEnvironment, SilentNode};

/// `supported` is the number of nodes that could have reported.
pub fn of(
    survey: &Survey,
    supported: usize,
    unsupported: &[SilentNode],
    request: &ReportRequest,
) -> Coverage {
    let mut blind_spots = BTreeMap::new();
    let mut environments = BTreeMap::<_, Vec<_>>::new();
    let mut history_from = None;
    let mut history_gaps = Vec::new();
    let mut history_notes = Vec::new();
    let mut unknown_fields = BTreeMap::new();
    for (node, reported) in &survey.reports {
        let report = &reported.report;
        for spot in &report.blind_spots {
            let first = || SharedBlindSpot { spot: spot.clone(), nodes: Vec::new() };
            blind_spots.entry(&spot.code).or_insert_with(first).nodes.push(node.clone());
        }
        if let Some(environment) = &report.environment {
            environments.entry(environment.clone()).or_default().push(node.clone());
        }
        let covered = report.now.duration_since(report.covers_from).unsigned_abs();
        if covered + Duration::from_secs(1) < request.since {
            history_from = history_from.max(Some(report.covers_from));
        }
        history_gaps.extend(report.gaps.iter().map(|&span| NodeGap { node: node.clone(), span }));
        history_notes.extend(
            report
                .history_notes
                .iter()
                .map(|note| SilentNode { node: node.clone(), reason: note.clone() }),
        );
        let unknown = unmergeable(report);
        if !unknown.is_empty() {
            unknown_fields.insert(node.clone(), unknown);
        }
    }
    Coverage {
        nodes_total: supported + unsupported.len(),
        nodes_reporting: supported.saturating_sub(survey.silent.len()),
        silent_nodes: survey.silent.clone(),
        unsupported_nodes: unsupported.to_vec(),
        blind_spots: blind_spots.into_values().collect(),
        environments: environments
            .into_iter()
            .map(|(environment, nodes)| SharedEnvironment { environment, nodes })
            .collect(),
        history_from,
        until: request.until.map(|ago| Timestamp::now().checked_sub(ago).unwrap_or_default()),
        history_gaps,
        history_notes,
        unknown_fields,
    }
}

/// What a newer agent has added to its report. This version cannot know how to merge that with
/// other nodes' reports, so it passes it on for each node, with the objects that it was added to.
fn unmergeable(report: &NodeReport) -> ExtraFields {
    let mut fields = report.extra.clone();
    let records = report.findings.iter().map(|finding| &finding.record);
    let has_extra = |record: &&FindingRecord| {
        let of_backend = record.backend.iter().map(|backend| &backend.extra);
        let of_clients = record.affected.iter().map(|client| &client.extra);
        of_backend.chain(of_clients).chain([&record.extra]).any(|extra| !extra.is_empty())
    };
    keep(&mut fields, "findings", records.filter(has_extra));
    keep(
        &mut fields,
        "blind_spots",
        report.blind_spots.iter().filter(|spot| !spot.extra.is_empty()),
    );
    keep(&mut fields, "paths", report.paths.iter().filter(|path| !path.extra.is_empty()));
    fields
}

/// Adds `objects` to `fields` as a list, unless there are none.
fn keep(fields: &mut ExtraFields, name: &str, objects: impl Iterator<Item = impl Serialize>) {
    let list: Vec<_> = objects.collect();
    if !list.is_empty() {
        fields.0.insert(name.into(), json!(list));
    }
}
