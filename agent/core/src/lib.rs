//! The core of whydns: packets, facts and time go in, and records and observations come out.
//!
//! The [`Engine`](engine::Engine) is given sightings of packets and is told when time has passed. It
//! hands what it observes to a [`Sink`](engine::Sink). The crate `whydns-diagnose` says what that means.
//!
//! ```text
//! sightings ──▶ wire ──▶ correlate ──▶ observe ──▶ counts, history
//! ```
//!
//! The crate does no I/O, reads no clock and starts no thread. Live capture, the replay of a file
//! and a test on a virtual clock therefore run exactly the same code.

pub mod correlate;
pub mod counts;
pub mod engine;
pub mod facts;
pub mod health;
pub mod history;
pub mod observe;
pub mod phrases;
pub mod probe;
pub mod record;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod time;
pub mod versions;
pub mod wire;
