//! Lists the steps, which are the tests on the cluster. They share one cluster, so each starts by
//! putting right what the last one broke.

mod access;
mod cloud;
mod connecting;
mod environments;
mod ephemeral;
mod faults;
mod fleet;
mod habits;
mod healthy;
mod install;
mod lookups;
mod monitoring;
mod operations;
mod probes;
mod resolvers;
mod versions;
mod week;

use super::Cluster;
use crate::lab::{
    host::Host,
    runner::{TestChoice, test_name},
};

/// When a step runs, and in which modes of kube-proxy.
#[derive(Clone, Copy, PartialEq)]
enum Schedule {
    /// The step runs in iptables mode only.
    Iptables,
    /// The step runs in iptables mode and in nftables mode.
    Both,
    /// The step runs in iptables mode, and under `--full` in nftables mode too.
    BothInFull,
    /// The step runs in iptables mode, under `--full` or by name.
    InFull,
    /// The step needs the released version. It runs in iptables mode, under `--full` or by name.
    WithReleased,
    /// The same, for a step that needs a registry, and the static binaries to push to it.
    WithRegistry,
    /// The step takes a quarter of an hour. It runs only by name, which is how `test --full` starts
    /// it, on a cluster of its own beside the other tests.
    ByName,
}

/// One line of a [`steps!`] list: the function's path, the function, and its modes.
type ListedStep = (&'static str, fn(&Cluster), Schedule);

/// Lists a module's steps: each function, with its modes of kube-proxy.
macro_rules! steps {
    ($($function:ident: $modes:ident;)*) => {
        pub const ALL: &[super::ListedStep] = &[$(
            (concat!(module_path!(), "::", stringify!($function)), $function, super::Schedule::$modes)
        ),*];
    };
}
use steps;

/// One step in one mode of kube-proxy.
pub struct ClusterTest {
    pub name: String,
    /// Whether it runs without `--full`.
    by_default: bool,
    only_by_name: bool,
    pub needs_released: bool,
    pub needs_registry: bool,
    function: fn(&Cluster),
    mode: &'static str,
}

/// Returns the steps that `choice` asks for, in the order in which they run.
pub fn chosen(choice: &TestChoice) -> Vec<ClusterTest> {
    let is_chosen = |step: &ClusterTest| {
        choice.includes(
            &step.name,
            step.by_default,
            !step.only_by_name || !choice.patterns.is_empty(),
        )
    };
    all().into_iter().filter(is_chosen).collect()
}

/// Returns every step in each of its modes.
fn all() -> Vec<ClusterTest> {
    let in_mode = |mode: &'static str, entries: Vec<ListedStep>| {
        let wanted = entries.into_iter().filter(move |(.., modes)| {
            mode == "iptables" || matches!(modes, Schedule::Both | Schedule::BothInFull)
        });
        wanted.map(move |(path, function, modes)| ClusterTest {
            name: test_name(path, mode),
            by_default: match modes {
                Schedule::Iptables | Schedule::Both => true,
                Schedule::BothInFull => mode == "iptables",
                Schedule::InFull
                | Schedule::WithReleased
                | Schedule::WithRegistry
                | Schedule::ByName => false,
            },
            only_by_name: modes == Schedule::ByName,
            needs_released: modes == Schedule::WithReleased,
            needs_registry: modes == Schedule::WithRegistry,
            function,
            mode,
        })
    };
    let shared = [healthy::ALL, faults::ALL].concat();
    let last = [
        fleet::ALL,
        lookups::ALL,
        habits::ALL,
        connecting::ALL,
        week::ALL,
        probes::ALL,
        ephemeral::ALL,
        install::ALL,
        resolvers::ALL,
        cloud::ALL,
        environments::ALL,
        monitoring::ALL,
        access::ALL,
        versions::ALL,
        operations::ALL,
    ]
    .concat();
    in_mode("iptables", shared.clone())
        .chain(in_mode("nftables", shared))
        .chain(in_mode("iptables", last))
        .collect()
}

impl ClusterTest {
    /// Restores a healthy cluster with kube-proxy in this step's mode, and runs the step.
    pub fn run(&self, cluster: &Cluster) {
        cluster.unblock();
        for node in [&cluster.near, &cluster.far] {
            node.open_firewall();
            if node.proxy_mode() != self.mode || !node.runs_daemon("proxy") {
                node.start_proxy(self.mode);
            }
        }
        cluster.kubectl("-n shop delete pods --all --wait=false");
        cluster.scale_dns(0, 2);
        cluster.ready_pods("-n shop", 0);
        if [&cluster.near, &cluster.far].iter().any(|node| has_fault(node)) {
            cluster.restart_agents();
        }
        cluster.await_history();
        (self.function)(cluster);
    }
}

/// Returns what the agent on `node` serves to Prometheus.
fn scrape(node: &Host) -> String {
    node.stdout_of("curl --silent 127.0.0.1:9653/metrics")
}

/// Says whether the agent on `node` has seen a query or a lookup fail, or has missed the endpoints or
/// the API server.
fn has_fault(node: &Host) -> bool {
    let text = scrape(node);
    ["api_unreachable", "no_endpoints", "lookup_failed"].iter().any(|reason| text.contains(reason))
        || text.lines().any(|line| {
            line.starts_with("whydns_queries_total") && !line.contains("verdict=\"ok\"")
        })
}
