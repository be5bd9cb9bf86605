//! `whydns trace`: its flags, and the choice of where its records come from.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};

use super::agents::AgentOptions;
use crate::{
    api::filter::{Filter, Selection},
    daemon::options::CaptureOptions,
    flags::{duration, object_name, pod_ref::pod_text, qualified},
    render::output::{Format, Output},
};

#[derive(clap::Args)]
pub struct TraceCommand {
    /// Only this POD, NAMESPACE/POD, or workload such as deploy/NAME, on whichever nodes it runs
    #[arg(value_name = "POD", value_parser = pod_text, conflicts_with = "pod")]
    target: Option<String>,

    /// The pods of every namespace, on whichever nodes they run
    #[arg(short = 'A', long, conflicts_with_all = ["namespace", "target", "pod"])]
    pub all_namespaces: bool,

    /// Stream from the agent on this node, instead of capturing here; may be repeated
    #[arg(long, value_name = "NAME", value_parser = object_name, conflicts_with_all = ["read", "CaptureOptions"])]
    pub node: Vec<String>,

    /// Read a pcap or pcapng file, gzipped or not, instead of capturing; - is standard input
    #[arg(short, long, value_name = "FILE", conflicts_with = "ephemeral")]
    pub read: Option<PathBuf>,

    /// For debugging: play a file that --record wrote, instead of capturing
    #[arg(long, value_name = "FILE", hide = true, conflicts_with_all = ["read", "node", "ephemeral", "duration", "pcap"])]
    replay: Option<PathBuf>,

    /// Print what applications asked for, with all its queries on one line, instead of each query
    #[arg(long, conflicts_with = "pcap")]
    pub lookups: bool,

    /// Stop after this long, such as 30s
    #[arg(long, value_parser = duration)]
    pub duration: Option<Duration>,

    /// Also write the selected queries' packets to a pcapng file
    #[arg(long, value_name = "FILE")]
    pub pcap: Option<PathBuf>,

    /// Aligned text, the same with nodes and uncut, or one JSON object a line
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
        self.selection.pod = self.target.take().or(self.selection.pod);
        let is_about_pods = self.selection.needs_kubernetes() || self.all_namespaces;
        let is_here =
            self.capture.node_name.is_some() || self.read.is_some() || self.replay.is_some();
        if !self.node.is_empty() || (is_about_pods && !is_here) {
            ensure!(
                !self.capture.were_given(),
                "the agents capture with their own settings, so a capture flag would do nothing: use \
                 the chart's extraArgs, or with --ephemeral --agent-arg"
            );
            return super::stream::trace(&self).await;
        }
        // Without the API server there is no telling a namespace from a kind, so it is a namespace.
        if let Some(both) = self.selection.pod.take_if(|pod| pod.contains('/')) {
            let (namespace, pod) = qualified(&both).map_err(anyhow::Error::msg)?;
            self.selection.namespace = Some(namespace);
            self.selection.pod = Some(pod);
        }
        if let Some(path) = &self.replay {
            ensure!(
                !self.capture.were_given(),
                "a recording has its own settings: drop the capture flags"
            );
            return super::read::recording(&self, path);
        }
        if let Some(path) = self.read.clone() {
            ensure!(
                self.selection.selector.is_none(),
                "a capture file has no labels: drop --selector"
            );
            return super::read::trace(self, path).await;
        }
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
