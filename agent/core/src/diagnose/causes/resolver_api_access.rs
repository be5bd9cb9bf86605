//! CoreDNS cannot read Services from the API server, so it fails the cluster's own names.
//!
//! Its log confirms it. Logs without such a line do not refute it, because they reach back only so far.

use crate::model::Stage;
use crate::{
    diagnose::{
        cluster_dns,
        weight::{Symptom, Weight},
    },
    model::LogEvent,
    observe::ErrorCode,
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let error = cluster_dns::error_of(symptom)?;
    if !error.is_in_cluster || error.reason != ErrorCode::Servfail {
        return None;
    }
    let _ = cluster_dns::read_logs(symptom.reader);
    let logged = cluster_dns::logged(symptom.reader, |it| {
        matches!(it, LogEvent::ApiUnreachable | LogEvent::ApiUnsynced)
    });
    Some(match logged {
        Some((pod, line)) => Weight::confirmed(
            Stage::Resolver,
            "the API server",
            format!("{pod} cannot read Services from the API server. Its log has: {}", line.quote),
            "The resolver cannot reach the API server, or lacks the rights: check its way to the kubernetes Service, and its ClusterRole",
        ),
        None => Weight::Possible("The resolver cannot read Services from the API server".into()),
    })
}
