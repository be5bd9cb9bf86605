//! `whydns status`, `paths` and `explain`.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use whydns_core::{history::ReportRequest, wire::printable};

use super::{
    ExitStatus,
    agents::{AgentOptions, needs, print_offer},
    window::{NamespaceOptions, WindowOptions},
};
use crate::{
    client::{
        aws, config,
        ephemeral::{AgentsWanted, Purpose},
        fleet::{
            self, Fleet, LiveFleet,
            explain::PodInquiry,
            prometheus::{self, PrometheusServer},
        },
        remote::{ApiServer, NoSuchPod},
    },
    protocol::{
        answers::FleetFinding, kubernetes::is_on_host_network, pod_ref::PodRef, values::object_name,
    },
    render::{
        self,
        output::{Format, print, redrawn},
    },
};

/// The most nodes that are asked one by one, if Prometheus can be asked instead.
const MOST_ASKED: usize = 5000;
const WATCH_EVERY: Duration = Duration::from_secs(5);

/// The flags of every command that looks back and prints an answer.
#[derive(Clone, Debug, clap::Args)]
struct QuestionOptions {
    #[command(flatten)]
    window: WindowOptions,

    /// Text, text with nothing left out, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,

    #[command(flatten)]
    agents: AgentOptions,
}

#[derive(Clone, Debug, clap::Args)]
pub struct GroupOptions {
    /// The node label that names its group [default: EKS's, eksctl's, Karpenter's, GKE's or AKS's]
    #[arg(long, value_name = "LABEL", value_parser = crate::protocol::values::trimmed)]
    pub group_by: Option<String>,
}

/// The flags of the commands that read every node's history.
#[derive(Clone, Debug, clap::Args)]
pub struct FleetOptions {
    #[command(flatten)]
    groups: GroupOptions,

    /// Read the Prometheus that scrapes the agents, instead of asking each node
    #[arg(long, value_name = "URL", value_parser = prometheus::url, conflicts_with = "ephemeral")]
    prometheus: Option<hyper::Uri>,
}

impl FleetOptions {
    pub fn needs(&self) -> AgentsWanted {
        AgentsWanted { group_by: self.groups.group_by.clone(), ..needs(Purpose::History, []) }
    }

    pub async fn find<'a>(&self, cluster: &'a ApiServer) -> Result<LiveFleet<'a>> {
        LiveFleet::find(cluster, self.groups.group_by.as_deref()).await
    }

    /// The Prometheus that was named, or the cluster's own if there are too many nodes to ask each.
    pub async fn prometheus(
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
        cluster.locate(&self.pod, self.namespace.as_deref()).await
    }
}

#[derive(clap::Args)]
pub struct StatusCommand {
    /// Ask again every five seconds, until interrupted
    #[arg(short, long, conflicts_with = "until")]
    watch: bool,

    #[command(flatten)]
    scope: NamespaceOptions,

    #[command(flatten)]
    fleet: FleetOptions,

    #[command(flatten)]
    question: QuestionOptions,
}

impl StatusCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = self.question.agents.connect().await?;
        let needs = AgentsWanted { runs_until_stopped: self.watch, ..self.fleet.needs() };
        self.question.agents.during(&cluster, needs, self.ask(&cluster)).await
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
        let mut request = self.scope.narrow(self.question.window.request()?);
        // A watch shows the latest queries the next time round.
        request.wait &= !self.watch;
        let prometheus = self.fleet.prometheus(cluster, &fleet, &request).await?;
        let mut status = fleet::status::gather(&fleet, request, prometheus.as_ref()).await?;
        if status.findings.iter().any(FleetFinding::may_be_the_resolvers) {
            status.configuration = config::resolver::clues(cluster, None).await;
        }
        print(self.question.output, &status, |out, paint, status| {
            if self.watch {
                writeln!(out, "\n{} UTC", jiff::Timestamp::now().strftime("%T"))?;
            }
            render::status::print(out, paint, status)?;
            if let Some((_, rows)) =
                terminal_size::terminal_size_of(io::stdout()).filter(|_| self.watch)
            {
                *out = redrawn(out.trim_ascii_start(), rows.0.into()).into();
            }
            Ok(())
        })?;
        print_offer(cluster);
        Ok(status.healthy.into())
    }
}

