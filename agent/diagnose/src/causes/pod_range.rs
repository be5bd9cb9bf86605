//! A DNS pod's address is outside the range that other nodes route to its node.
//!
//! That address confirms it, if other pods there are in the range. Queries that arrive refute it.

use ipnet::IpNet;
use whydns_core::observe::rules::Kind;

use crate::{
    case::{Case, Site, Trouble},
    model::{
        LossCause, Stage,
        kubernetes::{Node, ObjectFilter, Pod, Scope},
    },
    weight::{Symptom, Weight},
};

const RECREATE: &str = "Recreate that pod. One that starts before the CNI is ready can get its address from another network in /etc/cni/net.d";

/// The networks that container runtimes use where no CNI is set up.
const RUNTIMES_OWN: [(&str, &str); 4] = [
    ("172.17.0.0/16", "Docker"),
    ("10.88.0.0/16", "containerd or Podman"),
    ("10.85.0.0/16", "CRI-O"),
    ("10.22.0.0/16", "the CNI plugins' example"),
];

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    if symptom.signal().kind() != Kind::PathBlocked
        || !symptom.is_current()
        || symptom.loss.is_some_and(|loss| loss.arrived())
    {
        return None;
    }
    let backend = symptom.impact.backend.as_ref()?;
    let name = backend.node.as_deref()?;
    let node: Node = symptom.reader.get(Scope::Cluster, name).ok()??;
    let range = node
        .spec
        .pod_cidrs
        .into_iter()
        .find(|range| range.addr().is_ipv4() == backend.ip.is_ipv4())?;
    if range.contains(&backend.ip) {
        return None;
    }
    let pods: Vec<Pod> =
        symptom.reader.list(Scope::Cluster, ObjectFilter::Node(name.into())).ok()?;
    let addresses: Vec<_> =
        pods.iter().filter(|pod| !pod.spec.host_network).flat_map(Pod::addresses).collect();
    // Some CNIs choose addresses without regard to these ranges, so one neighbour must be in it.
    (addresses.iter().any(|ip| range.contains(ip)) && addresses.contains(&backend.ip)).then(|| {
        Weight::confirmed(
            Stage::Network,
            backend.ip.to_string(),
            format!("That pod's address is outside the range {range}, which other pods on its node are in, so other nodes have no route to it"),
            RECREATE,
        )
    })
}

/// Without ranges on the nodes, an address from a runtime's own network shows the same.
pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Path { backends, .. } = &trouble.site else { return None };
    let (backend, pod) = (backends.first()?, case.pod.as_ref()?);
    if trouble.loss() != Some(LossCause::PathBlocked) || pod.spec.host_network {
        return None;
    }
    let mut ranges = RUNTIMES_OWN
        .into_iter()
        .filter_map(|(range, runtime)| Some((range.parse::<IpNet>().ok()?, runtime)));
    let (range, runtime) = ranges.find(|(range, _)| {
        range.contains(&backend.ip) && !pod.addresses().iter().any(|ip| range.contains(ip))
    })?;
    let message = format!(
        "The DNS pod {backend} has an address in {range}, the default network of {runtime}. That is outside the pod network, so other nodes have no route to it"
    );
    Some(Weight::confirmed(Stage::Network, backend.ip.to_string(), message, RECREATE))
}
