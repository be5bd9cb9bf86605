//! Manages the process's memory by hand. It keeps what is resident down to what is in use, after the start
//! and after a flood, and has the ring fetched ahead of its reader.

#![expect(unsafe_code, reason = "there are no safe wrappers")]

use std::ops::Range;

use anyhow::Result;
use whydns_common::RING_BYTES;

/// Makes the allocator give each large table a mapping of its own. Such a mapping grows without a
/// copy, and goes back to the kernel when it is freed.
pub fn prepare() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and only changes how later requests are met.
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 512 << 10);
    }
}

/// Returns the heap's free memory to the kernel.
pub fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called at any time.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}

/// Runs `work` on a thread with a heap of its own, and returns a copy of its result. Without the
/// copy, the result would be scattered among the megabytes that `work` used, and each piece of it
/// would keep a page resident.
pub fn on_separate_heap<T: Clone + Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let original = std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    let copy = original.clone();
    drop(original);
    release();
    Ok(copy)
}

/// Stops the ring from counting twice as resident memory.
///
/// The ring is mapped twice in a row, so that a record can run past its end. This lets go of the
/// part of the second mapping that no record is long enough to reach.
pub fn count_ring_once() -> Option<()> {
    const RING: usize = RING_BYTES as usize;
    /// How much of the second mapping is kept. It is twice the longest record, and a multiple of
    /// every page size.
    const REACH: usize = 128 << 10;
    let is_the_ring = |range: &Range<usize>, name: &str| {
        name.ends_with("bpf-map") && (2 * RING..2 * RING + REACH).contains(&range.len())
    };
    let end = find_mapping(is_the_ring)?.end;
    // SAFETY: the range is the end of the ring's read-only second mapping, which is never read: a
    // record starts within the first. The pages themselves are the kernel's, and stay.
    unsafe {
        nix::libc::madvise((end - (RING - REACH)) as *mut _, RING - REACH, nix::libc::MADV_DONTNEED)
    };
    Some(())
}

/// Lets go of the pages of the program's code, most of which only the start has run. Those that are
/// still needed come back from the page cache, and the kernel may reclaim the rest first.
pub fn release_code() -> Option<()> {
    let here = release_code as *const () as usize;
    let code = find_mapping(|range, _| range.contains(&here))?;
    // SAFETY: the range is the mapping of this function's code. Nothing writes to that, so its pages
    // are the file's, and come back unchanged.
    unsafe { nix::libc::madvise(code.start as *mut _, code.len(), nix::libc::MADV_DONTNEED) };
    Some(())
}

/// Asks the processor to fetch the two cache lines from `address` on, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    for line in [address, address.wrapping_add(64)] {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has this instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) };
    }
    let _ = address;
}

/// Returns the first of this process's mappings that is wanted, given its addresses and the rest of its
/// line in `/proc`.
fn find_mapping(is_wanted: impl Fn(&Range<usize>, &str) -> bool) -> Option<Range<usize>> {
    std::fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|line| {
        let (addresses, rest) = line.split_once(' ')?;
        let (start, end) = addresses.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        is_wanted(&range, rest).then_some(range)
    })
}
