//! Something on the way treats some queries differently from others.
//!
//! A contrast points to it, unless that only tells one sender from another, as any filter does.

use crate::{
    diagnose::weight::{Symptom, Weight},
    facts::cloud::CloudFilters,
    observe::Property,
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
                split.shared
            ),
        ),
    })
}
