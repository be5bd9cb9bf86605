//! `whydns status`, `paths` and `explain`.

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;

use super::ExitStatus;
use crate::{
    client::{
        aws,
        fleet::{self, Fleet, Scope, Window, explain::Explanation},
        remote::ApiServer,
    },
    protocol::values::qualified,
    render::output::print,
};

const WATCH_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct StatusCommand {
    /// Ask again every five seconds, until interrupted
    #[arg(short, long)]
    watch: bool,

    #[command(flatten)]
    scope: Scope,

    #[command(flatten)]
    window: Window,
}

impl StatusCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = ApiServer::new(&self.window.cluster).await?;
        let mut exit = self.once(&cluster).await?;
        if self.watch {
            let interrupted = super::interruption()?;
            let again = async {
                loop {
                    tokio::time::sleep(WATCH_EVERY).await;
                    exit = self.once(&cluster).await.unwrap_or_else(|error| {
                        tracing::warn!("{}", whydns_core::wire::printable(&format!("{error:#}")));
                        ExitStatus::Unknown
                    });
                }
            };
            tokio::select! {
                () = again => {}
                () = interrupted => {}
                () = super::stdout_closed() => {}
            }
        }
        Ok(exit)
    }

    async fn once(&self, cluster: &ApiServer) -> Result<ExitStatus> {
        let fleet = Fleet::find(cluster, self.scope.group_by.as_deref()).await?;
        let status = fleet::status::Status::gather(&fleet, self.window.since, &self.scope).await?;
        print(self.window.output, &status, |out, paint| {
            if self.watch {
                let clear = if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
                writeln!(out, "{clear}{} UTC", jiff::Timestamp::now().strftime("%T"))?;
            }
            status.print(out, paint)
        })?;
        Ok(ExitStatus::of(status.healthy))
    }
}

#[derive(clap::Args)]
pub struct PathsCommand {
    #[command(flatten)]
    scope: Scope,

    #[command(flatten)]
    window: Window,
}

impl PathsCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = ApiServer::new(&self.window.cluster).await?;
        let fleet = Fleet::find(&cluster, self.scope.group_by.as_deref()).await?;
        let paths = fleet::paths::Paths::gather(&fleet, self.window.since, &self.scope).await?;
        print(self.window.output, &paths, |out, paint| paths.print(out, paint))?;
        Ok(ExitStatus::of(paths.status.healthy))
    }
}

#[derive(clap::Args)]
pub struct ExplainCommand {
    #[arg(value_name = "NAMESPACE/POD", value_parser = qualified)]
    pod: (String, String),

    /// Also read the path's security groups and network ACLs, with your own aws command
    #[arg(long)]
    aws: bool,

    #[command(flatten)]
    window: Window,
}

impl ExplainCommand {
    pub async fn run(self) -> Result<ExitStatus> {
        let cluster = ApiServer::new(&self.window.cluster).await?;
        let (namespace, name) = &self.pod;
        let mut explanation = Explanation::gather(
            &Fleet::find(&cluster, None).await?,
            namespace,
            name,
            self.window.since,
        )
        .await?;
        // What the agents said is worth printing even if AWS cannot be asked.
        let examined =
            if self.aws { aws::examine(&cluster, &mut explanation).await } else { Ok(()) };
        print(self.window.output, &explanation, |out, paint| explanation.print(out, paint))?;
        examined.map(|()| ExitStatus::of(explanation.healthy))
    }
}
