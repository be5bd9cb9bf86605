//! Says where one query ended, and why.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

use super::nameserver::misdirection;
use crate::{
    correlate::{Direction, DropCause, Ending, Exit, Journey, Origin, Refusal, Reply, Stage},
    facts::{Counter, Facts},
    time::Time,
    wire::{dns::Rcode, packet::Endpoint},
};

/// How long kube-proxy may take to stop using an endpoint.
const ENDPOINT_GRACE: Duration = Duration::from_secs(5);
/// How far apart two sightings of one packet can be, such as its last hook and its drop.
const DROP_LAG: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Ok,
    WrongNameserver,
    ResolverUnavailable,
    StaleBackend,
    DroppedOnNode,
    BadReply,
    ErrorAnswer,
    ServiceNotProgrammed,
    LostInNetwork,
    Unanswered,
}

impl Verdict {
    /// Whether a fault was seen. `Unanswered` is not one: it says that whydns does not know.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Ok | Self::Unanswered)
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    NotClusterDns,
    NodeResolverFallback,
    Loopback,
    WrongFamily,
    NoEndpoints,
    EndpointGone,
    NotListening,
    Overloaded,
    Silent,
    Netfilter,
    Tc,
    Routing,
    Neighbour,
    ConntrackFull,
    ConntrackRace,
    Checksum,
    Fragment,
    WrongSource,
    Malformed,
    Servfail,
    Refused,
    Formerr,
    Notimp,
    Other,
    Untranslated,
    NoReply,
    IcmpUnreachable,
    CaptureLoss,
    NoVisibility,
    Stopped,
}

/// Which step of a lookup a query is.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Leg {
    Client,
    Node,
    Upstream,
    Server,
}

impl Leg {
    pub fn of(journey: &Journey, facts: &Facts) -> Self {
        match journey.origin {
            Origin::Pod(pod) if facts.pods.get(&pod).is_some_and(|pod| facts.is_resolver(pod)) => {
                Self::Upstream
            }
            Origin::Unseen if matches!(journey.exit, Some(Exit::Pod(_))) => Self::Server,
            Origin::Pod(_) | Origin::Unseen | Origin::File => Self::Client,
            Origin::Node => Self::Node,
            Origin::Network => Self::Server,
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Outcome {
    pub verdict: Verdict,
    pub reason: Option<Reason>,
    /// For `DroppedOnNode`, what was dropped.
    pub direction: Option<Direction>,
    /// The kernel's name for the drop behind this verdict.
    pub drop_reason: Option<&'static str>,
}

impl Outcome {
    const OK: Self =
        Self { verdict: Verdict::Ok, reason: None, direction: None, drop_reason: None };

    pub const fn new(verdict: Verdict, reason: Reason) -> Self {
        Self { verdict, reason: Some(reason), ..Self::OK }
    }
}

/// A journey with its verdict.
#[derive(Clone, Copy, Debug)]
pub struct Judged<'a> {
    pub journey: &'a Journey,
    pub leg: Leg,
    pub backend: Option<Endpoint>,
    pub outcome: Outcome,
}

impl Judged<'_> {
    /// Whether this is a TCP handshake that did not fail, which needs no record.
    pub fn is_handshake(&self) -> bool {
        self.journey.id.is_none() && self.outcome.verdict == Verdict::Ok
    }
}

/// Gives the verdict on a journey that ended at `now`; `None` if it turns out to be no query.
pub fn judge<'a>(
    journey: &'a Journey,
    ending: Ending,
    now: Time,
    facts: &Facts,
) -> Option<Judged<'a>> {
    let leg = Leg::of(journey, facts);
    let backend = journey.backend(facts);
    let outcome = if journey.is_accepted_handshake() {
        Outcome::OK
    } else if let Some(reason) = misdirection(journey, facts) {
        Outcome::new(Verdict::WrongNameserver, reason)
    } else if is_probe(journey, facts) {
        return None;
    } else if journey.unroutable {
        Outcome {
            direction: Some(Direction::Query),
            ..Outcome::new(Verdict::DroppedOnNode, Reason::Routing)
        }
    } else {
        (by_service(journey, ending, backend, facts).or_else(|| by_drop(journey, facts)))
            .or_else(|| journey.reply.as_ref().map(|reply| by_reply(journey, reply, now, facts)))
            .unwrap_or_else(|| by_silence(journey, ending, now, facts))
    };
    Some(Judged { journey, leg, backend, outcome })
}

