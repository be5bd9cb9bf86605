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

use crate::setup::tools;

/// Makes a command from a line. The line is split into words as a shell would split it, but nothing
/// is expanded.
pub fn command(line: &str) -> Command {
    let words = shlex::split(line).unwrap_or_else(|| panic!("unbalanced quotes in {line}"));
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// Makes a cargo command that runs at the top of the checkout.
pub fn cargo(arguments: &str) -> Command {
    in_checkout(command(&format!("cargo {arguments}")))
}

/// Makes a command that runs tests with nextest, which is installed if need be.
pub fn nextest(arguments: &str) -> Result<Command> {
    let folder = tools::conda("nextest", &["cargo-nextest=0.9.132"])?;
    let mut nextest = in_checkout(Command::new(folder.join("bin/cargo-nextest")));
    nextest.args(["nextest", "run", "--locked"]).args(arguments.split(' '));
    Ok(nextest)
}

fn in_checkout(mut cargo: Command) -> Command {
    cargo.current_dir(crate::root());
    // `cargo run` describes xtask in these variables, and build scripts that watch them would run
    // again.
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

/// Makes a command that runs `env` as root, by way of sudo if need be. The caller adds variables
/// and then a program as its arguments.
pub fn as_root() -> Command {
    command(if Uid::effective().is_root() { "env" } else { "sudo env" })
}

/// Returns the argument to `env` that sets a variable.
pub fn variable(name: &str, value: impl AsRef<OsStr>) -> std::ffi::OsString {
    [OsStr::new(name), value.as_ref()].join(OsStr::new("="))
}

/// Looks for `program` among the pinned tools, on the path and in the system's folders.
pub fn find(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&tools::path())
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn send_signal(pid: u32, signal: Signal) -> nix::Result<()> {
    kill(Pid::from_raw(pid.cast_signed()), signal)
}

/// Ways to run a command. Their errors quote the command line.
pub trait Run {
    /// Runs to the end, and fails unless it succeeds.
    fn run(&mut self) -> Result<()>;
    /// Runs to the end and returns the output. If the program fails, the error holds all that it
    /// printed.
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

/// Returns the command line, for an error message.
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
