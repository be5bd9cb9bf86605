//! The Corefile gives CoreDNS no upstream, so it fails every outside name.
//!
//! A Corefile that whydns understands in full, and that has no `forward .`, confirms it. An upstream in the
//! Corefile refutes it, and so does a query that was seen going to one.

use whydns_core::{observe::rules::error_answer::ErrorSource, phrases::listed};

use crate::model::Stage;
use crate::{
    cluster_dns,
    reader::Reader,
    weight::{Symptom, Weight},
};

pub const CODE: &str = "no_upstream";

/// The plugins besides `forward` that can answer for any name.
const OTHER_SOURCES: [&str; 2] = ["grpc", "erratic"];

pub fn flaw(reader: &Reader<'_>) -> Option<String> {
    let file = cluster_dns::corefile(reader).ok()??;
    let has_other_source =
        OTHER_SOURCES.iter().any(|plugin| file.of_plugin(plugin).next().is_some());
    (file.upstreams().is_none()
        && file.flaw.is_none()
        && file.first_opaque().is_none()
        && !has_other_source)
        .then(|| {
            "The Corefile has no `forward .` for the root, so no outside name is resolved".into()
        })
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let error = cluster_dns::error_of(symptom)?;
    let asked_an_upstream = !matches!(error.source, None | Some(ErrorSource::ClusterZone));
    if !symptom.impact.hints.is_outside || asked_an_upstream {
        return None;
    }
    let reader = symptom.reader;
    if let Some(flaw) = flaw(reader) {
        let next_step = format!(
            "Add `forward . /etc/resolv.conf` to the block for `.`: {}",
            cluster_dns::edit_command(reader)
        );
        return Some(Weight::confirmed(Stage::Resolver, CODE, flaw, next_step));
    }
    let (_, upstreams) = cluster_dns::corefile(reader).ok()??.upstreams()?;
    Some(Weight::RuledOut(format!("The Corefile has an upstream: {}", listed(upstreams))))
}