/// Whether an attempt that never left its pod or process was only feeling its way. Programs test
/// for a route by connecting, and CoreDNS asks its own loopback before it listens. Such a failure
/// counts only if the address is a configured nameserver.
fn is_probe(journey: &Journey, facts: &Facts) -> bool {
    let to = journey.asked.to.ip;
    let configured = match journey.origin {
        Origin::Pod(pod) if journey.unroutable || to.is_loopback() => {
            facts.pods.get(&pod).and_then(|pod| pod.inside.as_ref()?.nameservers.as_ref())
        }
        _ if journey.unroutable => Some(&facts.node.nameservers),
        _ => return false,
    };
    configured.is_none_or(|nameservers| !nameservers.contains(&to))
}

/// What the DNS Service's endpoints say of an unanswered query.
fn by_service(
    journey: &Journey,
    ending: Ending,
    backend: Option<Endpoint>,
    facts: &Facts,
) -> Option<Outcome> {
    let nameserver = journey.asked.to.ip;
    let reply_dropped =
        journey.dropped.is_some_and(|dropped| dropped.direction == Direction::Reply);
    let given_up =
        journey.dropped.is_some() || matches!(ending, Ending::Concluded | Ending::TimedOut);
    // A node-local cache can take over the Service's address.
    let cached = facts.is_local(nameserver) && backend == Some(journey.asked.to);
    if journey.reply.is_some() || reply_dropped || !given_up || cached {
        return None;
    }
    if facts.cluster.service_at(nameserver, journey.sent)?.had_no_endpoints(journey.sent) {
        return Some(Outcome::new(Verdict::ResolverUnavailable, Reason::NoEndpoints));
    }
    let (left, _) = facts.cluster.former(backend?.ip)?;
    (*left + ENDPOINT_GRACE < journey.sent)
        .then_some(Outcome::new(Verdict::StaleBackend, Reason::EndpointGone))
}

fn by_drop(journey: &Journey, facts: &Facts) -> Option<Outcome> {
    let Some(dropped) = journey.dropped else {
        let refused = journey.reply.is_none() && journey.refusal == Some(Refusal::Closed);
        return refused.then_some(Outcome::new(Verdict::ResolverUnavailable, Reason::NotListening));
    };
    let on_node = |reason| Outcome {
        direction: Some(dropped.direction),
        ..Outcome::new(Verdict::DroppedOnNode, reason)
    };
    let rose = |counter| facts.rose(counter, dropped.time, dropped.time);
    let outcome = match (dropped.by.cause, dropped.direction) {
        // A pod that exits takes its routes with it, which is no fault of the node's.
        (_, Direction::Reply) if !client_exists(journey, facts) => {
            return Some(Outcome::new(Verdict::Unanswered, Reason::Stopped));
        }
        (DropCause::NoSocket, _) => {
            Outcome::new(Verdict::ResolverUnavailable, Reason::NotListening)
        }
        (DropCause::BufferFull, Direction::Query) => {
            Outcome::new(Verdict::ResolverUnavailable, Reason::Overloaded)
        }
        // The kernel calls all three the same. A full table drops the packet before it has an entry.
        (DropCause::Netfilter, _) if !dropped.by.tracked && rose(Counter::ConntrackFull) => {
            on_node(Reason::ConntrackFull)
        }
        (DropCause::Netfilter, Direction::Query)
            if dropped.by.tracked && journey.paired && rose(Counter::ConntrackRace) =>
        {
            on_node(Reason::ConntrackRace)
        }
        (DropCause::Netfilter, _) => on_node(Reason::Netfilter),
        (DropCause::Tc, _) => on_node(Reason::Tc),
        (DropCause::Routing, _) => on_node(Reason::Routing),
        (DropCause::Neighbour, _) => on_node(Reason::Neighbour),
        (DropCause::Checksum, _) => on_node(Reason::Checksum),
        (DropCause::Fragment, _) => on_node(Reason::Fragment),
        _ => on_node(Reason::Other),
    };
    Some(Outcome { drop_reason: dropped.by.name.copied(), ..outcome })
}

