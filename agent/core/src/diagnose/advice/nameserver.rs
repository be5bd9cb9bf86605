//! Advice on pods that were given the wrong nameserver.

use std::net::{IpAddr, Ipv4Addr};

use super::{Advice, Brief, MAX_AFFECTED};
use crate::{
    correlate::Origin,
    diagnose::{Finding, Kind, Reason},
    facts::{Facts, PodId},
    phrases::listed,
    record::{ClientRef, Confidence},
    time::Time,
};

impl Brief<'_> {
    /// Whether the pods may have chosen this nameserver, for all that whydns can see.
    pub(super) fn may_be_chosen(&self) -> bool {
        let clients = self.case.clients.values().map(|(client, _)| client);
        self.case.example.origin == Origin::File
            || may_be_default_policy(self.cause.reason, clients)
    }

    pub(super) fn wrong_nameserver(&self) -> Advice {
        let verb =
            if self.cause.reason == Some(Reason::WrongFamily) { "tried to ask" } else { "asked" };
        let opening = format!("{} {verb} {}", self.who(), self.server());
        advise(
            &opening,
            self.case.example.nameserver.ip,
            self.cause.reason,
            self.may_be_chosen(),
            self.facts,
        )
    }
}

/// The finding for `pods` whose resolv.conf names `nameserver`, before they have asked it.
pub fn misconfigured(
    nameserver: IpAddr,
    reason: Reason,
    pods: &[PodId],
    now: Time,
    facts: &Facts,
) -> Finding {
    let client = |&pod: &PodId| {
        let address =
            facts.pods.get(&pod).and_then(|pod| pod.identity.as_ref()?.addresses.first().copied());
        ClientRef::new(address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), Some(pod), facts)
    };
    let mut clients: Vec<_> = pods.iter().map(client).collect();
    clients.sort();
    let doubt = may_be_default_policy(Some(reason), clients.iter());
    let opening = format!("The resolv.conf of {} names {nameserver}", listed(&clients));
    let (message, next_step) = advise(&opening, nameserver, Some(reason), doubt, facts);
    clients.truncate(MAX_AFFECTED);
    let finding = Finding {
        confidence: if doubt { Confidence::Suspected } else { Confidence::Observed },
        node: facts.node.name.clone(),
        nameserver: Some(nameserver),
        clients: pods.len(),
        affected: clients,
        ..Finding::bare(
            facts.calendar.date(now),
            Kind::WrongNameserver,
            Some(reason.into()),
            message,
            next_step,
        )
    };
    finding.identified()
}

fn may_be_default_policy<'a>(
    reason: Option<Reason>,
    mut clients: impl Iterator<Item = &'a ClientRef>,
) -> bool {
    reason == Some(Reason::NodeResolverFallback) && clients.all(|client| client.pod.is_none())
}

fn advise(
    opening: &str,
    nameserver: IpAddr,
    reason: Option<Reason>,
    doubt: bool,
    facts: &Facts,
) -> Advice {
    let node = facts.node.name.as_deref().unwrap_or("the node");
    let expected = listed(facts.cluster_dns());
    let set = format!("Set the kubelet's clusterDNS on {node} to");
    let recreate =
        "then restart the kubelet and recreate the pods, which keep their old resolv.conf";
    match reason {
        Some(Reason::NodeResolverFallback) => {
            let why = if doubt {
                "The kubelet likely fell back to it, though dnsPolicy: Default looks the same without the Kubernetes API"
            } else {
                "The kubelet falls back to it when it has no valid clusterDNS"
            };
            (
                format!(
                    "{opening}, the node's own resolver, instead of cluster DNS at {expected}, so cluster names fail. {why}"
                ),
                format!(
                    "{set} {expected}, as a list with one address an item and not a comma-joined string; {recreate}"
                ),
            )
        }
        Some(Reason::Loopback) => (
            format!(
                "{opening}, the pod's own loopback, where nothing listens; cluster DNS is {expected}"
            ),
            format!(
                "The pod likely got the resolv.conf of a node with a stub resolver. {set} {expected} and its resolvConf to /run/systemd/resolve/resolv.conf; {recreate}"
            ),
        ),
        Some(Reason::WrongFamily) => {
            let (has, lacks) = if nameserver.is_ipv4() { (6, 4) } else { (4, 6) };
            (
                format!("{opening}, but the pod has no IPv{lacks} route, so no packet can be sent"),
                format!("{set} the DNS Service's IPv{has} address; {recreate}"),
            )
        }
        _ => (
            format!("{opening}, but cluster DNS is {expected}"),
            format!(
                "{set} {expected} (see the node group's bootstrap script), {recreate}. If {nameserver} is intended, pass --allow-nameserver"
            ),
        ),
    }
}
