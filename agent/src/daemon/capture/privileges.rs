//! Checks that this process may capture, so that it can say so before anything obscure fails.

use anyhow::{Result, ensure};

const NET_ADMIN: u64 = 1 << 12;
const SYS_ADMIN: u64 = 1 << 21;
const PERFMON_AND_BPF: u64 = 0b11 << 38;

pub const NEEDED: &str = "capturing needs root: use sudo, or a privileged container";

pub fn check() -> Result<()> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let has = |wanted: u64| effective.is_none_or(|effective| effective & wanted == wanted);
    ensure!(has(NET_ADMIN) && (has(SYS_ADMIN) || has(PERFMON_AND_BPF)), NEEDED);
    Ok(())
}
