//! One query and everything that was seen to become of it.

use serde::{Deserialize, Serialize};

use super::sighting::{DropCause, KernelDrop, Point, ProcessName, Sighting};
use crate::{
    facts::{Facts, PodId, UplinkId},
    time::Time,
    wire::{
        dns::{Message, Question, QuestionRef, ReplyStatus},
        packet::{Captured, Endpoint, Route, Transport},
        stream::Span,
    },
};

/// Who asked.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Origin {
    Pod(PodId),
    Node,
    /// A client beyond an uplink.
    Network,
    /// A client whose packet we did not see enter the node.
    Unseen,
    File,
}

impl Origin {
    /// Who must have sent a query that is first seen at `point`.
    pub fn of(point: Point, route: Route, facts: &Facts) -> Self {
        match point {
            Point::FromPod(pod) => Self::Pod(pod),
            Point::In(_) => Self::Network,
            Point::File => Self::File,
            Point::Loopback => Self::Node,
            Point::Dropped(KernelDrop { pod: Some(pod), cause, .. })
                if route.to.ip.is_loopback()
                    || !matches!(cause, DropCause::NoSocket | DropCause::BufferFull) =>
            {
                Self::Pod(pod)
            }
            _ if facts.is_local(route.from.ip) => Self::Node,
            _ => Self::Unseen,
        }
    }
}

/// Where a query left the node's stack.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Exit {
    Uplink(UplinkId),
    Pod(PodId),
}

impl Exit {
    /// The exit of a query that was known to have left by `known`, and is now seen at `point`.
    pub(super) fn after(known: Option<Self>, point: Point) -> Option<Self> {
        match point {
            // The first of stacked uplinks is the one that was chosen; a bridge floods its uplink too.
            Point::Out(uplink) => known.or(Some(Self::Uplink(uplink))),
            Point::ToPod(pod) | Point::InPod(pod) => Some(Self::Pod(pod)),
            Point::Loopback | Point::File => None,
            Point::FromPod(_) | Point::In(_) | Point::Dropped(_) => known,
        }
    }

    /// Whether an answer that is seen at `point` must be forged: a pod cannot answer what left the node.
    pub(super) fn rules_out(known: Option<Self>, point: Point) -> bool {
        matches!((known, point), (Some(Self::Uplink(_)), Point::FromPod(_)))
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    Query,
    Reply,
}

#[derive(Clone, Copy, Debug)]
pub struct JourneyDrop {
    pub time: Time,
    pub direction: Direction,
    pub by: KernelDrop,
}

/// Word from the other side that no reply will come.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Refusal {
    /// A port unreachable from the address asked, or a reset to the SYN.
    Closed,
    /// Another ICMP error.
    Unreachable { from_backend: bool },
    /// The server ended an established connection.
    HungUp,
}

/// How far a reply has come.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Stage {
    OnNode,
    /// It reached the last hook that the node has before the client.
    Handed,
    InPod,
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub first_seen: Time,
    pub last_seen: Time,
    pub status: ReplyStatus,
    pub stage: Stage,
    /// Its source, as last seen.
    pub source: Endpoint,
    point: Point,
    skb: u64,
    /// A copy got through, so that a later drop is a duplicate's.
    settled: bool,
    /// Its place in a TCP stream.
    pub(super) span: Span,
    /// The message, kept only while someone reads answers.
    bytes: Box<[u8]>,
}

impl Reply {
    pub fn message(&self) -> Option<Message<'_>> {
        Message::new(Captured::whole(&self.bytes))
    }
}

/// A packet kept for `--pcap`.
#[derive(Clone, Debug)]
pub struct Kept {
    pub time: Time,
    pub bytes: Vec<u8>,
    /// `None` for another part of the query's TCP connection.
    pub part: Option<Direction>,
}

impl Kept {
    /// About how much memory it takes.
    pub(super) fn size(&self) -> usize {
        self.bytes.len() + 4 * size_of::<Self>()
    }
}

/// What identifies the latest attempt's packet across NAT.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Attempt {
    pub time: Time,
    pub skb: u64,
    pub mark: u32,
    pub earlier_mark: Option<u32>,
    pub hop_limit: u8,
    /// Whether it has been seen leaving.
    pub left: bool,
}

