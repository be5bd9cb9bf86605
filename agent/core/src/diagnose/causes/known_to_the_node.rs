//! The node can resolve a name that pods cannot: from its hosts file, or at a resolver that CoreDNS does not use.
//!
//! Finding the name there confirms it.

use crate::{
    diagnose::{
        case::{Case, Harm, Site, Trouble},
        cluster_dns,
        weight::Weight,
    },
    model::{Place, Stage},
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let is_unknown = matches!(trouble.site, Site::Record { .. } | Site::Upstream { .. })
        && trouble.harm == Harm::Fails;
    if !is_unknown || case.is_nameless {
        return None;
    }
    let node = Place::node(&case.place.node);
    let name = case.name.itself().typed();
    let hosts = &case.trials.settings(&node, &name)?.hosts;
    if let Some(ip) = hosts.iter().find(|ip| !ip.is_loopback()) {
        return Some(Weight::confirmed(
            Stage::Record,
            &name,
            format!(
                "{name} is in the hosts file of {node}, as {ip}, and pods do not read that file"
            ),
            format!(
                "Give the pod `hostAliases: [{{ip: {ip}, hostnames: [{name}]}}]`, or add a `hosts` block with `fallthrough` to the Corefile"
            ),
        ));
    }
    let Site::Record { route: Some(route) } = trouble.site else { return None };
    let handler = route.handler.as_ref().filter(|it| it.keyword == "forward")?;
    let used = handler.upstreams.first()?.ip;
    let resolver = case.resolver_that_has(&node, &trouble.query, used)?;
    Some(Weight::confirmed(
        Stage::Upstream,
        &name,
        format!(
            "CoreDNS forwards {name} to {used} ({}), which does not have it. The node's own resolver {resolver} does",
            handler.position
        ),
        format!("Forward that zone to {resolver}: {}", cluster_dns::edit_command(case.reader)),
    ))
}
