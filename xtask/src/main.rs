//! Builds, tests, demonstrates and packages whydns. None of this ships in the binary.
//!
//! The modules are grouped by job. [`setup`] installs tools and builds, [`check`] runs every check,
//! and [`package`] makes what is shipped. Tests run in the [`lab`], on a [`cluster`] or in a
//! [`vm`]. The benchmarks in [`mod@bench`] and the [`demo`] use those same places.

mod bench;
mod check;
mod cluster;
mod demo;
mod lab;
mod package;
mod process;
mod setup;
mod vm;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Parser;

use crate::{
    check::fuzz,
    cluster::{ClusterNetwork, runner::ClusterRun},
    lab::{choice::TestChoice, runner},
    package::{archive, chart, image, release::Release},
    setup::{Profile, ebpf},
};

/// Build, test, demonstrate and package whydns
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Break DNS in a lab, and watch whydns name each cause
    Demo(demo::Demo),
    /// Run the lints, the unit tests, and the quick tests of the lab, the cluster and the VM
    Test {
        /// Run every test, the fuzzer and the demos, against a release
        #[arg(long)]
        full: bool,
        /// Only these parts of --full, each of which takes less than an hour after the build
        #[arg(requires = "full")]
        parts: Vec<check::FullPart>,
    },
    /// Format all the source, including the files that `cargo fmt` does not find
    Fmt,
    /// Run the lab's scenarios on this kernel
    Lab(TestChoice),
    /// Run the lab's scenarios on one of Debian's kernels, under QEMU
    Vm {
        /// The guest's kernel
        #[arg(long, default_value = "6.1")]
        kernel: vm::GuestKernel,
        #[command(flatten)]
        selection: TestChoice,
    },
    /// Measure what whydns costs, beside tcpdump
    Bench {
        /// Run only these parts: node, paced, flat_out, light_generator, kernel, files, 250_pods, hooks, drain, status, commands, audit, api_server, soak
        parts: Vec<String>,
    },
    /// Fuzz everything that reads packets, files or requests
    Fuzz(fuzz::Fuzz),
    /// Run the steps on a real Kubernetes of two nodes
    Cluster {
        /// The cluster's address families
        #[arg(long, value_enum, default_value_t)]
        network: ClusterNetwork,
        #[command(flatten)]
        selection: TestChoice,
    },
    /// Build target/dist/whydns-image.tar, tagged whydns:dev
    Image,
    /// Build this machine's archive in target/dist
    Dist,
    /// Build all that a release has into target/dist, and perhaps push it
    Release(Release),
    /// Generate deploy/whydns.yaml from the chart
    Manifest,
    /// Rebuild the checked-in eBPF object
    Ebpf,
    #[command(flatten)]
    Inner(Inner),
}

// Steps that xtask starts itself for: as root, in new namespaces, or as the VM's first process.
#[derive(clap::Subcommand)]
enum Inner {
    #[command(hide = true)]
    Scenarios {
        #[arg(long, env = "LAB_WHYDNS")]
        whydns: PathBuf,
        arguments: Vec<String>,
    },
    #[command(hide = true)]
    RunScenarios { arguments: Vec<String> },
    #[command(hide = true)]
    RunScenario { name: String },
    #[command(hide = true)]
    RunDemo(demo::Demo),
    #[command(hide = true)]
    RunCluster(ClusterRun),
    #[command(hide = true)]
    VmInit,
}

/// Returns the top of the checkout.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Returns cargo's target folder.
fn target() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR")
        .map_or_else(|| root().join("target"), |folder| root().join(folder))
}

fn main() -> ExitCode {
    fuzz::wrap_rustc();
    let result = match Task::parse() {
        Task::Demo(demo) => demo.start(),
        Task::Test { full, parts } => check::run(full, &parts),
        Task::Fmt => check::format(false),
        Task::Lab(selection) => {
            selection.build().and_then(|whydns| runner::start(&whydns, &selection))
        }
        Task::Vm { kernel, selection } => {
            selection.build().and_then(|whydns| vm::run(&whydns, kernel, &selection))
        }
        Task::Bench { parts } => bench::run(&parts),
        Task::Cluster { network, selection } => {
            let run = ClusterRun { network, ..ClusterRun::test(&selection) };
            selection.build().and_then(|whydns| run.start(&whydns))
        }
        Task::Fuzz(fuzz) => fuzz::Fuzz::build().and_then(|()| fuzz.run()),
        Task::Image => {
            Profile::Release.build_agent().and_then(|whydns| image::build(&whydns)).map(drop)
        }
        Task::Dist => {
            Profile::Release.build_agent().and_then(|whydns| archive::build(&whydns)).map(drop)
        }
        Task::Release(release) => release.run().map(drop),
        Task::Manifest => chart::write_manifest(),
        Task::Inner(Inner::RunCluster(cluster)) => cluster.run(),
        Task::Ebpf => ebpf::build(),
        Task::Inner(Inner::Scenarios { whydns, arguments }) => {
            runner::hand_to_root(&whydns, &arguments)
        }
        Task::Inner(Inner::RunScenarios { arguments }) => runner::run_as_libtest(arguments),
        Task::Inner(Inner::RunScenario { name }) => runner::run_one(name),
        Task::Inner(Inner::RunDemo(demo)) => demo.run(),
        Task::Inner(Inner::VmInit) => vm::guest::init(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
