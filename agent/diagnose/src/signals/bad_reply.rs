//! Describes a reply that its client cannot use.

use whydns_core::observe::{Impact, ReplyFlaw, rules::bad_reply::BadReply};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for BadReply {
    fn describe(&self, impact: &Impact) -> Words {
        let Self { server, source, .. } = self;
        let queries = impact.queries();
        match self.reason {
            ReplyFlaw::WrongSource => Words::new(
                format!(
                    "Replies to {queries} came from {source} instead of {server}, so the client \
                     discards them"
                ),
                wrong_source_step(self, impact.node()),
            ),
            ReplyFlaw::Malformed => Words::new(
                format!("{server} sent replies that are not valid DNS to {queries}"),
                "Capture one with `whydns trace --failures --pcap bad.pcapng`, and look for a \
                 middlebox or proxy that rewrites DNS",
            ),
            ReplyFlaw::Oversize => Words::new(
                format!(
                    "{server} sent more than was asked for to {queries}: {} bytes, where the query \
                     offered to take {}. A strict client, such as Go, fails on such a reply",
                    self.size, self.offered_size
                ),
                "The server must truncate such replies. Upgrade it or the proxy in front of it, or \
                 give the pod the dnsConfig option edns0 or use-vc",
            ),
        }
    }

    fn stage(&self, impact: &Impact) -> Option<Stage> {
        Some(if self.skipped_nat { Stage::Node } else { impact.server_stage() })
    }
}

fn wrong_source_step(reply: &BadReply, node: &str) -> String {
    if !reply.skipped_nat {
        return "Make the resolver answer from the address that it is asked on, by binding it \
                to that address"
            .into();
    }
    let tables = if reply.source.is_ipv4() { "iptables" } else { "ip6tables" };
    format!(
        "The reply skipped the node's NAT, as it does within a bridge without br_netfilter. On \
         {node}: `modprobe br_netfilter` and `sysctl -w net.bridge.bridge-nf-call-{tables}=1`"
    )
}
