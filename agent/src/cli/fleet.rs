//! `whydns status`, `paths` and `explain`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use whydns_core::wire::printable;

use super::{
    ExitStatus,
    agents::{AgentOptions, needs, print_offer},
};
use crate::{
    client::{
        aws, config,
        ephemeral::{AgentsWanted, Purpose},
        fleet::{self, LiveFleet, explain::PodInquiry, prometheus},
        remote::ApiServer,
    },
    protocol::{
        answers::FleetFinding,
        kubernetes::is_on_host_network,
        pod_ref::PodRef,
        values::{duration, object_name},
    },
    render::{
        self,
        output::{Format, print},
    },
};

const WATCH_EVERY: Duration = Duration::from_secs(5);

/// The flags of every command that looks back.
#[derive(Clone, Debug, clap::Args)]
struct WindowOptions {
    /// How far to look back; agents remember an hour
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration)]
    since: Duration,

    /// Text, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,

    #[command(flatten)]
    agents: AgentOptions,
}

#[derive(Clone, Debug, clap::Args)]
pub struct GroupOptions {
    /// The node label that names its group [default: EKS's, eksctl's, Karpenter's, GKE's or AKS's]
    #[arg(long, value_name = "LABEL", value_parser = |text: &str| Ok::<_, String>(text.trim().to_owned()))]
    pub group_by: Option<String>,
}

/// The flags of the commands that read every node's history.
#[derive(Clone, Debug, clap::Args)]
struct FleetOptions {
    #[command(flatten)]
    groups: GroupOptions,

    /// Read the Prometheus that scrapes the agents, instead of asking each node
    #[arg(long, value_name = "URL", value_parser = prometheus::url, conflicts_with = "ephemeral")]
    prometheus: Option<hyper::Uri>,
}

impl FleetOptions {
    fn needs(&self) -> AgentsWanted {
        AgentsWanted { group_by: self.groups.group_by.clone(), ..needs(Purpose::History, []) }
    }

    async fn find<'a>(&self, cluster: &'a ApiServer) -> Result<LiveFleet<'a>> {
        LiveFleet::find(cluster, self.groups.group_by.as_deref()).await
    }
}

/// The arguments of the commands that are about one pod.
#[derive(clap::Args)]
pub struct PodOptions {
    /// POD, NAMESPACE/POD, or a workload such as deploy/NAME
    pod: PodRef,

    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_parser = object_name)]
    namespace: Option<String>,

    /// Also read the path's security groups and network ACLs, with your own aws command
    #[arg(long)]
    pub aws: bool,
}

impl PodOptions {
    /// The pod, and the node that it runs on.
    pub async fn locate(&self, cluster: &ApiServer) -> Result<(Pod, String)> {
        cluster.locate(&self.pod, self.namespace.as_deref(), None).await
    }
}

#[derive(clap::Args)]
pub struct StatusCommand {
    /// Ask again every five seconds, until interrupted
    #[arg(short, long)]
    watch: bool,

    #[command(flatten)]
    fleet: FleetOptions,

    #[command(flatten)]
    window: WindowOptions,
}

impl StatusCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = self.window.agents.connect().await?;
        let needs = AgentsWanted { runs_until_stopped: self.watch, ..self.fleet.needs() };
        self.window.agents.during(&cluster, needs, self.ask(&cluster)).await
    }

    async fn ask(&self, cluster: &ApiServer) -> Result<ExitStatus> {
        let interrupted = self.watch.then(super::interruption).transpose()?;
        let mut exit = self.once(cluster).await?;
        if let Some(interrupted) = interrupted {
            let again = async {
                loop {
                    tokio::time::sleep(WATCH_EVERY).await;
                    // A watch outlasts errors, since it is most needed when the cluster is unwell.
                    exit = self.once(cluster).await.unwrap_or_else(|error| {
                        tracing::warn!("{}", printable(&format!("{error:#}")));
                        ExitStatus::Unknown
                    });
                }
            };
            tokio::select! {
                () = again => {}
                () = interrupted => {}
                () = super::stdout_closed() => {}
            }
        }
        Ok(exit)
    }

    async fn once(&self, cluster: &ApiServer) -> Result<ExitStatus> {
        let fleet = self.fleet.find(cluster).await?;
        let prometheus = self.fleet.prometheus.as_ref();
        let mut status = fleet::status::gather(&fleet, self.window.since, prometheus).await?;
        if status.findings.iter().any(FleetFinding::may_be_the_resolvers) {
            status.configuration = config::resolver::clues(cluster, None).await;
        }
        print(self.window.output, &status, |out, paint, status| {
            if self.watch {
                let clear = if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
                writeln!(out, "{clear}{} UTC", jiff::Timestamp::now().strftime("%T"))?;
            }
            render::status::print(out, paint, status)
        })?;
        print_offer(cluster);
        Ok(status.healthy.into())
    }
}

#[derive(clap::Args)]
pub struct PathsCommand {
    #[command(flatten)]
    fleet: FleetOptions,

    #[command(flatten)]
    window: WindowOptions,
}

impl PathsCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = self.window.agents.connect().await?;
        let work = async {
            let fleet = self.fleet.find(&cluster).await?;
            let prometheus = self.fleet.prometheus.as_ref();
            let matrix = fleet::paths::gather(&fleet, self.window.since, prometheus).await?;
            print(self.window.output, &matrix, render::paths::print)?;
            Ok(matrix.status.healthy.into())
        };
        self.window.agents.during(&cluster, self.fleet.needs(), work).await
    }
}

#[derive(clap::Args)]
pub struct ExplainCommand {
    #[command(flatten)]
    pod: PodOptions,

    #[command(flatten)]
    window: WindowOptions,
}

impl ExplainCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = self.window.agents.connect().await?;
        let (pod, node) = self.pod.locate(&cluster).await?;
        let needs = needs(Purpose::History, [node.clone()]);
        self.window.agents.during(&cluster, needs, self.ask(&cluster, &pod, node)).await
    }

    async fn ask(&self, cluster: &ApiServer, pod: &Pod, node: String) -> Result<ExitStatus> {
        let fleet = LiveFleet::find(cluster, None).await?;
        let namespace = pod.namespace().unwrap_or_default();
        let name = pod.name_any();
        let host_network = is_on_host_network(pod);
        let since = self.window.since;
        let mut inquiry =
            PodInquiry::gather(&fleet, node, (&namespace, &name), host_network, since).await?;
        config::examine(cluster, pod, &mut inquiry).await;
        // What the agents said is worth printing even if AWS cannot be asked.
        let examined =
            if self.pod.aws { aws::examine(cluster, &mut inquiry).await } else { Ok(()) };
        let explanation = inquiry.into_answer();
        print(self.window.output, &explanation, render::explain::print)?;
        examined.map(|()| explanation.healthy.into())
    }
}
