//! Reads conntrack's counters over netlink. Ubuntu's kernels do not have them in `/proc`.

use std::{
    io,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, protocols::NETLINK_NETFILTER};
use whydns_core::facts::Counter;

/// The message `IPCTNL_MSG_CT_GET_STATS_CPU` of the subsystem `NFNL_SUBSYS_CTNETLINK`.
const GET_STATISTICS: u16 = 1 << 8 | 4;
/// The attributes `CTA_STATS_INSERT_FAILED` and `CTA_STATS_DROP`.
const INSERT_FAILED: u16 = 9;
const DROP: u16 = 10;
/// The lengths of netlink's header, and of netfilter's own that follows it.
const HEADER: usize = 16;
const NETFILTER_HEADER: usize = 4;

/// The node's counters, if it tracks connections and its kernel has ctnetlink.
pub fn counters() -> Option<[(Counter, u64); 2]> {
    // Each request that a kernel cannot serve makes it look for a module, so one refusal is final.
    static WAS_REFUSED: AtomicBool = AtomicBool::new(false);
    // Asking would load conntrack on a node that does without it.
    let is_loaded = Path::new("/proc/sys/net/netfilter/nf_conntrack_count").exists();
    if !is_loaded || WAS_REFUSED.load(Ordering::Relaxed) {
        return None;
    }
    let is_final = |error: &io::Error| error.kind() == io::ErrorKind::Unsupported;
    let sums = ask().inspect_err(|error| WAS_REFUSED.store(is_final(error), Ordering::Relaxed));
    sums.ok().map(ConntrackSums::counters)
}

/// The counters of all CPUs, added up.
#[derive(Default)]
struct ConntrackSums {
    dropped: u64,
    clashed: u64,
}

impl ConntrackSums {
    /// Takes in the attributes of one CPU.
    fn add(&mut self, attributes: &[u8]) {
        for attribute in NlasIterator::new(attributes).map_while(Result::ok) {
            let value = attribute.value().try_into().map_or(0, u32::from_be_bytes);
            match attribute.kind() {
                DROP => self.dropped += u64::from(value),
                INSERT_FAILED => self.clashed += u64::from(value),
                _ => {}
            }
        }
    }

    /// The kernel counts a clash that it cannot resolve under both `drop` and `insert_failed`.
    fn counters(self) -> [(Counter, u64); 2] {
        [
            (Counter::ConntrackFull, self.dropped.saturating_sub(self.clashed)),
            (Counter::ConntrackRace, self.clashed),
        ]
    }
}

fn ask() -> io::Result<ConntrackSums> {
    let mut bytes = [0; HEADER + NETFILTER_HEADER];
    let mut request = NetlinkBuffer::new(&mut bytes);
    request.set_length((HEADER + NETFILTER_HEADER) as u32);
    request.set_message_type(GET_STATISTICS);
    request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
    let socket = Socket::new(NETLINK_NETFILTER)?;
    socket.send(&bytes, 0)?;

    let mut sums = ConntrackSums::default();
    loop {
        let (datagram, _) = socket.recv_from_full()?;
        let mut rest = &datagram[..];
        while let Ok(message) = NetlinkBuffer::new_checked(rest) {
            match message.message_type() {
                NLMSG_DONE => return Ok(sums),
                NLMSG_ERROR => return Err(io::ErrorKind::Unsupported.into()),
                _ => sums.add(message.payload().get(NETFILTER_HEADER..).unwrap_or_default()),
            }
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpus_are_added_up_and_a_clash_is_no_lack_of_room() {
        let attribute = |kind: u16, value: u32| {
            [&8_u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &value.to_be_bytes()].concat()
        };
        let mut sums = ConntrackSums::default();
        sums.add(&[attribute(2, 99), attribute(INSERT_FAILED, 1), attribute(DROP, 17)].concat());
        sums.add(&[attribute(INSERT_FAILED, 2), attribute(DROP, u32::MAX)].concat());
        let full = u64::from(u32::MAX) + 14;
        assert_eq!(sums.counters(), [(Counter::ConntrackFull, full), (Counter::ConntrackRace, 3)]);
    }
}
