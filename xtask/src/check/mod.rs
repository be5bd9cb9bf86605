//! `cargo xtask test` runs every check, starting with the quickest.

pub mod fuzz;

use std::{thread, time::Instant};

use anyhow::{Context, Result, ensure};

use self::fuzz::Fuzz;
use crate::{
    cluster::runner::ClusterRun,
    lab::runner::{self, TestChoice},
    package::{archive, chart},
    process::{Run, cargo, command},
    root,
    setup::{ebpf, tools},
    target, vm,
};

/// Runs the checks. `full` adds the long scenarios, the newer kernel, the demos, the arm64 type
/// check and an install from git.
pub fn run(full: bool) -> Result<()> {
    let started = Instant::now();
    let step = |name: &str, work: &dyn Fn() -> Result<()>| {
        eprintln!("\n== {name} (at {} s)", started.elapsed().as_secs());
        work().with_context(|| format!("step \"{name}\" failed"))
    };
    step("formatting", &|| cargo("fmt --all --check").run())?;
    step("scripts", &|| {
        tools::apt(&[("shellcheck", "shellcheck")])?;
        command("shellcheck .ci/run").current_dir(root()).run()
    })?;
    step("the chart and its manifest", &chart::check)?;
    step("the checked-in eBPF object", &ebpf::check_current)?;
    step("types", &|| {
        tools::apt(&[("g++", "g++")])?;
        cargo("check --locked --workspace --all-targets").run()
    })?;
    step("lints", &|| cargo("clippy --locked --workspace --all-targets -- --deny warnings").run())?;
    step("lints of the kernel programs", &ebpf::clippy)?;
    step("unit and property tests", &|| cargo("test --locked").run())?;

    eprintln!("\n== release build (at {} s)", started.elapsed().as_secs());
    let whydns = &crate::setup::build()?;
    step("the release archive", &|| archive::check(&archive::build(whydns)?))?;
    step("the fuzzer's build", &Fuzz::build)?;
    tools::for_cluster()?;

    // From here on steps are long, so one failure does not keep the others from running.
    let only = |full, patterns: &[&str]| TestChoice {
        full,
        patterns: patterns.iter().map(|&it| it.into()).collect(),
    };
    let results = thread::scope(|scope| {
        // The fuzzer and the soak take long but do not need the machine to themselves, so they run
        // beside the other steps.
        let fuzz = Fuzz { seconds: if full { 600 } else { 10 }, targets: Vec::new() };
        let mut beside = vec![scope.spawn(move || fuzz.run().context("fuzzing failed"))];
        if full {
            let soak = || runner::start(whydns, &only(true, &["churn::a_soak_for_half_an_hour"]));
            beside.push(scope.spawn(move || soak().context("the soak failed")));
        }
        let [old, new] = vm::KERNELS;
        let mut results = vec![
            step("lab", &|| runner::start(whydns, &only(full, &[]))),
            step("cluster", &|| ClusterRun::test(&only(full, &[])).start(whydns)),
            step("VM", &|| vm::run(whydns, old, &only(full, &[]))),
        ];
        if full {
            results.extend([
                step("VM with the newer kernel", &|| vm::run(whydns, new, &only(false, &[]))),
                step("the demo", &|| cargo("xtask demo").run()),
                step("the cluster demo", &|| cargo("xtask demo --cluster").run()),
                step("types for arm64", &check_arm64),
                step("installing from git", &|| {
                    install_from_git(&only(false, &["incidents::one_blocked_backend_is_named/"]))
                }),
            ]);
        }
        results.extend(beside.into_iter().map(|work| work.join().unwrap()));
        results
    });
    let failures: Vec<_> =
        results.iter().filter_map(|it| Some(format!("{:#}", it.as_ref().err()?))).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    eprintln!("\nEverything passed in {} s.", started.elapsed().as_secs());
    Ok(())
}

/// Checks that whydns's types are right on arm64 too.
fn check_arm64() -> Result<()> {
    tools::apt(&[("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")])?;
    let mut check = ebpf::cargo_with_library(
        "check --locked --package whydns --target aarch64-unknown-linux-gnu -Z build-std",
    )?;
    // This uses a target folder of its own. In the usual one, build scripts would run again now,
    // and once more for the next ordinary build.
    check.arg("--target-dir").arg(target().join("arm64")).run()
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
