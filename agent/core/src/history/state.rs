//! The settings of a node that break DNS whether or not anyone asks. Every report has them, so that
//! `status` and `check` judge the same facts.

use std::{collections::BTreeMap, net::IpAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    facts::{Facts, PodId},
    observe::{
        ClientId, Impact, Observation, Update,
        rules::{Severity, wrong_nameserver::misconfigured},
        wrongly_given,
    },
    time::Time,
};

/// The node's settings at the time of a report.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct NodeState {
    pub has_pods: bool,
    /// The sysctl that turns forwarding off for an address family of cluster DNS, if one does.
    pub forwarding_off: Option<String>,
    /// How many entries the conntrack table has, and how many it may have.
    pub conntrack: Option<(i64, i64)>,
    /// When the node's own resolver failed to answer `check`, unless it has answered anything since.
    pub resolver_silent_at: Option<Timestamp>,
}

impl NodeState {
    pub fn of(facts: &Facts) -> Self {
        let sysctl = |name: &str| facts.node.sysctls.get(name).copied();
        let cluster_dns = facts.cluster_dns();
        let forwarding = [
            (
                "net.ipv4.ip_forward",
                cluster_dns.is_empty() || cluster_dns.iter().any(IpAddr::is_ipv4),
            ),
            ("net.ipv6.conf.all.forwarding", cluster_dns.iter().any(IpAddr::is_ipv6)),
        ];
        let off =
            forwarding.into_iter().find(|&(name, is_used)| is_used && sysctl(name) == Some(0));
        Self {
            has_pods: !facts.pods.is_empty(),
            forwarding_off: off.map(|(name, _)| name.into()),
            conntrack: sysctl("net.netfilter.nf_conntrack_count")
                .zip(sysctl("net.netfilter.nf_conntrack_max")),
            resolver_silent_at: None,
        }
    }
}

/// An observation for each wrong nameserver in a pod's resolv.conf, with the pods that have it.
pub fn wrong_nameservers(now: Time, facts: &Facts) -> Vec<Update> {
    let mut wrong = BTreeMap::<_, Vec<PodId>>::new();
    for (&id, pod) in &facts.pods {
        if pod.gone.is_some() || facts.is_resolver(pod) || facts.cluster_dns().is_empty() {
            continue;
        }
        for &nameserver in pod.inside.iter().flat_map(|inside| inside.nameservers.iter().flatten())
        {
            if let Some(reason) = wrongly_given(nameserver, pod, facts) {
                wrong.entry((nameserver, reason)).or_default().push(id);
            }
        }
    }
    let mut updates = Vec::new();
    for ((nameserver, reason), pods) in wrong {
        let (signal, impact) = misconfigured(nameserver, reason, &pods, now, facts);
        // The ID must not depend on the time, so that two reports of one node agree in it.
        let timeless = Impact { since: Timestamp::UNIX_EPOCH, ..impact.clone() };
        let named =
            Observation::open(Timestamp::UNIX_EPOCH, signal.into(), Severity::Fault, timeless);
        let observation = Observation { time: impact.since, impact, ..named };
        updates.push(Update {
            observation,
            client_ids: pods.into_iter().map(ClientId::Pod).collect(),
        });
    }
    updates
}
