//! Reads events from the ring buffer, and counts those that did not get into it.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, Mutex},
};

use anyhow::Result;
use aya::maps::{Array, Map, MapData, PerCpuArray, RingBuf};
use bytemuck::{AnyBitPattern, pod_read_unaligned};
use whydns_common::{Dropped, Header, Loss, SocketCall, bell, kind, lost, outcome};
use whydns_core::{
    correlate::{DropCause, KernelDrop, Point, Sighting, SocketUse, Unsent},
    time::Time,
    wire::packet::{Endpoint, Transport},
};

use super::{
    drops::Causes,
    places::Places,
    spill::{self, Standby, Unread},
};

/// The most rings of the bell that one pass reads. The kernel programs leave about two unheard.
const MOST_RINGS: usize = 8;

/// An event from the kernel programs, in the form that the engine takes.
pub enum RingEvent<'a> {
    Packet(&'a Sighting<'a>),
    Socket(&'a SocketUse),
}

/// The agent's end of the ring buffer.
pub struct Ring {
    unread: Arc<Mutex<Unread>>,
    /// What becomes readable when the ring has an event.
    events: OwnedFd,
    /// The ring by which the kernel programs wake an agent that is not watching `events`.
    bell: RingBuf<MapData>,
    /// The kernel's `LOST` map, which has the words of a [`Loss`] for each CPU and kind of loss.
    lost: PerCpuArray<MapData, [u64; 3]>,
    /// The kernel's `EPOCH` map. Raising its value makes each CPU note the time of its next loss.
    epochs: Array<MapData, u64>,
    causes: Causes,
    /// The value that was last written to `epochs`.
    epoch: u64,
    /// Each CPU's counts when they were last read, for each kind of loss.
    counted: [Vec<u64>; 2],
}

/// How many events were missed and when the first of them was, or `None` if none was missed.
pub type Missed = Option<(u64, Time)>;

/// What a pass over the ring found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drained {
    pub events: usize,
    pub bytes: usize,
    /// The time of the last event, if more are waiting behind it.
    pub unfinished: Option<Time>,
    /// Whether netfilter dropped a packet, which conntrack's counters may explain.
    pub firewall_drop: bool,
    /// Whether routing dropped a packet, which the node's sysctls may explain.
    pub routing_drop: bool,
    /// Whether a call on a socket has failed, or is about to.
    pub failed_call: bool,
}

impl Ring {
    pub fn new(events: Map, bell: Map, lost: Map, epochs: Map, causes: Causes) -> Result<Self> {
        let events = RingBuf::try_from(events)?;
        Ok(Self {
            events: events.as_fd().try_clone_to_owned()?,
            unread: Arc::new(Mutex::new(Unread::new(events))),
            bell: bell.try_into()?,
            lost: lost.try_into()?,
            epochs: epochs.try_into()?,
            causes,
            epoch: 0,
            counted: Default::default(),
        })
    }

    pub fn start_standby(&self) -> io::Result<Standby> {
        Standby::start(self.unread.clone(), self.bell().try_clone_to_owned()?)
    }

    /// Counts the events that the standby has moved out of the ring, and that are still to be drained.
    pub fn spilled(&self) -> usize {
        spill::lock(&self.unread).spilled()
    }

    /// Returns what becomes readable when the bell rings.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    /// Silences the bell, and says whether it had rung for more than a backlog.
    pub fn take_news(&mut self) -> bool {
        let mut has_news = false;
        // A flood can ring again as fast as this reads.
        for _ in 0..MOST_RINGS {
            has_news |= self.bell.next().is_some_and(|reason| *reason == [bell::NEWS]);
        }
        has_news
    }

