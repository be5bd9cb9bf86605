//! `whydns trace` on the node itself.

use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::{runtime::Handle, sync::oneshot};

use super::trace::TraceCommand;
use crate::{
    api::{
        backlog::Backlog,
        filter::{Filter, Selection},
        subscriber::{Destination, RecordWriter, Subscriber},
    },
    daemon::{capture::Running, options::CaptureOptions},
};

/// How many bytes of records may wait for the reader. That is about 30,000 records.
const BACKLOG: usize = 16 << 20;

/// Starts capture with one reader, whose records come through the backlog.
pub async fn start(
    options: &CaptureOptions,
    selection: Selection,
    packets: bool,
) -> Result<(Running, Arc<Backlog>)> {
    let backlog = Arc::new(Backlog::new(BACKLOG, 0));
    let filter = Filter::new(selection).map_err(anyhow::Error::msg)?;
    let subscriber = Subscriber::new(filter, packets, Destination::Local(backlog.clone()));
    let (running, _) =
        super::node::start(options, |capture, _| capture.subscribe(subscriber)).await?;
    Ok((running, backlog))
}

pub async fn trace(trace: &TraceCommand) -> Result<()> {
    let interrupted = super::interruption()?;
    let (running, backlog) =
        start(&trace.capture, trace.selection.clone(), trace.pcap.is_some()).await?;

    // The printer has a thread of its own, because a write to a stalled reader blocks. It drops
    // this sender when it has to give up.
    let (reader_left, left) = oneshot::channel::<()>();
    let mut printer = None;
    let work = async {
        let mut output = trace.output()?;
        let pcapng = output.pcapng();
        let runtime = Handle::current();
        let printing = tokio::task::spawn_blocking(move || {
            let mut offset = 0;
            while !output.has_failed()
                && let Some(lines) = runtime.block_on(backlog.read(offset))
            {
                offset += lines.len() as u64;
                output.write_lines(&lines);
                output.flush();
            }
            drop(reader_left);
            output.close()
        });
        printer = Some((printing, pcapng));
        tokio::select! {
            () = interrupted.clone() => {}
            () = trace.time_is_up() => {}
            () = super::stdout_closed() => {}
            _ = left => {}
        }
        Ok(())
    };
    running.during(work).await?;
    let (printing, pcapng) = printer.context("nothing was printed")?;
    super::unless_stalled(interrupted, async { printing.await? }).await?;
    pcapng.finish()
}
