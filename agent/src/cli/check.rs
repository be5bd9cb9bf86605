//! `whydns check`.

use anyhow::Result;

use super::{
    ExitStatus,
    agents::{AgentOptions, needs, one_node},
};
use crate::{
    client::{ephemeral::Purpose, remote::ClusterOptions},
    daemon::options::CaptureOptions,
    protocol::{api, audit::Audit, values::object_name},
    render::{
        self,
        output::{Format, print},
    },
};

#[derive(clap::Args)]
pub struct CheckCommand {
    /// Ask the agent on this node, instead of looking here
    #[arg(long, value_name = "NAME", value_parser = object_name, conflicts_with = "CaptureOptions")]
    node: Vec<String>,

    /// Text, text with nothing left out, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,

    #[command(flatten)]
    agents: AgentOptions,

    #[command(flatten)]
    capture: CaptureOptions,
}

impl CheckCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let Some(node) = one_node(&self.node)? else {
            self.agents.refuse_without_node()?;
            if self.capture.node_name.is_none() && has_a_cluster() {
                eprintln!(
                    "whydns: this audits the machine that you are on, not your cluster. To audit a \
                     node, run `whydns check --node NAME`, with --ephemeral if no agent is installed"
                );
            }
            return self.conclude(&self.here().await?);
        };
        let cluster = self.agents.connect().await?;
        let work = async {
            let agent = cluster.agent_on(node).await?;
            self.conclude(&agent.get(&cluster, &cluster.token(&agent).await?, api::CHECK).await?)
        };
        self.agents.during(&cluster, needs(Purpose::Watch, [node.clone()]), work).await
    }

    fn conclude(&self, audit: &Audit) -> Result<ExitStatus> {
        print(self.output, audit, render::audit::print)?;
        Ok(audit.healthy.into())
    }

    #[cfg(target_os = "linux")]
    async fn here(&self) -> Result<Audit> {
        let interrupted = super::interruption()?;
        let (running, _) = super::node::start(&self.capture, |_, _| {}).await?;
        let control = running.control.clone();
        let audit = async {
            super::node::first_contact(&control).await?;
            // Capture has only just begun, so it has no earlier queries to wait for.
            crate::daemon::audit::audit(&control, async { Ok(()) }).await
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
    async fn here(&self) -> Result<Audit> {
        anyhow::bail!("checking this machine needs Linux: use --node")
    }
}

/// Whether kubectl would find a cluster from here, as it does on an operator's laptop.
fn has_a_cluster() -> bool {
    ClusterOptions::default().read_kubeconfig().is_ok_and(|config| !config.clusters.is_empty())
}
