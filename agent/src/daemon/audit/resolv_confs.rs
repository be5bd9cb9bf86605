//! Audits the whole of each resolv.conf: what some library would choke on, and whether a DNS pod
//! would forward to itself.

use std::collections::BTreeMap;

use whydns_core::{
    facts::{Facts, PodFacts, resolv_conf::ResolvConf},
    phrases::listed,
};

use crate::protocol::audit::{Grade, Item};

/// The most different remarks that are listed.
const MAX_REMARKS: usize = 8;

/// One item for each remark, with all the pods that it is about. `nodes` is the node's own file.
pub fn audit(facts: &Facts, nodes: &ResolvConf) -> Vec<Item> {
    let mut remarks = BTreeMap::<_, Vec<_>>::new();
    for quirk in &nodes.quirks {
        remarks.entry(quirk.to_string()).or_default().push("the node".to_owned());
    }
    for pod in facts.pods.values().filter(|pod| pod.gone.is_none()) {
        let Some(inside) = &pod.inside else { continue };
        let Some(file) = &inside.resolv_conf else { continue };
        let quirks = facts.remarks_on_resolv_conf(inside).into_iter();
        for remark in quirks.chain(own_address(pod, file, facts)) {
            remarks.entry(remark).or_default().push(pod.label());
        }
    }
    if remarks.is_empty() {
        let message = "glibc, musl, Go and BIND's tools read each file that was found alike";
        return vec![Item::new("resolv_conf", Grade::Ok, message)];
    }
    let item = |(remark, mut owners): (String, Vec<String>)| {
        owners.sort();
        Item::new("resolv_conf", Grade::Note, format!("in {}, {remark}", listed(owners)))
    };
    remarks.into_iter().take(MAX_REMARKS).map(item).collect()
}

/// The remark for a resolver whose own nameserver leads back to it. Only the Corefile can tell whether
/// it uses that file, although nearly all do.
fn own_address(pod: &PodFacts, file: &ResolvConf, facts: &Facts) -> Option<String> {
    let is_backend = pod.identity.as_ref().is_some_and(|identity| {
        identity.addresses.iter().any(|&ip| facts.cluster.known_backend(ip).is_some())
    });
    let leads_back =
        |ip: &&std::net::IpAddr| ip.is_loopback() || (is_backend && facts.is_cluster_dns(**ip));
    let ip = file.nameservers.iter().find(leads_back).filter(|_| facts.is_resolver(pod))?;
    Some(format!(
        "the nameserver {ip} is that resolver itself, so it loops if it forwards to \
         /etc/resolv.conf. Give it dnsPolicy Default, and the kubelet a resolvConf that names no \
         loopback address"
    ))
}
