//! `whydns audit`.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use whydns_core::history::ReportRequest;
use whydns_diagnose::{
    model::{Level, Question, RiskSearch, Topic},
    risk_codes,
};

use super::{
    ExitStatus,
    evidence::{EvidenceOptions, lacks},
};
use crate::{
    gather::{
        LiveFleet, files, gather, reading,
        remote::{ApiServer, ClusterOptions},
    },
    render::{
        answer::Layout,
        output::{Format, print},
    },
    saved::Gathered,
};

/// How far back the agents' peak is looked for.
const PEAK_SPAN: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub struct AuditCommand {
    /// Check this Corefile, manifest or folder in place of a cluster; - is standard input; may be repeated
    #[arg(short, long = "filename", value_name = "FILE", conflicts_with_all = ["aws", "save", "from"])]
    file: Vec<PathBuf>,
    /// The least level at which to exit with 1
    #[arg(long, value_name = "LEVEL", default_value = "high", value_parser = level)]
    fail_on: Level,
    /// A risk to leave out, by its code; may be repeated
    #[arg(long, value_name = "CODE", value_delimiter = ',', value_parser = code)]
    ignore: Vec<String>,
    /// Also read the VPC's DNS attributes and the rules between the nodes, with your own aws command
    #[arg(long)]
    aws: bool,
    /// Text, text with nothing left out, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,
    #[command(flatten)]
    cluster: ClusterOptions,
    #[command(flatten)]
    files: EvidenceOptions,
}

fn level(typed: &str) -> Result<Level, &'static str> {
    typed.trim().parse().or(Err("expected high, medium or low"))
}

fn code(typed: &str) -> Result<String, String> {
    let typed = typed.trim().to_ascii_lowercase().replace('-', "_");
    let known = risk_codes().find(|code| *code == typed);
    known
        .map(String::from)
        .ok_or_else(|| format!("the codes are {}", Vec::from_iter(risk_codes()).join(", ")))
}

impl AuditCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let gathered = self.gather().await?;
        let diagnosis = gathered.diagnose();
        print(&Layout::Audit.render(self.output, &diagnosis)?)?;
        self.files.save(&gathered)?;
        Ok(if diagnosis.risks.iter().any(|risk| risk.level >= self.fail_on) {
            ExitStatus::Fault
        } else if diagnosis.not_checked.is_empty() {
            ExitStatus::Success
        } else {
            ExitStatus::Unknown
        })
    }

    async fn gather(&self) -> Result<Gathered> {
        if let Some(mut saved) = self.files.load()? {
            let Topic::Risks(search) = &mut saved.question.topic else {
                return Err(lacks(&saved, "risks"));
            };
            search.ignored.extend_from_slice(&self.ignore);
            return Ok(saved);
        }
        let mut window = ReportRequest::last(PEAK_SPAN, Timestamp::now());
        window.step = Some(window.timeline_step());
        let question = |has_agents| {
            let search = RiskSearch {
                ignored: self.ignore.clone(),
                is_of_files: !self.file.is_empty(),
                has_agents,
            };
            Question { may_ask_aws: self.aws, ..Question::new(Topic::Risks(search), window) }
        };
        if !self.file.is_empty() {
            let question = question(Ok(false));
            return Ok(Gathered { evidence: files::gather(&self.file, &question)?, question });
        }
        let cluster = ApiServer::new(&self.cluster).await?;
        // A cluster that cannot be reached at all is an error, and not a list of checks that were left out.
        crate::gather::remote::ask("ask for its version", cluster.client.apiserver_version())
            .await?;
        let fleet = reading(LiveFleet::find(&cluster, None).await);
        let question = question(fleet.as_ref().map(LiveFleet::has_agents).map_err(Clone::clone));
        let fleet = fleet.ok().filter(LiveFleet::has_agents);
        Ok(Gathered { evidence: gather(&cluster, &fleet, None, &question).await?, question })
    }
}
