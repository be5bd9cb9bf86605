//! A backend does answer, but only after the timeout.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Cause;
use crate::{
    diagnose::{
        evidence::{Blamed, Evidence, Impact, Words},
        rule::{Brief, Clue, Rule},
        verdict::Judged,
    },
    facts::BackendRef,
};

/// The fewest late replies that make a finding.
const MIN_LATE_REPLIES: u64 = 2;

/// Keeps a case for each backend that answers late. A clue's amount is its latency in microseconds.
#[derive(Default)]
pub struct SlowResolverRule;

impl Rule for SlowResolverRule {
    type Reason = ();
    type Detail = ();

    fn observe_late(&mut self, judged: &Judged<'_>, latency: Duration) -> Option<Clue<Self>> {
        let amount = latency.as_micros() as u64;
        Some(Clue { amount, ..Clue::against(judged.destination(), ()) })
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        brief.case.queries >= MIN_LATE_REPLIES
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        Cause::from(SlowResolver {
            server: brief.blamed(),
            backend: brief.destination(),
            mean_latency: Duration::from_micros(brief.case.amount / brief.case.queries.max(1)),
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SlowResolver {
    server: Blamed,
    backend: BackendRef,
    mean_latency: Duration,
}

impl Evidence for SlowResolver {
    fn words(&self, impact: &Impact) -> Words {
        Words::new(
            format!(
                "{} answered {} only after the timeout, in {:.1} s on average",
                self.server,
                impact.queries(),
                self.mean_latency.as_secs_f64()
            ),
            format!(
                "The path works. Check that resolver's CPU throttling, and trace on {} to time \
                 its upstream",
                self.backend.host()
            ),
        )
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "two late replies show a slow resolver, until one comes in time",
            steps: &[
                Given(kubernetes),
                Ask(Queries { fate: Lost, count: 2, ..ONE }),
                Wait(6000),
                AnswerTheLost,
                Wait(1000),
                Ask(ONE),
            ],
            verdicts: &[("lost_in_network/no_reply", 2), ("ok", 1)],
            findings: &["+slow_resolver", "-slow_resolver"],
        },
        Scenario {
            name: "one late reply is no finding",
            steps: &[Ask(Queries { fate: Lost, ..ONE }), Wait(6000), AnswerTheLost],
            verdicts: &[("lost_in_network/no_reply", 1)],
            findings: &[],
        },
    ];
}
