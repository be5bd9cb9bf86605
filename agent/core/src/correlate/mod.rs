//! Joins all sightings of a query into one [`Journey`]: left the pod, translated, left the node,
//! dropped, answered.
//!
//! Sightings and time go into the [`Correlator`]; it reads no clock and does no I/O.

mod arena;
mod connections;
mod fragmented;
mod index;
mod journey;
mod processes;
mod quota;
mod sighting;
mod table;
mod tcp;
mod udp;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use self::{
    connections::Connections, fragmented::Fragmented, index::Recent, journey::Routed,
    processes::Processes, table::JourneyTable, udp::BufferTrace,
};
use crate::{
    facts::{Facts, PodId},
    time::Time,
    wire::{
        dns::{Message, ReplyStatus},
        packet::{Content, Endpoint, IcmpError, Ip, Route, Transport},
    },
};

pub use arena::Handle;
pub use journey::{Direction, Exit, Journey, Origin, Refusal, Reply, Stage};
pub use sighting::{DropCause, KernelDrop, Point, ProcessName, Sighting, SocketUse};
pub use table::{Ending, LINGER};

/// How much of each query's packets someone wants to see.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Detail {
    #[default]
    Outcome,
    Answers,
    Packets,
}

/// Something that the correlator's owner should act on.
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    /// A pod's query to something other than cluster DNS, or from a pod not yet looked at.
    Unusual(PodId, Handle),
    /// A pod sent a reply, so it is a resolver.
    Answers(PodId),
    /// A reply came after its query's record. The journey is kept until it is forgotten.
    Late(Handle, Time, ReplyStatus),
}

pub struct Correlator {
    pub detail: Detail,
    pub notices: Vec<Notice>,
    table: JourneyTable,
    connections: Connections,
    fragmented: Fragmented,
    /// UDP packets by kernel address, for drop events that lack the payload.
    by_skb: Recent<u64, BufferTrace>,
    /// Each socket's latest UDP query.
    by_socket: Recent<Endpoint, Handle>,
    /// The latest UDP query on loopback with each ID.
    on_loopback: Recent<u16, Handle>,
    processes: Processes,
    hasher: foldhash::fast::RandomState,
}

impl Default for Correlator {
    fn default() -> Self {
        Self {
            detail: Detail::default(),
            notices: Vec::new(),
            table: JourneyTable::new(),
            connections: Connections::new(),
            fragmented: Fragmented::new(),
            by_skb: Recent::default(),
            by_socket: Recent::default(),
            on_loopback: Recent::default(),
            processes: Processes::default(),
            hasher: Default::default(),
        }
    }
}

impl Correlator {
    pub fn observe(&mut self, seen: &Sighting<'_>, facts: &Facts) {
        let Some(ip) = Ip::parse(seen.packet) else { return };
        if ip.fragment.is_some() {
            return self.fragment(seen, &ip, facts);
        }
        match ip.content() {
            Some(Content::Udp(route, data)) => {
                self.datagram(
                    &udp::Datagram { seen, ip: &ip, route, packets: &[seen.packet] },
                    data,
                    facts,
                );
            }
            Some(Content::Tcp(route, segment)) => self.segment(seen, route, &segment, facts),
            Some(Content::Error(error, quoted)) => self.icmp(seen, &ip, error, &quoted, facts),
            None => {}
        }
    }

    pub fn socket_used(&mut self, used: &SocketUse, facts: &Facts) {
        self.processes.insert((used.pod, used.transport, used.local_port), used.time, used.process);
        if used.unroutable {
            let ip: IpAddr = if used.to.ip.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            let route = Route { from: Endpoint { ip, port: used.local_port }, to: used.to };
            let origin = used.pod.map_or(Origin::Node, Origin::Pod);
            let journey = Journey::new(used.time, Point::Loopback, origin, used.transport, route);
            if let Some(handle) = self.open(journey, facts) {
                self.table.update(handle, used.time, facts, |journey| journey.unroutable = true);
            }
        }
    }

    /// Hands each journey whose record is due by `now` to `ended`.
    pub fn advance(&mut self, now: Time, facts: &Facts, mut ended: impl FnMut(&Journey, Ending)) {
        while let Some((handle, ending)) = self.table.next_due(now) {
            self.end(handle, now, ending, &mut ended);
        }
        self.connections
            .expire(now, facts.settings.timeout, |journey| self.table.get(journey).is_some());
        self.fragmented.expire(now, facts.settings.timeout);
    }

    /// Hands each journey that has its reply to `ended`, without waiting for a drop.
    pub fn release_answered(&mut self, now: Time, mut ended: impl FnMut(&Journey, Ending)) {
        while let Some(handle) = self.table.next_held(Time::NEVER) {
            self.end(handle, now, Ending::Concluded, &mut ended);
        }
    }

