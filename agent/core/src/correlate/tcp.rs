//! Matches TCP sightings to journeys: one for a connection's handshake, which gets a record only if
//! it fails, and one for each query in its stream.

use std::time::Duration;

use super::{
    Correlator, Detail, Notice,
    arena::Handle,
    journey::{Exit, Journey, Kept, Origin, Refusal, Routed},
    sighting::{DropCause, Point, Sighting},
};
use crate::{
    facts::Facts,
    wire::{
        dns::{Message, ReplyStatus},
        packet::{Endpoint, Route, Segment, Transport},
        stream::{Framed, Span},
    },
};

/// Queries outstanding on one connection; more are shed.
const MAX_PIPELINE: usize = 1024;
/// Replies in one segment that may answer nothing; the rest of it goes unread. Each is compared with
/// every query on the connection.
const MAX_STRAYS: usize = 16;
/// Sooner than any SYN is retransmitted.
const SAME_SYN: Duration = Duration::from_millis(100);

fn span(segment: &Segment<'_>) -> Span {
    Span { start: segment.seq, len: u32::from(segment.syn) + segment.data.wire_len() as u32 }
}

impl Correlator {
    pub(super) fn segment(
        &mut self,
        seen: &Sighting<'_>,
        route: Route,
        segment: &Segment<'_>,
        facts: &Facts,
    ) {
        let skb = seen.skb;
        // Segments are cloned and merged on their way, so a buffer's address alone identifies nothing.
        let seen = &Sighting { skb: 0, ..*seen };
        let forged = || self.connections.strays.get(skb) == Some(Some(segment.seq));
        if seen
            .point
            .kernel_drop()
            .is_some_and(|drop| drop.cause == DropCause::Unexplained || forged())
        {
            return;
        }
        let answered = facts
            .is_dns_port(route.from.port)
            .then(|| self.answered_connection(seen.point, route, segment))
            .flatten();
        if matches!(seen.point, Point::FromPod(_)) && !facts.is_dns_port(route.to.port) {
            self.connections.strays.insert(skb, answered.is_none().then_some(segment.seq));
        }
        let handle = match answered {
            Some(handle) => {
                self.server_segment(handle, seen, route, segment, facts);
                handle
            }
            None if facts.is_dns_port(route.to.port) => {
                let Some(handle) = self.asking_connection(seen, route, segment, facts) else {
                    return;
                };
                self.client_segment(handle, seen, route, segment, facts);
                handle
            }
            None => return,
        };
        let Some(connection) = self.connections.get_mut(handle) else { return };
        connection.last_seen = seen.time;
        connection.ended |= segment.fin || segment.reset;
        let as_client_sees = route == connection.asked
            || Route { from: route.to, to: route.from } == connection.asked;
        if self.detail == Detail::Packets
            && as_client_sees
            && seen.point.kernel_drop().is_none()
            && connection.packets.len() < MAX_PIPELINE
            && connection.packets.iter().all(|(kept, _)| *kept != span(segment))
        {
            connection.packets.push((
                span(segment),
                Kept { time: seen.time, bytes: seen.packet.to_vec(), part: None },
            ));
        }
        self.connections.account(handle);

        let Some(connection) = self.connections.get_mut(handle) else { return };
        let skipped = connection.queries.take_skipped() | connection.replies.take_skipped();
        connection.journeys.retain(|&journey| {
            self.table
                .open_mut(journey)
                .into_iter()
                .for_each(|journey| journey.stream_gap |= skipped);
            self.table.get(journey).is_some()
        });
    }

    /// The journey that sent the byte at `seq`.
    pub(super) fn sender_of(&self, route: Route, seq: u32) -> Option<Handle> {
        let connection =
            self.connections.get(self.connections.find(route.from, |it| it.goes_to(route.to))?)?;
        let sent = |&handle: &Handle| {
            self.table.get(handle).is_some_and(|it| it.span.overlaps(Span { start: seq, len: 1 }))
        };
        connection.journeys.iter().copied().find(sent)
    }

    fn answered_connection(
        &mut self,
        point: Point,
        route: Route,
        segment: &Segment<'_>,
    ) -> Option<Handle> {
        // On loopback the SYN is seen after NAT and all that comes back after its undoing.
        if let (Point::Loopback, true, Some(ack)) =
            (point, segment.syn || segment.reset, segment.ack)
            && let Some(Some(handle)) = self.connections.in_transit.get(ack.wrapping_sub(1))
            && self
                .connections
                .get(handle)
                .is_some_and(|it| it.first_point == point && it.isn == Some(ack.wrapping_sub(1)))
        {
            self.connections.forward(handle, Route { from: route.to, to: route.from });
            return Some(handle);
        }
        // The acknowledgement identifies a handshake's answer, whatever address it comes from.
        let answers_syn =
            |isn: u32| (segment.syn || segment.reset) && segment.ack == Some(isn.wrapping_add(1));
        self.connections.find(route.to, |it| {
            (it.goes_to(route.from) || it.isn.is_some_and(answers_syn))
                && !Exit::rules_out(it.exit, point)
        })
    }

