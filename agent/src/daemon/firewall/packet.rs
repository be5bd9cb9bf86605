//! A packet as a rule sees it. Each of its bits may be unknown.

use std::net::IpAddr;

use nix::libc;
use whydns_core::{
    correlate::Direction,
    facts::routing::{RouteKind, RoutingTables},
    wire::packet::{Endpoint, Transport},
};
use whydns_diagnose::model::firewall::FlowPacket;

pub use crate::daemon::node::nfnetlink::octets;

/// The priorities at which conntrack sees a packet, and at which NAT changes its destination and source.
pub const CONNTRACK: i32 = -200;
pub const DESTINATION_NAT: i32 = -100;
pub const SOURCE_NAT: i32 = 100;

/// The bits of nftables' `ct state`.
pub const INVALID: u32 = 1;
pub const ESTABLISHED: u32 = 2;
pub const NEW: u32 = 8;
pub const UNTRACKED: u32 = 64;

/// The numbers are those of `enum nf_inet_hooks`.
#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::FromRepr)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
}

/// A byte, of which only the bits in `known` are known. The others are zero in `value`.
#[derive(Clone, Copy, Default)]
pub struct Byte {
    value: u8,
    known: u8,
}

impl Byte {
    pub const UNKNOWN: Self = Self { value: 0, known: 0 };

    pub fn partly(value: u8, known: u8) -> Self {
        Self { value: value & known, known }
    }

    /// Computes `self & mask ^ xor`.
    pub fn masked(self, mask: u8, xor: u8) -> Self {
        Self::partly(self.value & mask ^ xor, self.known | !mask)
    }

    /// What is known of a byte that is either this or `other`.
    pub fn or_else(self, other: Self) -> Self {
        Self::partly(self.value, self.known & other.known & !(self.value ^ other.value))
    }
}

pub fn known(bytes: &[u8]) -> Vec<Byte> {
    bytes.iter().map(|&value| Byte { value, known: 0xff }).collect()
}

pub fn known_word(word: u32) -> [Byte; 4] {
    word.to_ne_bytes().map(|value| Byte { value, known: 0xff })
}

/// The bytes, if every bit of them is known.
pub fn values(bytes: &[Byte]) -> Option<Vec<u8>> {
    bytes.iter().map(|it| (it.known == 0xff).then_some(it.value)).collect()
}

/// Whether `bytes` equal `wanted`, unless that depends on an unknown bit.
pub fn equals(bytes: &[Byte], wanted: &[u8]) -> Option<bool> {
    if bytes.iter().zip(wanted).any(|(byte, wanted)| byte.value != wanted & byte.known) {
        return Some(false);
    }
    values(bytes.get(..wanted.len())?).map(|_| true)
}

/// What rules can change about a packet.
#[derive(Clone, Copy)]
pub struct Marks {
    pub mark: [Byte; 4],
    pub connection_mark: [Byte; 4],
    /// It is `None` if a rule may or may not have turned tracking off.
    pub is_tracked: Option<bool>,
}

impl Marks {
    pub fn new(direction: Direction) -> Self {
        let connection_mark = match direction {
            Direction::Query => known_word(0),
            Direction::Reply => [Byte::UNKNOWN; 4],
        };
        Self { mark: known_word(0), connection_mark, is_tracked: Some(true) }
    }

    /// What is known of a packet that has either these marks or `other`.
    pub fn or_else(self, other: Self) -> Self {
        let either = |a: [Byte; 4], b: [Byte; 4]| std::array::from_fn(|at| a[at].or_else(b[at]));
        Self {
            mark: either(self.mark, other.mark),
            connection_mark: either(self.connection_mark, other.connection_mark),
            is_tracked: if self.is_tracked == other.is_tracked { self.is_tracked } else { None },
        }
    }
}

/// A packet's way through one network namespace.
pub struct Passage<'a> {
    pub flow: FlowPacket,
    routes: &'a dyn RoutingTables,
    /// The interfaces that it comes in by and goes out of, where they are known.
    entry: Option<String>,
    exit: Option<String>,
    pub hooks: &'static [Hook],
}

impl<'a> Passage<'a> {
    pub fn new(flow: FlowPacket, routes: &'a dyn RoutingTables) -> Self {
        let (from, to) = match flow.direction {
            Direction::Query => (flow.client.ip, flow.server.ip),
            Direction::Reply => (flow.server.ip, flow.client.ip),
        };
        let [(is_from_here, entry), (is_to_here, exit)] =
            [from, to].map(|ip| match routes.look_up(None, ip) {
                Some(route) if route.kind == RouteKind::Local => (true, Some("lo".into())),
                route => (false, route.and_then(|it| it.device)),
            });
        let hooks: &[_] = match (is_from_here, is_to_here) {
            (true, true) => &[Hook::Output, Hook::Postrouting, Hook::Prerouting, Hook::Input],
            (true, false) => &[Hook::Output, Hook::Postrouting],
            (false, true) => &[Hook::Prerouting, Hook::Input],
            (false, false) => &[Hook::Prerouting, Hook::Forward, Hook::Postrouting],
        };
        Self { flow, routes, entry, exit, hooks }
    }

