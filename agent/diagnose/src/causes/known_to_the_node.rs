//! The node can resolve a name that pods cannot: from its hosts file, or at a resolver that CoreDNS does not use.
//!
//! Finding the name there confirms it.

use std::net::Ipv4Addr;

use crate::{
    case::{Case, Harm, Site, Trouble},
    cluster_dns,
    model::{Place, Stage},
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let is_unknown = matches!(trouble.site, Site::Record { .. } | Site::Upstream { .. })
        && trouble.harm == Harm::Fails;
    if !is_unknown || case.is_nameless || case.reader.question.is_unprivileged {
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
    let handler = route.handler.as_ref()?;
    let edit = cluster_dns::edit_command(case.reader);
    let Some(used) = handler.upstreams.first().map(|it| it.ip) else {
        if trouble.query.name.contains(".svc.") {
            return None;
        }
        let resolver =
            case.resolver_that_has(&node, &trouble.query, Ipv4Addr::UNSPECIFIED.into(), true)?;
        return Some(Weight::confirmed(
            Stage::Resolver,
            &name,
            format!(
                "`{}` on {} takes the zone of {name} for its own, and does not pass on what it lacks. The node's resolver {resolver} has that name",
                handler.keyword, handler.position
            ),
            format!(
                "Add `fallthrough` for that zone, or give the cluster a domain of its own: {edit}"
            ),
        ));
    };
    let resolver = case
        .resolver_that_has(&node, &trouble.query, used, false)
        .or_else(|| case.resolver_that_has(&node, &trouble.query, used, true))?;
    let target = if resolver.is_loopback() {
        format!("the server that {resolver} uses for it, which `resolvectl` shows")
    } else {
        resolver.to_string()
    };
    Some(Weight::confirmed(
        Stage::Upstream,
        &name,
        format!(
            "CoreDNS forwards {name} to {used} ({}), which does not have it. The node's own resolver {resolver} does",
            handler.position
        ),
        format!("Forward that zone to {target}: {edit}"),
    ))
}
