//! `whydns names` and `report`.

use std::{
    collections::BTreeSet,
    io::Write,
    path::{Path, PathBuf},
    sync::atomic::AtomicBool,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use whydns_core::history::ReportRequest;
use whydns_diagnose::model::{Evidence, Question, Topic};

use super::{
    ExitStatus,
    agents::{AgentOptions, needs},
    evidence::{AnswerOptions, EvidenceOptions, about_cluster, from_cluster, lacks},
    fleet::FleetOptions,
    read::{self, CaptureFile},
    window::{NamespaceOptions, WaitOptions, WindowOptions},
};
use crate::{
    api::{
        filter::{Filter, Selection},
        subscriber::{Destination, Subscriber},
    },
    daemon::options::CaptureOptions,
    flags::{duration, object_name},
    gather::{LiveFleet, ephemeral::Purpose},
    render::{self, answer::Layout, page::Page},
    replay::{
        Replay,
        digest::{Digest, Digested},
    },
    saved::Gathered,
};

#[derive(clap::Args)]
pub struct NamesCommand {
    /// Only this node; may be repeated [default: every node]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    node: Vec<String>,

    /// List who asks for the names that match this, such as '*.corp.example', and what they were last told
    #[arg(long, value_name = "GLOB", value_parser = glob)]
    name: Option<String>,

    #[command(flatten)]
    scope: NamespaceOptions,

    /// How far to look back, in steps of five minutes and for up to an hour
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration, conflicts_with = "from")]
    since: Duration,

    #[command(flatten)]
    waiting: WaitOptions,

    #[command(flatten)]
    answer: AnswerOptions,
}

fn glob(text: &str) -> Result<String, String> {
    let glob = text.trim().trim_end_matches('.').to_lowercase();
    if (1..=253).contains(&glob.len()) {
        Ok(glob)
    } else {
        Err("expected a name, in which * stands for anything".into())
    }
}

impl NamesCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let Self { node, name, scope, since, waiting, answer } = self;
        let nodes = Vec::from_iter(BTreeSet::from_iter(node));
        if let Some(mut saved) = answer.files.load()? {
            let counted = &saved.evidence.names.0;
            if counted.is_empty()
                || (name.is_some() && name != saved.question.window.name)
                || !nodes.iter().all(|node| counted.contains_key(node))
            {
                return Err(lacks(&saved, "those counts of names"));
            }
            if !nodes.is_empty() {
                saved.question.topic = Topic::Names { nodes };
            }
            return answer.conclude(&saved, Layout::Names);
        }
        let cluster = answer.agents.connect().await?;
        let needs = needs(Purpose::History, nodes.clone());
        let work = async {
            let fleet = LiveFleet::find(&cluster, None).await?;
            fleet.ensure_has(&nodes)?;
            let window = scope.narrow(ReportRequest {
                wait: waiting.wait(),
                name,
                ..ReportRequest::last(since, Timestamp::now())
            });
            let question = Question::new(Topic::Names { nodes }, window);
            answer.conclude(&from_cluster(&cluster, &fleet, question).await?, Layout::Names)
        };
        answer.agents.during(&cluster, needs, work).await
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["ephemeral", "from"]))]
pub struct ReportCommand {
    /// The page to write, which is Markdown if its name ends in .md
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,

    /// Make it from a pcap or pcapng file, instead of from the agents; - is standard input
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["since", "until", "no_wait", "NamespaceOptions", "prometheus", "ephemeral", "from", "save"])]
    read: Option<PathBuf>,

    #[command(flatten)]
    window: WindowOptions,

    #[command(flatten)]
    scope: NamespaceOptions,

    #[command(flatten)]
    fleet: FleetOptions,

    #[command(flatten)]
    agents: AgentOptions,
    #[command(flatten)]
    files: EvidenceOptions,
    /// With --read: the Service addresses that clients should ask
    #[arg(long, value_name = "IP,...", requires = "read", help_heading = "Capture file")]
    cluster_dns: Vec<String>,

    /// With --read: the ports that carry DNS [default: 53]
    #[arg(long, value_name = "PORT,...", requires = "read", help_heading = "Capture file")]
    dns_port: Vec<String>,
}

