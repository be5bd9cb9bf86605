//! Says why queries fail, in two steps.
//!
//! [`judge`] gives one journey its verdict. [`Findings`] gathers verdicts over time into cases,
//! and publishes a case as a [`Finding`] while its evidence holds.
//!
//! Both steps only drive what the files in [`causes`] say. `docs/contributing.md` shows how to add
//! one of those.

mod answers;
mod case;
mod casebook;
pub mod causes;
pub mod contrast;
mod degree;
mod detour;
mod domains;
mod evidence;
mod excuse;
mod filed;
mod finding;
mod findings;
mod links;
pub mod lookups;
mod paths;
mod published;
mod reported;
mod rule;
mod tally;
mod traffic;
mod triage;
mod verdict;

pub use case::{Asker, MAX_NAMES};
pub use causes::{
    Cause, Kind,
    blind_spot::{BlindCode, BlindSpot},
};
pub use evidence::{BlockScope, Confidence, Impact, MAX_AFFECTED, RemoteImpact, Severity, Words};
pub use excuse::Excuse;
pub use finding::{Change, Finding, FindingState, Update};
pub use findings::Findings;
pub use links::{Outline, Ties, causes_of};
pub use lookups::{Lookup, LookupEnd, LookupOutcome};
pub use published::{FindingRecord, microseconds};
pub use reported::ReportedFinding;
pub use verdict::{Judged, Leg, NoVerdict, Outcome, Verdict, judge};
