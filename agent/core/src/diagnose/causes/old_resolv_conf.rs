//! A resolver has an old copy of the node's resolv.conf.
//!
//! An upstream that fails, and that is in the resolver's file but no longer in the node's, points to it.

use crate::{
    diagnose::weight::{Symptom, Weight},
    observe::Detour,
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    matches!(symptom.impact.detour, Some(Detour::OldUpstream { .. })).then(|| {
        Weight::likely(
            "So that file is likely an old copy",
            "Recreate the resolver's pod. If the new one has the same file, check the kubelet's resolvConf, \
             and restart a kubelet that runs in a container",
        )
    })
}
