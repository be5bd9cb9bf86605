//! The node's conntrack table is full, so the kernel drops new flows.
//!
//! The table's size confirms it, and so does a drop while its counter rose.

use whydns_core::{
    history::NodeState,
    observe::{DropSource, Observation},
};

use crate::{
    model::Stage,
    reader::Reader,
    signals::Circumstances,
    signals::conntrack_step,
    survey::Survey,
    weight::{Symptom, Weight, detected_on_nodes},
};

pub const CODE: &str = "conntrack_full";

/// The table's limit, if it has been reached.
pub fn flaw(state: &NodeState) -> Option<i64> {
    let (used, limit) = state.conntrack?;
    (limit > 0 && used >= limit).then_some(limit)
}

pub fn detect(survey: &Survey<'_>, reader: &Reader<'_>) -> Vec<Observation> {
    detected_on_nodes(CODE, survey, reader, |state| flaw(state).is_some())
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
