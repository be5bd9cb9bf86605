//! `cargo xtask bench` measures what whydns costs, beside tcpdump and dnscap in the same run.
//!
//! Each part is a scenario that has the machine to itself. A missed target is only printed, but a
//! measurement that went wrong is a failure.

mod crowded;
mod figures;
mod files;
mod kernel;
mod live;
mod scale;
mod tracers;
mod workloads;

use std::path::Path;

use anyhow::Result;

use crate::{
    lab::{
        runner::{self, TestChoice},
        scenarios::ListedScenario,
    },
    setup::tools,
    vm,
};

/// The benchmarks of each module.
pub const ALL: [&[ListedScenario]; 6] =
    [workloads::ALL, live::ALL, kernel::ALL, files::ALL, crowded::ALL, scale::ALL];

/// Runs the benchmarks whose names, without `bench_`, start with one of `parts`. With no parts, it
/// runs them all.
pub fn run(whydns: &Path, parts: &[String]) -> Result<()> {
    tools::apt(&[("dnscap", "dnscap")])?;
    let wanted = |name: &str| parts.is_empty() || parts.iter().any(|part| name.starts_with(part));
    let patterns = |in_vm| {
        let names = ALL.into_iter().flatten().filter_map(|listed| listed.path.rsplit("::").next());
        let names = names.filter(|name| name.ends_with("_in_vm") == in_vm);
        let patterns = names.filter(|name| wanted(name.trim_start_matches("bench_")));
        patterns.map(|name| format!("::{name}/")).collect::<Vec<_>>()
    };
    let here = patterns(false);
    let in_vm = patterns(true);
    anyhow::ensure!(here.len() + in_vm.len() > 0, "no benchmark has such a name");
    if !here.is_empty() {
        runner::start(whydns, &TestChoice { full: false, patterns: here })?;
    }
    if !in_vm.is_empty() {
        vm::run(whydns, vm::GuestKernel::Newest, &TestChoice { full: false, patterns: in_vm })?;
    }
    Ok(())
}
