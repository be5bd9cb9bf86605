//! Describes the signals that have nothing to describe: those without data, and wrong settings.

use whydns_core::{
    observe::{
        Impact,
        rules::{Opaque, OpaqueProvider, misconfiguration::Misconfiguration},
    },
    phrases::quoted,
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for Opaque {
    fn describe(&self, impact: &Impact) -> Words {
        match &self.provider {
            OpaqueProvider::NewerAgent => Words::new(
                format!("A newer agent on {} reports this for {}", impact.node(), impact.queries()),
                format!(
                    "Upgrade this command to read the rest, or run `whydns trace --node {}`",
                    quoted(impact.node())
                ),
            ),
            OpaqueProvider::Prometheus => Words::new(
                format!(
                    "Prometheus has this fault for {}, which has left the cluster. It keeps neither whom it hit nor the evidence",
                    impact.node()
                ),
                format!("See {} in docs/findings.md", self.kind),
            ),
            OpaqueProvider::StoredText { message, next_step } => Words::new(message, next_step),
        }
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        None
    }

    fn is_cause(&self) -> bool {
        false
    }
}

/// The cause that has detected the setting confirms it too, and has all the words.
impl Describe for Misconfiguration {
    fn describe(&self, _: &Impact) -> Words {
        Words::default()
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        None
    }
}
