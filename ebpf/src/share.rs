//! Keeps any one pod from filling the last quarter of the ring, so that a pod which floods loses
//! its own events and not its neighbours'.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_CONS_POS},
    macros::map,
    maps::{Array, HashMap, PerCpuArray},
};
use whydns_common::{RING_BYTES, Share, kind};

use crate::{
    filter::Exchange,
    ring::{self, Source},
};

/// The number of unread bytes from which the ring counts as crowded.
const CROWDED: u64 = RING_BYTES as u64 / 4 * 3;
/// The bytes that a pod may add to a crowded ring for each MiB that the agent reads. Its packets'
/// later sightings and their replies are not counted in it. It is small enough to hold against
/// several floods at once even so.
const ALLOWANCE: u32 = 32 << 10;
/// The longest that a packet takes through the node, in nanoseconds.
const PASSAGE: u64 = 10_000_000;
const QUERY_SLOTS: u32 = 8192;

/// Each pod's share, by place. A place without an entry is not limited.
#[map]
static SHARES: HashMap<u32, Share> = HashMap::with_max_entries(4096, 0);

/// The last packet to enter the node on each CPU. An entry is the packet's mark and the time until
/// which its later sightings are refused, which is zero if the packet was admitted.
#[map]
static LAST: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);

/// The tags of UDP queries that were refused, each with the place that it came from.
#[map]
static QUERIES: Array<[u32; 2]> = Array::with_max_entries(QUERY_SLOTS, 0);

/// Whether a record of `bytes` may go into the ring. `exchange` is called only if the ring is
/// crowded.
#[inline(always)]
pub fn admits(
    source: Source,
    bytes: u32,
    now: u64,
    exchange: impl FnOnce() -> Option<Exchange>,
) -> bool {
    let Some(last) = LAST.get_ptr_mut(0) else { return true };
    // SAFETY: the slot is this CPU's own, and any value in it is harmless.
    let [mark, until] = unsafe { &mut *last };
    match source.kind {
        kind::INGRESS | kind::LEAVING => {
            let admitted = !is_crowded() || may_enter(source.place, bytes, now, exchange());
            *mark = source.mark.into();
            *until = if admitted { 0 } else { now + PASSAGE };
            admitted
        }
        // A packet crosses the node on one CPU, so this is a later sighting of the packet that was
        // just refused. Without the first sighting it would mislead, and it would fill the ring.
        _ if now < *until && *mark == u64::from(source.mark) => false,
        kind::DROP | kind::SOCKET => !is_crowded() || spend(source.place, bytes, now),
        _ => true,
    }
}

#[inline(always)]
fn is_crowded() -> bool {
    ring::query(BPF_RB_AVAIL_DATA) >= CROWDED
}

/// Whether a packet that enters the node at `place` may go into a crowded ring. The reply to a
/// refused query is refused too, and counts as a loss of the pod that asked.
#[inline(always)]
fn may_enter(place: u32, bytes: u32, now: u64, exchange: Option<Exchange>) -> bool {
    let slot = |it: Exchange| Some((it, QUERIES.get_ptr_mut((it.tag >> 8) % QUERY_SLOTS)?));
    let Some((Exchange { tag, is_reply }, slot)) = exchange.and_then(slot) else {
        return spend(place, bytes, now);
    };
    // SAFETY: the pointer is to a map value. A race only lets a reply through.
    let [refused, asker] = unsafe { &mut *slot };
    if is_reply
        && *refused == tag
        && let Some(share) = share(*asker)
    {
        share.refused = now;
        return false;
    }
    let admitted = spend(place, bytes, now);
    if !is_reply && (!admitted || *refused == tag) {
        *refused = tag;
        *asker = if admitted { 0 } else { place };
    }
    admitted
}

#[inline(always)]
fn share(place: u32) -> Option<&'static mut Share> {
    // SAFETY: the map's values are never freed while it exists. A race between CPUs only lets a
    // little more through.
    SHARES.get_ptr_mut(place).map(|share| unsafe { &mut *share })
}

/// Takes `bytes` from the share of the pod at `place`. Returns false if the share is used up.
#[inline(always)]
fn spend(place: u32, bytes: u32, now: u64) -> bool {
    let Some(share) = share(place) else { return true };
    let window = (ring::query(BPF_RB_CONS_POS) >> 20) as u32;
    if share.window != window {
        share.window = window;
        share.used = 0;
    }
    let admitted = share.used < ALLOWANCE;
    if admitted {
        share.used += bytes;
    } else {
        share.refused = now;
    }
    admitted
}
