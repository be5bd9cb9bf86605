//! IP packets and the UDP, TCP and ICMP in them, whole or cut short.
//!
//! A drop event or a snap length can end a packet anywhere, so the transport headers are read
//! here, field by field; etherparse's own readers want them whole.

use std::{
    fmt,
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use etherparse::{IpNumber, Ipv6ExtensionSlice, LaxIpSlice};
use serde::{Deserialize, Serialize};

use super::{long, word};

/// An address and a port.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub port: u16,
}

impl Hash for Endpoint {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self.ip {
            IpAddr::V4(ip) => state.write_u64(u64::from(ip.to_bits()) << 16 | u64::from(self.port)),
            IpAddr::V6(ip) => (ip.to_bits(), self.port).hash(state),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::new(self.ip, self.port).fmt(f)
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, strum::Display, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    Udp,
    Tcp,
}

impl Transport {
    /// As prose writes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "UDP",
            Self::Tcp => "TCP",
        }
    }
}

/// Bytes of which only the start may have been captured.
#[derive(Clone, Copy, Debug)]
pub struct Captured<'a> {
    pub bytes: &'a [u8],
    /// How many more there were on the wire.
    pub missing: usize,
}

impl<'a> Captured<'a> {
    pub fn whole(bytes: &'a [u8]) -> Self {
        Self { bytes, missing: 0 }
    }

    /// The length on the wire.
    pub fn wire_len(self) -> usize {
        self.bytes.len() + self.missing
    }

    fn skip(self, count: usize) -> Option<Self> {
        let bytes = self.bytes.get(count..).unwrap_or_default();
        Some(Self { bytes, missing: self.wire_len().checked_sub(count)? - bytes.len() })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Fragment {
    pub id: u32,
    pub offset: usize,
    pub more: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Ip<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// IPv4's identification or IPv6's flow label. NAT leaves it alone.
    pub mark: u32,
    pub hop_limit: u8,
    pub protocol: IpNumber,
    pub fragment: Option<Fragment>,
    pub payload: Captured<'a>,
}

/// What an IP packet carries.
#[derive(Clone, Copy, Debug)]
pub enum Content<'a> {
    Udp(Route, Captured<'a>),
    Tcp(Route, Segment<'a>),
    /// An ICMP error, with the packet that it quotes.
    Error(IcmpError, Ip<'a>),
}

/// Where a packet is from and where it is going.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Route {
    pub from: Endpoint,
    pub to: Endpoint,
}

#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub seq: u32,
    pub ack: Option<u32>,
    pub syn: bool,
    pub fin: bool,
    pub reset: bool,
    pub data: Captured<'a>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum IcmpError {
    PortUnreachable,
    /// Any other way of saying that the packet will not arrive.
    Unreachable,
}

impl<'a> Ip<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        Self::plain_udp(bytes).or_else(|| Self::any(bytes))
    }

    /// Nearly every packet: whole, unfragmented UDP in IPv4 without options.
    #[inline]
    fn plain_udp(bytes: &'a [u8]) -> Option<Self> {
        let (header @ [0x45, _, _, _, _, _, 0 | 0x40, 0, hop_limit, 17, ..], payload) =
            bytes.split_first_chunk::<20>()?
        else {
            return None;
        };
        (usize::from(word(header, 2)?) == bytes.len()).then_some(Self {
            source: Ipv4Addr::from_bits(long(header, 12)?).into(),
            destination: Ipv4Addr::from_bits(long(header, 16)?).into(),
            mark: word(header, 4)?.into(),
            hop_limit: *hop_limit,
            protocol: IpNumber::UDP,
            fragment: None,
            payload: Captured::whole(payload),
        })
    }