#[derive(clap::Args)]
pub struct PathsCommand {
    #[command(flatten)]
    scope: NamespaceOptions,

    #[command(flatten)]
    fleet: FleetOptions,

    #[command(flatten)]
    question: QuestionOptions,
}

impl PathsCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = self.question.agents.connect().await?;
        let work = async {
            let fleet = self.fleet.find(&cluster).await?;
            let request = self.scope.narrow(self.question.window.request()?);
            let prometheus = self.fleet.prometheus(&cluster, &fleet, &request).await?;
            let matrix = fleet::paths::gather(&fleet, request, prometheus.as_ref()).await?;
            print(self.question.output, &matrix, render::paths::print)?;
            Ok(matrix.status.healthy.into())
        };
        self.question.agents.during(&cluster, self.fleet.needs(), work).await
    }
}

#[derive(clap::Args)]
pub struct ExplainCommand {
    #[command(flatten)]
    pod: PodOptions,

    #[command(flatten)]
    question: QuestionOptions,
}

impl ExplainCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let window = self.question.window.request()?;
        let cluster = self.question.agents.connect().await?;
        match self.pod.locate(&cluster).await {
            Ok((pod, node)) => {
                let needs = needs(Purpose::History, [node.clone()]);
                self.question
                    .agents
                    .during(&cluster, needs, self.of_pod(&cluster, &pod, node))
                    .await
            }
            Err(error) => self.of_former_pod(&cluster, error.downcast()?, window).await,
        }
    }

    async fn of_pod(&self, cluster: &ApiServer, pod: &Pod, node: String) -> Result<ExitStatus> {
        // Temporary agents have listened for a while by now, and the time must include that.
        let window = self.question.window.request()?;
        let fleet = LiveFleet::find(cluster, None).await?;
        let namespace = pod.namespace().unwrap_or_default();
        let name = pod.name_any();
        // A StatefulSet's pod may have had a namesake at that time, and on another node.
        let created = pod.creation_timestamp().map(|created| created.0);
        if window.until.is_some_and(|until| created > Some(until)) {
            return self.of_former_pod(cluster, NoSuchPod { namespace, name }, window).await;
        }
        let host_network = is_on_host_network(pod);
        let mut inquiry =
            PodInquiry::gather(&fleet, node, (&namespace, &name), host_network, window).await?;
        config::examine(cluster, pod, &mut inquiry).await;
        self.conclude(cluster, inquiry).await
    }

    /// Asks every agent for a pod that has gone. How that was set up can no longer be read.
    async fn of_former_pod(
        &self,
        cluster: &ApiServer,
        gone: NoSuchPod,
        window: ReportRequest,
    ) -> Result<ExitStatus> {
        // An agent that starts now knows nothing of the past.
        if self.question.agents.are_temporary() {
            return Err(gone.into());
        }
        let fleet = LiveFleet::find(cluster, None).await?;
        let NoSuchPod { namespace, name } = &gone;
        let request = ReportRequest {
            pod: Some((namespace.as_str().into(), name.as_str().into())),
            ..window
        };
        let node = fleet::explain::former_node(&fleet, &request, &gone).await?;
        self.conclude(
            cluster,
            PodInquiry::gather(&fleet, node, (namespace, name), false, request).await?,
        )
        .await
    }

    async fn conclude(&self, cluster: &ApiServer, mut inquiry: PodInquiry) -> Result<ExitStatus> {
        // What the agents said is worth printing even if AWS cannot be asked.
        let examined =
            if self.pod.aws { aws::examine(cluster, &mut inquiry).await } else { Ok(()) };
        let explanation = inquiry.into_answer();
        print(self.question.output, &explanation, render::explain::print)?;
        examined.map(|()| explanation.healthy.into())
    }
}
