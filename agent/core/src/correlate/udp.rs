//! Matches UDP sightings to journeys, through NAT.
//!
//! A query is new where it enters the node. Further on, its addresses may both have changed, so it
//! is recognised by its content and its packet's identity; the addresses seen there then find the
//! reply.

use std::{hash::BuildHasher, time::Duration};

use super::{
    Correlator, Detail, Notice,
    arena::Handle,
    index::Handles,
    journey::{Attempt, Direction, Exit, Journey, Origin, Routed},
    sighting::{Point, Sighting},
};
use crate::{
    facts::Facts,
    wire::{
        dns::Message,
        packet::{Captured, Ip, Route, Transport},
    },
};

/// In a file, the same packet within this time is a second sighting and not a retransmission.
const SAME_PACKET: Duration = Duration::from_millis(10);
/// Two queries from one socket within this time are a parallel pair.
const PAIR: Duration = Duration::from_millis(10);

pub struct Datagram<'a> {
    pub seen: &'a Sighting<'a>,
    pub ip: &'a Ip<'a>,
    pub route: Route,
    /// The packet, or its fragments.
    pub packets: &'a [&'a [u8]],
}

/// What was last seen at a kernel address.
#[derive(Clone, Copy)]
pub struct BufferTrace {
    mark: u32,
    direction: Direction,
    /// `None` for a query that was shed, or a reply that was not its pod's to send.
    journey: Option<Handle>,
}

impl Correlator {
    pub(super) fn datagram(&mut self, datagram: &Datagram<'_>, data: Captured<'_>, facts: &Facts) {
        let Route { from, to } = datagram.route;
        match Message::new(data) {
            // mDNS shares port 5353 with some resolvers, and is answered to the group.
            _ if to.port == 5353 && to.ip.is_multicast() => {}
            Some(message) if message.is_query() && facts.is_dns_port(to.port) => {
                self.query(datagram, message, facts);
            }
            Some(message) if facts.is_dns_port(from.port) => self.reply(datagram, message, facts),
            None if data.missing > 0 => self.drop_without_payload(datagram, facts),
            _ => {}
        }
    }

    fn query(&mut self, datagram: &Datagram<'_>, message: Message<'_>, facts: &Facts) {
        let Datagram { seen, ip, route, .. } = *datagram;
        let digest = self.digest(message);
        let entered = if seen.point.is_entry() {
            None
        } else {
            self.entered_as(datagram, digest, message.id, facts)
        };
        if entered.is_none() && self.was_disowned(datagram) {
            return;
        }
        let known = entered.or_else(|| self.known_as(datagram, message, facts));
        let handle = match known.and_then(|handle| Some((handle, self.table.get(handle)?))) {
            Some((handle, journey)) if !is_sent_again(journey, datagram) => {
                self.absorb_unseen(handle, datagram, message, facts);
                Some(handle)
            }
            Some((handle, journey))
                if self.table.is_open(handle)
                    && journey.is_pending()
                    && seen.time < journey.sent + facts.settings.timeout * 9 / 10 =>
            {
                self.table.update(handle, seen.time, facts, |journey| {
                    journey.attempts = journey.attempts.saturating_add(1)
                });
                self.attempt(handle, datagram, digest, facts);
                Some(handle)
            }
            _ if seen.point.kernel_drop().is_some_and(|drop| drop.cause.may_be_harmless()) => {
                return;
            }
            _ => self
                .open_query(datagram, message, facts)
                .inspect(|&handle| self.attempt(handle, datagram, digest, facts)),
        };
        if seen.skb != 0 {
            self.by_skb.insert(
                seen.skb,
                BufferTrace { mark: ip.mark, direction: Direction::Query, journey: handle },
            );
        }
        let Some(handle) =
            handle.filter(|_| !matches!(seen.point, Point::FromPod(_) | Point::In(_)))
        else {
            return;
        };
        self.table
            .update(handle, seen.time, facts, |journey| journey.query_seen(seen, route, facts));
        if matches!(seen.point, Point::Out(_) | Point::ToPod(_) | Point::InPod(_)) {
            self.table.set_transit(handle, None);
        }
    }

    /// A digest of what NAT leaves alone, and even a drop event's short copy includes.
    fn digest(&self, message: Message<'_>) -> u64 {
        let bytes = message.data.bytes;
        self.hasher.hash_one((&bytes[..bytes.len().min(64)], message.data.wire_len()))
    }

