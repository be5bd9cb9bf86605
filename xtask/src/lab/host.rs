//! Makes the lab's machines and pods, and runs programs on them.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
    sync::Mutex,
};

use aya::programs::{SchedClassifier, TcAttachType};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::signal::Signal,
};

use super::sandbox;
use crate::process::{Run, command, send_signal};

/// One of the lab's machines or pods. It is a process that holds a network namespace, a host name
/// and a resolv.conf of its own.
pub struct Host {
    pub name: String,
    pub pid: u32,
    resolv_conf: PathBuf,
    /// The process that holds the namespaces, followed by those that were started in the
    /// background.
    processes: Mutex<Vec<Child>>,
    /// Programs that can be stopped by name, and that log to a file.
    daemons: Mutex<BTreeMap<String, Child>>,
    /// The namespaces that its commands enter.
    entered: &'static [&'static str],
}

impl Host {
    #[expect(unsafe_code, reason = "namespaces are made between fork and exec")]
    pub fn new(name: &str) -> Self {
        let resolv_conf = sandbox::file(&format!("{name}.resolv.conf"), "");
        let source = CString::new(resolv_conf.as_os_str().as_bytes()).unwrap();
        let hostname = name.to_owned();
        let mut holder = command("sleep infinity");
        // SAFETY: the closure only makes system calls, on strings that exist already.
        unsafe {
            holder.pre_exec(move || {
                unshare(
                    CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS,
                )?;
                mount(
                    Some(&*source),
                    c"/etc/resolv.conf",
                    None::<&str>,
                    MsFlags::MS_BIND,
                    None::<&str>,
                )?;
                Ok(nix::unistd::sethostname(&hostname)?)
            });
        }
        let holder = holder.spawn().expect("cannot make a namespace");
        let mut host = Self::of_process(name, holder.id());
        host.resolv_conf = resolv_conf;
        host.entered = &["net", "uts", "mnt"];
        host.processes = Mutex::new(vec![holder]);
        // A new namespace inherits some of these settings from the machine. They are all turned
        // off, so that addresses work at once.
        for setting in
            ["ipv4/conf/*/rp_filter", "ipv6/conf/*/accept_dad", "ipv6/conf/*/disable_ipv6"]
        {
            for scope in ["all", "default"] {
                host.sysctl(&format!("net/{}", setting.replace('*', scope)), 0);
            }
        }
        host
    }

    /// Makes a host of a process that something else started. Its commands enter only that
    /// process's network namespace, so they can use this machine's programs.
    pub fn of_process(name: &str, pid: u32) -> Self {
        Self {
            name: name.into(),
            pid,
            resolv_conf: PathBuf::new(),
            processes: Mutex::default(),
            daemons: Mutex::default(),
            entered: &["net"],
        }
    }

    fn namespace(&self, kind: &str) -> File {
        File::open(format!("/proc/{}/ns/{kind}", self.pid)).expect("the host has gone")
    }

    /// Makes a command that will run on this host.
    #[expect(unsafe_code, reason = "namespaces are entered between fork and exec")]
    pub fn command(&self, line: &str) -> Command {
        let mut command = command(line);
        let namespaces: Vec<_> = self.entered.iter().map(|kind| self.namespace(kind)).collect();
        // SAFETY: the closure only makes system calls, on descriptors that are open already.
        unsafe {
            command.pre_exec(move || {
                Ok(namespaces.iter().try_for_each(|file| setns(file, CloneFlags::empty()))?)
            })
        };
        command
    }

