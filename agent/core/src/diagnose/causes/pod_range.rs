//! A DNS pod's address is outside the range that other nodes route to its node.
//!
//! That address confirms it, if other pods there are in the range. Queries that arrive refute it.

use crate::model::Stage;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    diagnose::weight::{Symptom, Weight},
    model::kubernetes::{ApiObject, ObjectFilter, Pod, Scope},
    observe::rules::Kind,
};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Node {
    spec: NodeSpec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<IpNet>,
}

impl ApiObject for Node {
    const RESOURCE: &str = "v1/nodes";
}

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
            "Recreate that pod. One that starts before the CNI is ready can get its address from another network in /etc/cni/net.d",
        )
    })
}
