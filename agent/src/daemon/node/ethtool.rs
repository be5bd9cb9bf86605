//! Reads a network driver's own counters, as `ethtool -S` does.

use std::{io, os::fd::AsRawFd};

use nix::{
    libc,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};

// These are ethtool's commands and sizes, from `linux/ethtool.h`.
const GET_STRINGS: u32 = 0x1b;
const GET_STATS: u32 = 0x1d;
const GET_SET_INFO: u32 = 0x37;
const STATS_SET: u32 = 1;
const NAME_LEN: usize = 32;

/// Reads the name and value of each counter of `interface`.
pub fn statistics(interface: &str) -> io::Result<Vec<(String, u64)>> {
    // A `struct ethtool_sset_info` has the command, a reserved word, a 64-bit mask of sets, and
    // then the size of each set.
    let mask: [u32; 2] = bytemuck::cast(1_u64 << STATS_SET);
    let count = request(interface, &[GET_SET_INFO, 0, mask[0], mask[1]], 1)?[4] as usize;
    if count == 0 {
        return Ok(Vec::new());
    }
    // Older kernels write as many counters as the driver has by now, however many were asked for.
    // So the buffers leave room for the number to grow.
    let room = 4 * count + 1024;
    let names = request(interface, &[GET_STRINGS, STATS_SET, count as u32], room * NAME_LEN / 4)?;
    let values = request(interface, &[GET_STATS, count as u32], room * 2)?;
    if names[2] != values[1] {
        return Err(io::Error::other("the driver's counters changed while they were read"));
    }
    let name = |name: &[u8]| {
        String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default())
            .into_owned()
    };
    let named = bytemuck::cast_slice(&names[3..]).chunks(NAME_LEN).map(name);
    let counted = values[2..].as_chunks::<2>().0.iter().map(|&words| bytemuck::cast(words));
    Ok(named.zip(counted).take(values[1] as usize).collect())
}

/// Sends an ethtool command that is followed by `room` words for the answer. Returns the whole
/// buffer as the kernel left it.
#[expect(unsafe_code, reason = "ethtool's counters are only offered as an ioctl")]
fn request(interface: &str, command: &[u32], room: usize) -> io::Result<Vec<u32>> {
    let mut words = command.to_vec();
    words.resize(command.len() + room, 0);
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: words.as_mut_ptr().cast() },
    };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    // SAFETY: the name is NUL-terminated, and `words` outlives the call with room for its answer.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } {
        0 => Ok(words),
        _ => Err(io::Error::last_os_error()),
    }
}
