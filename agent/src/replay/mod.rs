//! Feeds a capture file, or a [`recording`], to the engine on the file's own clock.

#![forbid(unsafe_code)]

mod blocks;
pub mod contents;
pub mod digest;
pub mod file;
pub mod input;
pub mod recording;

use std::time::Duration;

use anyhow::Result;
use whydns_core::{
    correlate::{Point, Sighting},
    engine::Engine,
    facts::{Facts, PodIdentity, Settings},
    observe::rules::blind_spot::{BlindCode, BlindSpot},
    time::Time,
    wire::packet::Ip,
};

use self::{contents::Contents, file::FileFrame};
use crate::{api::subscriber::Subscriber, flags::qualified};

/// The engine's time moves on in steps of at least this, and not for every packet.
const STEP: Duration = Duration::from_millis(1);
/// The most addresses whose pods' names are kept.
const MAX_NAMED: usize = 16_384;

/// An engine that is given a file's packets, with the one trace that reads it.
pub struct Replay {
    engine: Engine,
    subscriber: Subscriber,
    pub contents: Contents,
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
        engine.tracker.set_blind_spots(spots, Time(0), &engine.facts, |_, _| {});
        subscriber.begin(Vec::new(), &engine);
        engine.set_detail(subscriber.detail());
        Self { engine, subscriber, contents: Contents::default(), now: Time(0), advanced: Time(0) }
    }

    pub fn frame(&mut self, FileFrame { time, packet, comment }: FileFrame<'_>) {
        self.contents.add(packet, &self.engine.facts.settings.ports);
        let Some(packet) = packet else { return };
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
        if let Some(comment) = comment {
            self.learn_name(packet, comment);
        }
        self.engine.observe(&Sighting { time, point: Point::File, skb: 0, packet });
    }

    /// Learns the client's name, if `comment` is one that `trace --pcap` wrote.
    fn learn_name(&mut self, packet: &[u8], comment: &str) -> Option<()> {
        let (pod, _) = comment.strip_prefix("pod=")?.split_once(" verdict=")?;
        let (namespace, name) = qualified(pod).ok()?;
        let (_, route) = Ip::parse(packet)?.route()?;
        let facts = &mut self.engine.facts;
        let client =
            if facts.settings.ports.contains(&route.to.port) { route.from } else { route.to };
        if facts.named_in_file.len() < MAX_NAMED || facts.named_in_file.contains_key(&client.ip) {
            let identity = PodIdentity {
                namespace: namespace.into(),
                name: name.into(),
                cluster_first: true,
                ..PodIdentity::default()
            };
            facts.named_in_file.insert(client.ip, identity);
        }
        Some(())
    }

    /// Whether any packet so far has had the name of its pod.
    pub fn has_pod_names(&self) -> bool {
        !self.engine.facts.named_in_file.is_empty()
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
