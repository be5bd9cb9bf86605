//! `whydns check`.

use std::io::{self, Write};

use anyhow::Result;

use super::Exit;
use crate::{
    audit::Audit,
    options::CaptureOptions,
    report::{output::Format, text::Paint},
};

#[derive(clap::Args)]
pub struct Check {
    /// Text, or one JSON object
    #[arg(short, long, value_enum, default_value_t, ignore_case = true)]
    output: Format,

    #[command(flatten)]
    capture: CaptureOptions,
}

impl Check {
    pub async fn run(self) -> Result<Exit> {
        let audit = self.here().await?;
        let mut out = io::stdout().lock();
        match self.output {
            Format::Text => audit.print(&mut out, Paint::for_stdout())?,
            Format::Json => writeln!(out, "{}", serde_json::to_string(&audit)?)?,
        }
        Ok(Exit::of(audit.healthy))
    }

    #[cfg(target_os = "linux")]
    async fn here(&self) -> Result<Audit> {
        let interrupted = super::interruption()?;
        let running = crate::capture::Capture::start(&self.capture, |_| {})?;
        let control = running.control.clone();
        let audit = async {
            tokio::select! {
                audit = crate::audit::audit(&control) => audit,
                () = interrupted => anyhow::bail!("interrupted"),
            }
        };
        running.during(audit).await
    }

    #[cfg(not(target_os = "linux"))]
    async fn here(&self) -> Result<Audit> {
        anyhow::bail!("checking this machine needs Linux: use --node")
    }
}
