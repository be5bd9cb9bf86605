//! Describes queries that left their node and got no whole reply.

use whydns_core::{
    observe::{
        Impact, NetworkLoss,
        rules::lost_in_network::{LostInNetwork, TopTalkers},
    },
    phrases::{count, listed, percent},
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;
impl Describe for LostInNetwork {
    fn describe(&self, impact: &Impact) -> Words {
        let node = impact.node();
        let to = self.backend.ip;
        let left = format!("{} left {node} for {}", impact.queries(), self.server);
        let rate = match (self.loss_rate, self.workload_rate) {
            (Some(path), Some(workload)) if workload > path => format!(
                " ({} of those sent there, and {} of one workload's queries)",
                percent(path),
                percent(workload)
            ),
            (Some(path), _) => format!(" ({} of those sent there)", percent(path)),
            (None, _) => String::new(),
        };
        match self.reason {
            NetworkLoss::IcmpUnreachable => Words::new(
                format!("{left}, and an ICMP error came back instead of a reply"),
                format!(
                    "A router or firewall on the way has no route to {to} or rejects it: check \
                     the route tables, and see which hop objects with `traceroute {to}`"
                ),
            ),
            NetworkLoss::NoReply if self.partial_reply => Words::new(
                format!("{left}, and only part of the fragmented reply came back{rate}"),
                "Something on the way likely drops IP fragments: allow them, or lower the \
                 resolver's EDNS size to 1232 (CoreDNS: bufsize 1232)",
            ),
            NetworkLoss::NoReply => {
                Words::new(format!("{left} and got no reply{rate}"), silence_step(self, impact))
            }
        }
    }

    fn stage(&self, impact: &Impact) -> Option<Stage> {
        Some(impact.path_stage())
    }

    fn is_cause(&self) -> bool {
        false
    }
}

/// From this share on, loss is too complete to be put down to a limit on the rate of queries.
const NEARLY_ALL: f64 = 0.9;

/// A further sentence, or nothing if there is no talker to name.
pub fn top_talkers(TopTalkers(talkers): &TopTalkers) -> String {
    if talkers.is_empty() {
        return String::new();
    }
    let each =
        talkers.iter().map(|(client, queries)| format!("{client} ({})", count(*queries, "query")));
    format!(". Top talkers: {}", listed(each))
}

fn silence_step(loss: &LostInNetwork, impact: &Impact) -> String {
    let node = impact.node();
    let to = loss.backend.ip;
    let is_partial = loss.loss_rate.is_some_and(|rate| rate < NEARLY_ALL);
    let of_the_cloud = loss.cloud.and_then(|cloud| cloud.resolver_step(!is_partial, node));
    match loss.cloud_talkers.as_ref().map(top_talkers) {
        Some(talkers) if let Some(step) = of_the_cloud => format!("{step}{talkers}"),
        Some(talkers) if is_partial => format!(
            "If this is a cloud's own resolver, it limits how many queries a node may send: \
             cache on the node, or ask less{talkers}"
        ),
        _ if impact.hints.is_cluster_dns => format!(
            "Trace on {} to see whether they arrive: if so the resolver is likely overloaded, \
             if not the network loses them",
            loss.backend.host()
        ),
        _ => format!(
            "Ask it from {node} itself with `dig @{to}`. If that fails too, check that server \
             and the route to it; if not, look at what treats these clients differently, such \
             as source NAT"
        ),
    }
}
