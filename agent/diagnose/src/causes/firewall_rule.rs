//! A rule of nftables or iptables drops the packets, on a node or inside a pod.
//!
//! Two things together confirm it: the kernel has reported a drop by netfilter there, and of all its rules
//! only this one can have done that. Watching alone reads no rule, and nothing reads other programs.

use whydns_core::{
    correlate::Direction,
    observe::{DropSource, rules::Signal},
    phrases::{listed, quoted},
    wire::packet::{Endpoint, Transport},
};

use crate::{
    case::{Case, Hop, Trouble},
    model::{
        Clients, Place, Stage,
        firewall::{FirewallOwner, FirewallRule, FirewallTrace, FlowPacket, RuleAction, RuleFit},
    },
    weight::{Symptom, Weight},
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let message = match symptom.drop()?.reason {
        DropSource::Netfilter => "A firewall rule on that node, or a policy of the CNI's own kind",
        DropSource::Tc => "A TC or XDP program on that node, as for a policy of the CNI's own kind",
        _ => return None,
    };
    Some(Weight::Possible(message.into()))
}

/// A packet, and a place at which it may have been dropped.
struct Suspect {
    place: Place,
    packet: FlowPacket,
    /// Whether the packet is a tunnel's, with the query or its reply inside.
    is_outer: bool,
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let suspects = Hop::all(case, &trouble.site).into_iter().flat_map(|hop| suspects(case, &hop));
    let traces: Vec<_> =
        suspects.filter_map(|it| Some((case.trials.firewall(&it.place, it.packet)?, it))).collect();
    if let Some((rule, suspect)) = traces.iter().find_map(|(trace, it)| Some((culprit(trace)?, it)))
    {
        return Some(confirm(rule, suspect));
    }
    let (trace, suspect) = traces.iter().find(|(trace, _)| droppers(trace).next().is_some())?;
    let first = droppers(trace).next()?;
    Some(Weight::likely(
        format!("One of these on {}: {}", suspect.place, listed(droppers(trace).map(in_words))),
        format!("See whose counter rises in `{}` on {}", listing(first), suspect.place),
    ))
}

/// The hop's packets at each place where netfilter has been seen to drop one.
fn suspects(case: &Case<'_>, hop: &Hop<'_>) -> Vec<Suspect> {
    let (flow, transport) = (hop.flow, hop.transport);
    let mut suspects = Vec::new();
    let mut add = |place: &Place, packet| {
        let is_in_the_nodes_network = case.pod_at(place).is_none_or(|pod| pod.spec.host_network);
        suspects.push(Suspect { place: Place::node(&place.node), packet, is_outer: false });
        if !is_in_the_nodes_network {
            let (server, client) = if *place == hop.from {
                (packet.asked, flow.client)
            } else {
                (packet.server, flow.source)
            };
            suspects.push(Suspect {
                place: place.clone(),
                packet: FlowPacket { client, server, ..packet },
                is_outer: false,
            });
        }
    };
    if let Some((reason, direction)) = &flow.drop
        && *reason == DropSource::Netfilter
    {
        add(
            &hop.from,
            FlowPacket {
                client: flow.client,
                asked: hop.asked,
                server: flow.server,
                transport,
                direction: *direction,
            },
        );
    }
    let Some(to) = hop.to.as_ref().filter(|to| to.node != hop.from.node) else { return suspects };
    for direction in drops_on(case, &to.node) {
        add(
            to,
            FlowPacket {
                client: flow.source,
                asked: flow.server,
                server: flow.server,
                transport,
                direction,
            },
        );
    }

    let route = case.trials.ip_route(&Place::node(&hop.from.node), flow.server.ip).flatten();
    let port = route
        .and_then(|it| it.tunnel.as_ref()?.strip_prefix("UDP ")?.split(' ').next()?.parse().ok());
    let host = |place| case.pod_at(place)?.status.host_ip;
    if let (Some(port), Some(near), Some(far)) = (port, host(&hop.from), host(to)) {
        for node in [&hop.from.node, &to.node]
            .into_iter()
            .filter(|node| flow.drop.is_some() || !drops_on(case, node).is_empty())
        {
            // Each way through a tunnel is a flow of its own.
            for (client, server) in [(near, far), (far, near)] {
                let (client, server) = (
                    Endpoint { ip: client, port: flow.client.port },
                    Endpoint { ip: server, port },
                );
                let packet = FlowPacket {
                    client,
                    asked: server,
                    server,
                    transport: Transport::Udp,
                    direction: Direction::Query,
                };
                suspects.push(Suspect { place: Place::node(node), packet, is_outer: true });
            }
        }
    }
    suspects
}

/// The directions in which the agent on `node` has an open finding of drops by netfilter.
fn drops_on(case: &Case<'_>, node: &str) -> Vec<Direction> {
    let reports = case.reader.report(node, Clients::All).into_iter();
    let open = reports.flat_map(|answer| &answer.report.observations).filter(|it| it.is_open());
    open.filter_map(|it| match &it.signal {
        Signal::DroppedOnNode(drop) if drop.reason == DropSource::Netfilter => Some(drop.direction),
        _ => None,
    })
    .collect()
}

fn droppers(trace: &FirewallTrace) -> impl Iterator<Item = &FirewallRule> + Clone {
    trace.rules.iter().filter(|it| !it.action.is_nat() && it.packets != Some(0))
}

