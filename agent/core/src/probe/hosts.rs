//! Reads a hosts file, which a library consults before it sends any query.

use std::net::IpAddr;

/// The addresses that the hosts file `text` gives for `name`.
pub fn hosts_entries(text: &str, name: &str) -> Vec<IpAddr> {
    let entry = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        words.any(|alias| alias.eq_ignore_ascii_case(name)).then_some(address)
    };
    text.lines().filter_map(entry).collect()
}
