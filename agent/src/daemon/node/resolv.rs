//! Reads resolv.conf.

use std::{fs, net::IpAddr};

/// Lists the nameservers in the text of a resolv.conf, in order.
pub fn nameservers(text: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        words.next().filter(|word| word.eq_ignore_ascii_case("nameserver"))?;
        // A link-local address is followed by `%` and its interface.
        words.next()?.split('%').next()?.parse::<IpAddr>().ok()
    };
    text.trim_start_matches('\u{feff}')
        .split(['\n', '\r'])
        .filter_map(address)
        .map(|ip| ip.to_canonical())
        .take(16)
        .collect()
}

/// Lists the node's own nameservers. It includes those behind systemd's stub resolver, which the
/// kubelet hands to pods in place of the stub.
pub fn of_node() -> Vec<IpAddr> {
    let mut all = Vec::new();
    for path in ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"] {
        for ip in nameservers(&String::from_utf8_lossy(&fs::read(path).unwrap_or_default())) {
            if !all.contains(&ip) {
                all.push(ip);
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_as_people_save_them_read_like_clean_ones() {
        let clean = nameservers("nameserver 10.0.0.2\nnameserver fe80::1\n");
        assert_eq!(clean.len(), 2);
        for text in [
            "nameserver 10.0.0.2\rnameserver fe80::1\r",
            "\u{feff}nameserver 10.0.0.2\r\nnameserver FE80::1%eth0\r\n",
            "# nameserver 1.1.1.1\n  NameServer\t10.0.0.2 # VPC\n; x\nsearch a b\nnameserver fe80::1;x",
            "nameserver ::ffff:10.0.0.2\nnameserver\nnameserver 1.2.3.4,5.6.7.8\n\nnameserver fe80::1",
        ] {
            assert_eq!(nameservers(text), clean, "{text:?}");
        }
    }
}
