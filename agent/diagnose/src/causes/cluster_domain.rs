//! The kubelet and the Corefile disagree about the cluster's domain.
//!
//! A Corefile that serves other domains than the one in the pods' search list confirms it.

use whydns_core::{
    observe::{
        lookups::{Miss, WrongDomain},
        rules::{Signal, lookup_failed::LookupFailed},
    },
    phrases::listed,
};

use crate::{
    case::{Case, Query, Site, Trouble},
    cluster_dns,
    model::{Place, Stage},
    reader::Reader,
    weight::{Symptom, Weight},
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

/// Whoever is alone in the disagreement is blamed: the Corefile if it has no pod on its side.
pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Resolver { backend, route: Some(route), .. } = trouble.site else { return None };
    let given = case.cluster_domain();
    let (position, served) =
        route.cluster_domains.first().filter(|_| case.is_in_cluster(&trouble.query))?;
    if route.cluster_domains.iter().any(|(_, domain)| *domain == given) {
        return None;
    }
    let under_theirs =
        Query::new(&format!("kubernetes.default.svc.{served}"), case.control().qtype);
    let works = case.ask("the domain that the Corefile serves", backend.endpoint(), &under_theirs);
    let elsewhere = case.trials.settings(&Place::node(backend.node.as_deref()?), "")?;
    if !works?.has_data() {
        return None;
    }
    let node = &case.place.node;
    let edit = cluster_dns::edit_command(case.reader);
    Some(
        if elsewhere.cluster_domains.contains(served)
            || case.settings.cluster_domains.contains(served)
        {
            Weight::confirmed(
                Stage::SearchList,
                &given,
                format!("This pod searches {given}, but the Corefile and other pods have {served}"),
                format!(
                    "Set the kubelet's `clusterDomain` on {node} to {served}, and recreate this pod"
                ),
            )
        } else {
            Weight::confirmed(
                Stage::Resolver,
                &given,
                format!(
                    "`kubernetes` on {position} serves the cluster as {served}, but pods search {given}"
                ),
                format!(
                    "Change it to {given} with {edit}, unless {served} is new and the kubelets are yet to follow"
                ),
            )
        },
    )
}
