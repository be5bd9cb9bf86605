//! `whydns trace` on the node itself.

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::{runtime::Handle, sync::oneshot};

use super::trace::Trace;
use crate::{
    capture::Capture,
    report::{
        backlog::Backlog,
        subscriber::{Destination, Subscriber},
    },
};

/// About 30,000 records.
const BACKLOG: usize = 16 << 20;

pub async fn trace(trace: &Trace) -> Result<()> {
    let interrupted = super::interruption()?;
    let backlog = Arc::new(Backlog::new(BACKLOG, 0));
    let subscriber =
        Subscriber::new(trace.filter()?, trace.pcap.is_some(), Destination::Local(backlog.clone()));
    let running = Capture::start(&trace.capture, |capture| capture.subscribe(subscriber))?;

    let (reader_left, left) = oneshot::channel::<()>();
    let mut printer = None;
    let work = async {
        let (mut output, runtime) = (trace.output()?, Handle::current());
        printer = Some(tokio::task::spawn_blocking(move || {
            let mut offset = 0;
            while !output.has_failed()
                && let Some(lines) = runtime.block_on(backlog.read(offset))
            {
                offset += lines.len() as u64;
                output.write_lines(&lines);
                output.flush();
            }
            drop(reader_left);
            output.finish()
        }));
        tokio::select! {
            () = interrupted => {}
            () = trace.time_is_up() => {}
            () = stdout_closed() => {}
            _ = left => {}
        }
        Ok(())
    };
    running.during(work).await?;
    // Everything is detached by now. A reader that has stalled keeps us only until the next signal.
    let (printer, interrupted_again) =
        (printer.context("nothing was printed")?, super::interruption()?);
    tokio::select! {
        printed = printer => printed?,
        () = interrupted_again => Ok(()),
    }
}

/// Completes when the reader has gone, even if there is nothing to write to it.
async fn stdout_closed() {
    let stdout = std::io::stdout();
    while poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], PollTimeout::ZERO) != Ok(1) {
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
