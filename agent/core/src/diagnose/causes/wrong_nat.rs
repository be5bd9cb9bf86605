//! NAT sends queries to a server that is no endpoint of the DNS Service. The agent sees the translation.

use crate::model::Stage;
use crate::{
    diagnose::weight::{Symptom, Weight},
    observe::Detour,
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let Some(Detour::Translated { to, .. }) = symptom.impact.detour else { return None };
    let next_step = format!(
        "Find the rule with `nft list ruleset` or `iptables-save`, by the address {to}. A hostPort of 53 \
         makes one. If there is none, an old entry is the cause: `conntrack -D --reply-src {to}`"
    );
    Some(Weight::confirmed(Stage::Node, to.to_string(), "", next_step))
}
