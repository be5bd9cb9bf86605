//! The node does not forward packets, so its pods' queries go nowhere. The sysctl confirms and refutes it.

use whydns_core::{
    history::NodeState,
    observe::{
        Observation,
        rules::{
            Signal,
            dropped_on_node::{DroppedOnNode, RoutingSetting},
        },
    },
    phrases::quoted,
};

use crate::{
    model::Stage,
    reader::Reader,
    signals::Circumstances,
    survey::Survey,
    weight::{Symptom, Weight, detected_on_nodes},
};

pub const CODE: &str = "forwarding_off";

/// The sysctl that cuts off the node's pods, if one does.
pub fn flaw(state: &NodeState) -> Option<&str> {
    if state.has_pods { state.forwarding_off.as_deref() } else { None }
}

pub fn detect(survey: &Survey<'_>, reader: &Reader<'_>) -> Vec<Observation> {
    detected_on_nodes(CODE, survey, reader, |state| flaw(state).is_some())
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let node = symptom.impact.node();
    let sysctl = match symptom.signal() {
        Signal::DroppedOnNode(DroppedOnNode {
            routing: Some(RoutingSetting::ForwardingOff(sysctl)),
            ..
        }) => sysctl,
        _ if symptom.is_detected_by(CODE) => flaw(symptom.node_state()?)?,
        _ => return None,
    };
    Some(Weight::confirmed(
        Stage::Node,
        sysctl,
        format!("{sysctl} is 0 on {node}, so it forwards none of its pods' queries"),
        format!(
            "On {node}: `sysctl -w {}=1`, and find what turned it off in /etc/sysctl.d",
            quoted(sysctl)
        ),
    ))
}