    /// The journey whose packet this is, further on its way through the node.
    fn entered_as(
        &self,
        datagram: &Datagram<'_>,
        digest: u64,
        id: u16,
        facts: &Facts,
    ) -> Option<Handle> {
        let Datagram { seen, ip, route, .. } = *datagram;
        let entered = self.table.in_transit(digest).rev();
        let mut marked = entered.clone().filter(|(_, it)| it.attempt.mark == ip.mark);
        let found = if seen.point == Point::File {
            marked.find(|(_, it)| {
                ip.hop_limit < it.attempt.hop_limit
                    || (ip.source.is_ipv4() && ip.mark != 0 && it.asked.from == route.from)
            })
        } else {
            // Defragmenting or flooding changes the address of the packet's buffer.
            (marked.clone().find(|(_, it)| it.attempt.skb == seen.skb))
                .or_else(|| marked.clone().find(|(_, it)| it.asked.from == route.from))
                .or_else(|| marked.find(|(_, it)| ip.mark != 0 && it.first_point.is_entry()))
                // An earlier attempt can wait for a neighbour until after the next has entered.
                .or_else(|| {
                    let earlier = |it: &Journey| {
                        it.attempt.earlier_mark == Some(ip.mark)
                            || (it.asked.from == route.from && !it.fanned_out)
                    };
                    entered.clone().find(|(_, it)| it.attempts > 1 && earlier(it))
                })
                // After lost events this may be a retransmission whose entry went unseen.
                .or_else(|| {
                    let mut waiting = entered.filter(|&(handle, _)| self.table.is_open(handle));
                    let only = waiting.next().filter(|_| waiting.next().is_none())?;
                    let unclaimed =
                        self.table.asked_by(route.from, id).all(|(handle, _)| handle == only.0);
                    (unclaimed && facts.losses.overlap(only.1.sent, seen.time)).then_some(only)
                })
        };
        found.map(|(handle, _)| handle)
    }

    /// The latest journey with this packet's very addresses, ID and question.
    fn known_as(
        &self,
        datagram: &Datagram<'_>,
        message: Message<'_>,
        facts: &Facts,
    ) -> Option<Handle> {
        let Datagram { seen, route, .. } = *datagram;
        let mut asked = self.table.asked_by(route.from, message.id);
        let found = asked.rfind(|(_, it)| {
            // A pod is its interface: one that forges another's address gets a journey of its own.
            let same = if seen.point.is_entry() {
                it.asked == route && it.origin == Origin::of(seen.point, route, facts)
            } else {
                it.goes_to(route.to)
            };
            same && it.asks(message.question())
        });
        found.map(|(handle, _)| handle)
    }

    /// Whether this very packet was found to belong to no journey where it entered the node.
    fn was_disowned(&self, &Datagram { seen, ip, .. }: &Datagram<'_>) -> bool {
        let disowned = |trace: BufferTrace| trace.journey.is_none() && trace.mark == ip.mark;
        !seen.point.is_entry() && seen.skb != 0 && self.by_skb.get(seen.skb).is_some_and(disowned)
    }

    fn open_query(
        &mut self,
        datagram: &Datagram<'_>,
        message: Message<'_>,
        facts: &Facts,
    ) -> Option<Handle> {
        let Datagram { seen, route, .. } = *datagram;
        let question = message.question();
        if question.is_none() && !message.may_lack_question() {
            return None;
        }
        let origin = Origin::of(seen.point, route, facts);
        let mut journey = Journey::new(seen.time, seen.point, origin, Transport::Udp, route);
        journey.id = Some(message.id);
        journey.question = question.map(|question| question.to_owned());
        let handle = self.open(journey, facts)?;
        if seen.point == Point::Loopback {
            self.on_loopback.insert(message.id, handle);
        }
        if let Some(other) = self.by_socket.insert(route.from, handle)
            && self.table.get(other).is_some_and(|other| seen.time < other.sent + PAIR)
        {
            for handle in [other, handle] {
                self.table.open_mut(handle).into_iter().for_each(|journey| journey.paired = true);
            }
        }
        Some(handle)
    }

    /// Notes the packet of a first or repeated attempt, to know it again further on.
    fn attempt(&mut self, handle: Handle, datagram: &Datagram<'_>, digest: u64, facts: &Facts) {
        let Datagram { seen, ip, packets, .. } = *datagram;
        let Some(journey) = self.table.open_mut(handle) else { return };
        journey.attempt = Attempt {
            time: seen.time,
            skb: seen.skb,
            mark: ip.mark,
            hop_limit: ip.hop_limit,
            left: false,
            earlier_mark: (journey.attempts > 1).then_some(journey.attempt.mark),
        };
        if self.detail == Detail::Packets {
            self.table.update(handle, seen.time, facts, |journey| {
                packets.iter().for_each(|packet| journey.keep(seen.time, packet));
            });
        }
        if matches!(seen.point, Point::FromPod(_) | Point::In(_) | Point::File) {
            self.table.set_transit(handle, Some(digest));
        }
    }

