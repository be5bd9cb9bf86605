//! Reads kernel structures at the offsets that the agent found in BTF.

use aya_ebpf::helpers::bpf_probe_read_kernel;
use whydns_common::Layout;

#[unsafe(no_mangle)]
// SAFETY: `Layout` is plain integers, for which zero is valid. The loader overwrites it.
pub static LAYOUT: Layout = unsafe { core::mem::zeroed() };

/// One field of [`LAYOUT`].
macro_rules! layout {
    ($field:ident) => {
        // SAFETY: the static is valid. The read is volatile so that the compiler cannot assume
        // the zero it was built with.
        unsafe { core::ptr::read_volatile(&raw const $crate::kernel::LAYOUT.$field) }
    };
}
pub(crate) use layout;

/// The `T` at `base + offset`, if that is kernel memory.
#[inline(always)]
pub fn read<T>(base: u64, offset: u32) -> Option<T> {
    // SAFETY: the helper checks the address, and callers ask only for integers and byte arrays.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(u64::from(offset)) as *const T) }.ok()
}

/// `value`, of which the compiler may then assume nothing, so that it keeps a check that the
/// verifier needs to see.
#[inline(always)]
pub fn opaque(value: usize) -> usize {
    // SAFETY: reads a local.
    unsafe { core::ptr::read_volatile(&raw const value) }
}

/// `pointer` as a plain number, which unlike a pointer the verifier lets us add offsets to.
#[inline(always)]
pub fn address<T>(pointer: *const T) -> Option<u64> {
    read(&raw const pointer as u64, 0)
}

/// The inode of the network namespace that `skb`'s device is in.
#[inline(always)]
pub fn device_namespace(skb: u64) -> Option<u32> {
    let device = read(skb, layout!(skb_dev))?;
    read(read(device, layout!(dev_net))?, layout!(net_inode))
}

/// The inode of the network namespace that `socket` is in.
#[inline(always)]
pub fn socket_namespace(socket: u64) -> Option<u32> {
    read(read(socket, layout!(sock_net))?, layout!(net_inode))
}
