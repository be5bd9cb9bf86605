//! The kubelet gives its pods another nameserver than cluster DNS.
//!
//! A pod that asks for the usual settings confirms it, if its resolv.conf is still as the kubelet wrote it.

use whydns_core::phrases::listed;

use crate::{
    case::{Case, Site, Trouble},
    model::Stage,
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Nameserver(ip) = trouble.site else { return None };
    let pod = case.pod.as_ref()?;
    if !pod.dns_policy().starts_with("ClusterFirst")
        || pod.why_not_cluster_dns().is_some()
        || pod.spec.dns_config.iter().flat_map(|it| &it.nameservers).any(|it| it.parse() == Ok(ip))
    {
        return None;
    }
    let node = &case.place.node;
    let message = format!(
        "The kubelet on {node} gave this pod the nameserver {ip}, but cluster DNS is {}",
        listed(&case.settings.cluster_dns)
    );
    match case.settings.is_edited {
        Some(true) => None,
        Some(false) => Some(Weight::confirmed(
            Stage::Pod,
            node,
            message,
            format!(
                "Correct `clusterDNS` in the kubelet's configuration on {node}, and recreate its pods"
            ),
        )),
        None => Some(Weight::Possible(message)),
    }
}
