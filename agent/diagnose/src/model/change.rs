//! A change in words, as findings and the report tell it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use whydns_core::{history::ChangeKind, versions::Word};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ClusterChange {
    /// When it was noticed, and the earliest that it can have happened.
    pub time: Timestamp,
    pub earliest: Timestamp,
    pub kind: Word<ChangeKind>,
    pub what: String,
    /// The nodes whose agents saw it.
    pub nodes: Vec<String>,
    /// Each line begins with `-` if it was removed, `+` if it was added, or a space if it only shows where.
    pub diff: Vec<String>,
    /// When a later change undid exactly this one.
    pub reverted: Option<Timestamp>,
    /// Whether the finding that lists it began with it, and ended when it was reverted.
    pub is_cause: bool,
}
