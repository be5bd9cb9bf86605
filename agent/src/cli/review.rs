//! `whydns names` and `report`.

use std::{
    io::Write,
    path::{Path, PathBuf},
    sync::atomic::AtomicBool,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use whydns_core::history::ReportRequest;

use super::{
    ExitStatus,
    agents::{AgentOptions, needs},
    fleet::FleetOptions,
    read::{self, CaptureFile},
    window::{NamespaceOptions, WaitOptions, WindowOptions},
};
use crate::{
    client::{
        ephemeral::Purpose,
        fleet::{self, Fleet, LiveFleet},
        post_mortem,
    },
    daemon::options::CaptureOptions,
    protocol::{
        filter::{Filter, Selection},
        review::PostMortem,
        subscriber::{Destination, Subscriber},
        values::{duration, object_name},
    },
    render::{
        self,
        output::{Format, print},
    },
    replay::{Replay, digest::Digest},
};

#[derive(clap::Args)]
pub struct NamesCommand {
    /// Only this node; may be repeated [default: every node]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    node: Vec<String>,

    #[command(flatten)]
    scope: NamespaceOptions,

    /// How far to look back, in steps of five minutes and for up to an hour
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration)]
    since: Duration,

    #[command(flatten)]
    waiting: WaitOptions,

    /// Text, text with every row, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,

    #[command(flatten)]
    agents: AgentOptions,
}

impl NamesCommand {
    pub async fn run(mut self) -> Result<ExitStatus> {
        self.node.sort();
        self.node.dedup();
        let cluster = self.agents.connect().await?;
        let work = async {
            let fleet = LiveFleet::find(&cluster, None).await?;
            fleet.ensure_has(&self.node)?;
            let nodes = if self.node.is_empty() {
                fleet.nodes().keys().cloned().collect()
            } else {
                self.node.clone()
            };
            let request = self.scope.narrow(ReportRequest {
                wait: self.waiting.wait(),
                ..ReportRequest::last(self.since, jiff::Timestamp::now())
            });
            let summary = fleet::names::gather(&fleet, nodes, &request).await?;
            print(self.output, &summary, render::names::print)?;
            Ok(if summary.silent_nodes.is_empty() {
                ExitStatus::Success
            } else {
                ExitStatus::Unknown
            })
        };
        self.agents.during(&cluster, needs(Purpose::History, self.node.clone()), work).await
    }
}

#[derive(clap::Args)]
pub struct ReportCommand {
    /// The page to write
    #[arg(long, value_name = "FILE.html")]
    out: PathBuf,

    /// Make it from a pcap or pcapng file, instead of from the agents; - is standard input
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["since", "until", "no_wait", "NamespaceOptions", "prometheus", "ephemeral"])]
    read: Option<PathBuf>,

    #[command(flatten)]
    window: WindowOptions,

    #[command(flatten)]
    scope: NamespaceOptions,

    #[command(flatten)]
    fleet: FleetOptions,

    #[command(flatten)]
    agents: AgentOptions,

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
            self.agents.refuse_without_node()?;
            return self.of_file(path);
        }
        let cluster = self.agents.connect().await?;
        let work = async {
            let fleet = self.fleet.find(&cluster).await?;
            let request = self.scope.narrow(self.window.request()?);
            let prometheus = self.fleet.prometheus(&cluster, &fleet, &request).await?;
            self.write(&post_mortem::gather(&cluster, &fleet, request, prometheus.as_ref()).await?)
        };
        self.agents.during(&cluster, self.fleet.needs(), work).await
    }

    fn of_file(&self, path: &Path) -> Result<()> {
        let file = CaptureFile::new(path);
        ensure!(!file.is(&self.out), "--out would overwrite the file that is being read");
        let addresses = self.cluster_dns.iter().map(|it| format!("--cluster-dns={it}"));
        let ports = self.dns_port.iter().map(|it| format!("--dns-port={it}"));
        let settings = CaptureOptions::parse(addresses.chain(ports))?.settings();
        let name = path
            .file_name()
            .filter(|_| path != "-")
            .map_or("standard input".into(), |it| it.display().to_string());
        let (digest, result) = Digest::new(name);
        let replayed = read::replay(&file, &AtomicBool::new(false), || {
            let filter = Filter::new(Selection::default()).map_err(anyhow::Error::msg)?;
            Ok(Replay::new(
                settings,
                Subscriber::new(filter, false, Destination::Direct(Box::new(digest))),
            ))
        });
        // A damaged file still gets the page of its good part.
        if let Ok(mut page) = result.try_recv() {
            page.caveats
                .extend(replayed.as_ref().err().map(|error| error.root_cause().to_string()));
            self.write(&page)?;
        }
        replayed
    }

    fn write(&self, page: &PostMortem) -> Result<()> {
        let written = render::create_private(&self.out)
            .and_then(|mut it| it.write_all(render::page::html(page).as_bytes()));
        written.with_context(|| format!("cannot write {}", self.out.display()))?;
        eprintln!("whydns: wrote {}", self.out.display());
        Ok(())
    }
}
