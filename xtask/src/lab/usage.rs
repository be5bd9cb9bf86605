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

/// Finds the thread of a process that has this `name`.
pub fn thread_id(pid: u32, name: &str) -> Option<Pid> {
    let mut tasks = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
    let is_wanted = |task: &fs::DirEntry| {
        fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim() == name)
    };
    Some(Pid::from_raw(tasks.find(is_wanted)?.file_name().to_str()?.parse().ok()?))
}

/// Looks at a process's `thread` again and again until that ends. Returns the share of the time in which
/// the name of a kernel function on its stack contained `part`.
pub fn share_waiting_in(pid: u32, thread: &str, part: &str) -> f64 {
    let Some(thread) = thread_id(pid, thread) else { return 0.0 };
    let mut samples = 0.0;
    let mut hits = 0.0;
    while let Ok(stack) = fs::read_to_string(format!("/proc/{pid}/task/{thread}/stack")) {
        samples += 1.0;
        hits += f64::from(stack.contains(part));
        thread::sleep(Duration::from_millis(3));
    }
    hits / f64::max(samples, 1.0)
}

/// Returns the part of the process's resident memory that is its own data, in MiB.
pub fn heap(pid: u32) -> f64 {
    status(pid, "RssAnon:").expect("the process has gone")
}