    fn asking_connection(
        &mut self,
        seen: &Sighting<'_>,
        route: Route,
        segment: &Segment<'_>,
        facts: &Facts,
    ) -> Option<Handle> {
        // The answer to someone else's connection, whose source port happens to be a DNS port.
        if segment.syn && segment.ack.is_some() {
            return None;
        }
        let origin = Origin::of(seen.point, route, facts);
        let known = self.connections.find(route.from, |it| {
            let same = if seen.point.is_entry() {
                it.asked == route && it.origin == origin
            } else {
                it.goes_to(route.to)
            };
            same && (!segment.syn || it.isn == Some(segment.seq))
        });
        let entered =
            || self.connections.in_transit.get(segment.seq).filter(|_| !seen.point.is_entry());
        // A connection that was first seen halfway gives way to the one that has since entered.
        let halfway = |&handle: &Handle| {
            self.connections
                .get(handle)
                .is_some_and(|it| !it.first_point.is_entry() && it.first_point != Point::File)
        };
        let handle = match known
            .filter(halfway)
            .and_then(|_| entered())
            .or(known.map(Some))
            .or_else(entered)
        {
            Some(handle) => handle,
            None => match seen.point.kernel_drop() {
                Some(drop) if drop.cause == DropCause::Bystander || !segment.syn => return None,
                // One byte may be a keep-alive.
                _ if !segment.syn && segment.data.wire_len() < 2 => return None,
                _ => self.connections.open(seen.time, seen.point, origin, route),
            },
        };
        if seen.point.is_entry() || seen.point == Point::File {
            self.connections.in_transit.insert(segment.seq, handle);
        }
        let connection = self.connections.get(handle?)?;
        if !seen.point.is_entry() && (route != connection.asked || connection.forwarded.is_none()) {
            self.connections.forward(handle?, route);
        }
        handle
    }

    fn client_segment(
        &mut self,
        handle: Handle,
        seen: &Sighting<'_>,
        route: Route,
        segment: &Segment<'_>,
        facts: &Facts,
    ) {
        let Some(connection) = self.connections.get_mut(handle) else { return };
        let sent = span(segment);
        let first_byte = segment.seq.wrapping_add(segment.syn.into());
        connection.exit = Exit::after(connection.exit, seen.point);
        let again = seen.point == connection.first_point && route == connection.asked;
        let unseen = connection.queries.awaits(first_byte);
        let mut queries = Vec::new();
        let mut replies = Vec::new();
        // A drop event lacks the payload, so a query dropped before any hook has no question.
        let unreadable =
            seen.point.kernel_drop().is_some_and(|drop| {
                !matches!(drop.cause, DropCause::Bystander | DropCause::NoSocket)
            }) && unseen
                && segment.data.wire_len() > 1
                && !std::mem::replace(&mut connection.reported, true);
        let handshake = segment.syn && connection.isn.replace(segment.seq).is_none();
        if segment.syn {
            connection.queries.start(first_byte);
        }
        if seen.point.kernel_drop().is_none() {
            segment.ack.inspect(|&ack| connection.replies.acknowledged(ack, &mut replies));
            if segment.data.wire_len() > 0 {
                connection.queries.push(first_byte, segment.data, &mut queries);
            }
        }
        if handshake || unreadable {
            self.open_on(handle, seen, Span { len: 1, ..sent }, None, facts);
        }
        self.open_queries(handle, seen, &queries, facts);
        self.match_replies(handle, seen, route.to, &replies, facts);

        let Some(connection) = self.connections.get(handle) else { return };
        let keep = self.detail == Detail::Packets && route == connection.asked;
        for &journey in &connection.journeys {
            if self.table.get(journey).is_some_and(|it| it.span.overlaps(sent)) {
                self.table.update(journey, seen.time, facts, |journey| {
                    if again && journey.is_pending() && seen.time > journey.attempt.time + SAME_SYN
                    {
                        journey.attempts += 1;
                        journey.attempt.time = seen.time;
                    }
                    if keep && journey.attempt.time == seen.time {
                        journey.keep(seen.time, seen.packet);
                    }
                    journey.query_seen(seen, route, facts);
                });
            }
        }
    }

