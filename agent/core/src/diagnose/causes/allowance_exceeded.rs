//! Queries were lost while the EC2 instance was over one of its network allowances.

use serde::{Deserialize, Serialize};

use super::{
    Cause,
    lost_in_network::{NetworkLoss, TopTalkers},
};
use crate::{
    diagnose::{
        degree::Gravity,
        evidence::{Confidence, Evidence, Impact, Subject, Words},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Judged, Outcome},
    },
    facts::{Counter, Facts},
};

/// The counter of an allowance that applies to this query and that rose when it was sent.
pub(super) fn exceeded_counter(judged: &Judged<'_>, facts: &Facts) -> Option<Counter> {
    let counters: &[Counter] = if facts.is_cloud_resolver(judged.destination().ip) {
        &[Counter::LinkLocalAllowance]
    } else {
        &[
            Counter::ConntrackAllowance,
            Counter::PacketAllowance,
            Counter::OutboundAllowance,
            Counter::InboundAllowance,
        ]
    };
    let sent = judged.journey.sent;
    counters.iter().copied().find(|&counter| facts.rose(counter, sent, sent))
}

#[derive(Default)]
pub struct AllowanceRule;

impl Rule for AllowanceRule {
    type Reason = ();
    type Detail = Counter;

    /// It matters as much as the losses that it explains.
    fn gravity((): (), _: &Counter) -> Gravity {
        Gravity::Silence
    }

    fn observe_failure(&mut self, judged: &Judged<'_>, scene: &Scene<'_>) -> Option<Clue<Self>> {
        if judged.outcome != Outcome::LostInNetwork(NetworkLoss::NoReply) {
            return None;
        }
        let counter = exceeded_counter(judged, scene.facts)?;
        Some(Clue { reason: (), server: None, detail: counter, amount: 0 })
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        brief.silence_has_settled()
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        Cause::from(AllowanceExceeded { counter: *brief.detail, talkers: TopTalkers::of(brief) })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct AllowanceExceeded {
    counter: Counter,
    talkers: TopTalkers,
}

impl Evidence for AllowanceExceeded {
    /// Other traffic shares each allowance, so a rising counter does not prove that DNS was hit.
    fn confidence(&self) -> Confidence {
        Confidence::Suspected
    }

    fn subject(_: &FindingRecord) -> Subject {
        Subject::default()
    }

    fn variant(&self) -> &'static str {
        self.counter.into()
    }

    fn words(&self, impact: &Impact) -> Words {
        let Self { counter, talkers } = self;
        let seen = format!(
            "{} {} lost while {counter} rose on {}, so EC2 likely dropped them. {talkers}",
            impact.queries(),
            impact.were(),
            impact.node()
        );
        let next_step = match counter {
            Counter::LinkLocalAllowance => {
                "Send the VPC resolver under 1,024 packets a second from each interface: cache on \
                 the node, and spread the DNS pods over more nodes"
            }
            Counter::ConntrackAllowance => {
                "The instance tracks too many connections: use a larger one, or shorten the \
                 interface's connection tracking timeouts"
            }
            Counter::InboundAllowance | Counter::OutboundAllowance => {
                "The instance is at its bandwidth limit, or has used up its burst credits: find \
                 the bulk transfer and limit it, or use a larger instance"
            }
            _ => {
                "The instance is at its packet rate limit: use a larger one, or move traffic off it"
            }
        };
        Words::new(seen, next_step)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const WITH_LOSS: &[&str] = &["+allowance_exceeded", "+lost_in_network/no_reply <"];

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "the link-local allowance explains loss to the VPC resolver",
            steps: &[
                Given(kubernetes),
                Given(|facts, now| rising(facts, now, Counter::LinkLocalAllowance)),
                Ask(Queries { pod: RESOLVER_POD, fate: Lost, count: 9, ..direct(VPC_RESOLVER) }),
            ],
            verdicts: &[("lost_in_network/no_reply", 9)],
            findings: WITH_LOSS,
        },
        Scenario {
            name: "the conntrack allowance explains lost flows, so no security group is blamed",
            steps: &[
                Given(|facts, now| rising(facts, now, Counter::ConntrackAllowance)),
                Ask(Queries { fate: Lost, count: 5, ..ONE }),
            ],
            verdicts: &[("lost_in_network/no_reply", 5)],
            findings: WITH_LOSS,
        },
        Scenario {
            name: "the packet allowance explains partial loss",
            steps: &[
                Given(|facts, now| rising(facts, now, Counter::PacketAllowance)),
                Ask(Queries { pod: 2, count: 3, ..ONE }),
                Ask(Queries { fate: Lost, ..ONE }),
                Wait(2000),
            ],
            verdicts: &[("lost_in_network/no_reply", 1), ("ok", 3)],
            findings: &["~allowance_exceeded", "~lost_in_network/no_reply <"],
        },
        Scenario {
            name: "so does a bandwidth allowance",
            steps: &[
                Given(|facts, now| rising(facts, now, Counter::InboundAllowance)),
                Ask(Queries { pod: 2, count: 3, ..ONE }),
                Ask(Queries { fate: Lost, ..ONE }),
                Wait(2000),
            ],
            verdicts: &[("lost_in_network/no_reply", 1), ("ok", 3)],
            findings: &["~allowance_exceeded", "~lost_in_network/no_reply <"],
        },
        Scenario {
            name: "a rising counter is no finding while every query is answered",
            steps: &[
                Given(|facts, now| rising(facts, now, Counter::PacketAllowance)),
                Ask(Queries { count: 5, ..ONE }),
            ],
            verdicts: &[("ok", 5)],
            findings: &[],
        },
    ];
}
