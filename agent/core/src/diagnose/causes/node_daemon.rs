//! The pod that serves DNS, Services or the network on this node is down.
//!
//! Its state confirms it, if the experiments have found the fault in that very part. A CNI's agent that is
//! down leaves running pods connected more often than not, so that is only a candidate.

use crate::{
    diagnose::{
        case::{Case, Site, Trouble},
        weight::Weight,
    },
    model::{
        Stage,
        kubernetes::{ObjectFilter, Pod, Scope},
    },
    phrases::quoted,
};

/// The values of the labels `k8s-app` and `app` that these pods have in their makers' manifests.
const CACHES: &str = "node-local-dns nodelocaldns";
const PROXIES: &str = "kube-proxy";
const CNI_AGENTS: &str = "cilium calico-node aws-node flannel kube-router weave-net antrea";

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let culprits = match trouble.site {
        Site::Cache(_) | Site::Nameserver(_) => CACHES,
        Site::ServiceAddress(_) => PROXIES,
        Site::Path { .. } => "",
        _ => return None,
    };
    if let Site::Nameserver(ip) = trouble.site
        && !matches!(ip, std::net::IpAddr::V4(ip) if ip.is_link_local())
    {
        return None;
    }
    let node = &case.place.node;
    let pods = case.reader.list::<Pod>(Scope::Cluster, ObjectFilter::Node(node.clone())).ok()?;
    let down = |names: &str| {
        pods.iter().find_map(|pod| {
            let mut labels =
                ["k8s-app", "app"].into_iter().filter_map(|key| pod.metadata.labels.get(key));
            let trouble = pod
                .trouble()
                .filter(|_| labels.any(|label| names.split(' ').any(|name| name == label)))?;
            Some((
                pod,
                format!("{}/{} on {node} {trouble}", pod.metadata.namespace, pod.metadata.name),
            ))
        })
    };
    let Some((pod, state)) = down(culprits) else {
        return down(CNI_AGENTS)
            .map(|(_, state)| Weight::Possible(format!("The CNI's agent: {state}")));
    };
    let stage = if culprits == CACHES { Stage::Proxy } else { Stage::Service };
    Some(Weight::confirmed(
        stage,
        &pod.metadata.name,
        state,
        format!(
            "Read `kubectl -n {} logs {}`",
            quoted(&pod.metadata.namespace),
            quoted(&pod.metadata.name)
        ),
    ))
}
