//! The pod that serves DNS, Services or the network on a node is down.
//!
//! Its state confirms it, if the experiments have found the fault in that very part. A CNI's agent that is
//! down leaves running pods connected more often than not, so for a broken path it is only the likeliest cause.

use std::net::IpAddr;

use whydns_core::phrases::quoted;

use super::network_policy;
use crate::{
    case::{Case, Site, Trouble},
    model::{
        Stage,
        kubernetes::{ObjectFilter, Pod, Scope},
    },
    weight::Weight,
};

/// The values of the labels `k8s-app` and `app` that these pods have in their makers' manifests.
const CACHES: &str = "node-local-dns nodelocaldns";
const PROXIES: &str = "kube-proxy";
const CNI_AGENTS: &str = "cilium calico-node aws-node flannel kube-router weave-net antrea";

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let node = &case.place.node;
    let (stage, daemon) = match &trouble.site {
        Site::Cache(_) => (Stage::Proxy, find(case, node, CACHES)?),
        Site::Nameserver(IpAddr::V4(ip)) if ip.is_link_local() => {
            (Stage::Proxy, find(case, node, CACHES)?)
        }
        // Without a kube-proxy, the CNI's agent serves Services.
        Site::ServiceAddress(_) => {
            (Stage::Service, find(case, node, PROXIES).or_else(|| find(case, node, CNI_AGENTS))?)
        }
        // Cilium's DNS proxy is part of its agent.
        Site::Path { stage: Some(Stage::Node) | None, .. }
            if cni_agent_down(case, node).is_some()
                && let Some(policy) = network_policy::proxy_policy(case) =>
        {
            let daemon = find(case, node, CNI_AGENTS)?;
            let message = format!(
                "The {} sends the pod's queries through the DNS proxy of Cilium's agent, and {}",
                policy.name,
                state(&daemon)?
            );
            return Some(Weight::confirmed(
                Stage::Proxy,
                &daemon.metadata.name,
                message,
                read_its_log(&daemon),
            ));
        }
        Site::Path { backends, .. } => {
            let nodes = [node.as_str()].into_iter().chain(backends.first()?.node.as_deref());
            let daemon = nodes
                .filter_map(|node| find(case, node, CNI_AGENTS))
                .find(|pod| pod.trouble().is_some())?;
            return Some(Weight::likely(
                format!("The CNI's agent {}", state(&daemon)?),
                read_its_log(&daemon),
            ));
        }
        _ => return None,
    };
    Some(Weight::confirmed(stage, &daemon.metadata.name, state(&daemon)?, read_its_log(&daemon)))
}

/// The state of the CNI's agent on `node` in words, if it is down.
pub fn cni_agent_down(case: &Case<'_>, node: &str) -> Option<String> {
    state(&find(case, node, CNI_AGENTS)?)
}

/// The pod on `node` that has one of these names in its labels. One that is down comes first.
fn find(case: &Case<'_>, node: &str, names: &str) -> Option<Pod> {
    let pods = case.reader.list::<Pod>(Scope::Cluster, ObjectFilter::Node(node.into())).ok()?;
    let is_one = |pod: &Pod| {
        let mut labels =
            ["k8s-app", "app"].into_iter().filter_map(|key| pod.metadata.labels.get(key));
        labels.any(|label| names.split(' ').any(|name| name == label))
    };
    pods.into_iter().filter(is_one).max_by_key(|pod| pod.trouble().is_some())
}

fn state(pod: &Pod) -> Option<String> {
    Some(format!(
        "{}/{} on {} {}",
        pod.metadata.namespace,
        pod.metadata.name,
        pod.spec.node_name.as_ref()?,
        pod.trouble()?
    ))
}

fn read_its_log(pod: &Pod) -> String {
    format!(
        "Read `kubectl -n {} logs {}`",
        quoted(&pod.metadata.namespace),
        quoted(&pod.metadata.name)
    )
}
