//! `cargo xtask test` runs every check.
//!
//! On a bare machine, much of the time goes to the compiler. So the release is built only under
//! `--full`, and the lints and the unit tests are built while the cluster and the VM wait for their
//! timeouts.

pub mod fuzz;
mod release;

use std::{fs, process::Command, thread, time::Instant};

use anyhow::{Context, Result, anyhow, ensure};

use self::fuzz::Fuzz;
use crate::{
    cluster::{ClusterNetwork, runner::ClusterRun},
    lab::runner::{self, TestChoice},
    package::{archive, chart, platform::Platform, release::Release},
    process::{Run, cargo, command, patient_cargo},
    root,
    setup::{Profile, ebpf, released, tools},
    target,
    vm::{self, GuestKernel},
};

/// The folder of the causes. A macro declares their modules, so `cargo fmt` does not find them.
const CAUSES: &str = "agent/core/src/diagnose/causes";

/// The parts that `--full` can be split into.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum FullPart {
    /// The lab, its soak and the fuzzer
    Lab,
    /// The cluster in each address family, the lints and the unit tests
    Cluster,
    /// Linux 6.1
    Vm,
    /// Linux 5.10
    OldestKernel,
    /// Linux 6.12, on x86-64 and on arm64
    OtherKernels,
    /// The demos, and an install from git
    Demos,
}

/// Runs the checks. `full` makes a release, tests its static binary, and adds all the long tests. If
/// there are `parts`, it runs only those.
pub fn run(full: bool, parts: &[FullPart]) -> Result<()> {
    let wants = |part| parts.is_empty() || parts.contains(&part);
    let started = Instant::now();
    let step = |name: &str, work: &dyn Fn() -> Result<()>| {
        eprintln!("\n== {name} (at {} s)", started.elapsed().as_secs());
        work().with_context(|| format!("step \"{name}\" failed"))
    };
    step("formatting", &|| format(true))?;
    step("scripts", &|| {
        tools::apt(&[("shellcheck", "shellcheck"), ("g++", "g++")])?;
        command("shellcheck .ci/run agent/src/client/ephemeral/receive.sh")
            .current_dir(root())
            .run()?;
        let actionlint = tools::conda("actionlint", &["actionlint=1.7.12"])?.join("bin/actionlint");
        Command::new(actionlint).arg(".github/workflows/release.yaml").current_dir(root()).run()
    })?;
    step("the chart and its manifest", &chart::check)?;
    step("the checked-in eBPF object", &ebpf::check_current)?;

    let profile = Profile::for_tests(full);
    step("build and tools", &|| in_parallel(|| profile.build_agent().map(drop), prepare))?;
    // This builds again only if the kernel programs have just come out differently.
    let mut whydns = profile.build_agent()?;
    step("the archive", &|| archive::check(&archive::build(&whydns)?))?;
    if full {
        step("the release", &|| release::check(&Release::default().run()?))?;
        whydns = target().join("dist").join(Platform::native().binary());
        step("the released version", &released::build)?;
        step("the fuzzer's build", &Fuzz::build)?;
    }
    let whydns = &whydns;

    // From here on steps are long, so one failure does not keep the others from running.
    let only = |full, patterns: &[&str]| TestChoice {
        full,
        patterns: patterns.iter().map(|&pattern| pattern.into()).collect(),
    };
    let results = thread::scope(|scope| {
        // The fuzzer, the soak and the noisy cluster take long but do not need the machine to
        // themselves, so they run beside the other steps.
        let mut beside = Vec::new();
        let mut results = Vec::new();
        if full && wants(FullPart::Lab) {
            let fuzz = Fuzz { seconds: 600, targets: Vec::new() };
            beside.push(scope.spawn(move || fuzz.run().context("fuzzing failed")));
            let soak = || runner::start(whydns, &only(true, &["churn::a_soak_for_half_an_hour"]));
            beside.push(scope.spawn(move || soak().context("the soak failed")));
        }
        if full && wants(FullPart::Cluster) {
            let noise = || ClusterRun::test(&only(true, &["ten_minutes_of_noise"])).start(whydns);
            beside.push(scope.spawn(move || noise().context("the noisy cluster failed")));
        }
        if wants(FullPart::Lab) {
            results.push(step("lab", &|| runner::start(whydns, &only(full, &[]))));
        }
        if wants(FullPart::Cluster) {
            beside.push(scope.spawn(move || lint().and(unit_tests(full))));
            results.push(step("cluster, with types, lints and unit tests beside it", &|| {
                ClusterRun::test(&only(full, &[])).start(whydns)
            }));
        }
        if full && wants(FullPart::Cluster) {
            let steps = only(true, &["healthy::*/iptables", "faults::*/iptables"]);
            let on = |network| ClusterRun { network, ..ClusterRun::test(&steps) }.start(whydns);
            results.push(step("IPv6-only and dual-stack clusters", &|| {
                in_parallel(|| on(ClusterNetwork::V6), || on(ClusterNetwork::Dual))
            }));
        }
        let mut boot = |name, kernel, full| {
            results.push(step(name, &|| vm::run(whydns, kernel, &only(full, &[]))))
        };
        if wants(FullPart::Vm) {
            boot("VM", GuestKernel::Usual, full);
        }
        if full && wants(FullPart::OldestKernel) {
            boot("VM with Linux 5.10", GuestKernel::Oldest, true);
        }
        if full && wants(FullPart::OtherKernels) {
            boot("VM with Linux 6.12", GuestKernel::Newest, false);
            boot("VM with arm64", GuestKernel::Arm64, false);
        }
        if full && wants(FullPart::Demos) {
            results.extend([
                step("the demo", &|| cargo("xtask demo").run()),
                step("the cluster demo", &|| cargo("xtask demo --cluster").run()),
                step("installing from git", &|| {
                    install_from_git(&only(false, &["incidents::one_blocked_backend_is_named/"]))
                }),
            ]);
        }

        results.extend(beside.into_iter().map(|work| work.join().unwrap()));
        results
    });
    let failures: Vec<_> =
        results.iter().filter_map(|result| Some(format!("{:#}", result.as_ref().err()?))).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    eprintln!("\nEverything passed in {} s.", started.elapsed().as_secs());
    Ok(())
}

