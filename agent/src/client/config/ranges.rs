//! Finds that a blocked DNS pod's address is outside the range that other nodes route to its node.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, api::ListParams};
use whydns_core::diagnose::Kind;

use crate::{
    client::{
        fleet::merge::Merged,
        remote::{ApiServer, ask},
    },
    protocol::{answers::LossCause, kubernetes::is_on_host_network},
};

/// The most blocked paths that are looked into.
const MAX_PATHS: usize = 4;
/// How many pods are looked at to learn whether the CNI keeps to the nodes' ranges.
const WITNESSES: u32 = 200;

/// Gives each such blocked path among `findings` the range that its backend is outside of.
pub async fn explain_blocks(cluster: &ApiServer, findings: &mut [Merged]) -> Result<()> {
    let never_arrive = |it: &&mut Merged| {
        it.lead.record.kind == Kind::PathBlocked
            && it.corroboration.as_ref().is_none_or(|it| it.cause == LossCause::PathBlocked)
    };
    for merged in findings.iter_mut().filter(never_arrive).take(MAX_PATHS) {
        if let Some(backend) = &merged.lead.record.backend
            && let Some(node) = &backend.node
        {
            merged.missed_range = missed_range(cluster, node, backend.ip).await?;
        }
    }
    Ok(())
}

async fn missed_range(cluster: &ApiServer, name: &str, ip: IpAddr) -> Result<Option<IpNet>> {
    let nodes = Api::<Node>::all(cluster.client.clone());
    let node = ask("get nodes", nodes.get(name)).await?;
    let written = node.spec.iter().flat_map(|spec| spec.pod_cidrs.iter().flatten());
    let mut ranges = written.filter_map(|range| range.parse::<IpNet>().ok());
    let own_range = ranges.find(|range| range.addr().is_ipv4() == ip.is_ipv4());
    let Some(range) = own_range.filter(|range| !range.contains(&ip)) else { return Ok(None) };

    let on_that_node =
        ListParams::default().fields(&format!("spec.nodeName={name}")).limit(WITNESSES);
    let pods = Api::<Pod>::all(cluster.client.clone());
    let pods = ask("list pods in all namespaces", pods.list(&on_that_node)).await?;
    let addresses: Vec<_> = pods.iter().filter_map(own_address).collect();
    // Some CNIs choose addresses without regard to these ranges, so one neighbour must be in it.
    let is_obeyed = addresses.iter().any(|ip| range.contains(ip));
    Ok((is_obeyed && addresses.contains(&ip)).then_some(range))
}

/// The address of a pod that has a network of its own.
fn own_address(pod: &Pod) -> Option<IpAddr> {
    pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok().filter(|_| !is_on_host_network(pod))
}
