//! A pod's queries reach an upstream with the pod's own address, which that upstream or the network does not serve.
//!
//! The upstream answering the node confirms it, while conntrack shows that the pod's address was kept. The node's
//! NAT rules then tell whether masquerading is missing, or leaves out this one address.

use whydns_core::{correlate::Direction, facts::routing::far_away, wire::packet::Endpoint};

use super::firewall_rule;
use crate::{
    case::{Case, Hop, Site, Trouble},
    model::{
        Place, Stage,
        firewall::{FlowPacket, RuleAction, RuleFit},
    },
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Upstream { asker, server, route, .. } = &trouble.site else { return None };
    let hop = Hop::all(case, &trouble.site)
        .pop()
        .filter(|it| !it.outcome.has_a_reply() && it.flow.drop.is_none())?;
    let (node, client, ip) = (Place::node(&asker.node), hop.flow.client, server.ip);
    if hop.flow.source.ip != client.ip || case.pod_at(asker)?.spec.host_network {
        return None;
    }
    let elsewhere = Endpoint { ip: far_away(ip), ..*server };
    let trace = case.trials.firewall(
        &node,
        FlowPacket {
            client,
            asked: elsewhere,
            server: elsewhere,
            transport: hop.transport,
            direction: Direction::Query,
        },
    );
    let from_the_node =
        case.trials.ask("from the node", &node, *server, &trouble.query.as_forwarded(*route))?;
    if !from_the_node.is_an_answer() || from_the_node.loses() {
        return None;
    }
    let seen = format!(
        "The upstream {ip} answers {node} but not {asker}, whose queries leave the node without masquerading, as {}",
        client.ip
    );
    let usual = trace?
        .rules
        .iter()
        .find(|it| it.action == RuleAction::Masquerade && it.fit != RuleFit::Sometimes);
    let (message, next_step) = match usual {
        Some(rule) => (
            format!(
                "{seen}. Other destinations are masqueraded, but {ip} lies in a range that is exempt, as the pod range is"
            ),
            format!(
                "Move the pod range so that it does not overlap {ip}, or narrow the ranges that are not masqueraded. `{}` on {node} shows the rule",
                firewall_rule::listing(rule)
            ),
        ),
        None => (
            format!("{seen}. No rule there masquerades pods"),
            format!(
                "Restore the masquerade rule for pods on {node}, which the CNI's agent writes when it starts. Or allow and route the pods' range at {ip}"
            ),
        ),
    };
    Some(Weight::confirmed(Stage::Upstream, ip.to_string(), message, next_step))
}
