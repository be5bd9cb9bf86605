//! NAT sends queries to a server that is no endpoint of the DNS Service. The agent sees the translation.

use whydns_core::{correlate::Direction, observe::Detour};

use super::firewall_rule;
use crate::{
    case::{Case, Hop, Site, Trouble},
    model::{
        Place, Stage,
        firewall::{FirewallOwner, FlowPacket, RuleAction, RuleFit},
    },
    weight::{Symptom, Weight},
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let Some(Detour::Translated { to, .. }) = symptom.impact.detour else { return None };
    let next_step = format!(
        "Find the rule with `nft list ruleset` or `iptables-save`, by the address {to}. A hostPort of 53 \
         makes one. If there is none, an old entry is the cause: `conntrack -D --reply-src {to}`"
    );
    Some(Weight::confirmed(Stage::Node, to.to_string(), "", next_step))
}

/// Conntrack shows where a trial's query was sent, and the ruleset shows by which rule.
pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let hop = Hop::all(case, &trouble.site).into_iter().find(|hop| hop.flow.server != hop.asked)?;
    let (node, asked, to) = (Place::node(&hop.from.node), hop.asked, hop.flow.server);
    let packet = FlowPacket {
        client: hop.flow.client,
        asked,
        server: to,
        transport: hop.transport,
        direction: Direction::Query,
    };
    let is_an_endpoint = case.settings.backends.iter().any(|it| it.endpoint() == to);
    if is_an_endpoint || matches!(trouble.site, Site::Nameserver(_)) {
        return None;
    }
    let mut rules = case
        .trials
        .firewall(&node, packet)?
        .rules
        .iter()
        .filter(|it| it.action == RuleAction::Translate);
    let rule = rules.next()?;
    let sent = format!(
        "NAT on {node} sends queries for {} to {}, where nothing answers",
        asked.ip,
        if to.port == 53 { to.ip.to_string() } else { to.to_string() }
    );
    let listing = firewall_rule::listing(rule);
    Some(match rule.owner {
        // An upstream can be a Service too, and its endpoints are not known.
        Some(FirewallOwner::KubeProxy) if !case.is_cluster_dns(asked.ip) => return None,
        Some(FirewallOwner::KubeProxy) => Weight::confirmed(
            Stage::Service,
            to.ip.to_string(),
            format!(
                "{sent}. That is no endpoint of the DNS Service, so kube-proxy's rules there are out of date"
            ),
            format!("See in its log why kube-proxy on {node} has stopped following the API server"),
        ),
        _ if rule.fit == RuleFit::Unknown => return None,
        owner => Weight::confirmed(
            trouble.site.stage().filter(|stage| *stage == Stage::Service).unwrap_or(Stage::Node),
            to.ip.to_string(),
            format!(
                "{sent}: {}{}",
                firewall_rule::in_words(rule),
                owner.map(|it| format!(", which is for {it}")).unwrap_or_default()
            ),
            format!(
                "Remove that rule or what made it, or have it leave {} alone. `{listing}` on {node} shows it",
                asked.ip
            ),
        ),
    })
}
