//! A rule or a program on the node drops the packets, and is no NetworkPolicy's.
//!
//! Nothing confirms or refutes it, because whydns reads neither the ruleset nor other programs.

use crate::{
    diagnose::weight::{Symptom, Weight},
    observe::DropSource,
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let message = match symptom.drop()?.reason {
        DropSource::Netfilter => "A firewall rule on that node, or a policy of the CNI's own kind",
        DropSource::Tc => "A TC or XDP program on that node, as for a policy of the CNI's own kind",
        _ => return None,
    };
    Some(Weight::Possible(message.into()))
}
