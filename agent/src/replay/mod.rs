//! Feeds a capture file to the engine, on the file's own clock.

#![forbid(unsafe_code)]

pub mod file;
pub mod input;

use std::time::Duration;

use anyhow::Result;
use whydns_core::{
    correlate::{Point, Sighting},
    diagnose::{BlindCode, BlindSpot},
    engine::Engine,
    facts::{Facts, Settings},
    time::Time,
};

use crate::protocol::subscriber::Subscriber;

/// The engine's time moves on in steps of at least this, and not for every packet.
const STEP: Duration = Duration::from_millis(1);

/// An engine that is given a file's packets, with the one trace that reads it.
pub struct Replay {
    engine: Engine,
    subscriber: Subscriber,
    /// The latest packet's time.
    now: Time,
    /// How far the engine has been advanced.
    advanced: Time,
}

impl Replay {
    /// Begins the trace, which writes its first record.
    pub fn new(settings: Settings, mut subscriber: Subscriber) -> Self {
        let mut engine = Engine::new(Facts { settings, ..Facts::default() });
        let message = "a file shows no drops, so an unanswered query has no cause";
        let spots = vec![BlindSpot::new(BlindCode::CaptureFile, message)];
        // The trace's first record lists the blind spot, so it is not published as a finding too.
        engine.findings.set_blind_spots(spots, Time(0), &engine.facts, |_, _| {});
        subscriber.begin(Vec::new(), &engine);
        engine.set_detail(subscriber.detail());
        Self { engine, subscriber, now: Time(0), advanced: Time(0) }
    }

    pub fn packet(&mut self, time: Time, packet: &[u8]) {
        // Time goes back in files that were joined together. Each part is then read afresh.
        if time + self.engine.facts.settings.timeout < self.now {
            self.engine.stop(self.now, &mut self.subscriber);
            self.engine.rewind();
            self.advanced = Time(0);
        }
        self.now = time;
        if time >= self.advanced + STEP {
            self.advance();
        }
        self.engine.observe(&Sighting { time, point: Point::File, skb: 0, packet });
    }

    fn advance(&mut self) {
        self.advanced = self.now;
        self.engine.advance(self.now, &mut self.subscriber);
        self.subscriber.events_lost(self.engine.take_shed());
    }

    /// Writes out what is ready. If the input has fallen silent, that includes answered queries
    /// which would otherwise wait for the next packet to move time on.
    pub fn flush(&mut self, input_is_silent: bool) {
        if input_is_silent {
            self.engine.release_answered(&mut self.subscriber);
        }
        self.subscriber.flush(self.now);
    }

    /// Whether anyone is still reading the trace.
    pub fn has_reader(&self) -> bool {
        !self.subscriber.is_gone()
    }

    /// Gives every open query its record, and ends the trace.
    pub fn finish(mut self) -> Result<()> {
        self.advance();
        self.engine.stop(self.now, &mut self.subscriber);
        self.subscriber.finish()
    }
}
