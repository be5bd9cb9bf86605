//! Replaces addresses so that two which shared a prefix still share one of the same length. Every rule
//! that has a range then applies to the same addresses as before.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::LazyLock,
};

use ipnet::IpNet;

/// Addresses in these ranges mean the same everywhere, so they are kept.
static KEPT: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(&[
        "0.0.0.0/32",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "168.63.129.16/32",
        "::/127",
        "203.0.113.0/24",
        "2001:db8::/120",
    ])
});

/// Addresses in these ranges stay in them, so that a private address still looks like one.
static CLOSED: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(&[
        "10.0.0.0/8",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "100.64.0.0/10",
        "fc00::/7",
        "fe80::/10",
    ])
});

fn ranges(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().filter_map(|text| text.parse().ok()).collect()
}

/// The address that stands for `ip`. Whether a bit is flipped depends only on the bits before it, and
/// `flips` decides that at random for each prefix.
pub fn permute(ip: IpAddr, mut flips: impl FnMut(IpNet) -> bool) -> IpAddr {
    let (mut bits, width) = match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()), 32),
        IpAddr::V6(ip) => (ip.to_bits(), 128),
    };
    let mut has_changed = false;
    for length in 0..width {
        let prefix = IpNet::new_assert(ip, length).trunc();
        let leads_to_a_range =
            KEPT.iter().chain(&*CLOSED).any(|range| prefix.contains(range) && prefix != *range);
        if leads_to_a_range || KEPT.iter().any(|range| range.contains(&prefix)) {
            continue;
        }
        // The first bit that may change does, so that no address stands for itself.
        if !has_changed || flips(prefix) {
            bits ^= 1 << (width - 1 - length);
            has_changed = true;
        }
    }
    if ip.is_ipv4() {
        Ipv4Addr::from_bits(bits as u32).into()
    } else {
        Ipv6Addr::from_bits(bits).into()
    }
}

#[cfg(test)]
mod tests {
    use std::hash::BuildHasher;

    use super::*;

    fn permuted(ip: Ipv4Addr) -> Ipv4Addr {
        let flips = |prefix| foldhash::quality::FixedState::with_seed(25).hash_one(prefix) & 1 == 1;
        let IpAddr::V4(ip) = permute(ip.into(), flips) else { panic!("the family has changed") };
        ip
    }

    #[test]
    fn shared_prefixes_keep_their_length_and_private_addresses_stay_private() {
        let mut random = fastrand::Rng::with_seed(25);
        for _ in 0..5000 {
            let first = Ipv4Addr::from([
                [10, 172, 192, random.u8(1..127)][random.usize(..4)],
                random.u8(..),
                random.u8(..),
                random.u8(..),
            ]);
            let second =
                Ipv4Addr::from_bits(first.to_bits() ^ (random.u32(..) >> random.u32(..32)));
            let shared = |a: Ipv4Addr, b: Ipv4Addr| (a.to_bits() ^ b.to_bits()).leading_zeros();
            assert_eq!(shared(first, second), shared(permuted(first), permuted(second)));
            assert_eq!(permuted(first).is_private(), first.is_private());
            assert_ne!(permuted(first), first);
        }
        for kept in [[127, 0, 0, 53], [169, 254, 20, 10], [0; 4]] {
            assert_eq!(permuted(kept.into()).octets(), kept);
        }
    }
}
