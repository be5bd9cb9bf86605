//! The queries met a DNS pod that was being removed. The agent confirms that from the Service's endpoints.

use whydns_core::observe::Excuse;

use crate::weight::{Symptom, Weight};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    (symptom.impact.hints.excuse? == Excuse::Departing).then(|| {
        Weight::confirmed_alone(
            "A DNS pod was being removed then",
            "Nothing, unless it goes on after the rollout. A longer `lameduck` in the Corefile gives the \
             nodes more time to stop using a pod",
        )
    })
}
