//! Runs scenarios side by side, each in a sandbox of its own.

use std::{
    env,
    io::Read,
    panic::catch_unwind,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use aya::programs::{SchedClassifier, TcAttachType};
use wildmatch::WildMatch;

use super::{
    Lab,
    results::{self, TestResult},
    sandbox,
    scenarios::{self, LabTest, Needs},
    slowness,
};
use crate::{
    process::{Run, as_root, variable},
    root,
    setup::{Profile, ebpf, released, tools},
    workers,
};

/// The number of scenarios that run at once on each core. It is above one because scenarios mostly
/// wait for timeouts.
const PER_CORE: usize = 3;
const TIME_LIMIT: Duration = Duration::from_secs(180);
const LONG_TIME_LIMIT: Duration = Duration::from_secs(40 * 60);
const SOAK_TIME_LIMIT: Duration = Duration::from_secs(130 * 60);
/// The exit status by which a scenario says that it could not run.
const SKIPPED: i32 = 77;

/// The scenarios or cluster steps that are asked for.
#[derive(Clone, Default, clap::Args)]
pub struct TestChoice {
    /// Also run the long scenarios, and test the release build
    #[arg(long)]
    pub full: bool,
    /// Run only the scenarios whose names contain one of these, such as drops:: or 'healthy::*/v6'
    pub patterns: Vec<String>,
}

impl TestChoice {
    /// Builds the binary that these tests run against.
    pub fn build(&self) -> Result<PathBuf> {
        Profile::for_tests(self.full).build()
    }

    /// Returns the arguments that pass this choice on to another xtask process.
    pub fn arguments(&self) -> Vec<String> {
        self.full.then(|| "--full".into()).into_iter().chain(self.patterns.clone()).collect()
    }

    /// Says whether the test `name` is to run. `by_default` says whether it runs when nothing is
    /// asked for, and `in_full` whether `--full` or a pattern can select it.
    pub fn includes(&self, name: &str, by_default: bool, in_full: bool) -> bool {
        match &self.patterns[..] {
            [] => by_default || (self.full && in_full),
            patterns => {
                in_full
                    && patterns.iter().any(|pattern| {
                        WildMatch::new(&format!("*{}*", pattern.to_lowercase())).matches(name)
                    })
            }
        }
    }
}

/// Makes a command that runs xtask as root, with the paths of the lab's programs in its
/// environment.
pub fn xtask_as_root(whydns: &Path) -> Result<Command> {
    let mut command = as_root();
    command.arg(variable("LAB_IMAGE", crate::target().join("dist/whydns-image.tar")));
    let captures = env::var_os("WHYDNS_CAPTURES")
        .map_or_else(|| root().join("../shared/captures"), Into::into);
    command.args([
        variable("PATH", tools::path()),
        variable("LAB_WHYDNS", whydns),
        variable("LAB_CAPTURES", captures),
        variable("LAB_RELEASED", released::folder()),
    ]);
    command
        .args([variable("LAB_CNI", ebpf::built("lab-cni")), variable("RUST_BACKTRACE", "0")])
        .arg(env::current_exe()?);
    command.tied();
    Ok(command)
}

/// Installs the tools, and has a root process run the selected scenarios against `whydns`.
pub fn start(whydns: &Path, selection: &TestChoice) -> Result<()> {
    tools::for_scenarios()?;
    tools::kubernetes()?;
    tools::other_resolvers()?;
    if selection.includes(
        "pages::the_page_works_in_a_browser_in_light_and_dark_and_in_print/v4",
        false,
        true,
    ) {
        tools::for_browser()?;
    }
    let mut scenarios = xtask_as_root(whydns)?;
    scenarios.arg("run-scenarios").args(selection.arguments());
    results::follow(&mut scenarios, None).context("the lab failed")
}

/// Runs the selected scenarios. It needs root.
pub fn run(selection: &TestChoice) -> Result<()> {
    let in_vm = super::in_vm();
    let is_brief = env::var_os("LAB_BRIEF").is_some();
    let vm_has_tcx = SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok();
    let wanted = |test: &LabTest| {
        let by_default = match test.needs {
            Needs::Vm => in_vm,
            Needs::Nothing | Needs::Tools | Needs::Quiet => !in_vm,
            Needs::BothKernels => true,
            Needs::Tcx => !in_vm || vm_has_tcx,
            Needs::Beside
            | Needs::Long
            | Needs::Soak
            | Needs::VmLong
            | Needs::Bench
            | Needs::VmBench => false,
        };
        let in_full = match test.needs {
            Needs::Vm => in_vm,
            Needs::VmLong => in_vm && cfg!(target_arch = "x86_64"),
            Needs::Beside | Needs::Long | Needs::Tools | Needs::Quiet => !in_vm,
            // The arm64 VM lacks CoreDNS, and its stand-in has only a few names.
            Needs::Nothing => cfg!(target_arch = "x86_64"),
            Needs::BothKernels => true,
            Needs::Tcx => !in_vm || vm_has_tcx,
            Needs::Soak => !in_vm && selection.patterns.iter().any(|it| it.contains("soak")),
            Needs::Bench | Needs::VmBench => {
                !selection.patterns.is_empty() && in_vm == (test.needs == Needs::VmBench)
            }
        };
        // Emulation is slow, so the VM repeats the lab's scenarios over IPv4 only, unless it is asked
        // for one by name. With --full, those that it always runs are repeated over IPv6 too. The
        // VM's own scenarios use IPv6 in every run but the brief one.
        let needs_ipv6 = (test.needs == Needs::Vm && !is_brief) || (by_default && selection.full);
        let ipv6_repeat =
            in_vm && !needs_ipv6 && test.name.ends_with("v6") && selection.patterns.is_empty();
        !ipv6_repeat && selection.includes(&test.name, by_default, in_full)
    };
    let (alone, together): (Vec<_>, Vec<_>) =
        scenarios::all().into_iter().filter(wanted).partition(|test| {
            !matches!(
                test.needs,
                Needs::Nothing | Needs::BothKernels | Needs::Tcx | Needs::Tools | Needs::Beside
            )
        });
    ensure!(alone.len() + together.len() > 0, "no scenario has such a name");

    let mut results = Vec::new();
    let at_once = workers::cores() * if in_vm { 1 } else { PER_CORE };
    for (tests, width) in [(together, at_once), (alone, 1)] {
        let run = |test: LabTest| supervise(&test.name, selection.full);
        results.extend(workers::share(tests.into_iter(), width, run));
    }
    let passed = TestResult::Passed.count(&results);
    let failed = TestResult::Failed.count(&results);
    let skipped = TestResult::Skipped.count(&results);
    println!(
        "{}: {passed} passed, {failed} failed, {skipped} skipped",
        if in_vm { "vm" } else { "lab" }
    );
    ensure!(failed == 0, "a scenario failed");
    Ok(())
}

/// Runs one scenario in a new sandbox, and prints its result. Of a scenario that passes, only the
/// measurements are shown.
fn supervise(name: &str, is_release_build: bool) -> TestResult {
    let started = Instant::now();
    let attempt = || -> Result<_> {
        let (mut reader, writer) = std::io::pipe()?;
        let mut child = sandbox::xtask()?
            .args(["run-scenario", name])
            .envs(is_release_build.then_some(("LAB_RELEASE_BUILD", "1")))
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer)
            .spawn()?;
        let mut output = Vec::new();
        reader.read_to_end(&mut output)?;
        Ok((child.wait()?.code(), String::from_utf8_lossy(&output).into_owned()))
    };
    let (status, output) = attempt().unwrap_or_else(|error| (None, format!("{error:#}\n")));
    let result = match status {
        Some(0) => TestResult::Passed,
        Some(SKIPPED) => TestResult::Skipped,
        _ => TestResult::Failed,
    };
    let shown = output.lines().filter(|line| status != Some(0) || line.starts_with("measured:"));
    result.print(name, started, shown);
    result
}

