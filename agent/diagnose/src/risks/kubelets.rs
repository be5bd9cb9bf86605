//! Whether the kubelets give their pods the nameserver and the domain that cluster DNS has.

use std::{collections::BTreeMap, net::IpAddr};

use whydns_core::phrases::listed;

use super::{Audit, objects::Service};
use crate::model::{KubeletDns, Level, Reading};

/// The most kubelets that are asked.
const MAX_NODES: usize = 32;

impl Audit<'_> {
    /// Each setting that a kubelet has, with the nodes that have it.
    pub(super) fn kubelets(&self) -> Reading<BTreeMap<&KubeletDns, Vec<String>>> {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for node in self.typical_nodes(MAX_NODES)? {
            if let Ok(settings) = self.reader.kubelet(&node.metadata.name) {
                nodes.entry(settings).or_default().push(node.metadata.name);
            }
        }
        Ok(nodes)
    }
}

fn domain_of(kubelet: &KubeletDns) -> String {
    kubelet.domain.trim_end_matches('.').to_lowercase()
}

pub fn settings(audit: &mut Audit<'_>) -> Reading<()> {
    let services = audit.all::<Service>().unwrap_or_default();
    let domain = audit.reviews().unwrap_or_default().first().and_then(|it| it.domain.clone());
    let (kubelets, service) = (audit.kubelets(), audit.reader.dns_service());
    let (kubelets, service) = (kubelets?, service?);
    // A node's cache has a link-local address, or a Service of its own.
    let could_be_a_cache = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) if ip.is_link_local() => true,
        _ => services.iter().any(|it| it.spec.cluster_ip == Some(ip.to_string())),
    };
    let some_use_the_service =
        kubelets.keys().any(|it| it.nameservers.iter().any(|ip| service.addresses.contains(ip)));
    let mut flaws = Vec::new();
    for (settings, nodes) in &kubelets {
        let nodes = listed(nodes);
        let first = settings.nameservers.first();
        if first.is_none_or(|ip| !service.addresses.contains(ip) && !could_be_a_cache(ip)) {
            let (given, right) = (
                first.map_or("no nameserver".into(), |ip| format!("the nameserver {ip}")),
                listed(&service.addresses),
            );
            flaws.push((
                if some_use_the_service || first.is_none() { Level::High } else { Level::Medium },
                format!("The kubelet on {nodes} gives its pods {given}, but cluster DNS is {right}. Unless a cache answers there, no Service resolves for them"),
                format!("Set `clusterDNS: [{right}]` in the kubelet's configuration, and recreate its pods"),
            ));
        }
        let own = domain_of(settings);
        if let Some(domain) = domain.as_ref().filter(|it| **it != own) {
            let is_odd_one_out = kubelets.keys().any(|it| domain_of(it) == *domain);
            flaws.push((
                if is_odd_one_out { Level::High } else { Level::Medium },
                format!("The kubelet on {nodes} has the cluster domain \"{own}\", and the Corefile has {domain} first. Unless it serves both, short names do not resolve there"),
                format!("Set `clusterDomain: {domain}` in the kubelet's configuration, and recreate its pods"),
            ));
        }
    }
    for (level, message, fix) in flaws {
        audit.add("kubelet_dns", level, message, fix);
    }
    Ok(())
}