    /// Runs a command that must succeed, and returns its output.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.command(line).read().unwrap_or_else(|error| panic!("on {}: {error:#}", self.name))
    }

    /// Runs a command that may fail.
    pub fn attempt(&self, line: &str) -> Output {
        self.command(line)
            .stdin(Stdio::null())
            .output()
            .unwrap_or_else(|error| panic!("cannot start `{line}`: {error}"))
    }

    /// Runs a command that may fail, and says whether it succeeded.
    pub fn succeeds(&self, line: &str) -> bool {
        self.attempt(line).status.success()
    }

    /// Runs a command that may fail, and returns whatever it printed.
    pub fn stdout_of(&self, line: &str) -> String {
        String::from_utf8_lossy(&self.attempt(line).stdout).into_owned()
    }

    /// Runs `ip` commands, separated by semicolons.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        // Two threads can configure one host at once, so each has a file of its own.
        let name = format!("{}.{}.batch", self.name, nix::unistd::gettid());
        let batch = sandbox::file(&name, commands.replace(';', "\n") + "\n");
        self.run(&format!("ip -batch {}", batch.display()));
    }

    #[track_caller]
    pub fn nft(&self, commands: &str) {
        self.command("nft")
            .arg(commands)
            .read()
            .unwrap_or_else(|error| panic!("on {}: {error:#}", self.name));
    }

    /// Sets a sysctl of this namespace, given as its path below `/proc/sys`.
    pub fn sysctl(&self, path: &str, value: i64) {
        let written = self.within(|| fs::write(format!("/proc/sys/{path}"), value.to_string()));
        written.unwrap_or_else(|error| panic!("cannot set {path}: {error}"));
    }

    /// Starts a program that runs until the host goes or [`Self::stop_programs`] is called.
    pub fn start(&self, line: &str) {
        let child = self.command(line).stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start `{line}`: {error}"));
        self.processes.lock().unwrap().push(child);
    }

    /// Kills the programs that [`Self::start`] started.
    pub fn stop_programs(&self) {
        self.processes.lock().unwrap().drain(1..).for_each(kill);
    }

    /// Starts the daemon `name`, in place of any that has that name.
    pub fn daemon(&self, name: &str, line: &str) {
        self.stop_daemon(name);
        let log = File::create(sandbox::file(&format!("{}.{name}.log", self.name), "")).unwrap();
        let child = self
            .command(line)
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start `{line}`: {error}"));
        self.daemons.lock().unwrap().insert(name.into(), child);
    }

    /// Kills the daemon, and says whether there was one.
    pub fn stop_daemon(&self, name: &str) -> bool {
        self.daemons.lock().unwrap().remove(name).map(kill).is_some()
    }

    pub fn runs_daemon(&self, name: &str) -> bool {
        self.daemons.lock().unwrap().contains_key(name)
    }

    pub fn signal_daemon(&self, name: &str, signal: Signal) {
        let pid = self.daemons.lock().unwrap()[name].id();
        send_signal(pid, signal).expect("cannot signal");
    }

    /// Moves this thread into the host's network namespace.
    pub fn enter(&self) {
        setns(self.namespace("net"), CloneFlags::CLONE_NEWNET).expect("cannot enter the namespace");
    }

    /// Runs `work` on a thread in this host's network namespace. Sockets made there stay in it.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let worker = scope.spawn(|| {
                self.enter();
                work()
            });
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Counts the TC programs on one direction of `interface`, by tcx and by clsact.
    pub fn programs(&self, interface: &str, direction: TcAttachType) -> usize {
        let tcx = self.within(|| {
            SchedClassifier::query_tcx(interface, direction).map_or(0, |(_, all)| all.len())
        });
        let filters = self.run(&format!("tc filter show dev {interface} {}", tc_word(direction)));
        tcx + filters.matches(" handle ").count()
    }

    /// Counts the TC programs on both directions of `interface`.
    pub fn all_programs(&self, interface: &str) -> usize {
        self.programs(interface, TcAttachType::Ingress)
            + self.programs(interface, TcAttachType::Egress)
    }

    /// Counts the clsact qdiscs on all of the host's interfaces.
    pub fn clsact_qdiscs(&self) -> usize {
        self.run("tc qdisc show").matches("clsact").count()
    }

    pub fn set_resolv_conf(&self, text: &str) {
        fs::write(&self.resolv_conf, text).expect("cannot write resolv.conf");
    }
}

/// Returns the word by which `tc` knows a direction.
pub fn tc_word(direction: TcAttachType) -> &'static str {
    if direction == TcAttachType::Ingress { "ingress" } else { "egress" }
}

fn kill(mut child: Child) {
    let _ = child.kill();
    let _ = child.wait();
}

impl Drop for Host {
    fn drop(&mut self) {
        self.processes.get_mut().into_iter().flat_map(|all| all.drain(..)).for_each(kill);
    }
}
