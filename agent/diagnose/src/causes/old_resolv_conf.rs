//! A resolver has an old copy of the node's resolv.conf.
//!
//! An upstream that fails, and that is in the resolver's file but no longer in the node's, points to it.
//! The node's present resolver having the name confirms it.

use whydns_core::{
    observe::Detour,
    phrases::{listed, quoted},
};

use crate::{
    case::{Case, Site, Trouble},
    model::{Place, Stage},
    weight::{Symptom, Weight},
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

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Upstream { asker, server, route: Some(route), outcome } = &trouble.site else {
        return None;
    };
    let node = Place::node(&asker.node);
    let current = &case.trials.settings(&node, &case.name.itself().typed())?.nameservers;
    if !route.handler.as_ref()?.uses_resolv_conf
        || current.contains(&server.ip)
        || case.pod_at(asker)?.dns_policy() == "None"
    {
        return None;
    }
    let better = case.resolver_that_has(&node, &trouble.query, server.ip, false)?;
    let pod = asker.pod.as_ref()?;
    Some(Weight::confirmed(
        Stage::Upstream,
        server.ip.to_string(),
        format!(
            "{asker} forwards to {}, which gives {outcome}. That is from its copy of resolv.conf, but {node} itself now uses {}",
            server.ip,
            listed(current)
        ),
        format!(
            "{better} answered just now. Replace the DNS pods one by one: `kubectl -n {} delete pod {}`. If the new one has the same file, correct the one that the kubelet's `resolvConf` names",
            quoted(&pod.namespace),
            quoted(&pod.name)
        ),
    ))
}
