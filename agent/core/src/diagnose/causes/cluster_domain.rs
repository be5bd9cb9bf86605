//! The kubelet and the Corefile disagree about the cluster's domain.
//!
//! A Corefile that serves other domains than the one in the pods' search list confirms it.

use crate::model::Stage;
use crate::{
    diagnose::{
        cluster_dns,
        reader::Reader,
        weight::{Symptom, Weight},
    },
    observe::{
        lookups::{Miss, WrongDomain},
        rules::{Signal, lookup_failed::LookupFailed},
    },
    phrases::listed,
};

pub const CODE: &str = "cluster_domain";

/// The disagreement in words, for pods whose search list has the cluster domain `given`.
pub fn flaw(given: &str, reader: &Reader<'_>) -> Option<String> {
    let served = cluster_dns::corefile(reader).ok()??.cluster_domains();
    (!served.is_empty() && !served.contains(&given)).then(|| {
        format!("The Corefile serves the cluster as {}, but pods search {given}", listed(&served))
    })
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let Signal::LookupFailed(LookupFailed {
        miss: Miss::WrongClusterDomain(WrongDomain::InTheSearchList { given }),
        ..
    }) = symptom.signal()
    else {
        return None;
    };
    if !symptom.is_current() {
        return None;
    }
    Some(Weight::confirmed(
        Stage::SearchList,
        given,
        flaw(given, symptom.reader)?,
        symptom.usual_step,
    ))
}
