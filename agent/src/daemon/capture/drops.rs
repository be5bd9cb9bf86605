//! Sorts the kernel's drops by cause: from the reason's name, or else the function that dropped.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
    sync::LazyLock,
};

use whydns_common::Dropped;
use whydns_core::correlate::DropCause;

/// The code of the functions whose drops have one cause. Empty if `kptr_restrict` hides addresses.
static FUNCTIONS: LazyLock<Vec<(Range<u64>, DropCause)>> = LazyLock::new(|| {
    File::open("/proc/kallsyms")
        .map(|symbols| functions(BufReader::new(symbols)))
        .unwrap_or_default()
});

pub struct Causes(BTreeMap<u32, (&'static &'static str, Option<DropCause>)>);

impl Causes {
    pub fn new(reasons: BTreeMap<u32, String>) -> Self {
        // Reading every symbol takes too long to be left until the first drop.
        std::thread::spawn(|| LazyLock::force(&FUNCTIONS));
        let entry = |(number, name): (u32, String)| {
            // A hundred or so names, for the life of the process, which lets events carry them by copy.
            let name: &'static &'static str = Box::leak(Box::new(&*name.leak()));
            (number, (name, by_name(name)))
        };
        Self(reasons.into_iter().map(entry).collect())
    }

    /// The drop's cause and name; `None` if it is part of normal working.
    pub fn of(&self, dropped: &Dropped) -> Option<(DropCause, Option<&'static &'static str>)> {
        let (name, cause) = match self.0.get(&dropped.reason) {
            Some(&(name, cause)) => (Some(name), cause?),
            None => (None, DropCause::Unexplained),
        };
        let by_function = || {
            FUNCTIONS
                .iter()
                .find(|(code, _)| code.contains(&dropped.location))
                .map(|(_, cause)| *cause)
        };
        Some((
            if cause == DropCause::Unexplained { by_function().unwrap_or(cause) } else { cause },
            name,
        ))
    }
}

fn by_name(name: &str) -> Option<DropCause> {
    Some(match name {
        "NOT_SPECIFIED" => DropCause::Unexplained,
        "NETFILTER_DROP" => DropCause::Netfilter,
        "NO_SOCKET" => DropCause::NoSocket,
        "SOCKET_RCVBUFF" | "PROTO_MEM" | "SOCKET_BACKLOG" | "TCP_LISTEN_OVERFLOW" => {
            DropCause::BufferFull
        }
        "OTHERHOST" => DropCause::Bystander,
        "IP_RPFILTER" | "IP_INADDRERRORS" | "IP_INNOROUTES" | "IP_OUTNOROUTES"
        | "IP_LOCAL_SOURCE" | "IP_INVALID_SOURCE" | "IP_LOCALNET" | "IP_INVALID_DEST"
        | "IPV6DISABLED" => DropCause::Routing,
        "PKT_TOO_BIG" | "FRAG_TOO_FAR" => DropCause::Fragment,
        "XDP" => DropCause::Tc,
        // The missing fragment was lost elsewhere; the rest are copies, or unread when a socket closed.
        "FRAG_REASM_TIMEOUT" | "DUP_FRAG" | "QUEUE_PURGE" | "PACKET_SOCK_ERROR"
        | "SOCKET_CLOSE" | "NO_TX_TARGET" => return None,
        _ if name.ends_with("_CSUM") => DropCause::Checksum,
        _ if name.starts_with("TC_") => DropCause::Tc,
        _ if name.starts_with("NEIGH_") => DropCause::Neighbour,
        // TCP discards old and duplicate segments all the time.
        _ if name.starts_with("TCP_") => return None,
        _ => DropCause::Other,
    })
}

fn by_function(name: &str) -> Option<DropCause> {
    Some(match name {
        "nf_hook_slow" | "nft_do_chain" => DropCause::Netfilter,
        "ip_error" | "ip_rcv_finish_core" | "ip_rcv_finish" | "dst_discard" | "dst_discard_out"
        | "ip6_pkt_drop" | "ip6_forward" => DropCause::Routing,
        "arp_error_report" | "ndisc_error_report" | "neigh_invalidate" | "__neigh_event_send" => {
            DropCause::Neighbour
        }
        "__udp4_lib_rcv" | "__udp6_lib_rcv" | "udp_rcv" | "udpv6_rcv" => DropCause::NoSocket,
        "udp_queue_rcv_one_skb" | "udpv6_queue_rcv_one_skb" => DropCause::BufferFull,
        "sch_handle_egress" | "sch_handle_ingress" => DropCause::Tc,
        "ip_rcv_core" | "ip6_rcv_core" => DropCause::Bystander,
        _ => return None,
    })
}

/// A function ends where the next symbol starts.
pub fn functions(symbols: impl BufRead) -> Vec<(Range<u64>, DropCause)> {
    let mut found = Vec::new();
    let mut open = None;
    for line in symbols.lines().map_while(Result::ok) {
        let mut words = line.split_ascii_whitespace();
        let Some(Ok(address)) = words.next().map(|hex| u64::from_str_radix(hex, 16)) else {
            continue;
        };
        let Some(name) = words.nth(1) else { continue };
        if let Some((start, cause)) = open.take_if(|(start, _)| *start != address) {
            found.push((start..address, cause));
        }
        // The compiler adds suffixes such as `.constprop.0`.
        open = open.or(name.split('.').next().and_then(by_function).map(|cause| (address, cause)));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_found_under_their_compiled_names() {
        let symbols = "10 T other\n20 t ip_rcv_finish_core.constprop.0\n20 t alias\n40 T nf_hook_slow\n90 T last\n";
        assert_eq!(
            functions(symbols.as_bytes()),
            [(0x20..0x40, DropCause::Routing), (0x40..0x90, DropCause::Netfilter)]
        );
        assert_eq!(functions("0 T nf_hook_slow\n0 T hidden\n".as_bytes()), []);
    }
}
