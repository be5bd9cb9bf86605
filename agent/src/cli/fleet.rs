//! `whydns status`, `paths` and `explain`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;
use whydns_core::wire::printable;

use super::ExitStatus;
use crate::{
    client::{
        aws, config,
        fleet::{self, LiveFleet, explain::PodInquiry, prometheus},
        remote::{ApiServer, ClusterOptions},
    },
    protocol::{
        answers::FleetFinding,
        kubernetes::is_on_host_network,
        values::{duration, qualified},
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
    cluster: ClusterOptions,
}

/// The flags of the commands that ask every node.
#[derive(Clone, Debug, clap::Args)]
struct FleetOptions {
    /// The node label that names its group [default: EKS's, eksctl's, Karpenter's, GKE's or AKS's]
    #[arg(long, value_name = "LABEL", value_parser = |text: &str| Ok::<_, String>(text.trim().to_owned()))]
    group_by: Option<String>,

    /// Read the Prometheus that scrapes the agents, instead of asking each node
    #[arg(long, value_name = "URL", value_parser = prometheus::url)]
    prometheus: Option<hyper::Uri>,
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
        let cluster = ApiServer::new(&self.window.cluster).await?;
        let mut exit = self.once(&cluster).await?;
        if self.watch {
            let interrupted = super::interruption()?;
            let again = async {
                loop {
                    tokio::time::sleep(WATCH_EVERY).await;
                    // A watch outlasts errors, since it is most needed when the cluster is unwell.
                    exit = self.once(&cluster).await.unwrap_or_else(|error| {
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
        let fleet = LiveFleet::find(cluster, self.fleet.group_by.as_deref()).await?;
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
        let cluster = ApiServer::new(&self.window.cluster).await?;
        let fleet = LiveFleet::find(&cluster, self.fleet.group_by.as_deref()).await?;
        let prometheus = self.fleet.prometheus.as_ref();
        let matrix = fleet::paths::gather(&fleet, self.window.since, prometheus).await?;
        print(self.window.output, &matrix, render::paths::print)?;
        Ok(matrix.status.healthy.into())
    }
}

#[derive(clap::Args)]
pub struct ExplainCommand {
    #[arg(value_name = "NAMESPACE/POD", value_parser = qualified)]
    pod: (String, String),

    /// Also read the path's security groups and network ACLs, with your own aws command
    #[arg(long)]
    aws: bool,

    #[command(flatten)]
    window: WindowOptions,
}

impl ExplainCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = ApiServer::new(&self.window.cluster).await?;
        let (namespace, name) = &self.pod;
        let fleet = LiveFleet::find(&cluster, None).await?;
        let (pod, node) = cluster.locate(namespace, name).await?;
        let host_network = is_on_host_network(&pod);
        let since = self.window.since;
        let mut inquiry =
            PodInquiry::gather(&fleet, node, (namespace, name), host_network, since).await?;
        config::examine(&cluster, &pod, &mut inquiry).await;
        // What the agents said is worth printing even if AWS cannot be asked.
        let examined = if self.aws { aws::examine(&cluster, &mut inquiry).await } else { Ok(()) };
        let explanation = inquiry.into_answer();
        print(self.window.output, &explanation, render::explain::print)?;
        examined.map(|()| explanation.healthy.into())
    }
}
