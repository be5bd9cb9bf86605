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

/// Reads those of the watched settings that exist, and the reverse-path filter of each of
/// `interfaces`. The result is keyed by the names that sysctl(8) uses.
pub fn read<'a>(interfaces: impl Iterator<Item = &'a str>) -> BTreeMap<String, i64> {
    let paths = WATCHED
        .map(String::from)
        .into_iter()
        .chain(interfaces.map(|name| format!("net/ipv4/conf/{name}/rp_filter")));
    let read = |path: String| {
        let value = fs::read_to_string(format!("/proc/sys/{path}")).ok()?.trim().parse().ok()?;
        // sysctl(8) swaps slashes and dots, so that an interface's name can have a dot.
        let name = path.chars().map(|c| match c {
            '/' => '.',
            '.' => '/',
            other => other,
        });
        Some((name.collect(), value))
    };
    paths.filter_map(read).collect()
}
