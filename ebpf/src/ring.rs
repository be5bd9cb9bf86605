//! Sends events to the agent through the ring buffer, and counts those that do not get into it.

use core::ffi::c_void;

use aya_ebpf::{
    helpers::generated::{
        bpf_ringbuf_discard, bpf_ringbuf_query, bpf_ringbuf_reserve, bpf_ringbuf_submit,
    },
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};
use whydns_common::{Header, Loss, RING_BYTES, lost};

use crate::{filter::Exchange, kernel, share};

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

/// Each CPU's count of lost events, with an entry for each reason in [`lost`].
#[map]
static LOST: PerCpuArray<Loss> = PerCpuArray::with_max_entries(2, 0);

/// A number that the agent raises after each report of loss. See [`Loss::epoch`].
#[map]
static EPOCH: Array<u64> = Array::with_max_entries(1, 0);

/// Where an event comes from.
#[derive(Clone, Copy)]
pub struct Source {
    pub kind: u16,
    pub place: u32,
    pub skb: u64,
    /// A value that tells the packet from those around it, and that is the same at every place. It
    /// is zero if there is no packet.
    pub mark: u32,
}

/// An event that may go into the ring.
#[derive(Clone, Copy)]
pub struct Admitted(Header);

#[inline(always)]
fn ring() -> *mut c_void {
    (&raw const EVENTS).cast_mut().cast()
}

/// Reads one of the ring's `BPF_RB_*` figures.
#[inline(always)]
pub fn query(figure: u32) -> u64 {
    // SAFETY: the helper takes the map's own address.
    unsafe { bpf_ringbuf_query(ring(), figure.into()) }
}

/// Makes the header for an event of `len` bytes, which will take `room` bytes in the ring. If the
/// event's pod has used its share, it counts the event as lost and returns `None`.
#[inline(always)]
pub fn admit(
    source: Source,
    len: usize,
    room: usize,
    exchange: impl FnOnce() -> Option<Exchange>,
) -> Option<Admitted> {
    let time = kernel::now();
    if !share::admits(source, (size_of::<Header>() + room) as u32, time, exchange) {
        count_loss(lost::REFUSED, time);
        return None;
    }
    let Source { kind, place, skb, .. } = source;
    Some(Admitted(Header { time, skb, place, len: len as u16, kind }))
}

impl Admitted {
    /// Sends the event in a record with space for `ROOM`, and says whether it went.
    ///
    /// `fill` gets a pointer to `ROOM` writable bytes, aligned to 8. If it returns false, or the
    /// ring is full, the event is counted as lost.
    #[inline(always)]
    pub fn send<const ROOM: usize>(self, fill: impl FnOnce(*mut u8) -> bool) -> bool {
        // SAFETY: the helpers take the map's own address and a record that they handed out. The
        // record is aligned to 8 and holds a header and `ROOM` bytes; it is released exactly once.
        unsafe {
            let record = bpf_ringbuf_reserve(ring(), (size_of::<Header>() + ROOM) as u64, 0);
            if record.is_null() {
                count_loss(lost::FULL, self.0.time);
                return false;
            }
            let header = record.cast::<Header>();
            header.write(self.0);
            let filled = fill(header.add(1).cast());
            if filled {
                // The kernel wakes the agent only for the first event after it has caught up.
                bpf_ringbuf_submit(record, 0);
            } else {
                bpf_ringbuf_discard(record, 0);
                count_loss(lost::FULL, self.0.time);
            }
            filled
        }
    }
}

/// Returns `len` if it is within `1..=MAX`, in a form whose bounds every verifier can follow.
#[inline(always)]
pub fn bounded<const MAX: usize>(len: usize) -> Option<u32> {
    // Older verifiers learn nothing from `!= 0`, so test `len - 1` and add the one back afterwards.
    let below = kernel::opaque(len.wrapping_sub(1));
    (below < MAX).then(|| below as u32 + 1)
}

/// Counts a lost event, and notes its time if it is this CPU's first in this epoch.
#[inline(always)]
fn count_loss(why: u32, now: u64) {
    let Some(loss) = LOST.get_ptr_mut(why) else { return };
    let Some(&epoch) = EPOCH.get(0) else { return };
    // SAFETY: the slot is this CPU's own. An interrupt can at worst make it miss one increment,
    // and the count still moves.
    let loss = unsafe { &mut *loss };
    if loss.epoch != epoch || loss.count == 0 {
        loss.epoch = epoch;
        loss.since = now;
    }
    loss.count += 1;
}
