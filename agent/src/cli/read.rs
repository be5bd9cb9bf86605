//! `whydns trace --read`.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::trace::Trace;
use crate::{
    correlate::{Point, Sighting},
    diagnose::{BlindCode, BlindSpot},
    engine::Engine,
    facts::Facts,
    replay::read_packets,
    report::{
        hub::Hub,
        metrics::LossStage,
        subscriber::{Destination, Subscriber},
    },
    time::Time,
};

const CHUNK: usize = 128 << 10;
/// How long a pipe may be silent before the records that are due are printed.
const PAUSE: Duration = Duration::from_millis(50);
/// A file that is read sooner than this needs no progress.
const PROGRESS_AFTER: Duration = Duration::from_millis(500);

pub async fn trace(trace: Trace, path: PathBuf) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    let (interrupted, time_is_up, stopping) =
        (super::interruption()?, trace.time_is_up(), stop.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = interrupted => {}
            () = time_is_up => {}
        }
        stopping.store(true, Ordering::Relaxed);
    });
    tokio::task::spawn_blocking(move || replay(&trace, &path, &stop)).await?
}

fn replay(trace: &Trace, path: &Path, stop: &AtomicBool) -> Result<()> {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let cannot_read = || format!("cannot read {name}");
    let (source, size): (Box<dyn Read + Send>, _) = if path == "-" {
        (Box::new(io::stdin()), 0)
    } else {
        let file = File::open(path).with_context(cannot_read)?;
        let same_file = |pcap: &PathBuf| {
            pcap.canonicalize().is_ok_and(|pcap| path.canonicalize().is_ok_and(|path| path == pcap))
        };
        ensure!(
            !trace.pcap.as_ref().is_some_and(same_file),
            "--pcap would overwrite the file that is being read"
        );
        let size = file.metadata()?.len();
        (Box::new(file), size)
    };

    let replay = std::cell::RefCell::new(Replay::new(trace));
    let mut progress = Progress::new(size);
    let input = Chunks::new(source, |read| {
        progress.show(read);
        !stop.load(Ordering::Relaxed) && replay.borrow_mut().pause(read.is_none())
    });
    let mut opened = Ok(());
    let read = read_packets(input, |time, packet| {
        opened = replay.borrow_mut().packet(time, packet);
        opened.is_ok()
    });
    progress.clear();
    opened?;
    let mut replay = replay.into_inner();
    // Stopping ends the input wherever it is, which is no damage.
    let read = if stop.load(Ordering::Relaxed) || (replay.begun && !replay.hub.has_readers()) {
        Ok(())
    } else {
        read
    };
    if replay.begun || read.is_ok() {
        replay.finish()?;
    }
    read.with_context(cannot_read)
}

struct Replay<'a> {
    trace: &'a Trace,
    engine: Engine,
    hub: Hub,
    begun: bool,
    /// The latest packet's time, and how far the engine has been advanced.
    now: Time,
    advanced: Time,
}

impl<'a> Replay<'a> {
    fn new(trace: &'a Trace) -> Self {
        let engine = Engine::new(Facts { settings: trace.capture.settings(), ..Facts::default() });
        Self { trace, engine, hub: Hub::default(), begun: false, now: Time(0), advanced: Time(0) }
    }

