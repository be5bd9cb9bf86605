//! Holds the part of xtask that runs inside the VM.

use std::{fs, path::Path};

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, ColorSetting};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns},
    sys::reboot::{RebootMode, reboot},
};

use super::console;
use crate::{
    lab::{
        runner,
        scenarios::{self, LabTest},
    },
    process::{Run, command, cores},
};

/// The VM's first network namespace, the only one from which machine-wide settings can be changed.
const NETWORK: &str = "/first-network";
/// The file in the initramfs that names the scenarios to run.
pub const SCENARIOS: &str = "scenarios.txt";

/// Changes a machine-wide setting, which works only inside the VM.
pub fn set_machine_wide(path: &str, value: &str) {
    let write = || -> Result<()> {
        setns(fs::File::open(NETWORK)?, CloneFlags::CLONE_NEWNET)?;
        Ok(fs::write(path, value)?)
    };
    std::thread::scope(|scope| scope.spawn(write).join())
        .unwrap()
        .expect("cannot change the VM's setting");
}

/// Runs as the VM's first process. It mounts the file systems, runs the scenarios, and reboots,
/// which ends QEMU.
pub fn init() -> Result<()> {
    ensure!(std::process::id() == 1 && crate::lab::in_vm(), "this step runs only inside the VM");
    for (kind, place) in
        [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev"), ("cgroup2", "/sys/fs/cgroup")]
    {
        mount(Some(kind), place, Some(kind), MsFlags::empty(), None::<&str>)?;
    }
    command("/sbin/modprobe -a br_netfilter nf_conntrack").run()?;
    fs::write(NETWORK, "")?;
    mount(Some("/proc/1/ns/net"), NETWORK, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    println!();
    if let Err(error) = run_scenarios().and_then(console::report) {
        println!("{error:#}");
    }
    match reboot(RebootMode::RB_AUTOBOOT)? {}
}

/// Runs the scenarios that the host has chosen, and says whether all of them passed.
fn run_scenarios() -> Result<bool> {
    let chosen = fs::read_to_string(Path::new("/").join(SCENARIOS))?;
    let is_chosen = |test: &LabTest| chosen.lines().any(|name| name == test.name);
    let tests = scenarios::all().into_iter().filter(is_chosen).collect();
    runner::in_turns(tests, cores(), |tests, width| {
        let color = Some(ColorSetting::Never);
        let arguments = Arguments { test_threads: Some(width), color, ..Arguments::default() };
        Ok(!runner::run(tests, &arguments).has_failed())
    })
}
