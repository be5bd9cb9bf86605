//! A journey and the known facts give a verdict; verdicts over time give findings.
//!
//! [`judge`] is the first step and [`Findings`] the second. Neither reads a clock or does I/O.

#![forbid(unsafe_code)]

mod advice;
mod answering;
mod case;
mod finding;
mod findings;
mod nameserver;
mod paths;
mod search;
mod verdict;
mod words;

pub use advice::misconfigured;
pub use case::Asker;
pub use finding::{
    BackendRef, BlindCode, BlindSpot, Client, Confidence, Finding, Kind, Scope, State, microseconds,
};
pub use findings::{Change, Findings, Update};
pub use nameserver::{misdirection, wrongly_given};
pub use verdict::{Judged, Leg, Reason, Verdict, judge};
pub use words::{count, listed, quoted};
