//! Tests that span several modules. None needs root or a network: the agents in them run on the
//! core's virtual clock, and are asked in this process.

mod agreement;
mod answers;
pub mod api_server;
mod busy_node;
mod causes;
mod completeness;
mod day;
mod faults;
mod fleet;
mod incidents;
mod layers;
mod memory;
mod merging;
mod objects;
mod real_parts;
mod recording;
mod reference;
mod review;
mod risks;
mod risks_at_the_peak;
mod risks_in_files;
mod saving;
mod traces;
mod versions;

use whydns_diagnose::model::Diagnosis;

use crate::render::{answer::Layout, paint::Paint};

const PLAIN: Paint = Paint::PLAIN;

fn text(layout: Layout, diagnosis: &Diagnosis) -> String {
    let mut out = Vec::new();
    layout.text(&mut out, PLAIN, diagnosis).unwrap();
    String::from_utf8(out).unwrap()
}

fn json_of(layout: Layout, diagnosis: &Diagnosis) -> serde_json::Value {
    serde_json::from_str(&layout.json(diagnosis).unwrap()).unwrap()
}