impl ReportCommand {
    pub async fn run(self) -> Result<()> {
        if let Some(path) = &self.read {
            ensure!(
                self.agents.refuse_without_node().is_ok(),
                "--read needs no cluster, so leave out the flags that choose one"
            );
            return self.of_file(path);
        }
        if let Some(saved) = self.files.load_for_report()? {
            ensure!(
                !self.files.from.as_ref().is_some_and(|from| CaptureFile::new(from).is(&self.out)),
                "--out would overwrite the file that is being read"
            );
            return self.of_cluster(about_cluster(saved, Topic::Report)?);
        }
        let cluster = self.agents.connect().await?;
        let work = async {
            let window = ReportRequest {
                needs_old_latencies: true,
                ..self.scope.narrow(self.window.request()?)
            };
            self.of_cluster(
                self.fleet.gather(&cluster, self.files.question(Topic::Report, window)).await?,
            )
        };
        self.agents.during(&cluster, self.fleet.needs(), work).await
    }

    /// The page and the saved file are redacted together, so that they have the same pseudonyms.
    fn of_cluster(&self, gathered: Gathered) -> Result<()> {
        let gathered = if self.files.redact { gathered.redacted()? } else { gathered };
        self.write(&Page::of_cluster(&gathered.question, gathered.diagnose()))?;
        self.files.save.iter().try_for_each(|path| gathered.save(path))
    }

    fn of_file(&self, path: &Path) -> Result<()> {
        let file = CaptureFile::new(path);
        ensure!(!file.is(&self.out), "--out would overwrite the file that is being read");
        let addresses = self.cluster_dns.iter().map(|it| format!("--cluster-dns={it}"));
        let ports = self.dns_port.iter().map(|it| format!("--dns-port={it}"));
        let settings = CaptureOptions::parse(addresses.chain(ports))?.settings();
        let name = match path.file_name() {
            _ if self.files.redact => "a capture file".into(),
            Some(name) if path != "-" => name.display().to_string(),
            _ => "standard input".into(),
        };
        let (digest, result) = Digest::new();
        let replayed = read::replay(&file, &AtomicBool::new(false), || {
            let filter = Filter::new(Selection::default()).map_err(anyhow::Error::msg)?;
            Ok(Replay::new(
                settings,
                Subscriber::new(filter, false, Destination::Direct(Box::new(digest))),
            ))
        });
        // A damaged file still gets the page of its good part.
        if let Ok(Digested { report, step, mut caveats }) = result.try_recv() {
            caveats.extend(replayed.as_ref().err().map(|error| error.root_cause().to_string()));
            let window = ReportRequest {
                since: report.covers_from,
                until: Some(report.covers_until),
                step: Some(step),
                ..ReportRequest::default()
            };
            let gathered = Gathered {
                question: Question::new(Topic::Report, window),
                evidence: Evidence::of_node("capture", report),
            };
            let gathered = if self.files.redact { gathered.redacted()? } else { gathered };
            self.write(&Page::of_capture(name, &gathered.question, gathered.diagnose(), caveats))?;
        }
        replayed
    }

    fn write(&self, page: &Page) -> Result<()> {
        let is_markdown = self.out.extension().is_some_and(|it| it.eq_ignore_ascii_case("md"));
        let text = if is_markdown { page.markdown() } else { page.html() };
        let written =
            render::create_private(&self.out).and_then(|mut it| it.write_all(text.as_bytes()));
        written.with_context(|| format!("cannot write {}", self.out.display()))?;
        eprintln!("whydns: wrote {}", self.out.display());
        Ok(())
    }
}
