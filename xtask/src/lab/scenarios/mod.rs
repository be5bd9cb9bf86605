//! The end-to-end tests. Each sets something up, sends real traffic, and checks both what the
//! client experienced and what whydns said.

mod captures;
mod churn;
mod commands;
mod crashes;
mod drops;
mod fleet;
mod floods;
mod forgery;
mod healthy;
mod incidents;
mod metrics;
mod neighbours;
mod paths;
mod resolvers;
mod stalls;
mod topologies;

use super::runner::test_name;
use crate::lab::{Lab, network::Family};

/// Where a scenario runs.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Needs {
    /// On this kernel; in the VM too with `--full`, over IPv4.
    Nothing,
    /// On this kernel and in the VM, always.
    BothKernels,
    /// The same, but not on the VM's kernel that lacks tcx.
    Tcx,
    /// Programs that the VM lacks.
    Tools,
    /// The same, and the machine to itself.
    Quiet,
    /// The same, and only under `--full`.
    Long,
    /// Half an hour, beside whatever else runs. It runs only by name, as `test --full` does it.
    Soak,
    /// kprobes, or a machine-wide setting.
    Vm,
    /// This kernel, the machine to itself, and `cargo xtask bench`.
    Bench,
    /// The same in the VM.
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
    /// The function's name, behind the path of its module.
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

pub fn all() -> Vec<LabTest> {
    let modules = [
        incidents::ALL,
        drops::ALL,
        paths::ALL,
        resolvers::ALL,
        healthy::ALL,
        topologies::ALL,
        commands::ALL,
        captures::ALL,
        neighbours::ALL,
        crashes::ALL,
        stalls::ALL,
        forgery::ALL,
        floods::ALL,
        churn::ALL,
        metrics::ALL,
        fleet::ALL,
    ];
    let in_each_lab = |&ListedScenario { path, run, labs, needs }: &ListedScenario| {
        labs.iter().map(move |&families| {
            let suffix = if families.len() > 1 { "dual" } else { families[0].pick("v4", "v6") };
            LabTest { name: test_name(path, suffix), run, families, needs }
        })
    };
    modules.into_iter().chain(crate::bench::ALL).flatten().flat_map(in_each_lab).collect()
}

/// A pattern for a string that contains `part`.
pub fn containing(part: impl std::fmt::Display) -> String {
    format!("~{part}")
}
