//! Checks that this process may capture, so that the user gets a clear message instead of an
//! obscure failure later.

use anyhow::{Result, ensure};

// These are the capabilities' bits in the `CapEff` line of `/proc/self/status`.
const NET_ADMIN: u64 = 1 << 12;
const SYS_ADMIN: u64 = 1 << 21;
const PERFMON_AND_BPF: u64 = 0b11 << 38;

/// What the user is told when privileges are missing.
pub const NEEDED: &str = "capturing needs root: use sudo, or a privileged container";

/// Fails if a needed capability is missing. It passes if the capabilities cannot be read.
pub fn check() -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let has = |wanted: u64| effective.is_none_or(|effective| effective & wanted == wanted);
    ensure!(has(NET_ADMIN) && (has(SYS_ADMIN) || has(PERFMON_AND_BPF)), NEEDED);
    Ok(())
}
