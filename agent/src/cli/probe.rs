//! `whydns probe`.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use whydns_core::probe::TypedName;
use whydns_diagnose::model::{Gate, Question, Topic};

use super::{
    ExitStatus,
    agents::needs,
    evidence::{AnswerOptions, from_cluster, lacks},
    fleet::GroupOptions,
    window::lately,
};
use crate::{
    api::{MAX_NAMES, SteadyQueries},
    flags::{duration, object_name},
    gather::{
        Fleet, LiveFleet,
        ephemeral::{AgentsWanted, Purpose},
    },
    render::answer::Layout,
};

const USUAL_DURATION: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct ProbeCommand {
    /// Probe only from this node; may be repeated [default: from every node]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    node: Vec<String>,
    /// A name outside the cluster to ask for as well; may be repeated
    #[arg(long)]
    name: Vec<TypedName>,
    /// Also probe from the nodes with these labels, such as karpenter.sh/nodepool=spot
    #[arg(short = 'l', long, value_name = "LABELS", value_parser = crate::flags::trimmed, conflicts_with = "from")]
    selector: Option<String>,
    /// Then keep asking for this long, up to 10m [default: 10s if a budget is given]
    #[arg(long, value_parser = gate_duration, conflicts_with = "from")]
    duration: Option<Duration>,
    /// The share of those queries that may fail, such as 0.5% [default: none]
    #[arg(long, value_name = "PERCENT", value_parser = per_million, conflicts_with = "from")]
    max_loss: Option<u32>,
    /// The time within which 99% of them must be answered, such as 50ms
    #[arg(long, value_name = "DURATION", value_parser = duration, conflicts_with = "from")]
    max_p99: Option<Duration>,
    #[command(flatten)]
    groups: GroupOptions,
    #[command(flatten)]
    answer: AnswerOptions,
}

fn gate_duration(typed: &str) -> Result<Duration, String> {
    Some(duration(typed)?)
        .filter(|it| *it <= SteadyQueries::MAX_DURATION)
        .ok_or("the longest is 10m".into())
}

/// A bare number other than zero is refused, since 0.5 could be a half or half a percent.
fn per_million(typed: &str) -> Result<u32, &'static str> {
    let typed = typed.trim();
    let number = typed.strip_suffix('%').or((typed == "0").then_some(typed));
    let percent =
        number.and_then(|it| it.trim().parse::<f64>().ok()).filter(|it| (0.0..100.0).contains(it));
    percent
        .map(|it| (it * 1e4).round() as u32)
        .ok_or("expected a percentage under 100 with its sign, such as 0.5%")
}

impl ProbeCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let Self {
            node,
            name,
            selector,
            duration,
            max_loss,
            max_p99,
            groups: GroupOptions { group_by },
            answer,
        } = self;
        let gate = (duration.or(max_p99).is_some() || max_loss.is_some()).then(|| Gate {
            duration: duration.unwrap_or(USUAL_DURATION),
            max_lost_per_million: max_loss.unwrap_or(0),
            max_p99,
        });
        let mut nodes = Vec::from_iter(BTreeSet::from_iter(node));
        let names = Vec::from_iter(BTreeSet::from_iter(name));
        anyhow::ensure!(names.len() <= MAX_NAMES, "--name may be given at most {MAX_NAMES} times");
        if let Some(mut saved) = answer.files.load()? {
            let was_sent = nodes.iter().all(|node| saved.evidence.experiments.0.contains_key(node));
            match &mut saved.question.topic {
                Topic::Probe { nodes: asked, names: saved_names, .. }
                    if was_sent && names.iter().all(|name| saved_names.contains(name)) =>
                {
                    if !nodes.is_empty() {
                        *asked = nodes;
                    }
                }
                _ => return Err(lacks(&saved, "that probe")),
            }
            return answer.conclude(&saved, Layout::Probe);
        }
        let cluster = answer.agents.connect().await?;
        if let Some(selector) = selector {
            let selected = cluster.nodes_with(&selector).await?;
            anyhow::ensure!(!selected.is_empty(), "no node has the labels {selector}");
            nodes = Vec::from_iter(BTreeSet::from_iter(nodes.into_iter().chain(selected)));
        }
        let needs =
            AgentsWanted { group_by: group_by.clone(), ..needs(Purpose::Probe, nodes.clone()) };
        let work = async {
            let fleet = LiveFleet::find(&cluster, group_by.as_deref()).await?.for_sending().await?;
            fleet.ensure_has(&nodes)?;
            anyhow::ensure!(
                !nodes.is_empty() || fleet.nodes().iter().any(|it| it.unsupported.is_none()),
                "the cluster has no node that can run an agent"
            );
            let total = if nodes.is_empty() { fleet.nodes().len() } else { nodes.len() };
            anyhow::ensure!(
                gate.is_none() || total <= SteadyQueries::MAX_NODES,
                "at most {} nodes can keep asking at once: choose some with -l",
                SteadyQueries::MAX_NODES
            );
            let question =
                Question::new(Topic::Probe { nodes, names, tests_upstreams: true, gate }, lately());
            answer.conclude(&from_cluster(&cluster, &fleet, question).await?, Layout::Probe)
        };
        answer.agents.during(&cluster, needs, work).await
    }
}
