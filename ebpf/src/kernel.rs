//! Reads kernel structures at the offsets that the agent found in BTF.

use aya_ebpf::helpers::{bpf_probe_read_kernel, generated::bpf_ktime_get_ns};
use whydns_common::Layout;

/// The running kernel's struct offsets, which the agent writes when it loads the programs.
#[unsafe(no_mangle)]
// SAFETY: `Layout` is plain integers, for which zero is valid. The loader overwrites it.
pub static LAYOUT: Layout = unsafe { core::mem::zeroed() };

/// Reads one field of [`LAYOUT`].
macro_rules! layout {
    ($field:ident) => {
        // SAFETY: the static is valid. The read is volatile so that the compiler cannot assume
        // the zero it was built with.
        unsafe { core::ptr::read_volatile(&raw const $crate::kernel::LAYOUT.$field) }
    };
}
pub(crate) use layout;

/// Reads the `T` at `base + offset`, if that is kernel memory.
#[inline(always)]
pub fn read<T>(base: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper checks the address, and callers ask only for integers and byte arrays.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(u64::from(offset)) as *const T) }.ok()
}

/// Reads the monotonic clock, in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

/// Returns `value` in a way that hides it from the optimiser. The compiler then keeps checks that
/// it could prove needless, but that the verifier needs to see.
#[inline(always)]
pub fn opaque(value: usize) -> usize {
    // SAFETY: reads a local.
    unsafe { core::ptr::read_volatile(&raw const value) }
}

/// Turns `pointer` into a plain number. The verifier lets any offset be added to a number, but not
/// to a pointer.
#[inline(always)]
pub fn address<T>(pointer: *const T) -> Option<u64> {
    read(&raw const pointer as u64, 0)
}

/// Returns the inode of the network namespace that `skb`'s device is in.
#[inline(always)]
pub fn device_namespace(skb: u64) -> Option<u32> {
    let device = read(skb, layout!(skb_dev))?;
    read(read(device, layout!(dev_net))?, layout!(net_inode))
}

/// Returns the inode of the network namespace that `socket` is in.
#[inline(always)]
pub fn socket_namespace(socket: u64) -> Option<u32> {
    read(read(socket, layout!(sock_net))?, layout!(net_inode))
}
