//! A split is what the failures share that the successes do not, with both counts.

use serde::{Deserialize, Serialize};

use super::property::{Property, Shared};
use crate::versions::Word;

/// How many queries of some kind there were, and how many of them had the trouble.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Score {
    pub failed: u64,
    pub queries: u64,
}

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Split<S = Shared> {
    pub property: Word<Property>,
    /// What the failures share. A finding has it in words.
    pub shared: S,
    /// The queries that share it, and all the others that went the same way meanwhile.
    pub with: Score,
    pub without: Score,
    /// Whether the counts are scaled up from a sample, as they are on a busy node.
    pub is_estimate: bool,
    /// Whether the same clients were answered earlier, when they were on the split's other side.
    pub has_changed: bool,
}

impl Split {
    /// Whether it only tells some senders from others.
    pub fn is_by_source(&self) -> bool {
        match self.property.known() {
            Some(Property::SourceNat) => !self.has_changed,
            Some(Property::Uplink | Property::Workload | Property::Client) => true,
            _ => false,
        }
    }
}
