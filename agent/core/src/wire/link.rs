//! Finds the IP packet in a capture file's frame.

use super::u16_at;

// EtherTypes.
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const VLAN: u16 = 0x8100;
const STACKED_VLAN: u16 = 0x88a8;
const LEGACY_STACKED_VLAN: u16 = 0x9100;

/// A link layer that whydns reads.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LinkLayer {
    Ethernet,
    RawIp,
    /// BSD loopback: a four-byte address family.
    Loopback,
    /// The header that Linux captures use for the `any` device.
    LinuxCooked,
    /// The second version of that header.
    LinuxCooked2,
}

impl LinkLayer {
    /// The link layer that a `LINKTYPE_` number stands for.
    pub fn from_number(number: u32) -> Option<Self> {
        // The upper bits of a pcap header's field describe a frame check sequence.
        Some(match number & 0xffff {
            1 => Self::Ethernet,
            12 | 14 | 101 | 228 | 229 => Self::RawIp,
            0 | 108 => Self::Loopback,
            113 => Self::LinuxCooked,
            276 => Self::LinuxCooked2,
            _ => return None,
        })
    }

    /// The IP packet in `frame`, behind any VLAN tags.
    pub fn ip_packet(self, frame: &[u8]) -> Option<&[u8]> {
        // Each header has the EtherType at some offset, and a fixed length.
        let (ether_type_at, header_len) = match self {
            Self::RawIp => return Some(frame),
            Self::Loopback => return frame.get(4..),
            Self::Ethernet => (12, 14),
            Self::LinuxCooked => (14, 16),
            Self::LinuxCooked2 => (0, 20),
        };
        let mut ether_type = u16_at(frame, ether_type_at)?;
        let mut rest = frame.get(header_len..)?;
        while matches!(ether_type, VLAN | STACKED_VLAN | LEGACY_STACKED_VLAN) {
            ether_type = u16_at(rest, 2)?;
            rest = rest.get(4..)?;
        }
        matches!(ether_type, IPV4 | IPV6).then_some(rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacked_vlan_tags_are_skipped_and_arp_is_not_ip() {
        let frame = |tail: &[u8]| [&[0; 12], tail].concat();
        let tagged = frame(&[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2, 0x86, 0xdd, 0x60]);
        assert_eq!(LinkLayer::Ethernet.ip_packet(&tagged), Some(&[0x60][..]));
        assert_eq!(LinkLayer::Ethernet.ip_packet(&frame(&[0x08, 0x06, 0x45])), None);
        assert_eq!(LinkLayer::Ethernet.ip_packet(&frame(&[0x81, 0, 0])), None);
    }
}
