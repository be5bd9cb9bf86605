//! The core of whydns: packets, facts and time go in, and records and findings come out.
//!
//! Two types matter most. The [`Engine`](engine::Engine) is given sightings of packets and is told
//! when time has passed. It hands what it concludes to a [`Sink`](engine::Sink).
//!
//! ```text
//! sightings ──▶ wire ──▶ correlate ──▶ diagnose ──▶ record, history
//!                            ▲             ▲
//!                            └─── facts ───┘
//! ```
//!
//! The crate does no I/O, reads no clock and starts no thread. Live capture, the replay of a file
//! and a test on a virtual clock therefore run exactly the same code.

pub mod correlate;
pub mod diagnose;
pub mod engine;
pub mod facts;
pub mod health;
pub mod history;
pub mod phrases;
pub mod probe;
pub mod record;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod time;
pub mod versions;
pub mod wire;
