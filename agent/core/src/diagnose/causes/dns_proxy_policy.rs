//! A DNS proxy's policy denies the clients some names. Their answers for other names confirm that.

use crate::{
    diagnose::weight::{Symptom, Weight},
    observe::Excuse,
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    (symptom.impact.hints.excuse? == Excuse::Policy).then(|| {
        Weight::confirmed_alone(
            "These clients are allowed other names",
            format!(
                "Nothing, if these names are meant to be denied. Otherwise: {}",
                symptom.usual_step
            ),
        )
    })
}
