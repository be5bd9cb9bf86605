//! `whydns check`.

use anyhow::Result;

use super::ExitStatus;
use crate::{
    client::remote::{ApiServer, ClusterOptions},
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
    node: Option<String>,

    /// Text, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,

    #[command(flatten)]
    cluster: ClusterOptions,

    #[command(flatten)]
    capture: CaptureOptions,
}

impl CheckCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let audit = match &self.node {
            Some(node) => {
                let cluster = ApiServer::new(&self.cluster).await?;
                let agent = cluster.agent_on(node).await?;
                agent.get(&cluster, &cluster.token(&agent).await?, api::CHECK).await?
            }
            None => {
                self.cluster.refuse_without_node()?;
                self.here().await?
            }
        };
        print(self.output, &audit, render::audit::print)?;
        Ok(audit.healthy.into())
    }

    #[cfg(target_os = "linux")]
    async fn here(&self) -> Result<Audit> {
        let interrupted = super::interruption()?;
        let (running, _) = super::node::start(&self.capture, |_, _| {}).await?;
        let control = running.control.clone();
        let audit = async {
            super::node::first_contact(&control).await?;
            crate::daemon::audit::audit(&control).await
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
