//! A `template` in the Corefile answers NXDOMAIN to AAAA, and musl then drops the name's IPv4 address too.
//!
//! Such a template confirms it for lookups that met a denial beside an address.

use whydns_core::observe::{
    lookups::Miss,
    rules::{Signal, lookup_failed::LookupFailed},
};

use crate::model::Stage;
use crate::{
    cluster_dns,
    reader::Reader,
    weight::{Symptom, Weight},
};

pub const CODE: &str = "aaaa_template";

pub fn flaw(reader: &Reader<'_>) -> Option<String> {
    let template = cluster_dns::corefile(reader).ok()??.of_plugin("template").find(|template| {
        template.arguments.iter().any(|it| it == "aaaa")
            && template.options.iter().any(|it| it.is("rcode") && it.arguments == ["nxdomain"])
    })?;
    Some(format!(
        "The template on line {} of the Corefile answers NXDOMAIN to AAAA, and musl then drops the name's IPv4 address too",
        template.line
    ))
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let Signal::LookupFailed(LookupFailed { miss: Miss::MixedDenial, .. }) = symptom.signal()
    else {
        return None;
    };
    if !symptom.is_current() || !symptom.impact.hints.is_cluster_dns {
        return None;
    }
    let next_step =
        format!("Make it `rcode NOERROR`: {}", cluster_dns::edit_command(symptom.reader));
    Some(Weight::confirmed(Stage::Resolver, CODE, flaw(symptom.reader)?, next_step))
}
