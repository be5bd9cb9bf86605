//! The node's own resolver gives no answer.
//!
//! The lookup of the node's name that `check` makes confirms it. Any later answer from that resolver
//! refutes it, and the agent then stops reporting it.

use whydns_core::observe::{Leg, Observation, rules::Severity};

use crate::model::Stage;
use crate::{
    reader::Reader,
    signals::Circumstances,
    survey::Survey,
    weight::{Symptom, Weight, detected},
};

pub const CODE: &str = "node_resolver";

pub fn detect(survey: &Survey<'_>, reader: &Reader<'_>) -> Vec<Observation> {
    let mut observations = Vec::new();
    for view in &survey.whole_nodes {
        let Some(time) = view.report.state.as_ref().and_then(|state| state.resolver_silent_at)
        else {
            continue;
        };
        // If the agent has seen what became of that lookup, its own observation says more.
        let is_explained = view.report.observations.iter().any(|it| {
            it.is_open()
                && it.is_fault()
                && it.impact.leg == Some(Leg::Node)
                && !it.impact.hints.is_cluster_dns
        });
        if !is_explained {
            let mut observation = detected(CODE, Severity::Fault, Some(view), reader);
            observation.impact.since = time;
            observation.impact.leg = Some(Leg::Node);
            observations.push(observation);
        }
    }
    observations
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let node = symptom.impact.node();
    symptom.is_detected_by(CODE).then(|| {
        Weight::confirmed(
            Stage::Upstream,
            CODE,
            format!("The resolver of {node} itself gave no answer when `whydns check` looked up the node's name"),
            format!("Try each nameserver in /etc/resolv.conf with `dig` on {node}. In a VPC, check its DNS support and its DHCP options"),
        )
    })
}
