//! Decides whether a pod was given the wrong nameserver.

use std::net::IpAddr;

use super::verdict::{Leg, Reason};
use crate::{
    correlate::{DropCause, Journey, Origin},
    facts::{Contact, Facts, PodFacts},
};

/// Why this query's nameserver is wrong, if it is.
pub fn misdirection(journey: &Journey, facts: &Facts) -> Option<Reason> {
    let nameserver = journey.asked.to.ip;
    let expected = facts.cluster_dns();
    if expected.is_empty() || (expected.contains(&nameserver) && !journey.unroutable) {
        return None;
    }
    // Another Service in front of the same resolvers is cluster DNS all the same.
    if journey.forwarded.is_some_and(|route| facts.cluster.backend(route.to.ip).is_some()) {
        return None;
    }
    match journey.origin {
        Origin::Pod(pod) if Leg::of(journey, facts) == Leg::Client => {
            // A query to loopback is seen only when it is dropped, perhaps by a busy listener.
            let unheard =
                journey.dropped.is_some_and(|dropped| dropped.by.cause == DropCause::NoSocket);
            let reason = wrongly_given(nameserver, facts.pods.get(&pod)?, facts)?;
            (reason != Reason::Loopback || unheard).then_some(reason)
        }
        // A file says nothing of its clients, so the flag is taken to speak for all of them.
        Origin::File if !nameserver.is_loopback() => {
            wrongly_given(nameserver, &PodFacts::default(), facts)
        }
        _ => None,
    }
}

/// Why `pod` should not have been told to ask `nameserver`, if it was and should not.
pub fn wrongly_given(nameserver: IpAddr, pod: &PodFacts, facts: &Facts) -> Option<Reason> {
    let inside = pod.inside.as_ref();
    let given = inside.and_then(|inside| inside.nameservers.as_ref()).is_none_or(|given| {
        // With no nameserver line, resolvers ask loopback.
        given.contains(&nameserver) || (given.is_empty() && nameserver.is_loopback())
    });
    let chosen = match &pod.identity {
        Some(identity) => !identity.cluster_first || identity.chosen.contains(&nameserver),
        // Its dnsPolicy will be known in a moment.
        None => facts.cluster.contact == Contact::Starting,
    };
    if !given || chosen || facts.settings.allowed.iter().any(|net| net.contains(&nameserver)) {
        return None;
    }
    if nameserver.is_loopback() {
        return inside.is_none_or(|inside| !inside.listens).then_some(Reason::Loopback);
    }
    if inside.is_some_and(
        |inside| !if nameserver.is_ipv4() { inside.routes_v4 } else { inside.routes_v6 },
    ) {
        return Some(Reason::WrongFamily);
    }
    let of_node = facts.node.nameservers.contains(&nameserver);
    let link_local = matches!(nameserver, IpAddr::V4(ip) if ip.is_link_local());
    let cache = facts.is_local(nameserver) && (link_local || !of_node);
    if cache || facts.is_cluster_dns(nameserver) || facts.cluster.backend(nameserver).is_some() {
        return None;
    }
    Some(if of_node { Reason::NodeResolverFallback } else { Reason::NotClusterDns })
}