fn by_reply(journey: &Journey, reply: &Reply, now: Time, facts: &Facts) -> Outcome {
    // Another TC program can undo NAT after our last hook.
    let source_is_final = match reply.stage {
        Stage::InPod => true,
        Stage::Handed => journey.origin != Origin::Unseen && !facts.node.shares_tc,
        Stage::OnNode => false,
    };
    let error = |reason| Outcome::new(Verdict::ErrorAnswer, reason);
    match reply.status.rcode {
        _ if lost_sight_of(journey, reply, now, facts) => {
            Outcome::new(Verdict::Unanswered, Reason::CaptureLoss)
        }
        _ if source_is_final && reply.source != journey.asked.to => {
            Outcome::new(Verdict::BadReply, Reason::WrongSource)
        }
        _ if reply.status.malformed => Outcome::new(Verdict::BadReply, Reason::Malformed),
        None | Some(Rcode::NOERROR | Rcode::NXDOMAIN | Rcode::BADCOOKIE) => Outcome::OK,
        Some(Rcode::SERVFAIL) => error(Reason::Servfail),
        Some(Rcode::REFUSED) => error(Reason::Refused),
        Some(Rcode::FORMERR) => error(Reason::Formerr),
        Some(Rcode::NOTIMP) => error(Reason::Notimp),
        Some(_) => error(Reason::Other),
    }
}

/// Whether the reply's drop could be among events that were lost.
fn lost_sight_of(journey: &Journey, reply: &Reply, now: Time, facts: &Facts) -> bool {
    let until = if reply.stage == Stage::OnNode { now } else { reply.last_seen + DROP_LAG };
    // Without the query's entry there is no telling which sighting should be the reply's last.
    let from = if journey.first_point.is_entry() {
        reply.first_seen
    } else {
        journey.sent.before(DROP_LAG)
    };
    events_were_lost(journey, from, until, facts)
}

/// Whether any event was lost in that time, or one of the pods at either end had one refused.
fn events_were_lost(journey: &Journey, from: Time, to: Time, facts: &Facts) -> bool {
    let of_pod = |pod| facts.pods.get(&pod).is_some_and(|pod| pod.losses.overlap(from, to));
    facts.losses.overlap(from, to)
        || (facts.shedding.overlap(from, to)
            && (matches!(journey.origin, Origin::Pod(pod) if of_pod(pod))
                || matches!(journey.exit, Some(Exit::Pod(pod)) if of_pod(pod))))
}

/// The verdicts that rest on a packet not being seen, and so need everything else to be known.
fn by_silence(journey: &Journey, ending: Ending, now: Time, facts: &Facts) -> Outcome {
    let unanswered = |reason| Outcome::new(Verdict::Unanswered, reason);
    let silent = Outcome::new(Verdict::ResolverUnavailable, Reason::Silent);
    let hidden = match journey.origin {
        Origin::Pod(pod) => facts.pods.get(&pod).is_none_or(|pod| journey.sent < pod.hidden_until),
        Origin::Unseen | Origin::File => true,
        Origin::Node | Origin::Network => false,
    };
    // The query's own entry may be what was lost, a moment before it was first seen.
    let lost = events_were_lost(journey, journey.sent.before(DROP_LAG), now, facts);
    let to = journey.forwarded.map_or(journey.asked.to, |route| route.to);
    match journey.exit {
        _ if journey.origin == Origin::File => unanswered(Reason::NoVisibility),
        _ if ending == Ending::Stopped => unanswered(Reason::Stopped),
        _ if ending == Ending::Evicted || lost || journey.stream_gap => {
            unanswered(Reason::CaptureLoss)
        }
        _ if !client_exists(journey, facts) || journey.refusal == Some(Refusal::HungUp) => {
            unanswered(Reason::Stopped)
        }
        _ if hidden => unanswered(Reason::NoVisibility),
        Some(Exit::Pod(pod)) if !facts.exists(pod) => unanswered(Reason::Stopped),
        // Without drop events, a refusal on the way in looks the same as silence.
        Some(Exit::Pod(pod))
            if facts.node.sees_drops && facts.pods.get(&pod).is_some_and(|pod| pod.entered) =>
        {
            silent
        }
        None if facts.node.sees_drops && facts.is_local(to.ip) => silent,
        Some(Exit::Uplink(_)) if facts.is_cluster_dns(to.ip) && is_service_address(to, facts) => {
            Outcome::new(Verdict::ServiceNotProgrammed, Reason::Untranslated)
        }
        Some(Exit::Uplink(_)) if journey.refusal.is_some() => {
            Outcome::new(Verdict::LostInNetwork, Reason::IcmpUnreachable)
        }
        Some(Exit::Uplink(_)) => Outcome::new(Verdict::LostInNetwork, Reason::NoReply),
        _ => unanswered(Reason::NoVisibility),
    }
}

/// `--cluster-dns` can name a resolver's own address, which needs no translation.
fn is_service_address(to: Endpoint, facts: &Facts) -> bool {
    facts.cluster.backend(to.ip).is_none() && !facts.is_cloud_resolver(to.ip)
}

fn client_exists(journey: &Journey, facts: &Facts) -> bool {
    !matches!(journey.origin, Origin::Pod(pod) if !facts.exists(pod))
}
