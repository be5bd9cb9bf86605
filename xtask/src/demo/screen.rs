//! Prints what both demos show: their own commentary, and a live trace.

use std::{
    io::{BufRead, BufReader, IsTerminal},
    process::Stdio,
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use crate::{lab::patience, process::send_signal};

/// Prints a line of commentary, in colour on a terminal.
pub fn say(text: &str) {
    if std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        println!("\n\x1b[1;36m# {text}\x1b[0m");
    } else {
        println!("\n# {text}");
    }
}

/// A `whydns trace` whose text is shown as it comes.
pub struct Screen {
    child: std::process::Child,
    lines: mpsc::Receiver<String>,
}

impl Screen {
    pub fn start(command: &mut std::process::Command) -> Result<Self> {
        if std::io::stdout().is_terminal() {
            command.env("CLICOLOR_FORCE", "1");
        }
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let output = child.stdout.take().context("no output")?;
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            for line in BufReader::new(output).lines().map_while(Result::ok) {
                println!("{line}");
                let _ = sender.send(line);
            }
        });
        let screen = Self { child, lines };
        screen.until("Tracing DNS")?;
        Ok(screen)
    }

    /// Waits for a line that contains `text`, and then for the lines that closely follow it.
    pub fn until(&self, text: &str) -> Result<()> {
        loop {
            let line = self.lines.recv_timeout(patience());
            if line.with_context(|| format!("whydns did not say {text:?}"))?.contains(text) {
                break;
            }
        }
        while self.lines.recv_timeout(Duration::from_millis(300)).is_ok() {}
        Ok(())
    }

    pub fn stop(mut self) -> Result<()> {
        println!();
        send_signal(self.child.id(), Signal::SIGINT)?;
        ensure!(self.child.wait()?.success(), "whydns failed");
        self.lines.iter().for_each(drop);
        Ok(())
    }
}
