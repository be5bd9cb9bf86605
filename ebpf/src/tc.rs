//! The TC programs, for pod interfaces, uplinks and the pod's side of a veth.

use aya_ebpf::{helpers::generated::bpf_skb_load_bytes, macros::classifier, programs::TcContext};
use aya_log_ebpf::debug;
use whydns_common::kind;

use crate::{
    filter::{self, Class, Packet, TCP, UDP, word},
    kernel,
    ring::{self, Source},
};

/// `TC_ACT_UNSPEC` and `TCX_NEXT`. `TC_ACT_OK` would end the chain and switch off network policy.
const NEXT: i32 = -1;
const ETHERNET: u32 = 14;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;

macro_rules! programs {
    ($($name:ident: $link_header:expr, $kind:expr;)*) => {$(
        #[classifier]
        fn $name(context: TcContext) -> i32 {
            observe::<{ $link_header }>(&context, $kind);
            NEXT
        }
    )*};
}

programs! {
    whydns_in: ETHERNET, kind::INGRESS;
    whydns_out: ETHERNET, kind::EGRESS;
    whydns_in_l3: 0, kind::INGRESS;
    whydns_out_l3: 0, kind::EGRESS;
    whydns_pod: ETHERNET, kind::INSIDE;
}

impl Packet for TcContext {
    #[inline(always)]
    fn bytes<const N: usize>(&self, at: u32) -> Option<[u8; N]> {
        let mut bytes = core::mem::MaybeUninit::<[u8; N]>::uninit();
        // SAFETY: the helper writes all `N` bytes when it returns zero.
        unsafe {
            (bpf_skb_load_bytes(self.skb.skb.cast(), at, bytes.as_mut_ptr().cast(), N as u32) == 0)
                .then(|| bytes.assume_init())
        }
    }
}

#[inline(always)]
fn observe<const LINK: u32>(context: &TcContext, kind: u16) -> Option<()> {
    // SAFETY: the kernel passes a valid context.
    let protocol = u16::from_be(unsafe { (*context.skb.skb).protocol } as u16);
    if !matches!(protocol, IPV4 | IPV6) || plainly_other::<LINK>(context, protocol) {
        return None;
    }
    let Class::Dns = filter::classify(context, LINK)? else { return None };

    let mut source = Source { kind, place: 0, skb: context.skb.skb as u64 };
    source.place = if kind == kind::INSIDE {
        kernel::device_namespace(kernel::address(context.skb.skb)?)?
    } else {
        // SAFETY: as above.
        unsafe { (*context.skb.skb).ifindex }
    };
    // A record's size must be a constant, so there is one branch for each size.
    match context.len().wrapping_sub(LINK) as usize {
        len @ ..=96 => copy::<LINK, 96>(context, source, len),
        len @ ..=160 => copy::<LINK, 160>(context, source, len),
        len @ ..=288 => copy::<LINK, 288>(context, source, len),
        len @ ..=608 => copy::<LINK, 608>(context, source, len),
        len @ ..=1504 => copy::<LINK, 1504>(context, source, len),
        len @ ..=9216 => copy::<LINK, 9216>(context, source, len),
        len @ ..=65535 => copy::<LINK, 65535>(context, source, len),
        len => {
            copy::<LINK, 65535>(context, source, 65535);
            debug!(context, "kept the first 65535 bytes of a {}-byte packet", len);
        }
    }
    None
}

#[inline(always)]
fn copy<const LINK: u32, const ROOM: usize>(context: &TcContext, source: Source, len: usize) {
    ring::send::<ROOM>(source, len, |room| {
        ring::bounded::<ROOM>(len).is_some_and(|len| {
            // SAFETY: `room` has `ROOM` bytes, and `len` is no more.
            unsafe { bpf_skb_load_bytes(context.skb.skb.cast(), LINK, room.cast(), len) == 0 }
        })
    });
}

/// Dismisses ordinary TCP and UDP, which is nearly every packet, without a helper call.
#[inline(always)]
fn plainly_other<const LINK: u32>(context: &TcContext, protocol: u16) -> bool {
    let start = context.data() + LINK as usize;
    if start + 44 > context.data_end() {
        return false;
    }
    // SAFETY: these 44 bytes are within the packet, as just checked.
    let ip = unsafe { &*(start as *const [u8; 44]) };
    if protocol == IPV4 {
        ip[0] == 0x45
            && word(ip[6], ip[7]) & 0x3fff == 0
            && matches!(ip[9], TCP | UDP)
            && !filter::is_dns(word(ip[20], ip[21]), word(ip[22], ip[23]))
    } else {
        matches!(ip[6], TCP | UDP) && !filter::is_dns(word(ip[40], ip[41]), word(ip[42], ip[43]))
    }
}
