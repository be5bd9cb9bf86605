//! Starts other programs.

use std::{
    ffi::OsStr,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::{
        prctl,
        signal::{Signal, kill},
    },
    unistd::{Pid, Uid},
};

/// A command from a line that is split into words as a shell would, and nothing more.
pub fn command(line: &str) -> Command {
    let words = shlex::split(line).unwrap_or_else(|| panic!("unbalanced quotes in {line}"));
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// cargo, at the top of the checkout.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = command(&format!("cargo {arguments}"));
    cargo.current_dir(crate::root());
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    remove_variables(&mut cargo, |name| {
        name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
    });
    cargo
}

/// Keeps `command` from inheriting the environment variables whose names are `unwanted`.
pub fn remove_variables(command: &mut Command, unwanted: impl Fn(&str) -> bool) {
    for (name, _) in std::env::vars().filter(|(name, _)| unwanted(name)) {
        command.env_remove(name);
    }
}

/// `env` as root, by way of sudo if need be. Its arguments are variables, and then a program.
pub fn as_root() -> Command {
    command(if Uid::effective().is_root() { "env" } else { "sudo env" })
}

/// The argument to `env` that sets a variable.
pub fn variable(name: &str, value: impl AsRef<OsStr>) -> std::ffi::OsString {
    [OsStr::new(name), value.as_ref()].join(OsStr::new("="))
}

/// Where `program` is, on the path or in the system's folders.
pub fn find(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&crate::setup::tools::path())
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

pub fn send_signal(pid: u32, signal: Signal) -> nix::Result<()> {
    kill(Pid::from_raw(pid.cast_signed()), signal)
}

pub trait Run {
    /// Runs to the end, and fails unless it succeeds.
    fn run(&mut self) -> Result<()>;
    /// The same, returning its output and keeping its errors for the failure.
    fn read(&mut self) -> Result<String>;
    /// Does as [`Self::read`] does, but panics on a failure, as test code should.
    #[track_caller]
    fn must_read(&mut self) -> String {
        match self.read() {
            Ok(output) => output,
            Err(error) => panic!("{error:#}"),
        }
    }
    /// Has the kernel kill the program when the thread that starts it ends, however that happens.
    fn tied(&mut self) -> &mut Self;
}

fn describe(command: &Command) -> String {
    let words: Vec<_> = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(OsStr::to_string_lossy)
        .collect();
    words.join(" ")
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", describe(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stdin(Stdio::null())
            .output()
            .with_context(|| format!("cannot start `{}`", describe(self)))?;
        let out = String::from_utf8_lossy(&output.stdout);
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "`{}` failed ({})\n{out}{errors}",
            describe(self),
            output.status
        );
        Ok(out.into_owned())
    }

    #[expect(unsafe_code, reason = "there is no other way to act between fork and exec")]
    fn tied(&mut self) -> &mut Self {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { self.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) }
    }
}
