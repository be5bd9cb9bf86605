//! Describes a pod's own DNS settings: its policy, and the resolv.conf that came of it.

use k8s_openapi::api::core::v1::Pod;
use whydns_core::{history::ResolvConfReport, phrases::listed};

use crate::protocol::{
    audit::{Grade, Item},
    kubernetes::is_on_host_network,
};

pub fn policy_of(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.dns_policy.as_deref()).unwrap_or("ClusterFirst")
}

/// Why the pod is given its node's resolver in place of cluster DNS, and the policy that mends that.
pub fn why_not_cluster_dns(pod: &Pod) -> Option<(&'static str, &'static str)> {
    match (policy_of(pod), is_on_host_network(pod)) {
        ("ClusterFirst", true) => Some(("has hostNetwork", "ClusterFirstWithHostNet")),
        ("Default", true) => Some(("has dnsPolicy Default", "ClusterFirstWithHostNet")),
        ("Default", false) => Some(("has dnsPolicy Default", "ClusterFirst")),
        _ => None,
    }
}

pub fn describe(pod: &Pod, resolv_conf: Option<&ResolvConfReport>) -> Vec<Item> {
    let mut policy = policy_of(pod).to_owned();
    if pod.spec.as_ref().is_some_and(|spec| spec.dns_config.is_some()) {
        policy += ", with a dnsConfig";
    }
    let mut items = vec![match why_not_cluster_dns(pod) {
        Some((reason, _)) => Item::new(
            "dns_policy",
            Grade::Note,
            format!(
                "{policy}. The pod {reason}, so it asks the node's resolver and finds no Service"
            ),
        ),
        None => Item::new("dns_policy", Grade::Ok, policy),
    }];
    if is_on_host_network(pod) {
        let message = "its queries cannot be told from those of the node and of the node's other \
                       hostNetwork pods, so all of those are shown";
        items.push(Item::new("host_network", Grade::Note, message));
    }
    if let Some(file) = resolv_conf {
        let parts = [
            ("nameserver", listed(&file.nameservers)),
            ("search", file.search.join(" ")),
            ("options", file.options.join(" ")),
        ];
        let parts = parts.iter().filter(|(_, values)| !values.is_empty());
        let parts: Vec<_> = parts.map(|(keyword, values)| format!("{keyword} {values}")).collect();
        items.extend(
            (!parts.is_empty()).then(|| Item::new("resolv_conf", Grade::Ok, parts.join("; "))),
        );
        items.extend(file.quirks.iter().map(|quirk| Item::new("resolv_conf", Grade::Note, quirk)));
    }
    items
}