    /// Nothing is printed or created until the input has proved to be a capture.
    fn begin(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.begun, true) {
            let spot = BlindSpot::new(
                BlindCode::CaptureFile,
                "a file shows no drops, so an unanswered query has no cause",
            );
            self.engine.set_blind_spots(vec![spot], self.now, &mut self.hub);
            let destination = Destination::Direct(Box::new(self.trace.output()?));
            let subscriber =
                Subscriber::new(self.trace.filter()?, self.trace.pcap.is_some(), destination);
            self.hub.subscribe(subscriber, Vec::new(), &mut self.engine);
        }
        Ok(())
    }

    fn packet(&mut self, time: Time, packet: &[u8]) -> Result<()> {
        self.begin()?;
        if time + self.engine.facts.settings.timeout < self.now {
            // Time has gone back, as it does in files that were joined: start afresh.
            self.engine.stop(self.now, &mut self.hub);
            self.engine.rewind();
            self.advanced = Time(0);
        }
        self.now = time;
        if time >= self.advanced + Duration::from_millis(1) {
            self.advance(time);
        }
        self.engine.observe(&Sighting { time, point: Point::File, skb: 0, packet });
        Ok(())
    }

    fn advance(&mut self, time: Time) {
        self.advanced = time;
        self.engine.advance(time, &mut self.hub);
        if let shed @ 1.. = self.engine.take_shed() {
            self.hub.events_lost(LossStage::Table, shed);
        }
    }

    /// Prints what is ready, and returns whether anyone is still reading.
    fn pause(&mut self, input_is_silent: bool) -> bool {
        if input_is_silent {
            self.engine.release_answered(&mut self.hub);
        }
        self.hub.flush(self.now);
        !self.begun || self.hub.has_readers()
    }

    fn finish(&mut self) -> Result<()> {
        self.begin()?;
        self.advance(self.now);
        self.engine.stop(self.now, &mut self.hub);
        self.hub.finish()
    }
}

/// Reads on another thread, so that a silent pipe holds up neither output nor a signal.
struct Chunks<F> {
    chunks: mpsc::Receiver<io::Result<Vec<u8>>>,
    current: io::Cursor<Vec<u8>>,
    /// Called with each chunk's size, or with `None` during silence. False ends the input.
    between: F,
}

impl<F> Chunks<F> {
    fn new(mut source: Box<dyn Read + Send>, between: F) -> Self {
        let (sender, chunks) = mpsc::sync_channel(4);
        std::thread::spawn(move || {
            loop {
                let mut chunk = vec![0; CHUNK];
                let read = source.read(&mut chunk).inspect(|&len| chunk.truncate(len));
                if matches!(read, Ok(0)) || sender.send(read.map(|_| chunk)).is_err() {
                    break;
                }
            }
        });
        Self { chunks, current: io::Cursor::default(), between }
    }
}

impl<F: FnMut(Option<usize>) -> bool> Read for Chunks<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let len @ 1.. = self.current.read(buffer)? {
                return Ok(len);
            }
            let size = match self.chunks.recv_timeout(PAUSE) {
                Ok(chunk) => {
                    self.current = io::Cursor::new(chunk?);
                    Some(self.current.get_ref().len())
                }
                Err(mpsc::RecvTimeoutError::Timeout) => None,
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(0),
            };
            if !(self.between)(size) {
                return Ok(0);
            }
        }
    }
}

/// A line on standard error that says how much has been read.
struct Progress {
    size: u64,
    read: u64,
    next: Instant,
    shown: bool,
}

impl Progress {
    fn new(size: u64) -> Self {
        Self { size, read: 0, next: Instant::now() + PROGRESS_AFTER, shown: false }
    }

    fn show(&mut self, more: Option<usize>) {
        self.read += more.unwrap_or(0) as u64;
        if more.is_none() || Instant::now() < self.next {
            return;
        }
        let share = (self.read * 100)
            .checked_div(self.size)
            .map(|share| format!(" ({share}%)"))
            .unwrap_or_default();
        let line = format!("read {} MiB{share}", self.read >> 20);
        if io::stderr().is_terminal() {
            // The cursor goes back to the start, so that a record simply overwrites the line.
            eprint!("{line}\r");
            (self.shown, self.next) = (true, Instant::now() + Duration::from_millis(200));
        } else if self.size > 0 {
            tracing::info!("{line}");
            self.next = Instant::now() + Duration::from_secs(5);
        }
    }

    fn clear(&self) {
        if self.shown {
            eprint!("\x1b[K");
        }
    }
}
