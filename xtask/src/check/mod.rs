//! `cargo xtask test` runs the checks, the fastest first.
//!
//! Everything is compiled and installed before the first live test starts, because those have timeouts
//! and a compiler beside them would make them fail.
//!
//! With `--full` the tests run against the release's static binary. Otherwise they use a less optimised build with
//! its assertions on. That build's code is much larger, so the limit on resident memory is checked only with `--full`.

pub mod fuzz;
mod release;

use std::{fs, path::Path, process::Command, thread, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::fuzz::Fuzz;
use crate::{
    cluster::{ClusterNetwork, runner::ClusterRun},
    lab::{choice::TestChoice, runner},
    package::{archive, chart, release::Release},
    process::{Run, cargo, command, nextest},
    root,
    setup::{Profile, ebpf, tools},
    target,
    vm::{self, GuestKernel},
};

/// A macro declares the modules in these folders, so `cargo fmt` does not find them.
const MACRO_MODULES: [&str; 2] = ["agent/core/src/observe/rules", "agent/diagnose/src/causes"];

/// The parts that `--full` can be split into.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum FullPart {
    /// The long unit tests and the fuzzer
    Unit,
    /// Every scenario on this machine's kernel
    Lab,
    /// Every step but the longest, and the main ones in each address family
    Cluster,
    /// Ten minutes of noise on the cluster, and then every kind of fault
    Faults,
    /// Twenty rollouts of CoreDNS in each of four setups
    Rollouts,
    /// Linux 6.1
    Vm,
    /// Linux 5.10
    OldestKernel,
    /// Linux 6.12, on x86-64 and on arm64
    OtherKernels,
    /// The demos, and an install from git
    Demos,
}

/// Announces each step, and keeps its time.
struct Steps {
    started: Instant,
    times: Vec<String>,
}

impl Steps {
    fn run<T>(&mut self, name: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        eprintln!("\n== {name} (at {} s)", self.started.elapsed().as_secs());
        let began = Instant::now();
        let result = work().with_context(|| format!("step \"{name}\" failed"));
        self.times.push(format!("{:5} s  {name}", began.elapsed().as_secs()));
        result
    }
}

/// Runs the checks. `full` makes a release and runs every test against its static binary. If there are
/// `parts`, it runs only those after the fast checks.
pub fn run(full: bool, parts: &[FullPart]) -> Result<()> {
    let mut steps = Steps { started: Instant::now(), times: Vec::new() };
    steps.run("formatting", || format(true))?;
    steps.run("scripts", lint_scripts)?;
    steps.run("licences and sources", check_dependencies)?;
    steps.run("the chart and its manifest", chart::check)?;
    steps.run("the checked-in eBPF object", ebpf::check_current)?;
    // Downloads hardly use the cores, so they run beside the first long compilation.
    steps.run("types, lints and tools", || in_parallel(lint, install_tools))?;
    steps.run("unit tests", || unit_tests("default"))?;
    let whydns = steps.run("build", || Profile::for_tests(full).build())?;
    steps.run("the archive", || archive::check(&archive::build(&whydns)?))?;
    if full {
        steps.run("the types on macOS", check_macos)?;
        steps.run("the release", || release::check(&Release::default().run()?))?;
        let parts = if parts.is_empty() { FullPart::value_variants() } else { parts };
        // These are long, so one failure does not keep the others from running.
        all_of(parts.iter().map(|part| part.run(&whydns, &mut steps)))?;
    } else {
        let quick = TestChoice::default();
        steps.run("lab", || runner::start(&whydns, &quick))?;
        steps.run("cluster", || ClusterRun::test(&quick).start(&whydns))?;
        steps.run("VM", || vm::run(&whydns, GuestKernel::Usual, &quick))?;
    }
    eprintln!("\n{}", steps.times.join("\n"));
    eprintln!("Everything passed in {} s.", steps.started.elapsed().as_secs());
    Ok(())
}

impl FullPart {
    fn run(self, whydns: &Path, steps: &mut Steps) -> Result<()> {
        let every = &named(&[]);
        let cluster = |network, patterns| {
            ClusterRun { network, ..ClusterRun::test(&named(patterns)) }.start(whydns)
        };
        let main_steps = &["healthy::*/iptables", "faults::*/iptables"];
        match self {
            Self::Unit => all_of([
                steps.run("long unit tests", || unit_tests("only")),
                steps.run("the fuzzer", || {
                    Fuzz::build()?;
                    Fuzz { seconds: 600, targets: Vec::new() }.run()
                }),
            ]),
            Self::Lab => steps.run("lab", || runner::start(whydns, every)),
            Self::Cluster => all_of([
                steps.run("cluster", || cluster(ClusterNetwork::V4, &[])),
                steps.run("IPv6-only cluster", || cluster(ClusterNetwork::V6, main_steps)),
                steps.run("dual-stack cluster", || cluster(ClusterNetwork::Dual, main_steps)),
            ]),
            Self::Faults => all_of([
                steps.run("noisy cluster", || cluster(ClusterNetwork::V4, &["ten_minutes"])),
                steps
                    .run("random faults", || cluster(ClusterNetwork::V4, &["every_kind_of_fault"])),
            ]),
            Self::Rollouts => all_of([
                steps.run("rollouts", || cluster(ClusterNetwork::V4, &["twenty_with"])),
                steps.run("rollouts behind a cache", || {
                    cluster(ClusterNetwork::V4, &["twenty_behind"])
                }),
            ]),
            Self::Vm => steps.run("Linux 6.1", || vm::run(whydns, GuestKernel::Usual, every)),
            Self::OldestKernel => {
                steps.run("Linux 5.10", || vm::run(whydns, GuestKernel::Oldest, every))
            }
            Self::OtherKernels => all_of([
                steps.run("Linux 6.12", || vm::run_kernel_specific(whydns, GuestKernel::Newest)),
                steps.run("arm64", || vm::run_kernel_specific(whydns, GuestKernel::Arm64)),
            ]),
            Self::Demos => all_of([
                steps.run("the demo", || cargo("xtask demo").run()),
                steps.run("the cluster demo", || cargo("xtask demo --cluster").run()),
                steps.run("installing from git", install_from_git),
            ]),
        }
    }
}

