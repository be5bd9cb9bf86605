//! Lists the scenarios, which are the end-to-end tests. Each sets something up, sends real traffic,
//! and checks both what the client experienced and what whydns said.

mod alerts;
mod captures;
mod churn;
mod cilium;
mod commands;
mod contrast;
mod crashes;
mod datapaths;
mod deadlines;
mod detours;
mod drops;
mod endings;
mod fleet;
mod floods;
mod forgery;
mod healthy;
mod incidents;
mod lockdown;
mod lookups;
mod metrics;
mod neighbours;
mod newcomers;
mod noise;
mod pages;
mod paths;
mod platforms;
mod relays;
mod resolvers;
mod stalls;
mod through_noise;
mod topologies;

use super::runner::test_name;
use crate::lab::{Lab, network::Family};

/// What a scenario needs, which decides where and when it runs.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Needs {
    /// It runs on this machine's kernel. With `--full` it also runs in the VM, over IPv4.
    Nothing,
    /// It always runs both on this machine's kernel and in the VM, there over IPv6 only with `--full`.
    BothKernels,
    /// It runs on this machine's kernel, and in the VM if the VM's kernel has tcx.
    Tcx,
    /// It runs only on this machine's kernel, because the VM lacks its programs or is too slow for it.
    Tools,
    /// It runs as a `Tools` scenario does, but only under `--full` or by name.
    Beside,
    /// It runs only on this machine's kernel, with no other scenario beside it.
    Quiet,
    /// It runs as a `Quiet` scenario does, but only under `--full` or by name.
    Long,
    /// It takes half an hour or more, beside whatever else the machine runs. It runs only for a
    /// pattern that has the word "soak", which is how `test --full` starts one.
    Soak,
    /// It needs kprobes or changes a machine-wide setting, so it runs only in the VM.
    Vm,
    /// It runs in an x86-64 VM with Kubernetes and Open vSwitch, only under `--full` or by name.
    VmLong,
    /// It runs alone on this machine's kernel, when `cargo xtask bench` names it.
    Bench,
    /// It runs alone in the VM, when `cargo xtask bench` names it.
    VmBench,
}

/// The labs that a scenario runs in, each given by its families.
pub type Labs = &'static [&'static [Family]];
pub const V4: Labs = &[&[Family::V4]];
const V6: Labs = &[&[Family::V6]];
const EACH: Labs = &[&[Family::V4], &[Family::V6]];
const DUAL: Labs = &[&[Family::V4, Family::V6]];

/// One line of a [`scenarios!`] list.
pub struct ListedScenario {
    /// The function's full path, which includes its module.
    pub path: &'static str,
    pub run: fn(&Lab),
    pub labs: Labs,
    pub needs: Needs,
}

/// Lists a module's scenarios: each function, with its labs and its needs.
macro_rules! scenarios {
    ($($function:ident: $labs:ident, $needs:ident;)*) => {
        pub const ALL: &[$crate::lab::scenarios::ListedScenario] = &[$(
            $crate::lab::scenarios::ListedScenario {
                path: concat!(module_path!(), "::", stringify!($function)),
                run: $function,
                labs: $crate::lab::scenarios::$labs,
                needs: $crate::lab::scenarios::Needs::$needs,
            }
        ),*];
    };
}
pub(crate) use scenarios;

/// One scenario in one lab.
pub struct LabTest {
    pub name: String,
    pub run: fn(&Lab),
    pub families: &'static [Family],
    pub needs: Needs,
}

/// Returns every scenario and benchmark, once for each of its labs.
pub fn all() -> Vec<LabTest> {
    let modules = [
        // These mostly wait, and for long, so they start first.
        alerts::ALL,
        noise::ALL,
        through_noise::ALL,
        incidents::ALL,
        drops::ALL,
        pages::ALL,
        paths::ALL,
        resolvers::ALL,
        lookups::ALL,
        contrast::ALL,
        relays::ALL,
        detours::ALL,
        newcomers::ALL,
        healthy::ALL,
        topologies::ALL,
        datapaths::ALL,
        cilium::ALL,
        platforms::ALL,
        commands::ALL,
        endings::ALL,
        captures::ALL,
        neighbours::ALL,
        crashes::ALL,
        stalls::ALL,
        forgery::ALL,
        floods::ALL,
        churn::ALL,
        metrics::ALL,
        deadlines::ALL,
        fleet::ALL,
        lockdown::ALL,
    ];
    let in_each_lab = |&ListedScenario { path, run, labs, needs }: &ListedScenario| {
        labs.iter().map(move |&families| {
            let suffix = if families.len() > 1 { "dual" } else { families[0].pick("v4", "v6") };
            LabTest { name: test_name(path, suffix), run, families, needs }
        })
    };
    modules.into_iter().chain(crate::bench::ALL).flatten().flat_map(in_each_lab).collect()
}

/// Returns a pattern that fits any string that contains `part`.
pub fn containing(part: impl std::fmt::Display) -> String {
    format!("~{part}")
}
