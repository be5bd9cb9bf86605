//! Builds and sends IPv4 packets that no ordinary socket would send.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use etherparse::{IpHeaders, IpNumber, Ipv4Header, PacketBuilder, PacketBuilderStep};
use socket2::{Domain, Protocol, Socket, Type};

use super::host::Host;

/// A socket that sends whole IPv4 packets, headers included.
pub struct RawSocket(Socket);

impl Host {
    pub fn raw(&self) -> RawSocket {
        let protocol = Protocol::from(nix::libc::IPPROTO_RAW);
        RawSocket(self.within(|| Socket::new(Domain::IPV4, Type::RAW, Some(protocol))).unwrap())
    }
}

impl RawSocket {
    pub fn send(&self, packet: &[u8]) {
        let to = Ipv4Addr::from_octets(packet[16..20].try_into().unwrap());
        self.0.send_to(packet, &SocketAddr::from((to, 0)).into()).unwrap();
    }
}

fn header(from: IpAddr, to: IpAddr, id: u16) -> Ipv4Header {
    let IpAddr::V4(from) = from else { panic!("not IPv4") };
    let IpAddr::V4(to) = to else { panic!("not IPv4") };
    let header = Ipv4Header::new(0, 64, IpNumber::UDP, from.octets(), to.octets()).unwrap();
    Ipv4Header { identification: id, dont_fragment: false, ..header }
}

fn ip(from: IpAddr, to: IpAddr, id: u16) -> PacketBuilderStep<IpHeaders> {
    PacketBuilder::ip(IpHeaders::Ipv4(header(from, to, id), Default::default()))
}

/// Builds a UDP packet. `id` is the IP identification, which the kernel chooses if it is zero.
pub fn udp(from: SocketAddr, to: SocketAddr, id: u16, data: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    ip(from.ip(), to.ip(), id).udp(from.port(), to.port()).write(&mut packet, data).unwrap();
    packet
}

/// Builds a TCP segment, which is a SYN if it has no data.
pub fn tcp(from: SocketAddr, to: SocketAddr, seq: u32, data: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    let step = ip(from.ip(), to.ip(), 0).tcp(from.port(), to.port(), seq, 1024);
    let step = if data.is_empty() { step.syn() } else { step };
    step.write(&mut packet, data).unwrap();
    packet
}

/// Builds an ICMP port unreachable error that quotes `packet`, which went from `to` to `from`.
pub fn port_unreachable(from: IpAddr, to: IpAddr, packet: &[u8]) -> Vec<u8> {
    let mut error = Vec::new();
    ip(from, to, 0).icmpv4_raw(3, 3, [0; 4]).write(&mut error, packet).unwrap();
    error
}

/// Marks `packet` as a fragment that starts `offset` bytes into its datagram and is not the last.
pub fn unfinished(mut packet: Vec<u8>, offset: u16) -> Vec<u8> {
    packet[6..8].copy_from_slice(&(0x2000 | (offset / 8)).to_be_bytes());
    packet
}
