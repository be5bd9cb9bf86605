//! Holds the part of xtask that runs inside the VM.

use std::fs;

use anyhow::{Result, ensure};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns},
    sys::reboot::{RebootMode, reboot},
};

use crate::{
    lab::runner::{self, TestChoice},
    process::{Run, command},
};

/// The VM's first network namespace, the only one from which machine-wide settings can be changed.
const NETWORK: &str = "/first-network";
/// The line on the console by which the guest reports success.
pub const PASSED: &str = "The VM's scenarios passed.";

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
pub fn init(selection: &TestChoice) -> Result<()> {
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
    match runner::run(selection) {
        Ok(()) => println!("{PASSED}"),
        Err(error) => println!("{error:#}"),
    }
    match reboot(RebootMode::RB_AUTOBOOT)? {}
}
