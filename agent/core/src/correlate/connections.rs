//! The table of TCP connections to DNS ports.

use std::time::Duration;

use super::{
    arena::{Arena, Handle},
    index::{Index, Recent},
    journey::{Exit, Journey, Kept, Origin, Routed},
    quota::Quota,
    sighting::{Point, ProcessName},
};
use crate::{
    time::Time,
    wire::{
        packet::{Endpoint, Route, Transport},
        stream::{Span, Stream},
    },
};

const CAPACITY: usize = 16_384;
/// Bytes of unfinished messages and kept packets in all connections. Past its client's part of
/// this, the connection that adds more loses its own.
const MAX_BUFFERED: usize = 8 << 20;
/// A connection that is forgotten is picked up again at its next query.
const IDLE: Duration = Duration::from_secs(120);
const SWEEP: Duration = Duration::from_millis(250);

pub struct Connection {
    pub origin: Origin,
    pub first_point: Point,
    pub asked: Route,
    pub forwarded: Option<Route>,
    pub exit: Option<Exit>,
    /// The client's initial sequence number, if its SYN was seen.
    pub isn: Option<u32>,
    pub process: Option<ProcessName>,
    pub queries: Stream,
    pub replies: Stream,
    /// Its handshake and queries, open or lingering.
    pub journeys: Vec<Handle>,
    pub last_seen: Time,
    /// Whether either side has sent a FIN or a reset.
    pub ended: bool,
    /// Whether a drop has had a record that no question could be read for.
    pub reported: bool,
    /// Segments that no record has taken yet, for `--pcap`.
    pub packets: Vec<(Span, Kept)>,
    accounted: usize,
}

impl Routed for Connection {
    fn asked(&self) -> &Route {
        &self.asked
    }

    fn forwarded(&self) -> Option<&Route> {
        self.forwarded.as_ref()
    }
}

pub struct Connections {
    all: Arena<Connection>,
    by_client: Index<Endpoint>,
    /// Segments that have just entered the node, by sequence number, which NAT leaves alone.
    pub in_transit: Recent<u32, Option<Handle>>,
    /// By kernel address, the sequence number of a pod's segment that was not its own to send.
    pub strays: Recent<u64, Option<u32>>,
    quota: Quota,
    buffers: Quota,
    swept: Time,
    /// Connections refused for lack of room.
    pub shed: u64,
}

impl Connections {
    pub fn new() -> Self {
        Self {
            all: Arena::default(),
            by_client: Index::default(),
            in_transit: Recent::default(),
            quota: Quota::new(CAPACITY),
            strays: Recent::default(),
            buffers: Quota::new(MAX_BUFFERED),
            swept: Time(0),
            shed: 0,
        }
    }

    pub fn open(
        &mut self,
        time: Time,
        first_point: Point,
        origin: Origin,
        asked: Route,
    ) -> Option<Handle> {
        if !self.quota.take(origin, 1) {
            self.shed += 1;
            return None;
        }
        let handle = self.all.insert(Connection {
            origin,
            first_point,
            asked,
            forwarded: None,
            exit: None,
            isn: None,
            process: None,
            queries: Stream::default(),
            replies: Stream::default(),
            journeys: Vec::new(),
            last_seen: time,
            ended: false,
            reported: false,
            packets: Vec::new(),
            accounted: 0,
        });
        self.by_client.insert(asked.from, handle);
        Some(handle)
    }

    pub fn get(&self, handle: Handle) -> Option<&Connection> {
        self.all.get(handle)
    }

    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut Connection> {
        self.all.get_mut(handle)
    }

    /// The newest connection from `client`, before or after source NAT, that `fits`.
    pub fn find(&self, client: Endpoint, fits: impl Fn(&Connection) -> bool) -> Option<Handle> {
        self.by_client
            .get(&client)
            .iter()
            .copied()
            .rfind(|&handle| self.all.get(handle).is_some_and(&fits))
    }

    /// Records the connection's addresses after NAT.
    pub fn forward(&mut self, handle: Handle, route: Route) {
        let Some(connection) = self.all.get_mut(handle) else { return };
        let alias = |route: Route| Some(route.from).filter(|&from| from != connection.asked.from);
        let old = connection.forwarded.and_then(alias);
        let new = alias(route);
        connection.forwarded = Some(route);
        if old != new {
            old.inspect(|&old| self.by_client.remove(old, handle));
            new.and_then(|new| self.by_client.insert(new, handle));
        }
    }

    /// Brings the count of buffered bytes up to date after a change to the connection.
    pub fn account(&mut self, handle: Handle) {
        let Some(connection) = self.all.get_mut(handle) else { return };
        self.buffers.give_back(connection.origin, connection.accounted);
        connection.accounted = connection.queries.buffered()
            + connection.replies.buffered()
            + connection.packets.iter().map(|(_, kept)| kept.size()).sum::<usize>();
        if !self.buffers.take(connection.origin, connection.accounted) {
            connection.queries.discard();
            connection.replies.discard();
            connection.packets = Vec::new();
            connection.accounted = 0;
            self.shed += 1;
        }
    }

    /// Gives a journey that is ending the segments that its connection has kept so far.
    pub fn hand_over_packets(&mut self, journey: &mut Journey) {
        if journey.transport == Transport::Tcp
            && let Some(handle) = self.find(journey.asked.from, |it| it.asked == journey.asked)
            && let Some(connection) = self.all.get_mut(handle)
        {
            journey
                .packets
                .extend(std::mem::take(&mut connection.packets).into_iter().map(|(_, kept)| kept));
            self.account(handle);
        }
    }

    pub fn shrink(&mut self) -> bool {
        let shrunk = self.all.shrink();
        if shrunk {
            self.by_client.shrink();
        }
        shrunk
    }

    /// Forgets connections that are over. `waits` says whether a journey could still get a reply.
    pub fn expire(&mut self, now: Time, timeout: Duration, waits: impl Fn(Handle) -> bool) {
        if now < self.swept + SWEEP {
            return;
        }
        self.swept = now;
        let mut expired = Vec::new();
        for (handle, it) in self.all.iter_mut() {
            it.journeys.retain(|&journey| waits(journey));
            it.journeys.shrink_to(4.max(2 * it.journeys.len()));
            let patience = match (it.ended, it.replies.is_started()) {
                (false, true) => IDLE.max(timeout),
                (true, _) if it.journeys.is_empty() => SWEEP,
                // Longer than the gaps between a SYN's first retransmissions.
                _ => timeout.max(Duration::from_secs(10)),
            };
            expired.extend((it.last_seen + patience < now).then_some(handle));
        }
        for handle in expired {
            let Some(connection) = self.all.get(handle) else { continue };
            for route in [Some(connection.asked), connection.forwarded].into_iter().flatten() {
                self.by_client.remove(route.from, handle);
            }
            self.buffers.give_back(connection.origin, connection.accounted);
            self.quota.give_back(connection.origin, 1);
            self.all.remove(handle);
        }
    }
}
