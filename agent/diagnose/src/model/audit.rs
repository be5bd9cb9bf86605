//! What an agent reads of its node for `check`.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use whydns_core::facts::{
    Contact, Counter, Facts, PodFacts, cloud::Cloud, resolv_conf::ResolvConf,
};

use super::cluster::DnsServiceState;

/// Each uplink's driver counters, as `ethtool -S` gives them.
pub type UplinkCounters = BTreeMap<Arc<str>, BTreeMap<String, u64>>;

/// The settings that can be a fault are not here, but in the node's report.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct NodeAudit {
    pub node: Option<Arc<str>>,
    pub contact: Contact,
    /// What is wrong, while contact with the API server is lost.
    pub error: String,
    pub cluster_dns: Vec<IpAddr>,
    pub dns_service: Option<DnsServiceState>,
    /// How many pods the node has.
    pub pods: usize,
    /// How many of those have had their resolv.conf read.
    pub pods_read: usize,
    /// The node's own nameservers, each with the cloud whose resolver it is.
    pub nameservers: Vec<(IpAddr, Option<Cloud>)>,
    pub hostname: String,
    pub hostname_lookup: HostnameLookup,
    /// The uplinks whose reverse-path filter is strict, on a node that has several.
    pub strict_uplinks: Vec<Arc<str>>,
    /// The sysctl that passes bridged traffic to netfilter and whether it is on, if a pod is on a bridge.
    pub bridge_filter: Option<(String, bool)>,
    /// How many packets conntrack has dropped for lack of room, and how many in insert races.
    pub conntrack_drops: Option<(u64, u64)>,
    /// The values of EC2's allowance counters, unless the node is in another cloud.
    pub allowances: Option<Vec<(Arc<str>, Counter, u64)>>,
    pub uplink_counters: UplinkCounters,
    /// What some library reads otherwise than it was meant, with the pods that have it. `None` is the node.
    pub quirks: Vec<ResolvConfQuirk>,
    /// The resolver pods whose own nameserver leads back to them.
    pub self_forwarders: Vec<(String, IpAddr)>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ResolvConfQuirk {
    pub message: String,
    pub is_in_the_nodes: bool,
    pub pods: Vec<String>,
}

/// How the lookup of the node's own name went.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HostnameLookup {
    Resolved(Vec<IpAddr>),
    NotFound,
    #[default]
    NoAnswer,
}

impl NodeAudit {
    /// The part of an audit that the facts give. `own_file` is the node's resolv.conf.
    pub fn of(facts: &Facts, own_file: &ResolvConf, has_bridged_pods: bool) -> Self {
        let pods = || facts.pods.values().filter(|pod| pod.gone.is_none());
        let nameservers = facts.node.nameservers.iter();
        Self {
            node: facts.node.name.clone(),
            contact: facts.cluster.contact,
            error: facts.cluster.trouble.clone(),
            cluster_dns: facts.cluster_dns().into(),
            dns_service: facts.cluster.service.as_ref().map(Into::into),
            pods: pods().count(),
            pods_read: pods()
                .filter(|pod| pod.inside.as_ref().is_some_and(|it| it.nameservers.is_some()))
                .count(),
            nameservers: nameservers.map(|&ip| (ip, facts.cloud_of_resolver(ip))).collect(),
            strict_uplinks: strict_uplinks(facts),
            bridge_filter: has_bridged_pods.then(|| bridge_filter(facts)),
            quirks: quirks(facts, own_file),
            self_forwarders: pods()
                .filter_map(|pod| Some((pod.label(), own_address(pod, facts)?)))
                .collect(),
            ..Self::default()
        }
    }
}

fn strict_uplinks(facts: &Facts) -> Vec<Arc<str>> {
    if facts.uplinks.len() < 2 {
        return Vec::new();
    }
    let value = |interface: &str| {
        facts.node.sysctls.get(&format!("net.ipv4.conf.{}.rp_filter", interface.replace('.', "/")))
    };
    // The kernel uses the larger of an interface's own value and the one for all interfaces.
    let names = facts.uplinks.values().map(|uplink| uplink.name.clone());
    let mut strict: Vec<_> =
        names.filter(|name| value(name).max(value("all")) == Some(&1)).collect();
    strict.sort();
    strict
}

fn bridge_filter(facts: &Facts) -> (String, bool) {
    let is_v6_only =
        !facts.cluster_dns().is_empty() && facts.cluster_dns().iter().all(IpAddr::is_ipv6);
    let name = if is_v6_only {
        "net.bridge.bridge-nf-call-ip6tables"
    } else {
        "net.bridge.bridge-nf-call-iptables"
    };
    (name.into(), facts.node.sysctls.get(name) == Some(&1))
}

fn quirks(facts: &Facts, own_file: &ResolvConf) -> Vec<ResolvConfQuirk> {
    let mut owners = BTreeMap::<String, (bool, Vec<String>)>::new();
    for quirk in &own_file.quirks {
        owners.entry(quirk.to_string()).or_default().0 = true;
    }
    for pod in facts.pods.values().filter(|pod| pod.gone.is_none()) {
        for remark in pod.inside.iter().flat_map(|inside| facts.remarks_on_resolv_conf(inside)) {
            owners.entry(remark).or_default().1.push(pod.label());
        }
    }
    let mut quirks = Vec::new();
    for (message, (is_in_the_nodes, mut pods)) in owners {
        pods.sort();
        quirks.push(ResolvConfQuirk { message, is_in_the_nodes, pods });
    }
    quirks
}

/// The nameserver of a resolver pod that is that resolver itself, if it has one.
fn own_address(pod: &PodFacts, facts: &Facts) -> Option<IpAddr> {
    if !facts.is_resolver(pod) {
        return None;
    }
    let addresses = pod.identity.iter().flat_map(|identity| &identity.addresses);
    let is_backend = addresses.copied().any(|ip| facts.cluster.known_backend(ip).is_some());
    let file = pod.inside.as_ref()?.resolv_conf.as_ref()?;
    file.nameservers
        .iter()
        .copied()
        .find(|&ip| ip.is_loopback() || (is_backend && facts.is_cluster_dns(ip)))
}