    /// The packet as a chain with this priority on this hook sees it.
    pub fn at(&self, hook: Hook, priority: i32) -> Packet<'_> {
        let FlowPacket { client, asked, server, transport, direction } = self.flow;
        let is_first_hook = hook == self.hooks[0];
        let is_early = is_first_hook && priority <= DESTINATION_NAT;
        let is_late = matches!(hook, Hook::Input | Hook::Postrouting) && priority > SOURCE_NAT;
        let (source, destination) = match direction {
            Direction::Query => (client, if is_early { asked } else { server }),
            Direction::Reply => (if is_late { asked } else { server }, client),
        };
        let entry = match hook {
            Hook::Output => Some(""),
            Hook::Postrouting => None,
            _ => self.entry.as_deref(),
        };
        let exit = match hook {
            Hook::Prerouting | Hook::Input => Some(""),
            // The kernel chooses the route again once NAT has changed the destination.
            Hook::Output if asked != server => None,
            _ => self.exit.as_deref(),
        };
        let is_after_conntrack = !is_first_hook || priority > CONNTRACK;
        Packet {
            source,
            destination,
            transport,
            direction,
            entry,
            exit,
            is_after_conntrack,
            is_translated: is_after_conntrack
                && asked != server
                && (direction == Direction::Reply || !is_early),
            flow: self.flow,
            routes: self.routes,
        }
    }
}

pub struct Packet<'a> {
    pub source: Endpoint,
    pub destination: Endpoint,
    pub transport: Transport,
    pub direction: Direction,
    /// An interface's name is empty at a hook that has no such interface.
    pub entry: Option<&'a str>,
    pub exit: Option<&'a str>,
    pub is_after_conntrack: bool,
    pub is_translated: bool,
    pub flow: FlowPacket,
    routes: &'a dyn RoutingTables,
}

impl Packet<'_> {
    pub fn protocol(&self) -> u8 {
        match self.transport {
            Transport::Udp => libc::IPPROTO_UDP as u8,
            Transport::Tcp => libc::IPPROTO_TCP as u8,
        }
    }

    /// Over TCP the packet is the SYN, or the SYN and ACK.
    pub fn tcp_flags(&self) -> u8 {
        if self.direction == Direction::Query { 0x02 } else { 0x12 }
    }

    pub fn network_header(&self) -> Vec<Byte> {
        let mut header = vec![Byte::UNKNOWN; 40];
        let mut put =
            |at: usize, bytes: &[u8]| header[at..][..bytes.len()].copy_from_slice(&known(bytes));
        let addresses = [octets(self.source.ip), octets(self.destination.ip)].concat();
        if self.source.ip.is_ipv4() {
            put(0, &[0x45]);
            // It is no fragment, and Linux sets "don't fragment".
            put(6, &[0x40, 0]);
            put(9, &[self.protocol()]);
            put(12, &addresses);
        } else {
            put(6, &[self.protocol()]);
            put(8, &addresses);
        }
        header
    }

    pub fn transport_header(&self) -> Vec<Byte> {
        let mut header =
            known(&[self.source.port, self.destination.port].map(u16::to_be_bytes).concat());
        if self.transport == Transport::Tcp {
            header.resize(13, Byte::UNKNOWN);
            header.extend(known(&[self.tcp_flags()]));
        }
        header
    }

    /// The value of `ct state`.
    pub fn state(&self, marks: &Marks) -> [Byte; 4] {
        let tracked = known_word(match self.direction {
            _ if !self.is_after_conntrack => INVALID,
            Direction::Query => NEW,
            Direction::Reply => ESTABLISHED,
        });
        let untracked = known_word(UNTRACKED);
        match marks.is_tracked {
            Some(true) => tracked,
            Some(false) => untracked,
            None => std::array::from_fn(|at| tracked[at].or_else(untracked[at])),
        }
    }

    /// The `RTN_` type of an address.
    pub fn address_type(&self, ip: IpAddr) -> u8 {
        let is_local = self.routes.look_up(None, ip).is_some_and(|it| it.kind == RouteKind::Local);
        if is_local { libc::RTN_LOCAL } else { libc::RTN_UNICAST }
    }
}
