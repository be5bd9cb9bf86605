//! Changes to the facts of the test node, for a scenario's `Given` steps.

use std::{sync::Arc, time::Duration};

use super::{
    build::endpoint,
    rig::{
        ALIAS, BACKEND, CACHE, LOCAL_BACKEND, OTHER_BACKEND, POD, RESOLVER_POD, SERVICE, client,
    },
};
use crate::{
    facts::{
        Backend, Contact, Counter, Facts, Inside, PodId, PodIdentity, ServiceView,
        environment::{Cni, NodeCache, ServiceProxy},
    },
    time::Time,
};

/// The DNS pods, each with its address and its node.
const DNS_PODS: [(&str, &str, &str); 3] = [
    (LOCAL_BACKEND, "coredns-a", "node-a"),
    (BACKEND, "coredns-b", "node-b"),
    (OTHER_BACKEND, "coredns-c", "node-c"),
];

/// The Kubernetes API is in contact. It names the DNS Service, its three pods, and this node's
/// other pods, which are `shop/api-0`, `shop/api-1` and so on.
pub fn kubernetes(facts: &mut Facts, now: Time) {
    facts.cluster.contact = Contact::Live;
    endpoints(facts, now, &DNS_PODS.map(|(address, ..)| address));
    for (id, pod) in &mut facts.pods {
        let is_resolver = id.0 == RESOLVER_POD;
        pod.identity = Some(Arc::new(PodIdentity {
            namespace: if is_resolver { "kube-system" } else { "shop" }.into(),
            name: if is_resolver { "coredns-a".into() } else { format!("api-{}", id.0).into() },
            workload: if is_resolver { "coredns" } else { "api" }.into(),
            addresses: vec![client(id.0, 0).ip],
            cluster_first: !is_resolver,
            ..PodIdentity::default()
        }));
    }
}

/// The DNS Service has only the DNS pods at these addresses from `now` on.
pub fn endpoints(facts: &mut Facts, now: Time, addresses: &[&str]) {
    let pods = DNS_PODS.into_iter().filter(|(address, ..)| addresses.contains(address));
    let backends = pods.map(|(address, pod, node)| {
        let backend = Backend {
            pod: Some(pod.into()),
            node: Some(node.into()),
            serving: true,
            terminating: false,
        };
        (endpoint(address).ip, backend)
    });
    let service = ServiceView {
        namespace: "kube-system".into(),
        name: "kube-dns".into(),
        addresses: vec![endpoint(SERVICE).ip],
        aliases: vec![endpoint(ALIAS).ip],
        ports: vec![53],
        backends: backends.collect(),
    };
    facts.cluster.set_service(now, Some(service));
}

/// The usual client's resolv.conf names only `nameserver`, and it has only IPv4 routes.
pub fn resolv_conf(facts: &mut Facts, nameserver: &str) {
    let nameservers = Some(vec![endpoint(nameserver).ip]);
    let inside = Inside { nameservers, routes_v4: true, ..Inside::default() };
    facts.pods.entry(POD).or_default().inside = Some(inside);
}

/// The usual client's resolv.conf is the one that the kubelet writes, with `more` search domains.
pub fn search_list(facts: &mut Facts, more: &str) {
    let search = "shop.svc.cluster.local svc.cluster.local cluster.local";
    whole_resolv_conf(
        facts,
        &format!("nameserver 172.20.0.10\nsearch {search} {more}\noptions ndots:5"),
    );
}

/// The usual client's resolv.conf has this text.
pub fn whole_resolv_conf(facts: &mut Facts, text: &str) {
    let mut inside = Inside { routes_v4: true, ..Inside::default() };
    inside.add_resolv_conf(text);
    facts.pods.entry(POD).or_default().inside = Some(inside);
}

/// The DNS pod on this node is known to be a resolver before it has answered anyone.
pub fn resolver_listens(facts: &mut Facts, _: Time) {
    facts.pods.entry(PodId(RESOLVER_POD)).or_default().answers = true;
}

/// kube-proxy is in IPVS mode, which makes the DNS Service's address one of the node's own.
pub fn ipvs(facts: &mut Facts, _: Time) {
    facts.node.environment.services = Some(ServiceProxy::Ipvs);
    facts.node.addresses.insert(endpoint(SERVICE).ip);
}

/// Cilium wires the node's pods and serves its Services.
pub fn cilium(facts: &mut Facts, _: Time) {
    facts.node.environment.cni = Some(Cni::Cilium);
    facts.node.environment.services = Some(ServiceProxy::Cni);
}

/// NodeLocal DNSCache listens on the node, and the usual client is given its address.
pub fn node_local_cache(facts: &mut Facts, _: Time) {
    facts.node.environment.cache = Some(NodeCache::NodeLocal);
    facts.node.addresses.insert(endpoint(CACHE).ip);
    kubelet_gives(facts, CACHE);
}

/// The usual client has the resolv.conf of a kubelet whose `clusterDNS` is `nameserver`. No flag
/// says what cluster DNS is.
pub fn kubelet_gives(facts: &mut Facts, nameserver: &str) {
    let search = "shop.svc.cluster.local svc.cluster.local cluster.local";
    whole_resolv_conf(facts, &format!("nameserver {}\nsearch {search}", endpoint(nameserver).ip));
    facts.settings.cluster_dns.clear();
    facts.learn_own_dns();
}

/// Every uplink has a carrier from `now` on, or none has.
pub fn carrier(facts: &mut Facts, now: Time, is_up: bool) {
    facts.uplinks.values_mut().for_each(|uplink| uplink.down.set(now, !is_up));
}

pub fn sysctl(facts: &mut Facts, name: &str, value: i64) {
    facts.node.sysctls.insert(name.into(), value);
}

/// One of the node's counters rises throughout the next second.
pub fn rising(facts: &mut Facts, now: Time, counter: Counter) {
    facts.node.rises.entry(counter).or_default().add(now, now + Duration::from_secs(1));
}
