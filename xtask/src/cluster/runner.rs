//! Starts the cluster in a sandbox, runs its steps in order, and cleans up after it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use libtest_mimic::{Arguments, Failed, Trial};
use nix::sys::{
    prctl,
    signal::{SigSet, Signal},
};

use super::{
    Cluster, ClusterNetwork, NETWORK, cgroups,
    steps::{self, ClusterTest, Needs},
};
use crate::{
    demo,
    lab::{choice::TestChoice, failures, runner::xtask_as_root, sandbox},
    package::{self, platform::Platform},
    process::Run,
    setup::tools,
};

/// Ends a run that hangs. It is twice what all the steps take on two cores.
const TIME_LIMIT: Duration = Duration::from_secs(90 * 60);

/// What to do with a cluster: run the selected steps, give the demo's tour, or open a shell.
#[derive(clap::Args)]
pub struct ClusterRun {
    #[arg(long)]
    pub demo: bool,
    #[arg(long)]
    pub shell: bool,
    #[arg(long, value_enum, default_value_t)]
    pub network: ClusterNetwork,
    #[command(flatten)]
    pub selection: TestChoice,
}

impl ClusterRun {
    /// Makes a run of the selected steps.
    pub fn test(selection: &TestChoice) -> Self {
        Self {
            demo: false,
            shell: false,
            network: ClusterNetwork::V4,
            selection: selection.clone(),
        }
    }

    /// Returns the arguments with which another xtask process does this run.
    fn arguments(&self) -> Vec<String> {
        let flags =
            [Some("run-cluster"), self.demo.then_some("--demo"), self.shell.then_some("--shell")];
        let network =
            self.network.to_possible_value().map(|it| format!("--network={}", it.get_name()));
        flags
            .into_iter()
            .flatten()
            .map(String::from)
            .chain(network)
            .chain(self.selection.arguments())
            .collect()
    }

    /// Installs the tools, builds the image, and has a root process do the run.
    pub fn start(&self, whydns: &Path) -> Result<()> {
        tools::for_cluster()?;
        let chosen = steps::chosen(&self.selection);
        ensure!(!chosen.is_empty(), "no step has such a name");
        if self.demo || chosen.iter().any(|step| step.needs == Needs::Aws) {
            tools::aws()?;
        }
        if chosen.iter().any(|step| step.needs == Needs::Registry) {
            tools::for_registry()?;
            let folder = crate::target().join("dist");
            Platform::linux().try_for_each(|platform| platform.build(&folder).map(drop))?;
            package::sbom::write(&folder)?;
        }
        package::image::build(whydns)?;
        let status = xtask_as_root(whydns)?.args(self.arguments()).status()?;
        ensure!(status.success(), "the cluster run failed");
        Ok(())
    }

    /// Does the run as root. It is called twice: first outside the sandbox, and then inside it.
    pub fn run(&self) -> Result<()> {
        if std::process::id() != 1 {
            return self.supervise_sandbox();
        }
        SigSet::all().thread_unblock()?;
        sandbox::enter()?;
        NETWORK.get_or_init(|| self.network);
        if !self.shell {
            sandbox::limit_time(TIME_LIMIT, "cluster".into());
        }
        let started = Instant::now();
        eprintln!("Starting Kubernetes on two nodes");
        let cluster = catch_unwind(|| {
            let cluster = Cluster::start();
            cluster.install_whydns("");
            cluster
        });
        let cluster = cluster
            .map_err(|_| anyhow!(failures::keep("cluster", SystemTime::UNIX_EPOCH)))
            .context("the cluster did not start")?;
        eprintln!("The cluster and whydns are up after {} s", started.elapsed().as_secs());
        if self.shell {
            demo::cluster::shell(&cluster)
        } else if self.demo {
            demo::cluster::tour(&cluster)
        } else {
            run_steps(cluster, &self.selection)
        }
    }

    /// Starts the sandbox and outlives it, however it ends, in order to remove the kubelets'
    /// cgroups.
    fn supervise_sandbox(&self) -> Result<()> {
        let signals = SigSet::from_iter([
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGHUP,
            Signal::SIGQUIT,
            Signal::SIGCHLD,
        ]);
        signals.thread_block()?;
        prctl::set_pdeathsig(Signal::SIGTERM)?;
        let prefix = format!("whydns-lab-{}-", std::process::id());
        let mut child =
            sandbox::xtask()?.args(self.arguments()).env("LAB_CGROUP", &prefix).spawn()?;
        while signals.wait()? == Signal::SIGCHLD && child.try_wait()?.is_none() {}
        child.kill()?;
        let status = child.wait()?;
        // A cgroup can be removed only when its last process has gone.
        let removed = (0..100).any(|_| {
            std::thread::sleep(Duration::from_millis(100));
            cgroups::remove(&prefix)
        });
        ensure!(removed, "cannot remove the cgroups {prefix}*");
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }
}

fn run_steps(cluster: Cluster, selection: &TestChoice) -> Result<()> {
    let cluster = Arc::new(cluster);
    let trial = |step: ClusterTest| {
        let cluster = cluster.clone();
        Trial::test(step.name.clone(), move || run_step(&cluster, &step))
    };
    let trials = steps::chosen(selection).into_iter().map(trial).collect();
    let in_order = Arguments { test_threads: Some(1), ..Arguments::default() };
    ensure!(!libtest_mimic::run(&in_order, trials).has_failed(), "a step failed");
    Ok(())
}

fn run_step(cluster: &Cluster, step: &ClusterTest) -> Result<(), Failed> {
    failures::forget(&step.name);
    let started = SystemTime::now();
    let outcome = catch_unwind(AssertUnwindSafe(|| step.run(cluster)));
    print!("({:.1} s) ", started.elapsed()?.as_secs_f64());
    outcome.map_err(|_| {
        let logs = "kubectl -n whydns logs -l app.kubernetes.io/name=whydns --tail -1 --prefix";
        sandbox::file("agents.log", cluster.command(logs).read().unwrap_or_default());
        failures::keep(&step.name, started).into()
    })
}