    /// Hands up to `limit` events to `each`, leaving out those from other nodes' namespaces.
    pub fn drain(
        &mut self,
        limit: usize,
        places: &Places,
        mut each: impl FnMut(RingEvent<'_>),
    ) -> Drained {
        let mut drained = Drained::default();
        let mut unread = spill::lock(&self.unread);
        while drained.unfinished.is_none() {
            let freed = unread.take(|header, body| {
                if header.kind == kind::SOCKET {
                    if let Some((used, result)) = decode_call(header, body, places) {
                        drained.failed_call |= result != outcome::PENDING;
                        // The process that disconnects a socket is not the one that uses it.
                        if result != outcome::ABORTED {
                            each(RingEvent::Socket(&used));
                        }
                    }
                } else if let Some((point, packet)) =
                    decode_packet(header, body, places, &self.causes)
                {
                    if let Point::Dropped(drop) = point {
                        drained.firewall_drop |= drop.cause == DropCause::Netfilter;
                        drained.routing_drop |= drop.cause == DropCause::Routing;
                    }
                    let time = Time(header.time);
                    each(RingEvent::Packet(&Sighting { time, point, skb: header.skb, packet }));
                }
                drained.events += 1;
                if drained.events == limit {
                    drained.unfinished = Some(Time(header.time));
                }
            });
            let Some(freed) = freed else { break };
            drained.bytes += freed;
        }
        drained
    }

    /// Returns the events that were missed since the last call: first those for which the ring had
    /// no room, and then those whose pod had used its share.
    pub fn take_missed(&mut self) -> Result<(Missed, Missed)> {
        let missed = (self.missed(lost::FULL)?, self.missed(lost::REFUSED)?);
        if missed != (None, None) {
            self.epoch += 1;
            self.epochs.set(0, self.epoch, 0)?;
        }
        Ok(missed)
    }

    /// Returns what all CPUs have added to one entry of the `LOST` map since it was last read.
    fn missed(&mut self, why: u32) -> Result<Missed> {
        let per_cpu = self.lost.get(&why, 0)?;
        let counted = &mut self.counted[why as usize];
        counted.resize(per_cpu.len(), 0);
        let mut total = None;
        for (&words, counted) in per_cpu.iter().zip(counted) {
            let loss: Loss = bytemuck::cast(words);
            let previous = std::mem::replace(counted, loss.count);
            if let more @ 1.. = loss.count.abs_diff(previous) {
                let (count, since) = total.unwrap_or((0, Time::NEVER));
                total = Some((count + more, since.min(Time(loss.since))));
            }
        }
        Ok(total)
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

/// Reads a `T` from the start of `bytes`, and returns it with the bytes that follow.
pub(super) fn split<T: AnyBitPattern>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (head, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((pod_read_unaligned(head), rest))
}

/// Decodes where a packet was seen, and returns that with the packet. Returns `None` if the place is
/// unknown, if the event is malformed, or if it is a drop that is part of normal working.
#[inline(always)]
fn decode_packet<'a>(
    header: &Header,
    body: &'a [u8],
    places: &Places,
    causes: &Causes,
) -> Option<(Point, &'a [u8])> {
    Some(match header.kind {
        kind::INGRESS => (places.interface(header.place)?[0], body),
        kind::EGRESS => (places.interface(header.place)?[1], body),
        kind::INSIDE => (Point::InPod(places.namespace(header.place)??), body),
        kind::LEAVING => (Point::FromPod(places.namespace(header.place)??), body),
        kind::POD_LOOPBACK => (Point::PodLoopback(places.namespace(header.place)??), body),
        kind::DROP => {
            let pod = places.namespace(header.place)?;
            let (dropped, packet) = split::<Dropped>(body)?;
            let (cause, name) = causes.of(&dropped)?;
            (Point::Dropped(KernelDrop { pod, cause, name, tracked: dropped.tracked != 0 }), packet)
        }
        _ => return None,
    })
}

/// Decodes a process's call on a socket, with its [`outcome`]. Returns `None` if its namespace is unknown.
fn decode_call(header: &Header, body: &[u8], places: &Places) -> Option<(SocketUse, u16)> {
    let (call, _) = split::<SocketCall>(body)?;
    let used = SocketUse {
        time: Time(header.time),
        pod: places.namespace(header.place)?,
        process: call.process,
        transport: if call.protocol == 6 { Transport::Tcp } else { Transport::Udp },
        local_port: call.local_port,
        to: Endpoint { ip: std::net::Ipv6Addr::from(call.address).to_canonical(), port: call.port },

        unsent: match call.outcome {
            outcome::NO_ROUTE => Some(Unsent::NoRoute),
            outcome::REFUSED => Some(Unsent::Refused),
            outcome::DISCONNECTED => Some(Unsent::Disconnected),
            _ => None,
        },
    };
    Some((used, call.outcome))
}
