//! `cargo xtask demo` breaks DNS, and shows whydns naming each cause.

pub mod cluster;
mod lab;
mod screen;

use anyhow::{Context, Result};

use crate::{
    cluster::runner::ClusterRun,
    lab::{Lab, network::Family, runner::xtask_as_root, sandbox},
    process::Run,
    setup::{Profile, tools},
};

/// The options of the demo.
#[derive(clap::Args)]
pub struct Demo {
    /// Leave a shell on the lab's node instead, to try things in
    #[arg(long)]
    shell: bool,
    /// Use a real Kubernetes of two nodes, with whydns installed from its chart
    #[arg(long)]
    cluster: bool,
}

impl Demo {
    /// Builds whydns, installs the tools, and has a root process run the demo.
    pub fn start(&self) -> Result<()> {
        eprintln!(
            "The demo first builds whydns and installs what it lacks, which takes a few minutes once."
        );
        let whydns = std::thread::scope(|scope| {
            let tools = scope.spawn(tools::for_demo);
            let whydns = Profile::Sketch.build_agent();
            tools.join().unwrap().and(whydns)
        })?;
        if self.cluster {
            return ClusterRun {
                network: Default::default(),
                demo: true,
                shell: self.shell,
                selection: Default::default(),
            }
            .start(&whydns);
        }
        xtask_as_root(&whydns)?
            .arg("run-demo")
            .args(self.shell.then_some("--shell"))
            .run()
            .ok()
            .context("the demo failed")
    }

    /// Runs the lab's demo as root. It is called twice: first outside the sandbox, and then inside
    /// it.
    pub fn run(&self) -> Result<()> {
        if std::process::id() != 1 {
            return sandbox::xtask()?.arg("run-demo").args(self.shell.then_some("--shell")).run();
        }
        sandbox::enter()?;
        let lab = Lab::new(&[Family::V4]);
        let near = lab.node.coredns();
        lab.node.route_service(&[&lab.dns, &near]);
        if self.shell { lab::shell(&lab) } else { lab::tour(&lab, &near) }
    }
}
