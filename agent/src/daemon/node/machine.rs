//! Reads what kind of machine the node is. It never asks a cloud's metadata service.

use std::fs;

use whydns_core::facts::cloud::Cloud;

use super::namespaces;

pub fn cloud() -> Option<Cloud> {
    let read = |field: &str| fs::read_to_string(format!("/sys/class/dmi/id/{field}"));
    Cloud::of_firmware(|field| read(field).unwrap_or_default().trim().into())
}

pub fn runs_kube_proxy() -> bool {
    let is_it =
        |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"kube-proxy\n");
    let mut found = namespaces::all_processes().filter(is_it);
    found.any(namespaces::is_in_own)
}

/// Whether lockdown forbids eBPF to read kernel memory, as it does in its stricter mode.
pub fn is_locked_down() -> bool {
    // A container has no securityfs, so the node's is reached through its first process.
    ["", "/proc/1/root"].iter().any(|root| {
        let modes = fs::read_to_string(format!("{root}/sys/kernel/security/lockdown"));
        modes.is_ok_and(|modes| modes.contains("[confidentiality]"))
    })
}
