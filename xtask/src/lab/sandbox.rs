//! Runs part of xtask in new namespaces that have no link to the machine's network.
//!
//! That part is the first process of a PID namespace, so when it ends, for whatever reason, the
//! kernel ends all that it started and frees every namespace and mount.

use std::{
    env, fs,
    io::Write,
    panic,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Result, ensure};
use nix::mount::{MsFlags, mount};

use super::failures;
use crate::process::{Run, command, remove_variables};

/// The sandbox's own folder, in memory.
pub const SCRATCH: &str = "/run/lab";
const FIRMWARE: &str = "/sys/class/dmi";

/// Makes a command that runs xtask in a new sandbox. It needs root.
pub fn xtask() -> Result<Command> {
    let mut unshare =
        command("unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc");
    unshare.arg(env::current_exe()?).tied();
    // Nothing inside may be sent to a proxy, or take its settings from the caller.
    let foreign = |name: &str| {
        name.to_lowercase().ends_with("_proxy")
            || name.starts_with("WHYDNS_")
            || name == "KUBECONFIG"
    };
    remove_variables(&mut unshare, foreign);
    Ok(unshare)
}

/// Prepares the inside of a new sandbox.
pub fn enter() -> Result<()> {
    ensure!(std::process::id() == 1, "this step runs only inside the lab's own namespaces");
    let resolv_conf = fs::canonicalize("/etc/resolv.conf")?;
    mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
    fs::create_dir(SCRATCH)?;
    log_panics();
    // With systemd, resolv.conf is a link into /run, which has just been covered.
    if resolv_conf.starts_with("/run")
        && let Some(folder) = resolv_conf.parent()
    {
        fs::create_dir_all(folder)?;
        fs::write(&resolv_conf, "")?;
    }
    let own = file("sandbox.resolv.conf", "nameserver 127.0.0.1\n");
    mount(Some(&own), "/etc/resolv.conf", None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    // This machine may be in a cloud, whose name would change whydns's advice.
    if Path::new(FIRMWARE).exists() {
        mount(Some("tmpfs"), FIRMWARE, Some("tmpfs"), MsFlags::empty(), None::<&str>)?;
    }
    Ok(())
}

/// Returns the top of the cgroup v2 hierarchy, which scenarios may change only in the VM.
pub fn cgroups() -> Option<&'static Path> {
    super::in_vm().then(|| Path::new("/sys/fs/cgroup"))
}

/// Lists the sandbox's processes whose `file` in `/proc` starts with `start`. Each word of
/// `cmdline` ends in a NUL, and `comm` ends in a newline.
pub fn processes(file: &str, start: &str) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(move |pid| {
        fs::read(format!("/proc/{pid}/{file}")).is_ok_and(|text| text.starts_with(start.as_bytes()))
    })
}

/// Writes a file in the sandbox's folder.
pub fn file(name: &str, content: impl AsRef<[u8]>) -> PathBuf {
    let path = PathBuf::from(SCRATCH).join(name);
    fs::write(&path, content)
        .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    path
}

/// Ends this sandbox if it is still here after `limit`, as a failure of the test `name`.
pub fn limit_time(limit: Duration, name: String) {
    thread::spawn(move || {
        thread::sleep(limit);
        eprintln!("Still running after {limit:?}. {}", failures::keep(&name, UNIX_EPOCH));
        std::process::exit(1);
    });
}

/// Has each panic written to `panics.log` too, so that it is kept with the other logs.
fn log_panics() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let path = Path::new(SCRATCH).join("panics.log");
        if let Ok(mut log) = fs::File::options().create(true).append(true).open(path) {
            let _ = writeln!(log, "{} {panic}", jiff::Timestamp::now());
        }
        print(panic);
    }));
}
