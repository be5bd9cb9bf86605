//! `whydns status` and `paths`.

use crate::gather::{Fleet, gather};
use std::{io, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use whydns_core::{history::ReportRequest, wire::printable};
use whydns_diagnose::model::{Question, Topic};

use super::{
    ExitStatus,
    agents::{needs, print_offer},
    evidence::{AnswerOptions, about_cluster},
    window::{NamespaceOptions, WindowOptions},
};
use crate::{
    gather::{
        LiveFleet,
        ephemeral::{AgentsWanted, Purpose},
        prometheus::PrometheusServer,
        remote::ApiServer,
    },
    render::{
        answer::Layout,
        output::{Format, print, redrawn},
    },
    saved::Gathered,
};

/// The most nodes that are asked one by one, if Prometheus can be asked instead.
const MOST_ASKED: usize = 5000;
/// How often `status --watch` asks again.
const WATCH_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, clap::Args)]
pub struct GroupOptions {
    /// The node label that names its group [default: EKS's, eksctl's, Karpenter's, GKE's or AKS's]
    #[arg(long, value_name = "LABEL", value_parser = crate::flags::trimmed, conflicts_with = "from")]
    pub group_by: Option<String>,
}

/// The flags of the commands that read every node's history.
#[derive(Clone, Debug, clap::Args)]
pub struct FleetOptions {
    #[command(flatten)]
    groups: GroupOptions,

    /// Read the Prometheus that scrapes the agents, instead of asking each node
    #[arg(long, value_name = "URL", value_parser = crate::gather::prometheus::url, conflicts_with_all = ["ephemeral", "from"])]
    prometheus: Option<hyper::Uri>,
}

impl FleetOptions {
    pub fn needs(&self) -> AgentsWanted {
        AgentsWanted { group_by: self.groups.group_by.clone(), ..needs(Purpose::History, []) }
    }

    /// Reads the evidence for a question about the whole cluster.
    pub async fn gather(&self, cluster: &ApiServer, mut question: Question) -> Result<Gathered> {
        let fleet = LiveFleet::find(cluster, self.groups.group_by.as_deref()).await?;
        let prometheus = self.prometheus(cluster, &fleet, &question.window).await?;
        question.uses_prometheus = prometheus.is_some();
        Ok(Gathered {
            evidence: gather(cluster, &fleet, prometheus.as_ref(), &question).await?,
            question,
        })
    }

    /// The Prometheus that was named, or the cluster's own if there are too many nodes to ask each.
    async fn prometheus(
        &self,
        cluster: &ApiServer,
        fleet: &LiveFleet<'_>,
        request: &ReportRequest,
    ) -> Result<Option<PrometheusServer>> {
        if request.namespace.is_some() {
            anyhow::ensure!(
                self.prometheus.is_none(),
                "the metrics do not have paths by namespace: drop -n or --prometheus"
            );
            return Ok(None);
        }
        let nodes = fleet.nodes().len();
        if self.prometheus.is_some() || nodes <= MOST_ASKED || cluster.temporary.get().is_some() {
            return self.prometheus.as_ref().map(PrometheusServer::at).transpose();
        }
        let found = PrometheusServer::in_cluster(cluster).await.inspect_err(|error| {
            let why = printable(&format!("{error:#}")).to_string();
            tracing::warn!("{nodes} nodes may be too many to ask, and no Prometheus was found ({why}); name one with --prometheus");
        });
        Ok(found.ok())
    }
}

#[derive(clap::Args)]
pub struct StatusCommand {
    /// Ask again every five seconds, until interrupted
    #[arg(short, long, conflicts_with_all = ["until", "from"])]
    watch: bool,

    #[command(flatten)]
    scope: NamespaceOptions,

    #[command(flatten)]
    fleet: FleetOptions,

    #[command(flatten)]
    window: WindowOptions,
    #[command(flatten)]
    answer: AnswerOptions,
}

impl StatusCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        if let Some(saved) = self.answer.files.load()? {
            return self.answer.conclude(&about_cluster(saved, Topic::Cluster)?, Layout::Status);
        }
        let cluster = self.answer.agents.connect().await?;
        let needs = AgentsWanted { runs_until_stopped: self.watch, ..self.fleet.needs() };
        self.answer.agents.during(&cluster, needs, self.ask(&cluster)).await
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
        let mut window = self.scope.narrow(self.window.request()?);
        // A watch shows the latest queries the next time round.
        window.wait &= !self.watch;
        let gathered =
            self.fleet.gather(cluster, self.answer.files.question(Topic::Cluster, window)).await?;
        let exit = if self.watch && self.answer.output != Format::Json {
            self.redraw(&gathered)?
        } else {
            self.answer.conclude(&gathered, Layout::Status)?
        };
        print_offer(cluster);
        Ok(exit)
    }

    /// Prints the answer under the time. On a terminal it replaces the last one.
    fn redraw(&self, gathered: &Gathered) -> Result<ExitStatus> {
        let diagnosis = gathered.diagnose();
        let mut out =
            format!("\n{}\n", crate::flags::zone::zoned(Timestamp::now()).strftime("%T %Z"))
                .into_bytes();
        out.extend(Layout::Status.render(self.answer.output, &diagnosis)?);
        if let Some((_, rows)) = terminal_size::terminal_size_of(io::stdout()) {
            out = redrawn(out.trim_ascii_start(), rows.0.into()).into();
        }
        print(&out)?;
        self.answer.files.save(gathered)?;
        Ok(diagnosis.healthy.into())
    }
}

#[derive(clap::Args)]
pub struct PathsCommand {
    #[command(flatten)]
    scope: NamespaceOptions,

    #[command(flatten)]
    fleet: FleetOptions,

    #[command(flatten)]
    window: WindowOptions,
    #[command(flatten)]
    answer: AnswerOptions,
}

impl PathsCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let Self { scope, fleet, window, answer } = self;
        if let Some(saved) = answer.files.load()? {
            return answer.conclude(&about_cluster(saved, Topic::Cluster)?, Layout::Paths);
        }
        let cluster = answer.agents.connect().await?;
        let work = async {
            let question = answer.files.question(Topic::Cluster, scope.narrow(window.request()?));
            answer.conclude(&fleet.gather(&cluster, question).await?, Layout::Paths)
        };
        answer.agents.during(&cluster, fleet.needs(), work).await
    }
}
