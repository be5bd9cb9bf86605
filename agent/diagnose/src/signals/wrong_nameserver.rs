//! Describes a nameserver that a pod should not have been given.

use whydns_core::{
    observe::{
        Impact, Misdirection,
        rules::wrong_nameserver::{FileFlaw, Neighbours, WrongNameserver},
    },
    phrases::listed,
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for WrongNameserver {
    fn describe(&self, impact: &Impact) -> Words {
        let who = impact.who();
        let nameserver = self.nameserver;
        match self.file {
            Some(FileFlaw::Private) => Words::new(
                format!(
                    "{who} asked {nameserver}, where nothing listens. A library does that when it \
                     cannot read resolv.conf, and not every user may read this one"
                ),
                format!(
                    "The container runtime makes that file. Check its version and its umask on {}, \
                     and any volume over /etc; then recreate the pod",
                    impact.node()
                ),
            ),
            Some(FileFlaw::BesideClusterDns) => Words::new(
                format!(
                    "{who} asked {nameserver}, which its resolv.conf names beside cluster DNS. A \
                     client believes whichever answers, and only cluster DNS knows the cluster's names"
                ),
                format!(
                    "Take {nameserver} out of the kubelet's clusterDNS, or whatever else adds it, \
                     and let CoreDNS forward to it. If it is intended, pass --allow-nameserver"
                ),
            ),
            None => words_given_neighbours(self, impact),
        }
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        Some(Stage::Pod)
    }
}

fn words_given_neighbours(wrong: &WrongNameserver, impact: &Impact) -> Words {
    let Words { seen, next_step, .. } = words_without_neighbours(wrong, impact);
    let node = impact.node();
    let is_the_nodes_file =
        matches!(wrong.reason, Misdirection::NodeResolverFallback | Misdirection::Loopback);
    match wrong.neighbours {
        Some(Neighbours::NewerAreRight) => Words::new(
            seen,
            format!(
                "Recreate the pods that are named, which keep the resolv.conf that they started \
                 with. A newer pod on {node} has the right one, so the kubelet needs no change"
            ),
        ),
        // A container runtime can give one container the node's file, but no other wrong one.
        Some(Neighbours::OlderAreRight) if is_the_nodes_file => Words::new(
            seen,
            format!(
                "Recreate that pod, since the others on {node} have the right resolv.conf. Only \
                 if the new one is wrong too: {next_step}"
            ),
        ),
        _ => Words::new(seen, next_step),
    }
}

fn words_without_neighbours(wrong: &WrongNameserver, impact: &Impact) -> Words {
    let who = impact.who();
    let nameserver = wrong.nameserver;
    let opening = match (&wrong.asked, wrong.reason) {
        (None, _) => format!("The resolv.conf of {who} names {nameserver}"),
        (Some(server), Misdirection::WrongFamily) => format!("{who} tried to ask {server}"),
        (Some(server), _) => format!("{who} asked {server}"),
    };
    let expected = listed(&wrong.cluster_dns);
    let set = format!("Set the kubelet's clusterDNS on {} to", impact.node());
    let recreate =
        "then restart the kubelet and recreate the pods, which keep their old resolv.conf";
    match wrong.reason {
        Misdirection::NotClusterDns => Words::new(
            format!("{opening}, but cluster DNS is {expected}"),
            format!(
                "{set} {expected} (see the node group's bootstrap script), {recreate}. \
                 If {nameserver} is intended, pass --allow-nameserver"
            ),
        ),
        Misdirection::NodeResolverFallback => {
            let why = if wrong.may_be_chosen {
                ". The kubelet likely fell back to it, though dnsPolicy: Default looks the same \
                 without the Kubernetes API"
            } else if wrong.neighbours.is_some() {
                ""
            } else {
                ". The kubelet falls back to it when it has no valid clusterDNS"
            };
            Words::new(
                format!(
                    "{opening}, the node's own resolver, instead of cluster DNS at {expected}, \
                     so cluster names fail{why}"
                ),
                format!(
                    "{set} {expected}, as a list with one address an item and not a \
                     comma-joined string; {recreate}"
                ),
            )
        }
        Misdirection::Loopback => Words::new(
            format!(
                "{opening}, the pod's own loopback, where nothing listens; \
                 cluster DNS is {expected}"
            ),
            format!(
                "The pod likely got the resolv.conf of a node with a stub resolver. {set} \
                 {expected} and its resolvConf to /run/systemd/resolve/resolv.conf; {recreate}"
            ),
        ),
        Misdirection::WrongFamily => {
            let missing = if nameserver.is_ipv4() { "IPv4" } else { "IPv6" };
            let usable = if nameserver.is_ipv4() { "IPv6" } else { "IPv4" };
            Words::new(
                format!("{opening}, but the pod has no {missing} route, so no packet can be sent"),
                format!("{set} the DNS Service's {usable} address; {recreate}"),
            )
        }
    }
}
