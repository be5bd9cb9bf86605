//! `whydns trace` on the node itself.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::{runtime::Handle, sync::oneshot};

use super::trace::Trace;
use crate::report::{
    backlog::Backlog,
    subscriber::{Destination, Subscriber},
};

/// About 30,000 records.
const BACKLOG: usize = 16 << 20;

pub async fn trace(trace: &Trace) -> Result<()> {
    let interrupted = super::interruption()?;
    let backlog = Arc::new(Backlog::new(BACKLOG, 0));
    let subscriber =
        Subscriber::new(trace.filter()?, trace.pcap.is_some(), Destination::Local(backlog.clone()));
    let (running, _) =
        super::node::start(&trace.capture, |capture, _| capture.subscribe(subscriber)).await?;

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
            () = super::stdout_closed() => {}
            _ = left => {}
        }
        Ok(())
    };
    running.during(work).await?;
    super::unless_interrupted(async { printer.context("nothing was printed")?.await? }).await
}
