//! Finds the packet inside an overlay's packet. Live capture sees the inner one for itself, so only
//! capture files need this.

use etherparse::IpNumber;

use super::{
    link::LinkLayer,
    packet::{Content, Ip},
    u16_at,
};

/// VXLAN has a port from IANA, and another that Linux, Flannel and Cilium use.
const VXLAN_PORTS: [u16; 2] = [4789, 8472];
const GENEVE_PORT: u16 = 6081;
/// The protocol type by which Geneve says that it carries Ethernet, and not bare IP.
const BRIDGED_ETHERNET: u16 = 0x6558;
/// The most tunnels that are opened, one inside the other.
const MAX_DEPTH: usize = 4;

/// The IP packet inside any VXLAN, Geneve and IP-in-IP around it, or else `packet` itself.
pub fn innermost(packet: &[u8]) -> &[u8] {
    let layers = std::iter::successors(Some(packet), |outer| inner(outer));
    layers.take(MAX_DEPTH + 1).last().unwrap_or(packet)
}

fn inner(packet: &[u8]) -> Option<&[u8]> {
    let ip = Ip::parse(packet).filter(|ip| ip.fragment.is_none())?;
    if matches!(ip.protocol, IpNumber::IPV4 | IpNumber::IPV6) {
        return Some(ip.payload.bytes);
    }
    let Content::Udp(route, payload) = ip.content()? else { return None };
    // A client may happen to ask from a tunnel's port, and then its reply goes to that port.
    if route.from.port == 53 {
        return None;
    }
    let header = payload.bytes;
    if VXLAN_PORTS.contains(&route.to.port) {
        LinkLayer::Ethernet.ip_packet(header.get(8..)?)
    } else if route.to.port == GENEVE_PORT {
        let options = usize::from(header.first()? & 0x3f) * 4;
        let is_bridged = u16_at(header, 2)? == BRIDGED_ETHERNET;
        let link = if is_bridged { LinkLayer::Ethernet } else { LinkLayer::RawIp };
        link.ip_packet(header.get(8 + options..)?)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    fn udp(from: u16, to: u16, payload: &[u8]) -> Vec<u8> {
        let mut packet = Vec::new();
        let headers = PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(from, to);
        headers.write(&mut packet, payload).unwrap();
        packet
    }

    #[test]
    fn each_overlay_is_opened_and_a_reply_to_its_port_is_not() {
        let query = udp(4000, 53, b"question");
        let frame = [&[0; 12][..], &[8, 0], &query].concat();
        let in_vxlan = [&[8, 0, 0, 0, 0, 0, 1, 0][..], &frame].concat();
        let in_geneve = [&[1, 0, 0x65, 0x58, 0, 0, 1, 0, 9, 9, 9, 0][..], &frame].concat();
        let mut in_ip = Vec::new();
        let outer = PacketBuilder::ipv4([1, 1, 1, 1], [2, 2, 2, 2], 64);
        outer.write(&mut in_ip, IpNumber::IPV4, &udp(9, 8472, &in_vxlan)).unwrap();
        for packet in [query.clone(), udp(9, 4789, &in_vxlan), udp(9, 6081, &in_geneve), in_ip] {
            assert_eq!(innermost(&packet), query);
            (0..packet.len()).for_each(|end| assert!(innermost(&packet[..end]).len() <= end));
        }
        let reply = udp(53, 4789, &in_vxlan);
        assert_eq!(innermost(&reply), reply);
    }
}
