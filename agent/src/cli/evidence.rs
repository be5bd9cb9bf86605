//! `--save`, `--from` and `--redact`, and the end that every question shares.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use whydns_core::{health::Health, history::ReportRequest};
use whydns_diagnose::model::{Coverage, Diagnosis, Question, Topic};

use super::{ExitStatus, agents::AgentOptions, read::CaptureFile};
use crate::{
    gather::{LiveFleet, gather, remote::ApiServer},
    render::{
        answer::Layout,
        output::{Format, print},
    },
    saved::Gathered,
};

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Saved evidence")]
pub struct EvidenceOptions {
    /// Also write all the evidence to this file, which only you can read
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,
    /// Answer from a file that --save wrote, with no cluster; - is standard input
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// Replace names, namespaces and addresses in the files that are written
    #[arg(long)]
    pub redact: bool,
}

impl EvidenceOptions {
    /// Reads the file of `--from`, if there is one, for a command that prints its answer.
    pub fn load(&self) -> Result<Option<Gathered>> {
        ensure!(
            !self.redact || self.save.is_some(),
            "--redact changes only the file that --save writes: add --save FILE"
        );
        self.load_for_report()
    }

    pub fn load_for_report(&self) -> Result<Option<Gathered>> {
        ensure!(
            self.save.as_ref().is_none_or(|path| path != "-"),
            "--save needs a file, because the answer goes to standard output"
        );
        let Some(from) = &self.from else { return Ok(None) };
        ensure!(
            !self.save.as_ref().is_some_and(|save| CaptureFile::new(from).is(save)),
            "--save would overwrite the file that is being read"
        );
        Gathered::load(from).map(Some)
    }

    /// The question about `window`. Evidence that is saved has a timeline too, for `report --from`.
    pub fn question(&self, topic: Topic, mut window: ReportRequest) -> Question {
        if self.save.is_some() || matches!(topic, Topic::Report) {
            window.step = Some(window.timeline_step());
        }
        Question::new(topic, window)
    }

    pub fn save(&self, gathered: &Gathered) -> Result<()> {
        match &self.save {
            Some(path) if self.redact => gathered.redacted()?.save(path),
            Some(path) => gathered.save(path),
            None => Ok(()),
        }
    }
}

/// The flags of every command that prints a diagnosis.
#[derive(Clone, Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["ephemeral", "from"]))]
pub struct AnswerOptions {
    /// Text, text with nothing left out, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    pub output: Format,
    #[command(flatten)]
    pub agents: AgentOptions,
    #[command(flatten)]
    pub files: EvidenceOptions,
}

impl AnswerOptions {
    /// Diagnoses, prints the answer, and saves the evidence.
    pub fn conclude(&self, gathered: &Gathered, layout: Layout) -> Result<ExitStatus> {
        let diagnosis = gathered.diagnose();
        ensure_found(&gathered.question, &diagnosis)?;
        print(&layout.render(self.output, &diagnosis)?)?;
        self.files.save(gathered)?;
        if gathered.question.may_ask_aws {
            // What the agents said was worth printing even so.
            if let Some(why) =
                gathered.evidence.cloud_paths.0.values().find_map(|path| path.as_ref().err())
            {
                bail!("{why}");
            }
            if gathered.evidence.cloud_paths.0.is_empty() {
                tracing::warn!(
                    "--aws has no path to look at: the pod sent no query to a DNS pod on another node in that time"
                );
            }
        }
        Ok(match (layout, diagnosis.healthy) {
            // These two succeed only if every path was tried and worked.
            (Layout::Resolve | Layout::Probe, Health::Idle | Health::Uncertain) => {
                ExitStatus::Fault
            }
            (Layout::Names, _) if diagnosis.names.is_some_and(|it| it.silent_nodes.is_empty()) => {
                ExitStatus::Success
            }
            (Layout::Names, _) => ExitStatus::Unknown,
            (_, health) => health.into(),
        })
    }
}

/// Fails if the question is about a pod or a lookup of which there is no evidence.
fn ensure_found(question: &Question, diagnosis: &Diagnosis) -> Result<()> {
    let Some(target) = question.pod() else { return Ok(()) };
    if question.sends_queries() {
        ensure!(diagnosis.lookup.is_some(), "the agent's answer has no lookup");
    }
    let gone = format!("there is no pod {}", target.label());
    let Coverage { nodes_reporting, nodes_total, silent_nodes, .. } = &diagnosis.coverage;
    match (nodes_reporting, silent_nodes.len()) {
        _ if diagnosis.pod.is_some() => Ok(()),
        (0, _) => bail!("{gone}, and no agent could be asked whether there was one"),
        (_, 0) => {
            bail!("{gone} in that time, as far as any agent remembers; --since looks further back")
        }
        (_, silent) => bail!(
            "{gone} in that time, as far as is known: {silent} of {nodes_total} nodes did not answer"
        ),
    }
}

/// The error for a file that has no evidence about `what`.
pub fn lacks(saved: &Gathered, what: &str) -> anyhow::Error {
    let command = match &saved.question.topic {
        Topic::Diagnosis(_) => "diagnose".into(),
        Topic::Cluster => "status".into(),
        Topic::Report => "report".into(),
        Topic::Pod(target) => format!("explain {}", target.label()),
        Topic::Lookup { target, name, .. } => format!("resolve {} {name}", target.label()),
        Topic::Probe { .. } => "probe".into(),
        Topic::Node(node) => format!("check --node {node}"),
        Topic::Names { .. } => "names".into(),
        Topic::Risks(_) => "audit".into(),
    };
    anyhow::anyhow!("that file has no evidence about {what}; `whydns {command}` answers from it")
}

/// The same evidence for a question about the whole cluster.
pub fn about_cluster(mut saved: Gathered, topic: Topic) -> Result<Gathered> {
    if matches!(
        saved.question.topic,
        Topic::Names { .. }
            | Topic::Lookup { .. }
            | Topic::Probe { .. }
            | Topic::Diagnosis(_)
            | Topic::Risks(_)
    ) {
        return Err(lacks(&saved, "the cluster's history"));
    }
    saved.question.topic = topic;
    saved.question.may_ask_aws = false;
    Ok(saved)
}

/// Reads the evidence for `question` from a cluster.
pub async fn from_cluster(
    cluster: &ApiServer,
    fleet: &LiveFleet<'_>,
    question: Question,
) -> Result<Gathered> {
    Ok(Gathered { evidence: gather(cluster, fleet, None, &question).await?, question })
}