    #[inline(never)]
    fn any(bytes: &'a [u8]) -> Option<Self> {
        let (slice, None) = LaxIpSlice::from_slice(bytes).ok()? else { return None };
        let (mark, hop_limit, total, fragment) = match &slice {
            LaxIpSlice::Ipv4(ip) => {
                let header = ip.header();
                let fragment = header.is_fragmenting_payload().then(|| Fragment {
                    id: header.identification().into(),
                    offset: header.fragments_offset().byte_offset().into(),
                    more: header.more_fragments(),
                });
                (header.identification().into(), header.ttl(), header.total_len().into(), fragment)
            }
            LaxIpSlice::Ipv6(ip) => {
                let fragment =
                    ip.extensions().clone().into_iter().find_map(|header| match header {
                        Ipv6ExtensionSlice::Fragment(it) if it.is_fragmenting_payload() => {
                            Some(Fragment {
                                id: it.identification(),
                                offset: it.fragment_offset().byte_offset().into(),
                                more: it.more_fragments(),
                            })
                        }
                        _ => None,
                    });
                let header = ip.header();
                let total = 40 + usize::from(header.payload_length());
                (header.flow_label().value(), header.hop_limit(), total, fragment)
            }
        };
        let payload = slice.payload();
        Some(Self {
            source: slice.source_addr(),
            destination: slice.destination_addr(),
            mark,
            hop_limit,
            protocol: payload.ip_number,
            fragment,
            payload: Captured {
                bytes: payload.payload,
                missing: total.saturating_sub(bytes.len()),
            },
        })
    }

    /// The addresses and ports, if this is UDP or TCP and its first four bytes are here.
    #[inline]
    pub fn route(&self) -> Option<(Transport, Route)> {
        let transport = match self.protocol {
            IpNumber::UDP => Transport::Udp,
            IpNumber::TCP => Transport::Tcp,
            _ => return None,
        };
        let from = Endpoint { ip: self.source, port: word(self.payload.bytes, 0)? };
        let to = Endpoint { ip: self.destination, port: word(self.payload.bytes, 2)? };
        Some((transport, Route { from, to }))
    }

    #[inline]
    pub fn content(&self) -> Option<Content<'a>> {
        if self.fragment.is_some_and(|fragment| fragment.offset > 0) {
            return None;
        }
        let bytes = self.payload.bytes;
        match self.route() {
            Some((Transport::Udp, route)) => {
                let data = self.payload.skip(8)?;
                let claimed = usize::from(word(bytes, 4)?).checked_sub(8)?;
                // Only a fragment may claim more than its IP packet holds.
                let len =
                    if self.fragment.is_some() { claimed } else { claimed.min(data.wire_len()) };
                let bytes = &data.bytes[..len.min(data.bytes.len())];
                Some(Content::Udp(route, Captured { bytes, missing: len - bytes.len() }))
            }
            Some((Transport::Tcp, route)) => {
                let [offset, flags] = word(bytes, 12)?.to_be_bytes();
                let segment = Segment {
                    seq: long(bytes, 4)?,
                    ack: long(bytes, 8).filter(|_| flags & 0x10 != 0),
                    fin: flags & 0x01 != 0,
                    syn: flags & 0x02 != 0,
                    reset: flags & 0x04 != 0,
                    data: self.payload.skip(usize::from(offset >> 4).max(5) * 4)?,
                };
                Some(Content::Tcp(route, segment))
            }
            None => {
                let error = match (self.protocol, word(bytes, 0)?.to_be_bytes()) {
                    (IpNumber::ICMP, [3, 3]) | (IpNumber::IPV6_ICMP, [1, 4]) => {
                        IcmpError::PortUnreachable
                    }
                    // "Fragmentation needed" asks for a smaller packet and ends nothing.
                    (IpNumber::ICMP, [3, 4]) => return None,
                    (IpNumber::ICMP, [3 | 11, _]) | (IpNumber::IPV6_ICMP, [1 | 3, _]) => {
                        IcmpError::Unreachable
                    }
                    _ => return None,
                };
                Some(Content::Error(error, Self::parse(bytes.get(8..)?)?))
            }
        }
    }

    /// A TCP header's sequence number, which even the shortest ICMP quotation includes.
    pub fn quoted_seq(&self) -> Option<u32> {
        long(self.payload.bytes, 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::build::{self, endpoint};

    #[test]
    fn the_short_way_reads_what_the_long_way_does() {
        let route = Route { from: endpoint("10.0.1.4:999"), to: endpoint("10.0.2.4:53") };
        let packet = build::udp(route, 7, b"payload");
        let mut taken = 0;
        for (at, byte) in (0..20).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut packet = packet.clone();
            packet[at] = byte;
            if let short @ Some(_) = Ip::plain_udp(&packet) {
                assert_eq!(format!("{short:?}"), format!("{:?}", Ip::any(&packet)));
                taken += 1;
            }
        }
        assert!(taken > 3000);
    }
}
