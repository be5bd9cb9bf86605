//! Measures the CPU time and the memory that a process uses.

use std::{fs, thread, time::Duration};

use nix::{time::ClockId, unistd::Pid};

use super::{agent::number_after, slowness, wait_until};

/// Returns the CPU time of all the process's threads so far, in the kernel and outside it.
pub fn cpu(pid: u32) -> Duration {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed()));
    clock.and_then(ClockId::now).expect("the process has gone").into()
}

/// Waits until the process uses almost no CPU time.
pub fn await_rest(pid: u32) {
    wait_until("the process to rest", || {
        let before = cpu(pid);
        thread::sleep(Duration::from_millis(100) * slowness());
        cpu(pid) - before < Duration::from_millis(2) * slowness() * slowness()
    });
}

/// Returns the process's resident memory, in MiB.
pub fn resident(pid: u32) -> f64 {
    status(pid, "VmRSS:").expect("the process has gone")
}

/// Returns the most memory that the process has had resident, in MiB, or `None` if it has ended.
pub fn peak(pid: u32) -> Option<f64> {
    status(pid, "VmHWM:")
}

/// Reads a size from the process's `status` file, in MiB.
fn status(pid: u32, label: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(number_after(&status, label)? as f64 / 1024.0)
}
