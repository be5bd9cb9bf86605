//! `whydns trace`: its flags, and the choice of where its records come from.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};

use super::agents::AgentOptions;
use crate::{
    daemon::options::CaptureOptions,
    protocol::{
        filter::{Filter, Selection},
        values::{duration, object_name},
    },
    render::output::{Format, Output},
};

#[derive(clap::Args)]
pub struct TraceCommand {
    /// Stream from the agent on this node, instead of capturing here
    #[arg(long, value_name = "NAME", value_parser = object_name, conflicts_with_all = ["read", "CaptureOptions"])]
    pub node: Option<String>,

    /// Read a pcap or pcapng file, gzipped or not, instead of capturing; - is standard input
    #[arg(short, long, value_name = "FILE", conflicts_with = "ephemeral")]
    pub read: Option<PathBuf>,

    /// Print what applications asked for, with all its queries on one line, instead of each query
    #[arg(long, conflicts_with = "pcap")]
    pub lookups: bool,

    /// Stop after this long, such as 30s
    #[arg(long, value_parser = duration)]
    pub duration: Option<Duration>,

    /// Also write the selected queries' packets to a pcapng file
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,

    /// Aligned text, or one JSON object a line
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    pub output: Format,

    #[command(flatten)]
    pub selection: Selection,

    #[command(flatten)]
    pub agents: AgentOptions,

    #[command(flatten)]
    pub capture: CaptureOptions,
}

impl TraceCommand {
    pub async fn run(mut self) -> Result<()> {
        self.selection.lookups = self.lookups;
        if let Some(path) = self.read.clone() {
            ensure!(
                !self.selection.needs_kubernetes(),
                "a capture file has no pod names: drop --namespace, --pod and --selector"
            );
            return super::read::trace(self, path).await;
        }
        let named_here = self.capture.node_name.is_some();
        if self.node.is_some() || (self.selection.pod.is_some() && !named_here) {
            return super::stream::trace(&self).await;
        }
        ensure!(
            !self.selection.pod.as_ref().is_some_and(|pod| pod.contains('/')),
            "with --node-name, --pod takes only a pod's name, and --namespace its namespace"
        );
        ensure!(
            !self.selection.needs_kubernetes() || named_here,
            "--namespace and --selector need a node: add --node or --pod, or on the node itself --node-name"
        );
        self.agents.refuse_without_node()?;
        #[cfg(target_os = "linux")]
        return super::local::trace(&self).await;
        #[cfg(not(target_os = "linux"))]
        anyhow::bail!("capturing needs Linux: use --node or --read");
    }

    pub fn filter(&self) -> Result<Filter> {
        Filter::new(self.selection.clone()).map_err(anyhow::Error::msg)
    }

    pub fn output(&self) -> Result<Output> {
        Output::new(self.output, self.pcap.as_deref())
    }

    /// Completes when `--duration` has passed from now.
    pub fn time_is_up(&self) -> impl Future<Output = ()> + use<> {
        let sleep = self.duration.map(tokio::time::sleep);
        async {
            match sleep {
                Some(sleep) => sleep.await,
                None => std::future::pending().await,
            }
        }
    }
}