/// The one rule that can have dropped the packet. Doubtful rules before it do not matter if it would drop
/// the packet anyway.
pub fn culprit(trace: &FirewallTrace) -> Option<&FirewallRule> {
    let understood = droppers(trace)
        .filter(|it| it.fit != RuleFit::Unknown && it.action != RuleAction::Delegate);
    let [rule] = Vec::from_iter(understood)[..] else { return None };
    (droppers(trace).count() == 1 || (trace.is_blocked && rule.fit == RuleFit::Always))
        .then_some(rule)
}

/// Names a rule so that it can be found, as in "rule 3 of chain FORWARD in table filter of iptables-nft".
pub fn in_words(rule: &FirewallRule) -> String {
    let FirewallRule { tool, table, chain, .. } = rule;
    let which = match (rule.number, rule.handle) {
        (None, _) => "the policy".into(),
        (Some(_), Some(handle)) if tool.is_nft() => format!("the rule with handle {handle}"),
        (Some(number), _) => format!("rule {number}"),
    };
    let place = if tool.is_nft() {
        format!("nftables' table {tool} {table}")
    } else {
        format!("table {table} of {tool}")
    };
    let comment = rule.comment.as_ref().map(|text| format!(" (\"{text}\")")).unwrap_or_default();
    format!("{which} of chain {chain} in {place}{comment}")
}

pub fn listing(FirewallRule { tool, table, chain, .. }: &FirewallRule) -> String {
    let (table, chain) = (quoted(table), quoted(chain));
    if tool.is_nft() {
        format!("nft -a list chain {tool} {table} {chain}")
    } else {
        format!("{tool} -t {table} -vnL {chain} --line-numbers")
    }
}

fn confirm(rule: &FirewallRule, suspect: &Suspect) -> Weight {
    let Suspect { place, packet, is_outer } = suspect;
    let firewall = match (rule.owner, &place.pod) {
        (Some(owner), None) => format!("A rule of {owner} on {place}"),
        (None, None) => format!("The firewall on {place}"),
        (_, Some(_)) => format!("A firewall inside {place}"),
    };
    let verb = if rule.action == RuleAction::Reject { "rejects" } else { "drops" };
    let share = if rule.fit == RuleFit::Sometimes { "some of " } else { "" };
    let packets = match (is_outer, packet.direction) {
        (true, _) => {
            format!("the packets of the pod network's tunnel (UDP {})", packet.server.port)
        }
        (false, Direction::Query) => {
            format!("the {} queries to {}", packet.transport.name(), packet.server.ip)
        }
        (false, Direction::Reply) => {
            format!("the {} replies from {}", packet.transport.name(), packet.server.ip)
        }
    };
    let stage = if place.pod.is_some() { Stage::Pod } else { Stage::Node };
    Weight::confirmed(
        stage,
        in_words(rule),
        format!("{firewall} {verb} {share}{packets}: {}", in_words(rule)),
        advice(rule, suspect),
    )
}

fn advice(rule: &FirewallRule, Suspect { place, packet, is_outer }: &Suspect) -> String {
    let port = packet.server.port;
    let shown = format!("`{}` on {place} shows the rule", listing(rule));
    match (rule.owner, is_outer) {
        (Some(FirewallOwner::Firewalld), true) => format!("On every node: `firewall-cmd --permanent --add-port={port}/udp && firewall-cmd --reload`"),
        (Some(FirewallOwner::Firewalld), false) => "On every node, trust the cluster's pods: `firewall-cmd --permanent --zone=trusted --add-source=POD_RANGE && firewall-cmd --reload`".into(),
        (Some(FirewallOwner::Ufw), true) => format!("On every node: `ufw allow {port}/udp`"),
        (Some(FirewallOwner::Ufw), false) => "On every node, trust the cluster's pods: `ufw route allow from POD_RANGE && ufw allow from POD_RANGE`".into(),
        (Some(FirewallOwner::KubeProxy), _) => format!("kube-proxy rejects a Service that it knows no ready endpoint of. If there is one, read kube-proxy's log. {shown}"),
        (Some(owner @ (FirewallOwner::Calico | FirewallOwner::Cilium | FirewallOwner::KubeRouter | FirewallOwner::Weave)), _) => format!("{owner} rewrites its rules, so change the policy behind this one, to allow port {port}. {shown}"),
        _ => format!("On {place}, let these packets pass: `{}`. Then narrow that to the cluster's addresses, and make it last in whatever wrote the rule", exception(rule, packet)),
    }
}

/// The command that accepts the packet before any other rule of its base chain.
fn exception(rule: &FirewallRule, packet: &FlowPacket) -> String {
    let (tool, table, chain) = (rule.tool, quoted(&rule.table), quoted(&rule.base_chain));
    let (transport, port) = (packet.transport, packet.server.port);
    let side = if packet.direction == Direction::Query { "dport" } else { "sport" };
    // A match on the connection lets the replies through as well.
    let is_by_connection = rule.is_after_conntrack && packet.asked.port == port;
    match (tool.is_nft(), is_by_connection) {
        (true, true) => format!(
            "nft insert rule {tool} {table} {chain} meta l4proto {transport} ct original proto-dst {port} accept"
        ),
        (true, false) => {
            format!("nft insert rule {tool} {table} {chain} {transport} {side} {port} accept")
        }
        (false, true) => format!(
            "{tool} -t {table} -I {chain} -p {transport} -m conntrack --ctorigdstport {port} -j ACCEPT"
        ),
        (false, false) => {
            format!("{tool} -t {table} -I {chain} -p {transport} --{side} {port} -j ACCEPT")
        }
    }
}
