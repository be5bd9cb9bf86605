//! Decides from its headers whether a packet has to do with DNS.

use aya_ebpf::{macros::map, maps::Array};
use whydns_common::{PortSet, Ports};

use crate::kernel;

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
const ICMPV6: u8 = 58;

/// The most IPv6 extension headers that are followed. A packet with more is not captured.
const MAX_EXTENSIONS: usize = 6;
const FRAGMENT_SLOTS: u32 = 1024;

/// The ports that matter. They are in a section of their own, which the agent writes as a map and
/// which the programs read without a look-up.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".data.ports")]
static mut PORTS: Ports = Ports { low_bytes: [0; _], dns: [0; _], overlay: [0; _] };

/// The digests of recent fragmented datagrams that were not DNS. A later fragment has no ports, so
/// without this table all fragmented UDP would reach the ring.
#[map]
static NOT_DNS: Array<u32> = Array::with_max_entries(FRAGMENT_SLOTS, 0);

/// A packet that can be read at an offset.
pub trait PacketBytes {
    fn bytes<const N: usize>(&self, at: u32) -> Option<[u8; N]>;
}

/// Why a packet is of interest.
pub enum Class {
    /// It has to do with DNS. The value is its [`mark`](crate::ring::Source::mark).
    Dns(u32),
    /// It may be VXLAN or Geneve. The value is the offset of the tunnel's header.
    Overlay(u32),
}

/// What the filter needs from a packet's IPv4 or IPv6 headers.
struct IpSummary {
    protocol: u8,
    /// The offset of what follows the IP headers.
    payload: u32,
    /// The offset at which the packet ends.
    end: u32,
    /// For a fragment, a non-zero digest of its source and identification. Otherwise it is zero.
    datagram: u32,
    /// Whether this is a fragment other than the first, which has no ports.
    later_fragment: bool,
    /// The packet's [`mark`]. A fragment has `datagram` here instead, because its length changes if
    /// the node reassembles the datagram and fragments it again.
    mark: u32,
}

/// Whether `port` is in `set`, which must be one of the sets in [`PORTS`].
#[inline(always)]
fn in_set(set: *const PortSet, port: u16) -> bool {
    // Older verifiers forget a number's width when its bytes are swapped. `opaque` keeps the
    // compiler from removing the remainder, which shows them that the index is in bounds.
    let byte = (kernel::opaque(usize::from(port)) >> 3) % size_of::<PortSet>();
    // SAFETY: the byte is within one of the sets. The read is volatile because the agent writes it.
    unsafe { (&raw const (*set)[byte]).read_volatile() >> (port & 7) & 1 != 0 }
}

#[inline(always)]
pub fn is_dns_port(port: u16) -> bool {
    // SAFETY: only an address is taken.
    in_set(unsafe { &raw const PORTS.dns }, port)
}

#[inline(always)]
fn is_overlay_port(port: u16) -> bool {
    // SAFETY: only an address is taken.
    in_set(unsafe { &raw const PORTS.overlay }, port)
}

/// Whether either port might be a DNS port, judging only by the low byte of each.
#[inline(always)]
pub fn may_be_dns(source: u8, destination: u8) -> bool {
    // SAFETY: the table has an entry for every byte. The read is volatile because the agent writes
    // the table.
    let hint = |low| unsafe { (&raw const PORTS.low_bytes[usize::from(low)]).read_volatile() };
    hint(source) | hint(destination) != 0
}

/// Whether either of the two ports that start a UDP or TCP header carries DNS.
#[inline(always)]
pub fn is_dns([a, b, c, d]: [u8; 4]) -> bool {
    is_dns_port(word(a, b)) || is_dns_port(word(c, d))
}

/// The length with the identification or flow label, which NAT leaves alone.
#[inline(always)]
pub fn mark<const N: usize>(ip: &[u8; N]) -> u32 {
    u32::from_ne_bytes([ip[2], ip[3], ip[4], ip[5]])
}

/// Whether this IPv4 header is a fragment's: it has an offset, or more fragments follow.
#[inline(always)]
pub fn is_fragment<const N: usize>(ipv4: &[u8; N]) -> bool {
    (ipv4[6] & 0x3f) | ipv4[7] != 0
}

/// Classifies the IP packet at `at`. Returns `None` if it is of no interest.
#[inline(always)]
pub fn classify(packet: &impl PacketBytes, at: u32) -> Option<Class> {
    let ip = ip(packet, at)?;
    match ip.protocol {
        UDP => udp(packet, &ip),
        TCP if !ip.later_fragment => {
            const FIN_SYN_RST: u8 = 0x07;
            let tcp: [u8; 14] = packet.bytes(ip.payload)?;
            let bare_ack =
                tcp[13] & FIN_SYN_RST == 0 && ip.payload + u32::from(tcp[12] >> 4) * 4 == ip.end;
            (!bare_ack && is_dns([tcp[0], tcp[1], tcp[2], tcp[3]])).then_some(Class::Dns(ip.mark))
        }
        ICMP | ICMPV6 if !ip.later_fragment => {
            let [kind] = packet.bytes(ip.payload)?;
            // Only "destination unreachable" and "time exceeded" are wanted. They are types 3 and
            // 11 in ICMP, and types 1 and 3 in ICMPv6.
            let other_wanted_kind = if ip.protocol == ICMP { 11 } else { 1 };
            if !(kind == 3 || kind == other_wanted_kind) {
                return None;
            }
            let quoted = ip.payload + 8;
            let [first] = packet.bytes(quoted)?;
            let header = if first >> 4 == 4 { u32::from(first & 0xf) * 4 } else { 40 };
            let [high, low] = packet.bytes(quoted + header + 2)?;
            is_dns_port(word(high, low)).then_some(Class::Dns(ip.mark))
        }
        _ => None,
    }
}