/// Chooses the tests of `--full` that fit `patterns`, or all of them if there are none.
fn named(patterns: &[&str]) -> TestChoice {
    TestChoice { full: true, patterns: patterns.iter().map(|&pattern| pattern.into()).collect() }
}

/// Fails with the errors of all the `results` that have one.
fn all_of(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let errors = results.into_iter().filter_map(Result::err);
    let errors: Vec<_> = errors.map(|error| format!("{error:#}")).collect();
    ensure!(errors.is_empty(), "{}", errors.join("\n"));
    Ok(())
}

/// Formats all the source, or with `only_check` fails if any of it is not formatted.
pub fn format(only_check: bool) -> Result<()> {
    let mut files = Vec::new();
    for folder in MACRO_MODULES {
        for entry in fs::read_dir(root().join(folder))? {
            let path = entry?.path();
            files.push(if path.is_dir() { path.join("mod.rs") } else { path });
        }
    }
    // A folder of snapshots is no module.
    files.retain(|path| path.exists());
    let mut format = cargo(if only_check { "fmt --all --check --" } else { "fmt --all --" });
    format.args(files).run().context("`cargo xtask fmt` formats the source")
}

fn lint_scripts() -> Result<()> {
    tools::apt(&[("shellcheck", "shellcheck"), ("g++", "g++")])?;
    command("shellcheck .ci/run agent/src/gather/ephemeral/receive.sh")
        .current_dir(root())
        .run()?;
    let actionlint = tools::conda("actionlint", &["actionlint=1.7.12"])?.join("bin/actionlint");
    Command::new(actionlint).arg(".github/workflows/release.yaml").current_dir(root()).run()
}

fn check_dependencies() -> Result<()> {
    let deny = tools::conda("cargo-deny", &["cargo-deny=0.19.0"])?.join("bin/cargo-deny");
    Command::new(deny).args(["--locked", "check", "licenses", "sources"]).current_dir(root()).run()
}

/// Checks the client's types for macOS. Nothing is linked, so no C is compiled and Apple's SDK is not needed.
fn check_macos() -> Result<()> {
    let mut check = ebpf::cargo_with_library(
        "check --locked --package whydns --target aarch64-apple-darwin -Z build-std",
    )?;
    check.env("CC_aarch64_apple_darwin", "true").env("AR_aarch64_apple_darwin", "true");
    check.arg("--target-dir").arg(target().join("cross")).run()
}

/// Installs what the quick tests need, and lints the kernel programs with their own toolchain.
fn install_tools() -> Result<()> {
    tools::for_cluster()?;
    vm::prepare(GuestKernel::Usual)?;
    ebpf::clippy()
}

/// Checks the types and lints of all the code that runs outside the kernel.
fn lint() -> Result<()> {
    let everything = "--quiet --locked --workspace --all-targets";
    cargo(&format!("check {everything}")).run()?;
    cargo(&format!("clippy {everything} -- --deny warnings")).run()
}

/// Does two jobs at once, waits for both, and returns the errors of both.
fn in_parallel(first: fn() -> Result<()>, second: fn() -> Result<()>) -> Result<()> {
    let second = thread::spawn(second);
    all_of([first(), second.join().unwrap()])
}

/// Runs the unit tests. The long ones are marked as ignored, and `ignored` is nextest's word for what
/// to do with those.
fn unit_tests(ignored: &str) -> Result<()> {
    // The binary has no tests, and building it here would compile the library once more.
    let mut product = nextest(&format!("--profile unit --lib --run-ignored {ignored}"))?;
    // With this set, a snapshot that differs fails and leaves no file behind.
    product.env("INSTA_UPDATE", "no").run()?;
    nextest("--profile unit --package xtask")?.run()
}

/// Installs the last commit as a user would, and runs a scenario against that binary.
fn install_from_git() -> Result<()> {
    let elsewhere = tempfile::tempdir()?;
    let mut install = cargo("install --locked whydns --root . --git");
    // The build stays out of the checkout's target folder, where cargo would reuse the binary that
    // is already there.
    install.arg(format!("file://{}", root().display())).current_dir(&elsewhere).run()?;
    runner::start(
        &elsewhere.path().join("bin/whydns"),
        &named(&["incidents::one_blocked_backend_is_named/"]),
    )
}
