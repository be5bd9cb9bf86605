//! Reads the settings that can make the kernel drop DNS.

use std::{collections::BTreeMap, fs};

const WATCHED: [&str; 7] = [
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "net/ipv4/conf/all/rp_filter",
    "net/bridge/bridge-nf-call-iptables",
    "net/bridge/bridge-nf-call-ip6tables",
    "net/netfilter/nf_conntrack_max",
    "net/netfilter/nf_conntrack_count",
];

/// The watched settings that exist, with the reverse-path filter of each of `interfaces`.
pub fn read<'a>(interfaces: impl Iterator<Item = &'a str>) -> BTreeMap<String, i64> {
    let paths = WATCHED
        .map(String::from)
        .into_iter()
        .chain(interfaces.map(|name| format!("net/ipv4/conf/{name}/rp_filter")));
    let read = |path: String| {
        let value = fs::read_to_string(format!("/proc/sys/{path}")).ok()?.trim().parse().ok()?;
        // sysctl(8) swaps the two, so that an interface's name can have a dot.
        let name = path.chars().map(|c| {
            if c == '/' {
                '.'
            } else if c == '.' {
                '/'
            } else {
                c
            }
        });
        Some((name.collect(), value))
    };
    paths.filter_map(read).collect()
}
