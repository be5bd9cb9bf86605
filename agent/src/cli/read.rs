//! `whydns trace --read`.

use std::{
    cell::RefCell,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use whydns_core::{
    correlate::{Point, Sighting},
    diagnose::{BlindCode, BlindSpot},
    engine::Engine,
    facts::Facts,
    time::Time,
};

use super::trace::TraceCommand;
use crate::{
    daemon::{hub::Hub, metrics::LossStage},
    protocol::subscriber::{Destination, Subscriber},
    replay::{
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
        () = interrupted => {}
        () = time_is_up => {}
    }
    stopping.store(true, Ordering::Relaxed);
    super::unless_interrupted(async { replaying.await? }).await
}

fn replay(trace: &TraceCommand, path: &Path, stop: &AtomicBool) -> Result<()> {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let cannot_read = || format!("cannot read {name}");
    let mut source = None;
    let mut size = 0;
    if path != "-" {
        let same_file = |pcap: &PathBuf| {
            pcap.canonicalize().is_ok_and(|pcap| path.canonicalize().is_ok_and(|path| path == pcap))
        };
        ensure!(
            !trace.pcap.as_ref().is_some_and(same_file),
            "--pcap would overwrite the file that is being read"
        );
        source = Some(path.to_owned());
        size = path.metadata().with_context(cannot_read)?.len();
    }

    let replay = RefCell::new(Replay::new(trace));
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
    trace: &'a TraceCommand,
    engine: Engine,
    hub: Hub,
    begun: bool,
    /// The latest packet's time, and how far the engine has been advanced.
    now: Time,
    advanced: Time,
}

impl<'a> Replay<'a> {
    fn new(trace: &'a TraceCommand) -> Self {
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
