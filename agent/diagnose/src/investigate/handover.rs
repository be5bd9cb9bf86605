//! What somebody without privileges is told, and can tell the operator, about a fault that is not the pod's.

use whydns_core::phrases::quoted;

use crate::{
    case::{Site, Trouble},
    model::{Finding, Inquiry},
};

pub const STEP: &str =
    "It is not the pod's settings or the name, so it takes the cluster's operator";

/// What an investigation without privileges never sees.
pub const UNSEEN: [&str; 3] = [
    "the cluster's side: packets, firewalls, each DNS pod, the Corefile, the upstreams and cluster-wide policies",
    "the pod's own files and sidecars: the queries came from a new pod with its labels and DNS settings, and were searched for as glibc does",
    "the pod's past lookups, so only the name that you give is tried",
];

/// What is known of a trouble that lies beyond the pod.
pub fn fault_of_the_cluster(trouble: &Trouble<'_>) -> Option<String> {
    Some(match &trouble.site {
        Site::Path { is_sporadic: true, .. } => "Queries to cluster DNS are lost or delayed".into(),
        site if site.is_on_the_way() => "Cluster DNS does not answer this pod".into(),
        Site::Resolver { outcome, .. } => {
            format!("Cluster DNS gives {outcome} for {}", trouble.query)
        }
        _ => return None,
    })
}

/// The text for the operator, if `finding` is theirs.
pub fn text(finding: &Finding, inquiry: &Inquiry) -> Option<String> {
    let target = inquiry.pods.first().filter(|_| finding.next_step == STEP)?;
    let name = inquiry.name.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
    Some(format!(
        "At {} UTC on {}: {}. {}. A new pod with the same settings fails too. `whydns diagnose {}{name} --ephemeral` finds the cause.",
        finding.time.strftime("%F %T"),
        target.node.as_deref()?,
        finding.message,
        finding.evidence.first()?,
        quoted(&target.label())
    ))
}
