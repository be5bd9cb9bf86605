//! Works out how much of the cluster, and of the time that was asked for, a survey covers.

use std::collections::BTreeMap;

use whydns_core::history::ReportRequest;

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
    for (node, reported) in &survey.reports {
        let report = &reported.report;
        for spot in &report.blind_spots {
            let first = || SharedBlindSpot { spot: spot.clone(), nodes: Vec::new() };
            blind_spots.entry(&spot.code).or_insert_with(first).nodes.push(node.clone());
        }
        environments.entry(report.environment.clone()).or_default().push(node.clone());
        if !request.clone().shifted(reported.clock_ahead).is_covered_from(report.covers_from) {
            history_from = history_from.max(Some(report.covers_from));
        }
        history_gaps.extend(report.gaps.iter().map(|&span| NodeGap { node: node.clone(), span }));
        history_notes.extend(
            report
                .history_notes
                .iter()
                .map(|note| SilentNode { node: node.clone(), reason: note.clone() }),
        );
    }
    let complete_until = survey.reports.values().map(|it| it.complete_until).min();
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
        complete_until,
        gave_up_waiting: request.wait && complete_until.is_some_and(|time| time < request.end()),
        until: request.until,
        history_gaps,
        history_notes,
    }
}
