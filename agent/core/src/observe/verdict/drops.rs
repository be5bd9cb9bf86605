//! Recognises a query or a reply that this node's kernel dropped.

use std::{sync::Arc, time::Duration};

use super::{
    Ended,
    outcome::{DropSource, Outcome},
};
use crate::{
    correlate::{Direction, DropCause, Exit, Unsent},
    facts::{Counter, Facts, Uplink},
    time::Time,
};

/// How long the kernel can take to announce that a link has lost its carrier.
const CARRIER_LAG: Duration = Duration::from_millis(1100);

pub(super) fn traced_drop(ended: &Ended<'_>) -> Option<Outcome> {
    if ended.journey.unsent == Some(Unsent::Refused) {
        return Some(Outcome::DroppedOnNode(DropSource::Socket));
    }
    let dropped = ended.journey.dropped?;
    let rose = |counter| ended.facts.rose(counter, dropped.time, dropped.time);
    let is_one_of_a_pair = dropped.direction == Direction::Query && ended.journey.paired;
    let was_outbound = dropped.direction == Direction::Query && dropped.by.pod.is_none();
    Some(Outcome::DroppedOnNode(match dropped.by.cause {
        DropCause::Routing | DropCause::Neighbour | DropCause::Other | DropCause::Unexplained
            if was_outbound && met_a_dead_link(ended) =>
        {
            DropSource::LinkDown
        }
        // The kernel gives conntrack's drops the same name as a firewall's, so its counters must
        // tell them apart. A full table drops a packet before that has an entry.
        DropCause::Netfilter if !dropped.by.tracked && rose(Counter::ConntrackFull) => {
            DropSource::ConntrackFull
        }
        DropCause::Netfilter
            if dropped.by.tracked && is_one_of_a_pair && rose(Counter::ConntrackRace) =>
        {
            DropSource::ConntrackRace
        }
        DropCause::Netfilter => DropSource::Netfilter,
        DropCause::Tc => DropSource::Tc,
        DropCause::Routing => DropSource::Routing,
        DropCause::Neighbour => DropSource::Neighbour,
        DropCause::Checksum => DropSource::Checksum,
        DropCause::Fragment => DropSource::Fragment,
        _ => DropSource::Other,
    }))
}

/// Recognises a query without a reply that was handed to a link that had no carrier, or was still
/// waiting for its next hop's address on one. It also recognises one that the node freed unsent.
pub(super) fn untraced_drop(ended: &Ended<'_>) -> Option<Outcome> {
    let journey = ended.journey;
    let is_outbound = !ended.facts.is_local(journey.last_route().to.ip);
    if is_outbound && met_a_dead_link(ended) {
        return Some(Outcome::DroppedOnNode(DropSource::LinkDown));
    }
    journey.was_freed_on_the_node.then_some(Outcome::DroppedOnNode(DropSource::Other))
}

fn met_a_dead_link(ended: &Ended<'_>) -> bool {
    !dead_links(ended.journey.exit, ended.journey.sent, ended.facts).is_empty()
}

/// The uplinks that a query needed, if all of them were down when it was sent. Unless it was seen
/// going to one of them, it could have taken any that is not a tunnel.
pub fn dead_links(exit: Option<Exit>, sent: Time, facts: &Facts) -> Vec<Arc<str>> {
    let is_physical = |uplink: &&Uplink| uplink.outer.is_none();
    let taken = match exit {
        Some(Exit::Pod(_)) => return Vec::new(),
        Some(Exit::Uplink(uplink)) => facts.uplinks.get(&uplink).filter(is_physical),
        None => None,
    };
    let needed: Vec<_> = match taken {
        Some(uplink) => vec![uplink],
        None => facts.uplinks.values().filter(is_physical).collect(),
    };
    let all_were_down = needed.iter().all(|uplink| uplink.down.overlap(sent, sent + CARRIER_LAG));
    if !all_were_down {
        return Vec::new();
    }
    let mut names: Vec<_> = needed.iter().map(|it| it.name.clone()).collect();
    names.sort();
    names
}