/// Runs one scenario, as the first process of its sandbox.
pub fn run_one(name: &str) -> Result<()> {
    let Some(test) = scenarios::all().into_iter().find(|test| test.name == name) else {
        bail!("no scenario is called {name}")
    };
    sandbox::enter()?;
    limit_time(match test.needs {
        Needs::Soak => SOAK_TIME_LIMIT,
        Needs::Long | Needs::VmLong | Needs::Bench => LONG_TIME_LIMIT,
        _ => TIME_LIMIT * slowness(),
    });
    let outcome = catch_unwind(|| (test.run)(&Lab::new(test.families)));
    outcome.inspect_err(|_| sandbox::show_logs()).ok().context("it failed")
}

/// Ends this sandbox if it is still here after `limit`.
pub fn limit_time(limit: Duration) {
    thread::spawn(move || {
        thread::sleep(limit);
        eprintln!("still running after {limit:?}");
        std::process::exit(1);
    });
}

/// Ends a scenario that cannot run here. It does not count as passed.
pub fn skip(why: &str) -> ! {
    eprintln!("{why}");
    std::process::exit(SKIPPED)
}

/// Turns a test function's path into the name that the test is printed and chosen by, which is
/// `MODULE::NAME/VARIANT`.
pub fn test_name(path: &str, variant: &str) -> String {
    let (modules, function) = path.rsplit_once("::").expect("a test is inside a module");
    let module = modules.rsplit("::").next().unwrap_or(modules);
    format!("{module}::{function}/{variant}")
}
