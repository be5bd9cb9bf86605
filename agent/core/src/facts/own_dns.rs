//! Works out whether cluster DNS is something other than the DNS Service on this node.

use std::net::IpAddr;

use super::{Contact, Facts, PodFacts, cloud::Cloud};

/// The first nameserver of a pod whose resolv.conf the kubelet wrote for cluster DNS. When the kubelet
/// falls back on the node's file, the cluster's search domains are missing.
pub(super) fn given_by_the_kubelet(pod: &PodFacts) -> Option<IpAddr> {
    let file = pod.inside.as_ref()?.resolv_conf.as_ref()?;
    file.search.cluster_domain()?;
    let is_usual = pod.identity.as_ref().is_none_or(|it| it.uses_only_cluster_dns());
    if is_usual { file.nameservers.first().copied() } else { None }
}

impl Facts {
    /// Learns from the pods' resolv.conf files whether cluster DNS is something other than a Service:
    /// Cloud DNS on GKE, or a resolver on each node, as in EKS Auto Mode.
    pub fn learn_own_dns(&mut self) {
        let lacks_a_service =
            self.cluster.service.is_none() && self.cluster.contact == Contact::Live;
        let stands_in = |&ip: &IpAddr| {
            self.is_cloud_dns(ip) || (lacks_a_service && self.is_cluster_dns_on_the_node(ip))
        };
        let given = self.pods.values().filter_map(given_by_the_kubelet);
        self.node.own_dns = self.node.own_dns.into_iter().chain(given).find(stands_in);
    }

    /// Whether the node's pods are known to need the DNS Service's endpoints. GKE keeps the Service
    /// beside Cloud DNS, and clusters in EKS Auto Mode can have one that nothing uses.
    pub fn needs_dns_service(&self) -> bool {
        let mut addresses = self.cluster.service.iter().flat_map(|service| &service.addresses);
        let is_given =
            |ip: &IpAddr| self.pods.values().any(|pod| given_by_the_kubelet(pod) == Some(*ip));
        if self.node.environment.cloud == Some(Cloud::Google) {
            return addresses.any(is_given);
        }
        !self.cluster_dns().iter().any(|&ip| self.is_cluster_dns_on_the_node(ip))
    }

    /// Whether a process of the node itself answers at `ip` for pods.
    pub fn is_local_resolver(&self, ip: IpAddr) -> bool {
        !ip.is_loopback() && self.is_local(ip) && !self.is_served_by_ipvs(ip)
    }

    pub(super) fn is_cloud_dns(&self, ip: IpAddr) -> bool {
        self.node.environment.cloud == Some(Cloud::Google)
            && self.is_cloud_resolver(ip)
            && !self.is_local(ip)
    }

    /// Whether `ip` is served on the node, and not by a cache, which has a link-local address.
    pub(super) fn is_cluster_dns_on_the_node(&self, ip: IpAddr) -> bool {
        let is_link_local = matches!(ip, IpAddr::V4(ip) if ip.is_link_local());
        self.is_local_resolver(ip) && !is_link_local && self.node.environment.cache.is_none()
    }
}