/// Formats all the source, or with `only_check` fails if any of it is not formatted.
pub fn format(only_check: bool) -> Result<()> {
    let files = fs::read_dir(root().join(CAUSES))?.flatten().map(|entry| entry.path());
    let causes = files.filter(|path| path.extension().is_some_and(|extension| extension == "rs"));
    let mut format = cargo(if only_check { "fmt --all --check --" } else { "fmt --all --" });
    format.args(causes).run().context("`cargo xtask fmt` formats the source")
}

/// Installs the tools, and lints and builds the kernel programs.
fn prepare() -> Result<()> {
    tools::for_cluster()?;
    vm::prepare(GuestKernel::Usual)?;
    ebpf::clippy()?;
    ebpf::build()
}

/// Checks the types and lints of all the code that runs outside the kernel.
fn lint() -> Result<()> {
    patient_cargo("check --quiet --locked --workspace --all-targets").run()?;
    patient_cargo("clippy --quiet --locked --workspace --all-targets -- --deny warnings").run()
}

/// Does two jobs at once, waits for both, and returns the errors of both.
fn in_parallel(
    first: impl FnOnce() -> Result<()>,
    second: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        match (first(), second.join().unwrap()) {
            (Err(first), Err(second)) => Err(anyhow!("{first:#}\n{second:#}")),
            (first, second) => first.and(second),
        }
    })
}

/// Runs `cargo test`, and with `full` its long tests too.
fn unit_tests(full: bool) -> Result<()> {
    let mut test = patient_cargo("test --locked -- --show-output");
    test.args(full.then_some("--include-ignored"));
    // With this set, a snapshot that differs fails and leaves no file behind.
    test.env("INSTA_UPDATE", "no");
    // The output is held back, so that it does not mix with that of the other steps.
    let output = test.read().context("the unit tests failed")?;
    let passed = output.lines().filter(|line| line.ends_with(" ... ok")).count();
    ensure!(passed > 0, "no unit test ran:\n{output}");
    output
        .lines()
        .filter(|line| line.starts_with("measured:"))
        .for_each(|line| println!("        {line}"));
    println!("unit tests: {passed} passed");
    Ok(())
}

/// Installs the last commit as a user would, and runs scenarios against that binary.
fn install_from_git(selection: &TestChoice) -> Result<()> {
    let elsewhere = tempfile::tempdir()?;
    let mut install = cargo("install --locked whydns --root . --git");
    // The build stays out of the checkout's target folder, where cargo would reuse the binary that
    // is already there.
    install.arg(format!("file://{}", root().display())).current_dir(&elsewhere).run()?;
    runner::start(&elsewhere.path().join("bin/whydns"), selection)
}
