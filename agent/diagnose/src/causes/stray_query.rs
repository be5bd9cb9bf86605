//! The clients asked a server that they do not depend on. The agent confirms that for each query.

use whydns_core::observe::Excuse;

use crate::weight::{Symptom, Weight};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    (symptom.impact.hints.excuse? == Excuse::Stray).then(|| {
        Weight::confirmed_alone(
            "These clients do not depend on that server",
            format!(
                "Nothing, if they are meant to be kept from it. Otherwise: {}",
                symptom.usual_step
            ),
        )
    })
}
