//! CoreDNS cannot read Services from the API server, so it fails the cluster's own names.
//!
//! Its log confirms it. Logs without such a line do not refute it, because they reach back only so far.

use crate::{
    diagnose::{
        case::{Case, Site, Trouble},
        cluster_dns,
        reader::Reader,
        weight::{Symptom, Weight},
    },
    model::{LogEvent, Stage},
    observe::ErrorCode,
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let error = cluster_dns::error_of(symptom)?;
    if !error.is_in_cluster || error.reason != ErrorCode::Servfail {
        return None;
    }
    Some(by_the_logs(symptom.reader))
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Resolver { route: Some(route), .. } = trouble.site else { return None };
    let handler = route.handler.as_ref().filter(|it| {
        it.keyword == "kubernetes" && !it.hides_the_namespace && route.rewrite.is_none()
    });
    handler.map(|_| by_the_logs(case.reader))
}

fn by_the_logs(reader: &Reader<'_>) -> Weight {
    let _ = cluster_dns::read_logs(reader);
    let logged = cluster_dns::logged(reader, |it| {
        matches!(it, LogEvent::ApiForbidden | LogEvent::ApiUnreachable | LogEvent::ApiUnsynced)
    });
    let Some((pod, line)) = logged else {
        return Weight::Possible("The resolver cannot read Services from the API server".into());
    };
    let (trouble, next_step) = match line.event {
        LogEvent::ApiForbidden => (
            "is refused by",
            "Give its ClusterRole `list` and `watch` on services, namespaces, pods and endpointslices",
        ),
        LogEvent::ApiUnreachable => (
            "cannot read Services from",
            "The resolver cannot reach the API server: check its way to the kubernetes Service",
        ),
        _ => (
            "cannot read Services from",
            "The resolver cannot reach the API server, or lacks the rights: check its way to the kubernetes Service, and its ClusterRole",
        ),
    };
    Weight::confirmed(
        Stage::Resolver,
        "the API server",
        format!("{pod} {trouble} the API server. Its log has: {}", line.quote),
        format!(
            "{next_step}. Do not restart the DNS pods before that is mended: they would lose the records that they still have"
        ),
    )
}
