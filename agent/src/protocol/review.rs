//! The answers of `names` and `report`, which look back over a longer time.

use std::{ops::Range, time::Duration};

use jiff::Timestamp;
use serde::Serialize;
use whydns_core::history::{AskedName, AskingWorkload, TimeSlice, WorkloadCounts};

use super::answers::{FleetFinding, MatrixCell, SilentNode};

/// The answer of `names`, which `-o json` prints as it is.
#[derive(Serialize)]
pub struct NamesSummary {
    pub nodes_total: usize,
    pub nodes_reporting: usize,
    pub silent_nodes: Vec<SilentNode>,
    /// The longest time that any node's counts cover.
    pub seconds: u64,
    pub total: WorkloadCounts,
    /// Both lists have those with the most queries first.
    pub names: Vec<AskedName>,
    /// The most by which any name's queries are too few.
    pub error: u64,
    pub workloads: Vec<AskingWorkload>,
}

/// All that the page of `report` shows.
pub struct PostMortem {
    /// What it was made from, in words.
    pub source: String,
    pub span: Range<Timestamp>,
    /// The length of the timeline's slices.
    pub step: Duration,
    pub timeline: Vec<TimeSlice>,
    /// Each cause is followed by its symptoms.
    pub findings: Vec<FleetFinding>,
    pub paths: Vec<MatrixCell>,
    /// They are in order. A capture file has `None`.
    pub changes: Option<Vec<ClusterChange>>,
    /// What could not be seen, in words. If there is any, the lack of a fault proves nothing.
    pub caveats: Vec<String>,
    /// What could not be read about the changes, in words.
    pub unchecked: Vec<String>,
}

/// Something that Kubernetes records as having changed.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct ClusterChange {
    pub time: Timestamp,
    pub what: String,
}

/// The steps that a timeline can have, in seconds, and how many of them fit on a page.
const STEPS: [u64; 10] = [1, 5, 15, 60, 300, 600, 1800, 3600, 21_600, 86_400];
pub const MAX_SLICES: u64 = 240;

/// The shortest step of at least `finest` with which `span` fits on a page.
pub fn step_for(span: Duration, finest: Duration) -> Duration {
    let needed = span.as_secs().div_ceil(MAX_SLICES).max(finest.as_secs());
    let fitting = STEPS.into_iter().find(|step| *step >= needed);
    Duration::from_secs(fitting.unwrap_or(needed.next_multiple_of(86_400)))
}
