//! Logs to standard error from a thread of its own, so that a stalled reader cannot stall capture.

use std::{
    io::{self, Write},
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc::{self, SyncSender},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// The most lines that may wait to be written. Further lines are dropped.
const BACKLOG: usize = 1024;

static MUTED: AtomicBool = AtomicBool::new(false);

/// Drops all further lines, for a command that has taken over the screen.
pub fn mute() {
    MUTED.store(true, Ordering::Relaxed);
}

/// A message to the logging thread.
enum LogEntry {
    Line(Vec<u8>),
    /// Asks for an answer once all earlier lines have been written.
    Flush(mpsc::Sender<()>),
}

/// A handle to the logging thread. Writing to it never blocks.
#[derive(Clone)]
pub struct Log(SyncSender<LogEntry>);

/// Starts logging at the level in `WHYDNS_LOG`.
pub fn start() -> Result<Log> {
    let level = match std::env::var("WHYDNS_LOG") {
        Ok(level) => level
            .trim()
            .parse()
            .ok()
            .context("WHYDNS_LOG must be error, warn, info, debug or trace")?,
        Err(_) => LevelFilter::INFO,
    };
    let (sender, entries) = mpsc::sync_channel(BACKLOG);
    std::thread::Builder::new().name("log".into()).spawn(move || {
        for entry in entries {
            match entry {
                LogEntry::Line(_) if MUTED.load(Ordering::Relaxed) => {}
                LogEntry::Line(line) => _ = io::stderr().write_all(&line),
                LogEntry::Flush(done) => _ = done.send(()),
            }
        }
    })?;
    // Libraries log the same errors that they return, and whydns explains those itself. Their lines
    // are therefore shown only at the debug and trace levels.
    let library_level = if level > LevelFilter::INFO { level } else { LevelFilter::OFF };
    let targets = Targets::new().with_default(library_level).with_target("whydns", level);
    let log = Log(sender);
    let writer = log.clone();
    tracing_subscriber::registry()
        .with(
            tracing_subscriber::fmt::layer().with_target(false).with_writer(move || writer.clone()),
        )
        .with(targets)
        .init();
    Ok(log)
}

impl Log {
    /// Waits up to a second for the lines that are still to be written.
    pub fn finish(self) {
        let (done, flushed) = mpsc::channel();
        let _ = self.0.try_send(LogEntry::Flush(done));
        let _ = flushed.recv_timeout(Duration::from_secs(1));
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(LogEntry::Line(line.to_vec()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