    /// Hands every open journey to `ended`.
    pub fn stop(&mut self, now: Time, mut ended: impl FnMut(&Journey, Ending)) {
        for handle in self.table.all_open() {
            self.end(handle, now, Ending::Stopped, &mut ended);
        }
    }

    fn end(
        &mut self,
        handle: Handle,
        now: Time,
        ending: Ending,
        ended: &mut impl FnMut(&Journey, Ending),
    ) {
        if let Some(journey) = self.table.open_mut(handle) {
            if self.detail == Detail::Packets && !journey.is_accepted_handshake() {
                self.connections.hand_over_packets(journey);
            }
            ended(journey, ending);
            self.table.close(handle, now);
        }
    }

    pub fn journey(&self, handle: Handle) -> Option<&Journey> {
        self.table.get(handle)
    }

    /// The journey, if its record is still to come.
    pub fn open_journey(&mut self, handle: Handle) -> Option<&mut Journey> {
        self.table.open_mut(handle)
    }

    /// Drops a journey that has had its late reply.
    pub fn forget(&mut self, handle: Handle) {
        self.table.release(handle);
    }

    pub fn is_busy(&self) -> bool {
        self.table.is_busy()
    }

    /// Frees the room that a flood has left empty, and returns whether there was any.
    pub fn shrink(&mut self) -> bool {
        self.table.shrink() | self.connections.shrink()
    }

    /// How many queries, connections and datagrams found no room since this was last asked.
    pub fn take_shed(&mut self) -> u64 {
        [&mut self.table.shed, &mut self.connections.shed, &mut self.fragmented.pieces.shed]
            .into_iter()
            .map(std::mem::take)
            .sum()
    }

    fn open(&mut self, mut journey: Journey, facts: &Facts) -> Option<Handle> {
        let pod = if let Origin::Pod(pod) = journey.origin { Some(pod) } else { None };
        let asked = journey.asked;
        if journey.process.is_none() && (pod.is_some() || journey.origin == Origin::Node) {
            journey.process =
                self.processes.get((pod, journey.transport, asked.from.port), journey.sent);
        }
        let usual = |pod| {
            facts.is_cluster_dns(asked.to.ip)
                && !asked.from.ip.is_unspecified()
                && facts.pods.get(&pod).is_some_and(|pod| pod.inspected.is_some())
        };
        let handle = self.table.open(journey, facts)?;
        self.notices.extend(pod.filter(|&pod| !usual(pod)).map(|pod| Notice::Unusual(pod, handle)));
        Some(handle)
    }

    fn icmp(
        &mut self,
        seen: &Sighting<'_>,
        ip: &Ip<'_>,
        error: IcmpError,
        quoted: &Ip<'_>,
        facts: &Facts,
    ) {
        let Some((transport, route)) = quoted.route() else { return };
        let from_backend = ip.source == quoted.destination;
        let refusal = match error {
            IcmpError::PortUnreachable if from_backend => Refusal::Closed,
            _ => Refusal::Unreachable { from_backend },
        };
        let handle = match (transport, quoted.content()) {
            (Transport::Tcp, _) => quoted.quoted_seq().and_then(|seq| self.sender_of(route, seq)),
            (_, Some(Content::Udp(_, data))) if let Some(message) = Message::new(data) => {
                let mut asked = self.table.asked_by(route.from, message.id);
                asked
                    .rfind(|(_, it)| it.goes_to(route.to) && it.asks(message.question()))
                    .map(|(handle, _)| handle)
            }
            // Some routers quote only eight bytes, without the ID.
            _ => (self.by_socket.get(route.from))
                .filter(|&handle| self.table.get(handle).is_some_and(|it| it.goes_to(route.to))),
        };
        if let Some(handle) = handle.filter(|_| seen.point.kernel_drop().is_none()) {
            // The first sighting wins: undoing NAT rewrites the error's source.
            self.table.update(handle, seen.time, facts, |journey| {
                if !Exit::rules_out(journey.exit, seen.point) {
                    journey.refusal.get_or_insert(refusal);
                }
            });
        }
    }

    /// What a journey keeps of a reply when it first sees it.
    fn first_look(detail: Detail, message: Message<'_>) -> (ReplyStatus, Box<[u8]>) {
        (
            message.status(),
            if detail >= Detail::Answers { message.data.bytes.into() } else { Box::default() },
        )
    }

    fn note_resolver(&mut self, point: Point, facts: &Facts) {
        if let Point::FromPod(id) = point
            && facts.pods.get(&id).is_some_and(|pod| !pod.answers)
        {
            self.notices.push(Notice::Answers(id));
        }
    }
}
