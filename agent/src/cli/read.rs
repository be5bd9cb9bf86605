//! Reads a capture file, for `trace --read` and `report --read`, or a recording for `trace --replay`.

use std::{
    cell::RefCell,
    fs::{self, Metadata},
    io::BufReader,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result, ensure};

use super::trace::TraceCommand;
use crate::{
    api::subscriber::{Destination, Subscriber},
    replay::{
        Replay,
        file::read_packets,
        input::{Chunks, Progress},
        recording,
    },
};

pub async fn trace(trace: TraceCommand, path: PathBuf) -> Result<()> {
    let file = CaptureFile {
        needs_pod_names: trace.selection.needs_kubernetes(),
        ..CaptureFile::new(&path)
    };
    ensure!(
        !trace.pcap.as_ref().is_some_and(|pcap| file.is(pcap)),
        "--pcap would overwrite the file that is being read"
    );
    let stop = Arc::new(AtomicBool::new(false));
    let interrupted = super::interruption()?;
    let time_is_up = trace.time_is_up();
    let stopping = stop.clone();
    let begin = move || {
        let destination = Destination::Direct(Box::new(trace.output()?));
        let subscriber = Subscriber::new(trace.filter()?, trace.pcap.is_some(), destination);
        Ok(Replay::new(trace.capture.settings(), subscriber))
    };
    let mut replaying = tokio::task::spawn_blocking(move || replay(&file, &stop, begin));
    tokio::select! {
        replayed = &mut replaying => return replayed?,
        () = interrupted.clone() => {}
        () = time_is_up => {}
    }
    stopping.store(true, Ordering::Relaxed);
    super::unless_stalled(interrupted, async { replaying.await? }).await
}

pub fn recording(trace: &TraceCommand, path: &Path) -> Result<()> {
    let cannot_replay = || format!("cannot replay {}", path.display());
    let file = BufReader::new(fs::File::open(path).with_context(cannot_replay)?);
    let begin = || {
        let destination = Destination::Direct(Box::new(trace.output()?));
        Ok(Subscriber::new(trace.filter()?, false, destination))
    };
    recording::replay(file, begin).with_context(cannot_replay)
}

pub struct CaptureFile {
    /// It is `None` for standard input.
    path: Option<PathBuf>,
    needs_pod_names: bool,
}

impl CaptureFile {
    pub fn new(path: &Path) -> Self {
        Self { path: (path != "-").then(|| path.to_owned()), needs_pod_names: false }
    }

    fn metadata(&self) -> std::io::Result<Metadata> {
        fs::metadata(self.path.as_deref().unwrap_or("/dev/stdin".as_ref()))
    }

    /// Whether `other` is the same file, under any name or as the source of standard input.
    pub fn is(&self, other: &Path) -> bool {
        let identity = |file: std::io::Result<Metadata>| {
            file.ok().filter(Metadata::is_file).map(|file| (file.dev(), file.ino()))
        };
        identity(self.metadata()).is_some_and(|own| Some(own) == identity(other.metadata()))
    }
}

/// Replays `file` until it ends, the reader leaves or `stop` is set. `begin` makes the replay.
pub fn replay(
    file: &CaptureFile,
    stop: &AtomicBool,
    begin: impl FnOnce() -> Result<Replay>,
) -> Result<()> {
    let name =
        file.path.as_ref().map_or("standard input".into(), |path| path.display().to_string());
    let cannot_read = || format!("cannot read {name}");
    let size =
        if file.path.is_some() { file.metadata().with_context(cannot_read)?.len() } else { 0 };
    let mut begin = Some(begin);

    // The replay begins with the first packet, so that nothing is printed or created until the
    // input has proved to be a capture.
    let replay = RefCell::new(None::<Replay>);
    let mut progress = Progress::new(size);
    let input = Chunks::new(file.path.clone(), |read| {
        progress.show(read);
        !stop.load(Ordering::Relaxed)
            && replay.borrow_mut().as_mut().is_none_or(|replay| {
                replay.flush(read.is_none());
                replay.has_reader()
            })
    });
    let mut begun = Ok(());
    let read = read_packets(input, |frame| {
        let mut replay = replay.borrow_mut();
        if let Some(begin) = begin.take() {
            begun = begin().map(|new| *replay = Some(new));
        }
        replay.as_mut().map(|replay| replay.frame(frame)).is_some()
    });
    progress.clear();
    begun?;

    // Stopping cuts the input off wherever it is, which does not mean that the file is damaged.
    let replay = replay.into_inner();
    let reader_left = replay.as_ref().is_some_and(|replay| !replay.has_reader());
    let read = if stop.load(Ordering::Relaxed) || reader_left { Ok(()) } else { read };
    // A capture without packets still gets its first and last records.
    let empty = match begin {
        Some(begin) if read.is_ok() => Some(begin()?),
        _ => None,
    };
    let Some(replay) = replay.or(empty) else { return read.with_context(cannot_read) };
    let instead = replay.contents.without_dns();
    let has_pod_names = replay.has_pod_names();
    replay.finish()?;
    if let Some(instead) = instead {
        tracing::warn!("{}: {instead}", whydns_core::wire::printable(&name));
    }
    read.with_context(cannot_read)?;
    ensure!(
        has_pod_names || !file.needs_pod_names,
        "{name} has no pod names, as only whydns's own files do: drop --namespace and --pod"
    );
    Ok(())
}
