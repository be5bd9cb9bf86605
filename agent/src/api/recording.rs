//! The lines of a recording, which holds everything that live capture gave the engine.
//!
//! A recording is JSON, one [`Input`] a line. It mirrors the core's types and is a debugging aid, so
//! only the version that wrote it reads it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use whydns_core::{
    correlate::{Point, SocketUse},
    facts::routing::RouteTaken,
    observe::rules::blind_spot::BlindSpot,
    time::Time,
};

/// The most bytes that are recorded, which is about 300,000 answered queries.
pub const MAX_BYTES: u64 = 256 << 20;

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// The first line, with the version of whydns that wrote it.
    WhydnsRecording(String),
    /// How the facts have changed, as a JSON Patch (RFC 6902). They begin as `null`.
    Facts(json_patch::Patch),
    /// A sighting, with its packet in hexadecimal.
    Packet {
        time: Time,
        point: Point,
        drop_reason: Option<String>,
        skb: u64,
        hex: String,
    },
    Socket(SocketUse),
    BlindSpots(Time, Vec<BlindSpot>),
    EventsLost(u64),
    ReviewSoon,
    Advance(Time),
    Stop(Time),
    /// What the routing tables answered while the engine was working on the line before.
    Route {
        from: Option<IpAddr>,
        to: IpAddr,
        taken: Option<RouteTaken>,
    },
}
