//! A setting that is wrong whether or not a query has failed for it.
//!
//! This kind has no rule. A cause in `diagnose` detects it in the evidence, and gives its own code as
//! the reason.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::signal::{SignalData, Subject};
use crate::observe::impact::Impact;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Misconfiguration {
    pub code: Cow<'static, str>,
}

impl SignalData for Misconfiguration {
    fn reason(&self) -> Option<&str> {
        Some(&self.code)
    }

    fn subject(&self, _: &Impact) -> Subject {
        Subject::Cluster
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    pub const SCENARIOS: &[crate::testing::scenario::Scenario] = &[];
}
