//! `whydns trace --read`.

use std::{
    cell::RefCell,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result, ensure};

use super::trace::TraceCommand;
use crate::{
    protocol::subscriber::{Destination, Subscriber},
    replay::{
        Replay,
        file::read_packets,
        input::{Chunks, Progress},
    },
};

pub async fn trace(trace: TraceCommand, path: PathBuf) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    let interrupted = super::interruption()?;
    let time_is_up = trace.time_is_up();
    let stopping = stop.clone();
    let mut replaying = tokio::task::spawn_blocking(move || replay(&trace, &path, &stop));
    tokio::select! {
        replayed = &mut replaying => return replayed?,
        () = interrupted.clone() => {}
        () = time_is_up => {}
    }
    stopping.store(true, Ordering::Relaxed);
    super::unless_stalled(interrupted, async { replaying.await? }).await
}

/// Replays the file at `path` until it ends, the reader leaves or `stop` is set.
fn replay(trace: &TraceCommand, path: &Path, stop: &AtomicBool) -> Result<()> {
    let file = (path != "-").then(|| path.to_owned());
    let name = file.as_ref().map_or("standard input".into(), |file| file.display().to_string());
    let cannot_read = || format!("cannot read {name}");
    let mut size = 0;
    if let Some(file) = &file {
        let is_same_file = |pcap: &PathBuf| {
            pcap.canonicalize().is_ok_and(|pcap| file.canonicalize().is_ok_and(|file| file == pcap))
        };
        ensure!(
            !trace.pcap.as_ref().is_some_and(is_same_file),
            "--pcap would overwrite the file that is being read"
        );
        size = file.metadata().with_context(cannot_read)?.len();
    }

    // The replay begins with the first packet, so that nothing is printed or created until the
    // input has proved to be a capture.
    let replay = RefCell::new(None::<Replay>);
    let mut progress = Progress::new(size);
    let input = Chunks::new(file, |read| {
        progress.show(read);
        !stop.load(Ordering::Relaxed)
            && replay.borrow_mut().as_mut().is_none_or(|replay| {
                replay.flush(read.is_none());
                replay.has_reader()
            })
    });
    let mut begun = Ok(());
    let read = read_packets(input, |time, packet| {
        let mut replay = replay.borrow_mut();
        if replay.is_none() {
            begun = begin(trace).map(|new| *replay = Some(new));
        }
        replay.as_mut().map(|replay| replay.packet(time, packet)).is_some()
    });
    progress.clear();
    begun?;

    // Stopping cuts the input off wherever it is, which does not mean that the file is damaged.
    let replay = replay.into_inner();
    let reader_left = replay.as_ref().is_some_and(|replay| !replay.has_reader());
    let read = if stop.load(Ordering::Relaxed) || reader_left { Ok(()) } else { read };
    match replay {
        Some(replay) => replay.finish()?,
        // A capture without packets still gets its first and last records.
        None if read.is_ok() => begin(trace)?.finish()?,
        None => {}
    }
    read.with_context(cannot_read)
}

fn begin(trace: &TraceCommand) -> Result<Replay> {
    let destination = Destination::Direct(Box::new(trace.output()?));
    let subscriber = Subscriber::new(trace.filter()?, trace.pcap.is_some(), destination);
    Ok(Replay::new(trace.capture.settings(), subscriber))
}
