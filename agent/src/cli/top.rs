//! `whydns top`.

use std::{io::IsTerminal, time::Duration};

use anyhow::{Result, ensure};
use tokio::sync::mpsc;

use super::agents::{AgentOptions, one_node, to_follow};
use crate::{
    api::{TraceRequest, stream::Record},
    daemon::options::CaptureOptions,
    flags::object_name,
    gather::remote::trace::RemoteTrace,
};

/// How long the screen may take to hand the terminal back.
const RESTORING: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct TopCommand {
    /// Show the agent on this node, instead of capturing here
    #[arg(long, value_name = "NAME", value_parser = object_name, conflicts_with = "CaptureOptions")]
    node: Vec<String>,

    #[command(flatten)]
    agents: AgentOptions,

    #[command(flatten)]
    capture: CaptureOptions,
}

impl TopCommand {
    pub async fn run(self) -> Result<()> {
        ensure!(
            std::io::stdout().is_terminal(),
            "top needs a terminal; `whydns trace` prints to a pipe"
        );
        let Some(node) = one_node(&self.node)?.cloned() else {
            self.agents.refuse_without_node()?;
            return self.here().await;
        };
        let cluster = self.agents.connect().await?;
        let needs = to_follow(&node);
        let work = async {
            let mut remote = RemoteTrace::start(&cluster, node, TraceRequest::default()).await?;
            show(async |records| remote.run(records).await).await
        };
        self.agents.during(&cluster, needs, work).await
    }

    #[cfg(target_os = "linux")]
    async fn here(&self) -> Result<()> {
        let (running, backlog) =
            super::local::start(&self.capture, Default::default(), false).await?;
        let feed = async |records: &mpsc::Sender<Vec<Record>>| {
            let mut offset = 0;
            while let Some(lines) = backlog.read(offset).await {
                offset += lines.len() as u64;
                let _ = records.send(Record::parse_lines(&lines).collect()).await;
            }
        };
        running.during(show(feed)).await
    }

    #[cfg(not(target_os = "linux"))]
    async fn here(&self) -> Result<()> {
        anyhow::bail!("capturing needs Linux: use --node")
    }
}

/// Shows the records that `feed` sends, until the viewer has had enough.
async fn show(feed: impl AsyncFnOnce(&mpsc::Sender<Vec<Record>>)) -> Result<()> {
    let interrupted = super::interruption()?;
    let (records, queue) = mpsc::channel(16);
    super::log::mute();
    let screen = tokio::task::spawn_blocking(|| crate::render::top::run(queue));
    tokio::select! {
        () = feed(&records) => {}
        () = records.closed() => {}
        () = interrupted => {}
        () = super::stdout_closed() => {}
    }
    drop(records);
    // The screen's thread never returns from reading keys off a terminal that has closed, and can
    // be stuck writing to one that has stalled.
    tokio::select! {
        biased;
        () = super::stdout_closed() => Ok(()),
        shown = screen => shown?,
        () = tokio::time::sleep(RESTORING) => Ok(()),
    }
}