    /// Drops the journey that an earlier attempt started halfway, because its entry was lost.
    fn absorb_unseen(
        &mut self,
        handle: Handle,
        datagram: &Datagram<'_>,
        message: Message<'_>,
        facts: &Facts,
    ) {
        let Datagram { seen, route, .. } = *datagram;
        if !facts.losses.overlap(seen.time.before(facts.settings.timeout), seen.time) {
            return;
        }
        let halfway = self.table.asked_by(route.from, message.id).find(|&(other, it)| {
            other != handle
                && self.table.is_open(other)
                && !it.first_point.is_entry()
                && it.asked == route
                && it.is_pending()
                && it.asks(message.question())
        });
        if let Some((other, attempts)) = halfway.map(|(other, it)| (other, it.attempts)) {
            self.table.release(other);
            self.table.update(handle, seen.time, facts, |journey| journey.attempts += attempts);
        }
    }

    /// The journeys that a reply answers, oldest first.
    pub(super) fn answered_by(&self, point: Point, route: Route, message: Message<'_>) -> Handles {
        let question = message.question();
        let asked = self.table.asked_by(route.to, message.id);
        let asked = asked.filter(|(_, it)| it.asks(question) && !Exit::rules_out(it.exit, point));
        let exact: Handles = asked
            .clone()
            .filter(|(_, it)| it.goes_to(route.from))
            .map(|(handle, _)| handle)
            .collect();
        // On loopback the query is seen after NAT and the reply after its undoing, so both of
        // their addresses can differ.
        if point == Point::Loopback && asked.clone().next().is_none() && question.is_some() {
            let fits =
                |&handle: &Handle| self.table.get(handle).is_some_and(|it| it.asks(question));
            return self.on_loopback.get(message.id).filter(fits).into_iter().collect();
        }
        // A reply from a stranger counts only where it cannot be meant for a sibling, as with musl,
        // which asks all its nameservers from one socket with one ID.
        if exact.is_empty() && question.is_some() {
            return asked.filter(|(_, it)| !it.fanned_out).map(|(handle, _)| handle).collect();
        }
        exact
    }

    fn reply(&mut self, datagram: &Datagram<'_>, message: Message<'_>, facts: &Facts) {
        let Datagram { seen, ip, route, packets } = *datagram;
        let handles = self.answered_by(seen.point, route, message);
        if let Some(drop) = seen.point.kernel_drop() {
            // The drop of a forgery says nothing of the real reply.
            if !self.was_disowned(datagram) {
                for handle in handles {
                    self.table.update(handle, seen.time, facts, |journey| {
                        journey.reply_dropped(seen, drop)
                    });
                }
            }
            return;
        }
        let newest = handles.last().copied();
        if seen.skb != 0 && (newest.is_some() || matches!(seen.point, Point::FromPod(_))) {
            let trace = BufferTrace { mark: ip.mark, direction: Direction::Reply, journey: newest };
            self.by_skb.insert(seen.skb, trace);
        }
        let Some(newest) = newest else { return };
        self.note_resolver(seen.point, facts);
        if !handles.iter().any(|&handle| self.table.is_open(handle)) {
            return self.notices.push(Notice::Late(newest, seen.time, message.status()));
        }
        let detail = self.detail;
        for &handle in &handles {
            self.table.update(handle, seen.time, facts, |journey| {
                // An earlier query that was dropped is not answered by its successor's reply.
                if handle != newest && journey.dropped.is_some() {
                    return;
                }
                journey.reply_seen(seen, route.from, || Self::first_look(detail, message));
                if detail == Detail::Packets {
                    journey.keep_reply(seen.time, packets);
                }
            });
        }
    }

    /// A driver may leave the payload outside the part of a packet that a drop event copies.
    fn drop_without_payload(&mut self, datagram: &Datagram<'_>, facts: &Facts) {
        let Datagram { seen, ip, route, .. } = *datagram;
        let Some(drop) = seen.point.kernel_drop() else { return };
        let Some(BufferTrace { mark, direction, journey: Some(handle) }) =
            self.by_skb.get(seen.skb)
        else {
            return;
        };
        self.table.update(handle, seen.time, facts, |journey| {
            // The address is soon reused, so the rest must fit too.
            let shares_an_end =
                [Some(journey.asked), journey.forwarded].into_iter().flatten().any(|known| {
                    let client = if direction == Direction::Query { route.from } else { route.to };
                    known.from == client
                });
            match direction {
                _ if mark != ip.mark || !shares_an_end => {}
                Direction::Query => journey.query_seen(seen, route, facts),
                Direction::Reply => journey.reply_dropped(seen, drop),
            }
        });
    }
}

/// Whether the client sent this packet anew, or it is the known one seen at another point.
fn is_sent_again(journey: &Journey, datagram: &Datagram<'_>) -> bool {
    let Datagram { seen, ip, route, .. } = *datagram;
    match (journey.first_point, seen.point) {
        _ if route != journey.asked => false,
        (_, Point::File) => {
            ip.hop_limit >= journey.attempt.hop_limit
                && (ip.mark != journey.attempt.mark
                    || seen.time >= journey.attempt.time + SAME_PACKET)
        }
        // The node's own query is first seen wherever it leaves or is dropped.
        (Point::Dropped(_), _) => true,
        (first, point) => first == point,
    }
}