#[derive(Clone, Debug)]
pub struct Journey {
    pub origin: Origin,
    pub first_point: Point,
    pub transport: Transport,
    pub sent: Time,
    pub attempts: u32,
    /// The client and the nameserver, as first seen.
    pub asked: Route,
    /// The same after NAT, once the query has been seen going on.
    pub forwarded: Option<Route>,
    /// `None` for a TCP handshake, or a call that failed before any question.
    pub id: Option<u16>,
    pub question: Option<Question>,
    pub process: Option<ProcessName>,
    pub exit: Option<Exit>,
    pub reply: Option<Reply>,
    pub dropped: Option<JourneyDrop>,
    pub refusal: Option<Refusal>,
    /// Whether the first fragment of a reply came in.
    pub partial_reply: bool,
    /// Whether its socket sent another query at the same moment.
    pub paired: bool,
    /// Whether its socket asked another nameserver the same, with the same ID.
    pub(super) fanned_out: bool,
    /// Whether the send itself failed for want of a route.
    pub unroutable: bool,
    /// Whether bytes of its TCP connection went by unread.
    pub stream_gap: bool,
    /// Whether a finding has counted it already.
    pub counted: bool,
    pub packets: Vec<Kept>,
    pub(super) attempt: Attempt,
    /// Copies handed to pods, less those that proved to be a bridge's flooding.
    deliveries: u8,
    /// Its place in a TCP stream.
    pub(super) span: Span,
}

/// Something that a client sends to a server, and whose addresses NAT may rewrite on the way: a
/// query or a TCP connection.
pub(super) trait Routed {
    /// Its addresses as first seen.
    fn asked(&self) -> &Route;

    /// Its addresses after NAT, if it has been seen that far.
    fn forwarded(&self) -> Option<&Route>;

    /// Whether `server` is its destination, before or after NAT.
    fn goes_to(&self, server: Endpoint) -> bool {
        self.asked().to == server || self.forwarded().is_some_and(|route| route.to == server)
    }
}

impl Routed for Journey {
    fn asked(&self) -> &Route {
        &self.asked
    }

    fn forwarded(&self) -> Option<&Route> {
        self.forwarded.as_ref()
    }
}

impl Journey {
    pub(super) fn new(
        time: Time,
        point: Point,
        origin: Origin,
        transport: Transport,
        asked: Route,
    ) -> Self {
        Self {
            origin,
            first_point: point,
            transport,
            sent: time,
            attempts: 1,
            asked,
            forwarded: None,
            id: None,
            question: None,
            process: None,
            exit: None,
            reply: None,
            dropped: None,
            refusal: None,
            partial_reply: false,
            paired: false,
            fanned_out: false,
            unroutable: false,
            stream_gap: false,
            counted: false,
            packets: Vec::new(),
            attempt: Attempt { time, ..Attempt::default() },
            deliveries: 0,
            span: Span::default(),
        }
    }

    /// Where the query went after Service translation, if it got that far.
    pub fn backend(&self, facts: &Facts) -> Option<Endpoint> {
        // No hook sees a query go on to a process of the node's own.
        let arrived =
            facts.is_local(self.asked.to.ip) && (self.reply.is_some() || self.dropped.is_none());
        self.forwarded.map(|route| route.to).or(arrived.then_some(self.asked.to))
    }

    /// Whether this is a TCP handshake that the server accepted, which needs no record.
    pub fn is_accepted_handshake(&self) -> bool {
        self.id.is_none()
            && self.dropped.is_none()
            && self.reply.as_ref().is_some_and(|reply| reply.source == self.asked.to)
    }

    /// Whether `question` could be this query's. One that was not captured could be any.
    pub(super) fn asks(&self, question: Option<QuestionRef<'_>>) -> bool {
        question.zip(self.question.as_ref()).is_none_or(|(seen, ours)| seen.is(ours))
    }

    /// Whether the client is still waiting, so that the same query again is a retransmission.
    pub(super) fn is_pending(&self) -> bool {
        self.dropped.is_none()
            && self.refusal != Some(Refusal::Closed)
            && self.reply.as_ref().is_none_or(|reply| reply.stage == Stage::OnNode)
    }

    /// Takes in a sighting of the query.
    pub(super) fn query_seen(&mut self, seen: &Sighting<'_>, route: Route, facts: &Facts) {
        match seen.point {
            Point::FromPod(_) | Point::In(_) => return,
            Point::Dropped(drop) => return self.query_dropped(seen, drop, route, facts),
            Point::ToPod(_) => self.deliveries = self.deliveries.saturating_add(1),
            _ => {}
        }
        self.exit = Exit::after(self.exit, seen.point);
        if seen.point != Point::File || route != self.asked || self.forwarded.is_none() {
            self.forwarded = Some(route);
        }
        self.attempt.left = true;
        // It went on, so what was dropped was a copy.
        self.dropped
            .take_if(|dropped| dropped.direction == Direction::Query && dropped.by.pod.is_none());
    }

