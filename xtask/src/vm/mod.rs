//! Boots one of Debian's kernels under QEMU and runs scenarios in it. This covers kprobes, clsact,
//! IPVS and machine-wide settings. The VM has no network device and no disk.

mod arm64;
pub mod guest;
mod initramfs;
mod kernel;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::{
    lab::{results, runner::TestChoice},
    process::{Run, command},
    setup::tools,
};

pub use kernel::GuestKernel;

/// The VM's time limit, in seconds. Each scenario has a limit of its own, so this one is for a
/// kernel that hangs.
const TIME_LIMIT: u32 = 5400;

/// Installs all that a VM with this kernel needs.
pub fn prepare(guest: GuestKernel) -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the VM runs this machine's programs, so it needs an x86-64 machine"
    );
    tools::for_scenarios()?;
    tools::apt(&[
        ("qemu-system-x86_64", "qemu-system-x86"),
        ("busybox", "busybox-static"),
        ("depmod", "kmod"),
        ("cpio", "cpio"),
        ("ipvsadm", "ipvsadm"),
    ])?;
    if guest == GuestKernel::Arm64 {
        tools::apt(&[("qemu-system-aarch64", "qemu-system-arm")])?;
    }
    guest.fetch().map(drop)
}

/// Boots a kernel, and runs the selected scenarios in it against `whydns`.
pub fn run(whydns: &Path, guest: GuestKernel, selection: &TestChoice) -> Result<()> {
    prepare(guest)?;
    let (kernel, release) = guest.fetch()?;
    let folder = tempfile::tempdir_in(crate::target())?;
    let initramfs = initramfs::pack(folder.path(), whydns, guest, selection)?;

    let (machine, console) = guest.machine();
    eprintln!("Booting Linux {release}");
    let mut qemu = command(&format!(
        "timeout --foreground {TIME_LIMIT} {machine} -accel tcg -m 4G -nic none -nographic -no-reboot"
    ));
    let environment = "PATH=/bin:/sbin:/usr/bin:/usr/sbin LAB_IN_VM=1 LAB_WHYDNS=/bin/whydns LAB_CNI=/bin/lab-cni";
    // This is the VM of `cargo xtask test`, which must end within 45 minutes on a bare machine.
    let brief = if guest == GuestKernel::Usual && !selection.full { "LAB_BRIEF=1" } else { "" };
    let arguments = selection.arguments().join(" ");
    let line = format!(
        "console={console} loglevel=1 panic=-1 mitigations=off rdinit=/bin/xtask {environment} {brief} -- vm-init {arguments}"
    );
    qemu.arg("-kernel")
        .arg(kernel.join(format!("boot/vmlinuz-{release}")))
        .arg("-initrd")
        .arg(initramfs)
        .args(["-append", &line]);
    results::follow(qemu.tied(), Some(guest::PASSED)).context("the VM's scenarios failed")
}