    fn server_segment(
        &mut self,
        handle: Handle,
        seen: &Sighting<'_>,
        route: Route,
        segment: &Segment<'_>,
        facts: &Facts,
    ) {
        let Some(connection) = self.connections.get_mut(handle) else { return };
        let sent = span(segment);
        let first_byte = segment.seq.wrapping_add(segment.syn.into());
        let drop = seen.point.kernel_drop();
        let mut unseen = segment.data.wire_len() > 0 && connection.replies.awaits(first_byte);
        if drop.is_none() {
            let mut queries = Vec::new();
            let mut replies = Vec::new();
            if segment.syn {
                connection.replies.start(first_byte);
            } else if !segment.reset {
                segment.ack.inspect(|&ack| connection.queries.acknowledged(ack, &mut queries));
            }
            if segment.data.wire_len() > 0 {
                connection.replies.push(first_byte, segment.data, &mut replies);
                self.note_resolver(seen.point, facts);
            }
            self.open_queries(handle, seen, &queries, facts);
            self.match_replies(handle, seen, route.from, &replies, facts);
        }

        let Some(connection) = self.connections.get(handle) else { return };
        let accepted =
            || (ReplyStatus { rcode: None, truncated: false, malformed: false }, Box::default());
        for &handle in &connection.journeys {
            self.table.update(handle, seen.time, facts, |journey| {
                let handshake = journey.id.is_none();
                let carries_reply = match &journey.reply {
                    _ if handshake => segment.syn,
                    Some(reply) => reply.span.overlaps(sent),
                    None => false,
                };
                match drop {
                    // Bytes that no hook saw belong to the oldest query that still waits.
                    Some(drop)
                        if carries_reply
                            || (journey.reply.is_none() && std::mem::take(&mut unseen)) =>
                    {
                        journey.reply_dropped(seen, drop);
                    }
                    None if carries_reply && !journey.saw_reply_at(seen) => {
                        journey.reply_seen(seen, route.from, accepted)
                    }
                    None if journey.reply.is_none() && (segment.reset || segment.fin) => {
                        journey.refusal.get_or_insert(if handshake {
                            Refusal::Closed
                        } else {
                            Refusal::HungUp
                        });
                    }
                    _ => {}
                }
            });
        }
    }

    fn open_queries(
        &mut self,
        handle: Handle,
        seen: &Sighting<'_>,
        queries: &[Framed],
        facts: &Facts,
    ) {
        for framed in queries {
            if let Some(message) = Message::new(framed.data()).filter(|message| message.is_query())
            {
                self.open_on(handle, seen, framed.span, Some(message), facts);
            }
        }
    }

    fn open_on(
        &mut self,
        handle: Handle,
        seen: &Sighting<'_>,
        span: Span,
        message: Option<Message<'_>>,
        facts: &Facts,
    ) {
        let Some(connection) = self.connections.get(handle) else { return };
        if connection.journeys.len() >= MAX_PIPELINE {
            self.connections.shed += 1;
            return;
        }
        let mut journey = Journey::new(
            seen.time,
            connection.first_point,
            connection.origin,
            Transport::Tcp,
            connection.asked,
        );
        journey.span = span;
        journey.process = connection.process;
        journey.id = message.map(|message| message.id);
        journey.question = message.and_then(Message::question).map(|question| question.to_owned());
        journey.forwarded = connection.forwarded.filter(|_| connection.replies.is_started());
        if let Some(opened) = self.open(journey, facts)
            && let Some(connection) = self.connections.get_mut(handle)
        {
            connection.process = self.table.get(opened).and_then(|journey| journey.process);
            connection.journeys.push(opened);
        }
    }

    fn match_replies(
        &mut self,
        handle: Handle,
        seen: &Sighting<'_>,
        server: Endpoint,
        replies: &[Framed],
        facts: &Facts,
    ) {
        let detail = self.detail;
        let Some(connection) = self.connections.get_mut(handle) else { return };
        let mut strays = 0;
        for (span, message) in
            replies.iter().filter_map(|framed| Some((framed.span, Message::new(framed.data())?)))
        {
            let waits = |it: &Journey| {
                it.id == Some(message.id) && it.reply.is_none() && it.asks(message.question())
            };
            let Some(&journey) =
                connection.journeys.iter().find(|&&it| self.table.get(it).is_some_and(waits))
            else {
                strays += 1;
                if strays > MAX_STRAYS {
                    return connection.replies.note_skipped();
                }
                continue;
            };
            if !self.table.is_open(journey) {
                self.notices.push(Notice::Late(journey, seen.time, message.status()));
            }
            self.table.update(journey, seen.time, facts, |journey| {
                journey.reply_seen(seen, server, || Self::first_look(detail, message));
                journey.reply.iter_mut().for_each(|reply| reply.span = span);
            });
        }
    }
}