/// What a UDP query and its reply have in common on the client's side of any NAT.
#[derive(Clone, Copy)]
pub struct Exchange {
    /// A digest of the client's address and port, and of the DNS message's ID.
    pub tag: u32,
    pub is_reply: bool,
}

/// Returns the exchange that the IP packet at `at` is part of, if the packet is plain UDP.
#[inline(always)]
pub fn exchange(packet: &impl PacketBytes, at: u32) -> Option<Exchange> {
    let ip: [u8; 10] = packet.bytes(at)?;
    // These are the offsets of the last four bytes of each address, and of the UDP header.
    let (source, destination, udp) = match ip {
        [0x45, .., UDP] => (12, 16, 20),
        [0x60..0x70, _, _, _, _, _, UDP, ..] => (20, 36, 40),
        _ => return None,
    };
    let [a, b, c, d, _, _, _, _, high, low, flags] = packet.bytes(at + udp)?;
    let is_reply = flags & 0x80 != 0;
    let client_address = if is_reply { destination } else { source };
    let client_port = if is_reply { [c, d] } else { [a, b] };
    let mix = |word: u32| (word ^ word >> 15).wrapping_mul(0x9e37_79b1);
    let client = mix(u32::from_ne_bytes(packet.bytes(at + client_address)?));
    let port_and_id = u32::from_ne_bytes([client_port[0], client_port[1], high, low]);
    Some(Exchange { tag: mix(client ^ port_and_id), is_reply })
}

/// Classifies a UDP packet. A later fragment counts as DNS unless its first fragment was not.
#[inline(always)]
fn udp(packet: &impl PacketBytes, ip: &IpSummary) -> Option<Class> {
    let slot = (ip.datagram >> 1) % FRAGMENT_SLOTS;
    if ip.later_fragment {
        return (*NOT_DNS.get(slot)? != ip.datagram).then_some(Class::Dns(ip.mark));
    }
    let udp: [u8; 4] = packet.bytes(ip.payload)?;
    let dns = is_dns(udp);
    if ip.datagram != 0 {
        // SAFETY: the pointer is to a map value. A race only lets some fragments through.
        unsafe { *NOT_DNS.get_ptr_mut(slot)? = if dns { 0 } else { ip.datagram } };
    }
    if dns {
        Some(Class::Dns(ip.mark))
    } else {
        is_overlay_port(word(udp[2], udp[3])).then_some(Class::Overlay(ip.payload + 8))
    }
}

/// Reads the IP headers at `at`.
#[inline(always)]
fn ip(packet: &impl PacketBytes, at: u32) -> Option<IpSummary> {
    // No more than the shortest header is read, because a last fragment can hold a single byte.
    let header: [u8; 20] = packet.bytes(at)?;
    let digest =
        |id: u32, source: [u8; 4]| (id ^ u32::from_be_bytes(source).rotate_left(16)) << 1 | 1;
    let mark = mark(&header);
    if header[0] >> 4 == 4 {
        let fragment = is_fragment(&header);
        let source = [header[12], header[13], header[14], header[15]];
        let datagram = if fragment { digest(word(header[4], header[5]).into(), source) } else { 0 };
        return Some(IpSummary {
            protocol: header[9],
            payload: at + u32::from(header[0] & 0xf) * 4,
            end: at + u32::from(word(header[2], header[3])),
            datagram,
            mark: if fragment { datagram } else { mark },
            later_fragment: fragment && word(header[6], header[7]) & 0x1fff != 0,
        });
    }
    if header[0] >> 4 != 6 {
        return None;
    }
    let mut ip = IpSummary {
        protocol: header[6],
        payload: at + 40,
        end: at + 40 + u32::from(word(header[4], header[5])),
        datagram: 0,
        mark,
        later_fragment: false,
    };
    for _ in 0..MAX_EXTENSIONS {
        // These are the hop-by-hop, routing and destination options headers.
        if !matches!(ip.protocol, 0 | 43 | 60) {
            break;
        }
        let [next, len] = packet.bytes(ip.payload)?;
        ip.protocol = next;
        ip.payload += (u32::from(len) + 1) * 8;
    }
    // The fragment header comes after those.
    if ip.protocol == 44 {
        let [next, _, high, low, a, b, c, d] = packet.bytes(ip.payload)?;
        ip.protocol = next;
        ip.payload += 8;
        ip.datagram = digest(u32::from_be_bytes([a, b, c, d]), packet.bytes(at + 20)?);
        ip.mark = ip.datagram;
        ip.later_fragment = word(high, low) >> 3 != 0;
    }
    Some(ip)
}

/// Joins two bytes in network order.
#[inline(always)]
pub fn word(high: u8, low: u8) -> u16 {
    u16::from_be_bytes([high, low])
}
