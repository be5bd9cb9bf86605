//! Turns journeys into observations: what a node has seen, as plain values and with no sentence.
//!
//! ```text
//! journey ──▶ verdict ──▶ lookups ──▶ rules ──▶ cases ──▶ observation
//! ```
//!
//! [`judge`] gives one journey its verdict. The [`Tracker`] shows verdicts and lookups to each of the
//! [`rules`], collects their matches into cases, and publishes a case as an [`Observation`] while it
//! holds. What an observation means is decided in `whydns-diagnose`.

mod cases;
mod impact;
mod links;
pub mod lookups;
mod memory;
mod observation;
pub mod rules;
mod tracker;
mod verdict;

use std::time::Duration;

pub use cases::{Detour, Excuse, MAX_NAMES, Property, QUICK, Shared, Split};
pub use impact::{Impact, LinkHints, MAX_AFFECTED, RemoteImpact, or_default};
pub use links::{Outline, causes_of, is_sibling};
pub use memory::{LastAnswer, MAX_REMEMBERED, NameDigest};
pub use observation::{Change, FindingState, Observation, Update};
pub use tracker::Tracker;
pub use verdict::{
    ClientId, DropSource, ErrorCode, Judged, Leg, Misdirection, NetworkLoss, NoVerdict, Outcome,
    ReplyFlaw, Unavailability, Verdict, is_private, judge, misdirection, wrongly_given,
};

/// How long a case, a path or a name is kept when no traffic shows whether it has recovered.
pub const IDLE: Duration = Duration::from_secs(300);
