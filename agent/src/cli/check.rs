//! `whydns check`.

use anyhow::Result;
use whydns_core::history::ReportRequest;
use whydns_diagnose::model::{Evidence, Question, Topic};

use super::{
    ExitStatus,
    agents::{needs, one_node},
    evidence::{AnswerOptions, from_cluster, lacks},
    window::until_now,
};
use crate::{
    daemon::options::CaptureOptions,
    flags::object_name,
    gather::{LiveFleet, ephemeral::Purpose, remote::ClusterOptions},
    render::answer::Layout,
    saved::Gathered,
};

#[derive(clap::Args)]
pub struct CheckCommand {
    /// Ask the agent on this node, instead of looking here
    #[arg(long, value_name = "NAME", value_parser = object_name, conflicts_with = "CaptureOptions")]
    node: Vec<String>,

    #[command(flatten)]
    answer: AnswerOptions,

    #[command(flatten)]
    capture: CaptureOptions,
}

impl CheckCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let AnswerOptions { agents, files, .. } = &self.answer;
        let node = one_node(&self.node)?;
        if let Some(saved) = files.load()? {
            let is_of_it = matches!(&saved.question.topic, Topic::Node(audited) if node.is_none_or(|node| node == audited));
            return if is_of_it {
                self.answer.conclude(&saved, Layout::Check)
            } else {
                Err(lacks(&saved, "that node's set-up"))
            };
        }
        let Some(node) = node else {
            agents.refuse_without_node()?;
            if self.capture.node_name.is_none() && has_a_cluster() {
                eprintln!(
                    "whydns: this audits the machine that you are on, not your cluster. To audit a \
                     node, run `whydns check --node NAME`, with --ephemeral if no agent is installed"
                );
            }
            return self.answer.conclude(&self.here().await?, Layout::Check);
        };
        let cluster = agents.connect().await?;
        let work = async {
            // This says what to do about a node that has no running agent.
            cluster.agent_on(node).await?;
            let fleet = LiveFleet::find(&cluster, None).await?;
            let question = files.question(Topic::Node(node.clone()), until_now());
            self.answer.conclude(&from_cluster(&cluster, &fleet, question).await?, Layout::Check)
        };
        agents.during(&cluster, needs(Purpose::Watch, [node.clone()]), work).await
    }

    #[cfg(target_os = "linux")]
    async fn here(&self) -> Result<Gathered> {
        let interrupted = super::interruption()?;
        let (running, _) = super::node::start(&self.capture, |capture, _| {
            capture.hub.history = Some(whydns_core::history::History::new(
                crate::daemon::capture::now(),
                &capture.engine.facts,
            ));
        })
        .await?;
        let control = running.control.clone();
        let audit = async {
            super::node::first_contact(&control).await?;
            let audit = crate::daemon::audit::audit(&control).await?;
            // Capture has only just begun, so it has no earlier queries to wait for.
            let window = ReportRequest { wait: false, ..until_now() };
            let report = control.report(window.clone()).await?;
            let node = audit.node.as_deref().unwrap_or(&audit.hostname).to_owned();
            let mut evidence = Evidence::of_node(&node, report);
            evidence.dns_service = audit.dns_service.clone().map(Ok);
            evidence.audits.0.insert(node.clone(), Ok(audit));
            Ok(Gathered { question: Question::new(Topic::Node(node), window), evidence })
        };
        let work = async {
            tokio::select! {
                audit = audit => audit,
                () = interrupted => anyhow::bail!("interrupted"),
            }
        };
        running.during(work).await
    }

    #[cfg(not(target_os = "linux"))]
    async fn here(&self) -> Result<Gathered> {
        anyhow::bail!("checking this machine needs Linux: use --node")
    }
}

/// Whether kubectl would find a cluster from here, as it does on an operator's laptop.
fn has_a_cluster() -> bool {
    ClusterOptions::default().read_kubeconfig().is_ok_and(|config| !config.clusters.is_empty())
}
