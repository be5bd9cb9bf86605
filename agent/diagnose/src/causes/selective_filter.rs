//! Something on the way treats some queries differently from others.
//!
//! A contrast points to it, unless that only tells one sender from another, as any filter does. A burst
//! confirms it if its source ports tell the lost queries from the others without exception.

use whydns_core::{facts::cloud::CloudFilters, observe::Property};

use crate::{
    case::{Case, Hop, Trouble},
    model::Attempt,
    signals::{Circumstances, shared_words},
    weight::{Symptom, Weight},
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let impact = symptom.impact;
    let split = impact.split.as_ref()?;
    if !symptom.is_lost_on_the_way() || split.is_by_source() {
        return None;
    }
    let node = impact.node();
    Some(match split.property.known() {
        Some(Property::SourcePort)
            if CloudFilters::of(impact.environment.cloud).can_block_replies =>
        {
            Weight::likely(
                "A network ACL likely lets replies back to only some ports",
                format!(
                    "Let the network ACLs of both subnets pass replies from port 53 to every port that {node} \
                 sends from. Source NAT can choose ports outside the usual range"
                ),
            )
        }
        Some(Property::SourceNat) => Weight::likely(
            "Their source address has changed since they were answered, so a masquerade rule is the likely cause",
            format!(
                "Look for the rule on {node} with `nft list ruleset | grep -i masq`. A reload of the firewall \
                 removes it, until the CNI is restarted"
            ),
        ),
        _ => Weight::likely(
            "Something likely filters by that",
            format!(
                "Look for what treats queries {} differently, on the way or at the server",
                shared_words(&split.shared)
            ),
        ),
    })
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    Hop::all(case, &trouble.site).iter().find_map(|hop| {
        let (lost, answered) = ports_by_fate(&hop.outcome.0.attempts)?;
        let range = |ports: &[u16]| format!("{} from ports {} to {}", ports.len(), ports[0], ports[ports.len() - 1]);
        let node = &hop.from.node;
        Some(Weight::confirmed(
            trouble.site.stage()?,
            hop.asked.ip.to_string(),
            format!("A filter between {node} and {} goes by the client's port. Of a burst of queries, all {} were lost, and all {} were answered", hop.asked.ip, range(&lost), range(&answered)),
            format!("Let replies from port {} reach ports 1024 to 65535 of {node}, in the network ACL or other stateless filter. Source NAT can choose any of those", hop.asked.port),
        ))
    })
}

/// The source ports of the lost and of the answered queries in order, if one threshold parts them. With
/// at least four on each side, chance does that once in 45,000 bursts.
fn ports_by_fate(attempts: &[Attempt]) -> Option<(Vec<u16>, Vec<u16>)> {
    let ports = |is_answered: bool| {
        let mut ports: Vec<_> = attempts
            .iter()
            .filter(|it| it.ending.is_a_reply() == is_answered)
            .map(|it| it.port)
            .collect::<Option<_>>()?;
        ports.sort_unstable();
        (ports.len() >= 4).then_some(ports)
    };
    let (lost, answered) = (ports(false)?, ports(true)?);
    (lost.last() < answered.first() || answered.last() < lost.first()).then_some((lost, answered))
}
