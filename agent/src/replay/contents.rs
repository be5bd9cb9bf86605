//! Says what a capture file held, for when that was not DNS.

use std::{cmp::Reverse, collections::BTreeMap};

use whydns_core::{
    phrases::{count, listed},
    wire::packet::Ip,
};

/// The most kinds of packet that are told apart.
const MAX_KINDS: usize = 256;

#[derive(Default)]
pub struct Contents {
    has_dns: bool,
    kinds: BTreeMap<String, u64>,
    total: u64,
}

impl Contents {
    /// Counts a frame, which has an IP `packet` or something else.
    pub fn add(&mut self, packet: Option<&[u8]>, dns_ports: &[u16]) {
        if self.has_dns {
            return;
        }
        let ip = packet.and_then(Ip::parse);
        let kind = match ip.map(|ip| (ip.protocol, ip.route())) {
            None => "not IP".into(),
            Some((protocol, None)) => protocol.keyword_str().unwrap_or("other IP").into(),
            Some((_, Some((transport, route)))) => {
                let ports = [route.from.port, route.to.port];
                self.has_dns = ports.iter().any(|port| dns_ports.contains(port));
                // The lower port is usually the server's.
                let port = route.from.port.min(route.to.port);
                let known = match port {
                    853 => " (encrypted DNS)",
                    5353 => " (multicast DNS)",
                    51820 | 51871 => " (WireGuard)",
                    _ => "",
                };
                format!("{} port {port}{known}", transport.name())
            }
        };
        self.total += 1;
        if self.kinds.len() < MAX_KINDS || self.kinds.contains_key(&kind) {
            *self.kinds.entry(kind).or_default() += 1;
        }
    }

    /// What there was instead, if there were packets and none was DNS.
    pub fn without_dns(&self) -> Option<String> {
        let mut kinds = Vec::from_iter(&self.kinds);
        kinds.sort_by_key(|(_, packets)| Reverse(**packets));
        let kinds = listed(kinds.iter().map(|(kind, packets)| format!("{packets} {kind}")));
        (self.total > 0 && !self.has_dns).then(|| {
            format!(
                "it has no DNS among its {}: {kinds}. --dns-port reads DNS on another port",
                count(self.total, "packet")
            )
        })
    }
}
