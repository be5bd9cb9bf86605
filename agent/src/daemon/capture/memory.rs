//! Keeps resident memory down to what is in use, after reading BTF and after a flood.

#![expect(unsafe_code, reason = "there are no safe wrappers")]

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
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let end = maps.lines().filter(|line| line.ends_with("bpf-map")).find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let start = usize::from_str_radix(start, 16).ok()?;
        let end = usize::from_str_radix(end, 16).ok()?;
        (2 * RING..2 * RING + REACH).contains(&(end - start)).then_some(end)
    })?;
    // SAFETY: the range is the end of the ring's read-only second mapping, which is never read: a
    // record starts within the first. The pages themselves are the kernel's, and stay.
    unsafe {
        nix::libc::madvise((end - (RING - REACH)) as *mut _, RING - REACH, nix::libc::MADV_DONTNEED)
    };
    Some(())
}
