//! `cargo xtask fuzz` runs the targets of `agent/src/fuzz` under libFuzzer, on stable Rust.

use std::{
    env,
    fs::{self, File},
    os::unix::process::CommandExt,
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use libtest_mimic::{Arguments, Trial};
use nix::sys::signal::Signal;

use crate::{
    lab::{agent::number_after, usage},
    process::{Run, cargo, command, send_signal},
    setup::tools,
    target,
};

const TARGETS: [&str; 4] = ["packets", "captures", "messages", "settings"];
/// The crates that read the input. Instrumenting only these spares the rest a second build.
const INSTRUMENTED: [&str; 7] = [
    "whydns",
    "whydns-core",
    "whydns-diagnose",
    "etherparse",
    "hickory-proto",
    "pcap-file",
    "wildmatch",
];
/// The flags with which rustc instruments a crate for libFuzzer.
const FLAGS: [&str; 5] = [
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

/// libFuzzer's exit status after SIGINT.
const INTERRUPTED: i32 = 72;
/// The environment variable that tells xtask that cargo has started it in place of rustc.
const AS_WRAPPER: &str = "XTASK_WRAPS_RUSTC";

/// Replaces this process with rustc, if cargo has started xtask as rustc's wrapper.
///
/// Stable cargo cannot give flags to a single crate, but it can turn on one crate's overflow
/// checks. The wrapper takes that setting as the sign to instrument the crate.
pub fn wrap_rustc() {
    if env::var_os(AS_WRAPPER).is_some() {
        let words: Vec<_> = env::args_os().skip(1).collect();
        let instrumented = words.iter().any(|word| word == "overflow-checks=on");
        let flags = if instrumented { &FLAGS[..] } else { &[] };
        panic!(
            "cannot start rustc: {}",
            Command::new(&words[0]).args(&words[1..]).args(flags).exec()
        );
    }
}

/// The options of a fuzzing run.
#[derive(clap::Args)]
pub struct Fuzz {
    /// The CPU time that each target gets
    #[arg(long, default_value_t = 600)]
    pub seconds: u32,
    /// Run only these
    #[arg(value_parser = TARGETS)]
    pub targets: Vec<String>,
}

impl Fuzz {
    /// Builds the fuzzer, with the crates in [`INSTRUMENTED`] instrumented.
    pub fn build() -> Result<()> {
        tools::apt(&[("g++", "g++")])?;
        let mut build = cargo("build --release --locked --package whydns-fuzz");
        for package in INSTRUMENTED {
            build.args([
                "--config",
                &format!("profile.release.package.{package}.overflow-checks=true"),
            ]);
        }
        for package in ["whydns", "whydns-core", "whydns-diagnose"] {
            build
                .args(["--config", &format!("profile.release.package.{package}.codegen-units=16")]);
        }
        build.env("RUSTC_WRAPPER", env::current_exe()?).env(AS_WRAPPER, "1").run()
    }

    /// Runs the fuzzer that [`Self::build`] has made, at the lowest priority, so that it takes only
    /// the CPU time that other programs leave.
    pub fn run(&self) -> Result<()> {
        let wanted = |name: &&str| {
            self.targets.is_empty() || self.targets.iter().any(|target| target == name)
        };
        let seconds = self.seconds;
        let trial = |name| Trial::test(name, move || Ok(fuzz(name, seconds)?));
        let trials = TARGETS.into_iter().filter(wanted).map(trial).collect();
        let conclusion = libtest_mimic::run(&Arguments::default(), trials);
        ensure!(!conclusion.has_failed(), "a fuzz target failed");
        Ok(())
    }
}

/// Fuzzes one target for so many `seconds` of CPU. Its folder keeps the corpus for the next run, and any
/// input that fails.
fn fuzz(name: &str, seconds: u32) -> Result<()> {
    let folder = &target().join("fuzz").join(name);
    let corpus = folder.join("corpus");
    fs::create_dir_all(&corpus)?;
    let log = folder.join("log");
    let mut fuzzer = command("nice -n 19");
    fuzzer.arg(target().join("release/whydns-fuzz")).arg(&corpus).current_dir(folder);
    fuzzer.args(["-max_len=4096", "-timeout=120", "-malloc_limit_mb=64", "-rss_limit_mb=1024"]);
    fuzzer.env("FUZZ_TARGET", name).env("FUZZ_CORPUS", &corpus).stderr(File::create(&log)?);
    let mut fuzzer = fuzzer.arg("-print_final_stats=1").tied().spawn()?;
    let mut time_is_up = false;
    while !time_is_up && fuzzer.try_wait()?.is_none() {
        time_is_up = usage::cpu(fuzzer.id()).as_secs() >= seconds.into();
        thread::sleep(Duration::from_millis(200));
    }
    if time_is_up {
        send_signal(fuzzer.id(), Signal::SIGINT)?;
    }
    let status = fuzzer.wait()?;
    let log = String::from_utf8_lossy(&fs::read(log)?).into_owned();
    let messages: Vec<_> = log.lines().filter(|line| !line.starts_with('#')).collect();
    ensure!(status.code() == Some(INTERRUPTED), "in {}\n{}", folder.display(), messages.join("\n"));
    let last = |label| number_after(&log[log.rfind(label)?..], label);
    let inputs = last("number_of_executed_units:").context("it ran nothing")?;
    let edges = last("cov:").context("it ran nothing")?;
    println!("measured: {name}: {inputs} inputs in {seconds} s of CPU, {edges} edges");
    Ok(())
}
