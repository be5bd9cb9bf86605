//! Wakes an agent that is letting healthy traffic pile up in the ring.
//!
//! The bell is a second, tiny ring, on which such an agent waits. It is rung after the event that calls
//! for it has been sent, so that the agent finds that event.

use aya_ebpf::{
    bindings::BPF_RB_AVAIL_DATA,
    helpers::generated::{bpf_ringbuf_output, bpf_ringbuf_query},
    macros::map,
    maps::{LruHashMap, RingBuf},
};
use whydns_common::{BACKLOG_BYTES, bell};

use crate::ring;

#[map]
static BELL: RingBuf = RingBuf::with_byte_size(4096, 0);

/// The servers that queries from each place have lately gone to. A key is the place, and a digest of the
/// server's address.
#[map]
static SERVERS: LruHashMap<[u32; 2], u8> = LruHashMap::with_max_entries(2048, 0);

/// The room that one record takes in the bell, with the kernel's own header.
const RECORD: u64 = 16;

/// Rings for something that may open a finding. One earlier ring may have been for a backlog, but a
/// second has been for this.
#[inline(always)]
pub fn for_news() {
    ring_unless_waiting(2, bell::NEWS);
}

/// Rings if the ring has filled so far that the agent must not wait any longer.
#[inline(always)]
pub fn for_backlog() {
    if ring::query(BPF_RB_AVAIL_DATA) >= BACKLOG_BYTES.into() {
        ring_unless_waiting(1, bell::BACKLOG);
    }
}

/// Rings if this is the first query from `place` to `server`. That may be a wrong nameserver, and a new
/// pod has to be inspected while its process lives.
#[inline(always)]
pub fn for_new_server(place: u32, server: u32) {
    let key = [place, server];
    if SERVERS.get_ptr(key).is_none() {
        let _ = SERVERS.insert(key, 0, 0);
        for_news();
    }
}

/// Rings for `reason`, unless the agent has yet to hear so many `rings`. A flood thus takes no lock here.
#[inline(always)]
fn ring_unless_waiting(rings: u64, mut reason: u8) {
    let bell = (&raw const BELL).cast_mut().cast();
    // SAFETY: the helpers take the map's own address, and one byte of the stack.
    unsafe {
        if bpf_ringbuf_query(bell, BPF_RB_AVAIL_DATA.into()) < rings * RECORD {
            bpf_ringbuf_output(bell, (&raw mut reason).cast(), 1, 0);
        }
    }
}
