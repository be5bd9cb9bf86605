//! Boots one of Debian's kernels under QEMU and runs scenarios in it. This covers kprobes, clsact,
//! IPVS and machine-wide settings. The VM has no network device and no disk.

pub mod guest;
mod kernel;

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::{
    lab::runner::TestChoice,
    process::{Run, command},
    setup::tools,
};

/// The kernel series that the VM can boot. The old one has no tcx.
pub const OLD_KERNEL: &str = "6.1";
pub const NEW_KERNEL: &str = "6.12";
pub const KERNELS: [&str; 2] = [OLD_KERNEL, NEW_KERNEL];
/// The VM's time limit, in seconds. Each scenario has a limit of its own, so this one is for a
/// kernel that hangs.
const TIME_LIMIT: u32 = 3600;

/// Installs all that a VM with the kernel of `series` needs.
pub fn prepare(series: &str) -> Result<()> {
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
    kernel::fetch(series).map(drop)
}

/// Boots the kernel of `series`, and runs the selected scenarios in it against `whydns`.
pub fn run(whydns: &Path, series: &str, selection: &TestChoice) -> Result<()> {
    prepare(series)?;
    let (kernel, release) = kernel::fetch(series)?;
    let folder = tempfile::tempdir_in(crate::target())?;
    let initramfs = kernel::initramfs(folder.path(), whydns, &kernel, &release)?;

    // On two emulated CPUs 6.12 sometimes panics at boot: one runs code that the other is patching.
    let cpus = if series == OLD_KERNEL { 2 } else { 1 };
    eprintln!("Booting Linux {release}");
    let mut qemu = command(&format!(
        "timeout --foreground {TIME_LIMIT} qemu-system-x86_64 -accel tcg -smp {cpus} -m 3G -nic none -nographic -no-reboot"
    ));
    let environment =
        format!("PATH=/bin LAB_IN_VM={series} LAB_WHYDNS=/bin/whydns LAB_CNI=/bin/lab-cni");
    let arguments = selection.arguments().join(" ");
    let line = format!(
        "console=ttyS0 loglevel=1 panic=-1 mitigations=off rdinit=/bin/xtask {environment} -- vm-init {arguments}"
    );
    qemu.arg("-kernel")
        .arg(kernel.join(format!("boot/vmlinuz-{release}")))
        .arg("-initrd")
        .arg(initramfs)
        .args(["-append", &line]);
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).tied().spawn()?;
    let mut passed = false;
    for line in BufReader::new(qemu.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        passed |= line == guest::PASSED;
        // Lines with escape sequences are left out, because the firmware's would reset the
        // terminal.
        if !line.contains('\x1b') && !line.is_empty() {
            println!("{line}");
        }
    }
    qemu.wait()?;
    ensure!(passed, "the VM's scenarios failed");
    Ok(())
}
