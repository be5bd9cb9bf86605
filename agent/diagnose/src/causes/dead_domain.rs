//! An outside domain's own servers are down.
//!
//! Other names that the same resolver answers point to it. Nothing confirms it, because a resolver that
//! has lost its upstream looks the same while only one domain is asked for.

use whydns_core::observe::Excuse;

use crate::weight::{Symptom, Weight};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    (symptom.impact.hints.excuse? == Excuse::DeadDomain).then(|| {
        Weight::likely(
            "All were for outside domains that fail while other names are answered, so those domains are \
             the likely cause",
            "`whydns trace --failures` shows the names. Tell whoever asks for them, or runs their nameservers",
        )
    })
}
