//! Scenarios for the verdicts that blame nothing: `ok`, and `unanswered` with each of its reasons.

use whydns_core::testing::{rig::ms, scenario::prelude::*};

use super::check;

const LOST: Step = Ask(Queries { fate: Lost, count: 3, ..ONE });

pub const SCENARIOS: &[Scenario] = &[
    Scenario {
        name: "healthy queries raise nothing",
        steps: &[Given(kubernetes), Ask(Queries { count: 50, with_twin: true, ..ONE })],
        verdicts: &[("ok", 100)],
        findings: &[],
    },
    Scenario {
        name: "silence proves nothing if events were lost meanwhile",
        steps: &[LOST, Wait(1000), Given(|facts, now| facts.losses.add(now, now + ms(10)))],
        verdicts: &[("unanswered/capture_loss", 3)],
        findings: &[],
    },
    Scenario {
        name: "a reply is not called delivered if its drop could have been missed",
        steps: &[Given(|facts, now| facts.losses.add(now, now + ms(10))), Ask(ONE)],
        verdicts: &[("unanswered/capture_loss", 1)],
        findings: &[],
    },
    Scenario {
        name: "silence proves nothing if the pod exits before the timeout",
        steps: &[LOST, Given(|facts, now| facts.pods.entry(POD).or_default().gone = Some(now))],
        verdicts: &[("unanswered/stopped", 3)],
        findings: &[],
    },
    Scenario {
        name: "the node is not blamed for dropping the reply to a pod that has exited",
        steps: &[
            Ask(Queries { fate: ReplyDropped(NETFILTER), ..ONE }),
            Given(|facts, now| facts.pods.entry(POD).or_default().gone = Some(now)),
        ],
        verdicts: &[("unanswered/stopped", 1)],
        findings: &[],
    },
    Scenario {
        name: "silence proves nothing if capture ends before the timeout",
        steps: &[LOST, Wait(1000), Stop],
        verdicts: &[("unanswered/stopped", 3)],
        findings: &[],
    },
];

#[test]
fn what_was_not_seen_is_blamed_on_nothing() {
    assert_eq!(check(SCENARIOS), "");
}
