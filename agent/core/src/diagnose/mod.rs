//! Says why queries fail, in two steps.
//!
//! [`judge`] gives one journey its verdict. [`Findings`] gathers verdicts over time into cases,
//! and publishes a case as a [`Finding`] while its evidence holds.
//!
//! Both steps only drive what the files in [`causes`] say. `docs/contributing.md` shows how to add
//! one of those.

mod answering;
mod case;
mod casebook;
pub mod causes;
mod evidence;
mod finding;
mod findings;
mod paths;
mod published;
mod rule;
mod verdict;

pub use case::Asker;
pub use causes::{
    Cause, Kind,
    blind_spot::{BlindCode, BlindSpot},
};
pub use evidence::{BlockScope, Confidence, Impact, MAX_AFFECTED, Severity, Words};
pub use finding::{Change, Finding, FindingState, Update};
pub use findings::Findings;
pub use published::{FindingRecord, ReportedFinding, microseconds};
pub use verdict::{Judged, Leg, NoVerdict, Outcome, Verdict, judge};
