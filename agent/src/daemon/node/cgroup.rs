//! Reads a container's CPU limit and throttling, through the cgroup file system that it has mounted.

use std::{fs, os::fd::AsRawFd, time::Duration};

use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, fstatfs};
use whydns_diagnose::model::CpuUse;

use super::pod::find_inside;

/// Watches the container of a process for `span`.
pub fn sample(pid: u32, span: Duration) -> Option<CpuUse> {
    let counts = || {
        let text = read(pid, "cpu.stat")?;
        let count = |name| {
            text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
        };
        count("nr_periods").zip(count("nr_throttled"))
    };
    let before = counts()?;
    std::thread::sleep(span);
    let after = counts()?;
    Some(CpuUse {
        limit_millicores: limit(pid),
        periods: after.0.saturating_sub(before.0),
        throttled: after.1.saturating_sub(before.1),
    })
}

fn limit(pid: u32) -> Option<u64> {
    let text = read(pid, "cpu.max")
        .or_else(|| Some(read(pid, "cpu.cfs_quota_us")? + &read(pid, "cpu.cfs_period_us")?))?;
    let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
    numbers.next()??.checked_mul(1000)?.checked_div(numbers.next()??)
}

/// Reads a file of the CPU controller, in version 2 of cgroups or else in version 1.
fn read(pid: u32, name: &str) -> Option<String> {
    ["sys/fs/cgroup", "sys/fs/cgroup/cpu"].into_iter().find_map(|folder| {
        let file = find_inside(pid, &format!("{folder}/{name}"))?;
        // The pod could have put anything else there, such as a pipe.
        if ![CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC]
            .contains(&fstatfs(&file).ok()?.filesystem_type())
        {
            return None;
        }
        fs::read_to_string(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
    })
}
