//! Defines the lab's programs, which stand in for a CNI's or serve the benchmarks. None ships.

#![no_std]
#![no_main]
#![expect(unsafe_code, reason = "BPF helpers are unsafe to call")]

use aya_ebpf::{
    Global,
    bindings::{TC_ACT_OK, TC_ACT_SHOT},
    helpers::generated::{bpf_ktime_get_ns, bpf_redirect_peer, bpf_set_retval},
    macros::{cgroup_sock_addr, classifier, map},
    maps::{Array, PerCpuArray},
    programs::{SockAddrContext, TcContext},
};

/// The pod's address, with IPv4 in the first four bytes.
#[unsafe(no_mangle)]
static POD_ADDRESS: Global<[u32; 4]> = Global::new([0; 4]);

/// The index of the node's end of the pod's veth.
#[unsafe(no_mangle)]
static POD_INTERFACE: Global<u32> = Global::new(0);

#[unsafe(no_mangle)]
static POD_MAC: Global<[u8; 6]> = Global::new([0; 6]);

/// Returns the packet's IP protocol if it is addressed to the pod, and zero otherwise.
#[inline(always)]
fn protocol_to_pod(context: &TcContext) -> u8 {
    let [a, b, c, d] = POD_ADDRESS.load();
    let has = |at, word| context.load::<u32>(at).unwrap_or(!0) == word;
    match u16::from_be(context.load(12).unwrap_or(0)) {
        0x0800 if has(30, a) => context.load(23).unwrap_or(0),
        0x86dd if has(38, a) && has(42, b) && has(46, c) && has(50, d) => {
            context.load(20).unwrap_or(0)
        }
        _ => 0,
    }
}

/// Drops UDP to the pod and ends the chain for the rest, as a network policy agent does.
#[classifier]
fn cni_deny(context: TcContext) -> i32 {
    if protocol_to_pod(&context) == 17 { TC_ACT_SHOT } else { TC_ACT_OK }
}

/// Delivers straight into the pod, past the node's end of its veth, as Cilium and Calico do.
#[classifier]
fn cni_deliver(context: TcContext) -> i32 {
    if protocol_to_pod(&context) == 0 || context.store(0, &POD_MAC.load(), 0).is_err() {
        return TC_ACT_OK;
    }
    // SAFETY: the helper checks the interface index.
    unsafe { bpf_redirect_peer(POD_INTERFACE.load(), 0) as i32 }
}

/// The IPv4 address of the DNS Service, and then that of its backend or zero.
#[map]
static SERVICE: Array<u32> = Array::with_max_entries(2, 0);

/// Non-zero if the kernel lets a program choose the error of the call that it refuses.
#[unsafe(no_mangle)]
static CAN_SET_ERROR: Global<u32> = Global::new(0);

/// Puts the backend in the Service's place, or refuses the call if there is none.
#[inline(always)]
fn balance(context: &SockAddrContext) -> i32 {
    const EHOSTUNREACH: i32 = 113;
    // SAFETY: the kernel passes a valid context.
    let destination = unsafe { &mut (*context.sock_addr).user_ip4 };
    if SERVICE.get(0) != Some(destination) {
        return 1;
    }
    if let Some(&backend @ 1..) = SERVICE.get(1) {
        *destination = backend;
        return 1;
    }
    if CAN_SET_ERROR.load() != 0 {
        // SAFETY: the helper has no preconditions.
        unsafe { bpf_set_retval(-EHOSTUNREACH) };
    }
    0
}

#[cgroup_sock_addr(connect4)]
fn cni_connect(context: SockAddrContext) -> i32 {
    balance(&context)
}

#[cgroup_sock_addr(sendmsg4)]
fn cni_send(context: SockAddrContext) -> i32 {
    balance(&context)
}

/// The verdict that lets the next program decide.
const NEXT: i32 = -1;

/// Does nothing, which shows what it costs to call any program.
#[classifier]
fn lab_empty(_: TcContext) -> i32 {
    NEXT
}

/// Each CPU's timings, where a lap is the time from [`whydns_tick`] to [`whydns_tock`]. The words
/// are when the present lap began, the sum of all laps, and their number.
#[map]
static LAPS: PerCpuArray<[u64; 3]> = PerCpuArray::with_max_entries(1, 0);

/// Starts a lap. Its name makes whydns take it for one of its own programs, and let it run first.
#[classifier]
fn whydns_tick(_: TcContext) -> i32 {
    if let Some(laps) = LAPS.get_ptr_mut(0) {
        // SAFETY: the slot is this CPU's own, and TC programs do not interrupt each other.
        unsafe { (*laps)[0] = bpf_ktime_get_ns() };
    }
    NEXT
}

/// Ends the present lap, if one was started.
#[classifier]
fn whydns_tock(_: TcContext) -> i32 {
    // SAFETY: the helper has no preconditions.
    let now = unsafe { bpf_ktime_get_ns() };
    // SAFETY: the slot is this CPU's own, and TC programs do not interrupt each other.
    let laps = LAPS.get_ptr_mut(0).map(|it| unsafe { &mut *it });
    if let Some([began @ (1..), sum, count]) = laps {
        *sum += now - *began;
        *count += 1;
        *began = 0;
    }
    NEXT
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