    fn query_dropped(&mut self, seen: &Sighting<'_>, by: KernelDrop, route: Route, facts: &Facts) {
        match by.cause {
            _ if self.reply.is_some() => {}
            DropCause::Bystander => {
                self.deliveries = self.deliveries.saturating_sub(1);
                self.exit.take_if(|exit| self.deliveries == 0 && matches!(exit, Exit::Pod(_)));
            }
            DropCause::Unexplained
                if self.attempt.left
                    || self.attempt.skb != seen.skb
                    || facts.is_local(route.to.ip) => {}
            cause => {
                if route.to != self.asked.to
                    || matches!(cause, DropCause::NoSocket | DropCause::BufferFull)
                {
                    self.forwarded.get_or_insert(route);
                }
                self.dropped =
                    Some(JourneyDrop { time: seen.time, direction: Direction::Query, by });
            }
        }
    }

    /// Takes in a sighting of a complete reply. `first` is called only if there was none before.
    pub(super) fn reply_seen(
        &mut self,
        seen: &Sighting<'_>,
        source: Endpoint,
        first: impl FnOnce() -> (ReplyStatus, Box<[u8]>),
    ) {
        let Sighting { time, point, skb, .. } = *seen;
        let stage = match (self.origin, point) {
            (Origin::Pod(client), Point::InPod(pod)) if client == pod => Stage::InPod,
            (Origin::Pod(client), Point::ToPod(pod)) if client == pod => Stage::Handed,
            (Origin::Network, Point::Out(_))
            | (Origin::Node | Origin::Unseen | Origin::File, _) => Stage::Handed,
            _ => Stage::OnNode,
        };
        // On loopback the query is seen after NAT and the reply after its undoing, so they differ.
        let source = if point == Point::Loopback { self.asked.to } else { source };
        let was_dropped = self.dropped.take().is_some();
        let Some(reply) = &mut self.reply else {
            let (status, bytes) = first();
            let settled = false;
            let span = Span::default();
            let first_seen = time;
            let last_seen = time;
            self.reply = Some(Reply {
                first_seen,
                last_seen,
                status,
                stage,
                source,
                point,
                skb,
                settled,
                span,
                bytes,
            });
            return;
        };
        let another_copy = point == reply.point || (point.is_entry() && stage < reply.stage);
        if !was_dropped && reply.stage >= Stage::Handed && another_copy {
            reply.settled = true;
            if source == self.asked.to {
                reply.source = source;
            }
        } else if was_dropped || stage >= reply.stage {
            reply.last_seen = time;
            reply.stage = stage;
            reply.source = source;
            reply.point = point;
            reply.skb = skb;
        }
    }

    pub(super) fn saw_reply_at(&self, seen: &Sighting<'_>) -> bool {
        self.reply
            .as_ref()
            .is_some_and(|reply| (reply.last_seen, reply.point) == (seen.time, seen.point))
    }

    /// Takes in the kernel's drop of a reply, or of a part of one.
    pub(super) fn reply_dropped(&mut self, seen: &Sighting<'_>, by: KernelDrop) {
        let same_packet = |reply: &Reply| reply.skb == seen.skb || reply.skb == 0 || seen.skb == 0;
        let counts = match (by.cause, &self.reply) {
            // A client that has stopped listening is no fault of the path.
            (DropCause::NoSocket | DropCause::Bystander, _) | (DropCause::Unexplained, None) => {
                false
            }
            (DropCause::Unexplained, Some(reply)) => {
                reply.stage == Stage::OnNode && reply.skb == seen.skb
            }
            (_, Some(reply)) => {
                !reply.settled && (reply.stage == Stage::OnNode || same_packet(reply))
            }
            (_, None) => true,
        };
        if counts {
            self.dropped = Some(JourneyDrop { time: seen.time, direction: Direction::Reply, by });
        }
    }

    /// About how much memory its answer and its packets take.
    pub(super) fn kept_bytes(&self) -> usize {
        self.packets.iter().map(Kept::size).sum::<usize>()
            + self.reply.as_ref().map_or(0, |reply| reply.bytes.len())
    }

    pub(super) fn forget_bytes(&mut self) {
        self.packets = Vec::new();
        self.reply.iter_mut().for_each(|reply| reply.bytes = Box::default());
    }

    /// Keeps a packet of the query, unless a flood of retransmissions has brought enough.
    pub(super) fn keep(&mut self, time: Time, packet: &[u8]) {
        if self.packets.len() < 16 {
            self.packets.push(Kept { time, bytes: packet.to_vec(), part: Some(Direction::Query) });
        }
    }

    /// Keeps the reply as last seen, which is with the addresses that the client knows.
    pub(super) fn keep_reply(&mut self, time: Time, packets: &[&[u8]]) {
        let part = Some(Direction::Reply);
        self.packets.retain(|kept| kept.part != part);
        self.packets.extend(packets.iter().map(|packet| Kept {
            time,
            bytes: packet.to_vec(),
            part,
        }));
    }
}
