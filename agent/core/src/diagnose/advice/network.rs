//! Advice on queries that left the node and were not answered.

use super::{Advice, Brief};
use crate::{
    correlate::Exit,
    diagnose::{
        Reason,
        case::Detail,
        finding::LIKELY_FILTER,
        paths::{Block, Path},
    },
    facts::{Counter, Uplink},
    phrases::{count, listed},
    record::{BackendRef, BlockScope, ClientRef},
    wire::packet::Transport,
};

impl Brief<'_> {
    fn path(&self) -> Option<&Path> {
        self.paths.get((self.case.example.backend?, self.case.example.transport))
    }

    fn uplink(&self) -> Option<&Uplink> {
        match (self.block, self.case.example.exit) {
            (Some(&Block::Uplink(uplink)), _) | (_, Some(Exit::Uplink(uplink))) => {
                self.facts.uplinks.get(&uplink)
            }
            _ => None,
        }
    }

    pub(super) fn scope(&self) -> Option<BlockScope> {
        self.block.map(|block| match block {
            Block::Node => BlockScope::Node,
            Block::Uplink(_) => BlockScope::Uplink,
            Block::Clients(_) => BlockScope::Pod,
        })
    }

    pub(super) fn loss_rate(&self) -> Option<f64> {
        let path = self.path().filter(|_| {
            self.cause.reason == Some(Reason::NoReply) && self.cause.server.is_some()
        })?;
        Some((path.loss_rate(self.case.since, self.case.last_bad) * 1000.0).round() / 1000.0)
    }

    pub(super) fn blocked(&self) -> Advice {
        let example = &self.case.example;
        let node = self.node();
        let server = self.server();
        let backend = example.backend.unwrap_or(example.nameserver);
        let transport = example.transport.name();
        let uplink = self.uplink().map_or("", |uplink| &uplink.name);
        let who = self.who();
        let sent = count(self.case.queries, "query");
        let mut message = match self.block {
            Some(Block::Uplink(_)) => {
                format!(
                    "No {transport} query from {who} that left {node} by {uplink} was answered by {server}, which answers over other uplinks"
                )
            }
            Some(Block::Clients(_)) => {
                format!(
                    "No {transport} query from {who} was answered by {server}, which answers other clients on {node}"
                )
            }
            _ => format!(
                "{sent} from {who} left {node} for {server} over {transport} and none was answered"
            ),
        };
        if example.transport == Transport::Tcp
            && self.answering.since(self.case.since).any(|path| path == (backend, Transport::Udp))
        {
            message += "; it answers over UDP, so only large answers fail";
        }
        let others = self.answering.others(backend, self.case.since);
        if !others.is_empty() && self.facts.is_cluster_dns(example.nameserver.ip) {
            let verb = if others.len() == 1 { "answers" } else { "answer" };
            message += &format!(
                "; {} {verb} normally",
                listed(others.iter().map(|&it| BackendRef::new(it, self.facts)))
            );
        }
        message += LIKELY_FILTER;

        let host = self.backend_host();
        let mut step = match self.uplink().and_then(|uplink| uplink.outer.as_ref()) {
            Some(outer) => format!(
                "The queries travel inside {uplink}: check that the security groups and network ACLs between {node} and {host} allow {outer}, both ways"
            ),
            None => format!(
                "Check that the security groups and network ACLs of {host} allow UDP and TCP {} from {}, and that network ACLs let the replies back",
                backend.port, example.outside
            ),
        };
        match self.block {
            Some(Block::Uplink(_)) => {
                step += &format!(". Start with the groups of the network interface behind {uplink}")
            }
            Some(Block::Clients(_)) => {
                step += ". Start with what is these clients' own: a security group for pods, or a NetworkPolicy"
            }
            _ => {}
        }
        (message, step)
    }

    pub(super) fn lost(&self) -> Advice {
        let example = &self.case.example;
        let node = self.node();
        let server = self.server();
        let to = example.backend.unwrap_or(example.nameserver).ip;
        let left = format!("{} left {node} for {server}", self.queries());
        if self.cause.reason == Some(Reason::IcmpUnreachable) {
            return (
                format!("{left}, and an ICMP error came back instead of a reply"),
                format!(
                    "A router or firewall on the way has no route to {to} or rejects it: check the route tables, and see which hop objects with `traceroute {to}`"
                ),
            );
        }
        let rate = self
            .loss_rate()
            .map(|rate| format!(" ({:.0}% of those sent there)", rate * 100.0))
            .unwrap_or_default();
        if example.partial_reply {
            return (
                format!("{left}, and only part of the fragmented reply came back{rate}"),
                "Something on the way likely drops IP fragments: allow them, or lower the resolver's EDNS size to 1232 (CoreDNS: bufsize 1232)".into(),
            );
        }
        let step = if self.facts.is_cloud_resolver(to) {
            format!(
                "If this is the VPC resolver, no filter applies but each interface may send it 1,024 packets a second: check linklocal_allowance_exceeded in `ethtool -S` on {node}. {}",
                self.top_talkers()
            )
        } else {
            format!(
                "Trace on {} to see whether they arrive: if so the resolver is likely overloaded, if not the network loses them",
                self.backend_host()
            )
        };
        (format!("{left} and got no reply{rate}"), step)
    }

    pub(super) fn allowance(&self) -> Advice {
        let Detail::Counter(counter) = self.cause.detail else { return Advice::default() };
        let fix = match counter {
            Counter::LinkLocalAllowance => {
                "Send the VPC resolver under 1,024 packets a second from each interface: cache on the node, and spread the DNS pods over more nodes"
            }
            Counter::ConntrackAllowance => {
                "The instance tracks too many connections: use a larger one, or shorten the interface's connection tracking timeouts"
            }
            _ => {
                "The instance is at its packet rate limit: use a larger one, or move traffic off it"
            }
        };
        (
            format!(
                "{} {} lost while {counter} rose on {}, so EC2 likely dropped them. {}",
                self.queries(),
                self.were(),
                self.node(),
                self.top_talkers()
            ),
            fix.into(),
        )
    }

    fn top_talkers(&self) -> String {
        let talkers = self.path().map(Path::top_talkers).unwrap_or_default();
        let name = |&(asker, ip, queries): &(crate::diagnose::Asker, _, u64)| {
            format!("{} ({})", ClientRef::new(ip, asker.pod(), self.facts), count(queries, "query"))
        };
        if talkers.is_empty() {
            String::new()
        } else {
            format!("Top talkers: {}", listed(talkers.iter().map(name)))
        }
    }

    pub(super) fn untranslated(&self) -> Advice {
        let node = self.node();
        (
            format!(
                "{} left {node} still addressed to the DNS Service, {}: no rule on the node translated them to a backend",
                self.queries(),
                self.server()
            ),
            format!(
                "Check that kube-proxy, or the CNI that replaces it, is running on {node} and can reach the API server; its log says why it wrote no rule"
            ),
        )
    }

    pub(super) fn stale(&self) -> Advice {
        let example = &self.case.example;
        let service = example.nameserver.ip;
        let backend = example.backend.unwrap_or(example.nameserver).ip;
        (
            format!(
                "{} to {service} {} sent on to {}, which has left the DNS Service; an old conntrack entry likely still points there",
                self.queries(),
                self.were(),
                self.server()
            ),
            format!(
                "On {}: `conntrack -D -p {} --orig-dst {service} --reply-src {backend}`. If it comes back, kube-proxy there is not syncing",
                self.node(),
                example.transport
            ),
        )
    }
}
