//! The node's conntrack table is full, so the kernel drops new flows.
//!
//! The table's size confirms it, and so does a drop while its counter rose.

use crate::model::Stage;
use crate::{
    diagnose::{
        reader::Reader,
        signals::conntrack_step,
        survey::Survey,
        weight::{Symptom, Weight, detected},
    },
    history::NodeState,
    observe::{DropSource, Observation, rules::Severity},
};

pub const CODE: &str = "conntrack_full";

/// The table's limit, if it has been reached.
pub fn flaw(state: &NodeState) -> Option<i64> {
    let (used, limit) = state.conntrack?;
    (limit > 0 && used >= limit).then_some(limit)
}

pub fn detect(survey: &Survey<'_>, reader: &Reader<'_>) -> Vec<Observation> {
    let views = survey
        .whole_nodes
        .iter()
        .filter(|view| view.report.state.as_ref().and_then(flaw).is_some());
    views.map(|view| detected(CODE, Severity::Fault, Some(view), reader)).collect()
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    if symptom.drop().is_some_and(|drop| drop.reason == DropSource::ConntrackFull) {
        return Some(Weight::confirmed(Stage::Node, CODE, "", symptom.usual_step));
    }
    if !symptom.is_detected_by(CODE) {
        return None;
    }
    let node = symptom.impact.node();
    let limit = flaw(symptom.node_state()?)?;
    let message = format!("The conntrack table on {node} is full, so the kernel drops new flows");
    Some(Weight::confirmed(Stage::Node, CODE, message, conntrack_step(Some(limit), node)))
}
