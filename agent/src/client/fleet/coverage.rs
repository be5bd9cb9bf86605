//! Works out how much of the cluster, and of the time that was asked for, a survey covers.

use std::{collections::BTreeMap, time::Duration};

use serde_json::json;
use whydns_core::{history::NodeReport, versions::ExtraFields};

use super::survey::Survey;
use crate::protocol::answers::{Coverage, SharedBlindSpot};

pub fn of(survey: &Survey, nodes_total: usize, since: Duration) -> Coverage {
    let mut blind_spots = BTreeMap::new();
    let mut history_from = None;
    let mut unknown_fields = BTreeMap::new();
    for (node, reported) in &survey.reports {
        let report = &reported.report;
        for spot in &report.blind_spots {
            let first = || SharedBlindSpot { spot: spot.clone(), nodes: Vec::new() };
            blind_spots.entry(&spot.code).or_insert_with(first).nodes.push(node.clone());
        }
        let covered = report.now.duration_since(report.covers_from).unsigned_abs();
        if covered + Duration::from_secs(1) < since {
            history_from = history_from.max(Some(report.covers_from));
        }
        let unknown = unmergeable(report);
        if !unknown.is_empty() {
            unknown_fields.insert(node.clone(), unknown);
        }
    }
    Coverage {
        nodes_total,
        nodes_reporting: nodes_total.saturating_sub(survey.silent.len()),
        silent_nodes: survey.silent.clone(),
        blind_spots: blind_spots.into_values().collect(),
        history_from,
        unknown_fields,
    }
}

/// What a newer agent has added to its report in places where the nodes' figures are added up.
/// This version cannot know how to add those, so it passes them on for each node.
fn unmergeable(report: &NodeReport) -> ExtraFields {
    let mut fields = report.extra.clone();
    if report.paths.iter().any(|path| !path.extra.is_empty()) {
        fields.0.insert("paths".into(), json!(report.paths));
    }
    fields
}
