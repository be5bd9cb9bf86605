//! Reads the node's own resolv.conf.

use std::{fs, net::IpAddr};

use whydns_core::facts::resolv_conf::ResolvConf;

/// Reads the resolv.conf at `path`. One that is missing reads as an empty one, as it does to a library.
pub fn read(path: &str) -> ResolvConf {
    ResolvConf::read(&String::from_utf8_lossy(&fs::read(path).unwrap_or_default()))
}

/// Lists the node's own nameservers. It includes those behind systemd's stub resolver, which the
/// kubelet hands to pods in place of the stub.
pub fn of_node() -> Vec<IpAddr> {
    let mut all = Vec::new();
    for path in ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"] {
        for ip in read(path).nameservers {
            if !all.contains(&ip) {
                all.push(ip);
            }
        }
    }
    all
}
