//! An observation whose data is not at hand, so that only its kind and its impact are known.

use serde::{Deserialize, Serialize};

use super::{
    Kind,
    signal::{SignalData, Subject},
};
use crate::{observe::impact::Impact, versions::Word};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Opaque {
    pub kind: Word<Kind>,
    pub reason: Option<String>,
    pub provider: OpaqueProvider,
}

/// Where an observation without data came from.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OpaqueProvider {
    /// An agent sent a signal that this version cannot read.
    NewerAgent,
    /// Prometheus has the metrics of a node that has left the cluster.
    Prometheus,
    /// `history.db` of format 1 removed a signal together with its query names, and kept its text.
    StoredText { message: String, next_step: String },
}

impl SignalData for Opaque {
    fn reason(&self) -> Option<&str> {
        self.reason.as_deref()
    }

    fn subject(&self, impact: &Impact) -> Subject {
        match self.provider {
            OpaqueProvider::NewerAgent => Subject::backend(impact),
            OpaqueProvider::Prometheus => Subject::Cluster,
            OpaqueProvider::StoredText { .. } => Subject::workload(impact),
        }
    }
}
