//! Queries were lost while the EC2 instance was over one of its network allowances.
//!
//! It is only ever suspected. Instance metadata and time sync share the link-local allowance, and the counters
//! of packets and bandwidth include packets that were only queued.

use serde::{Deserialize, Serialize};

use super::{
    lost_in_network::TopTalkers,
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch},
    signal::{Confidence, SignalData, Subject},
};
use crate::{
    facts::{Counter, Facts},
    observe::{
        cases::Threshold,
        impact::Impact,
        verdict::{Judged, NetworkLoss, Outcome},
    },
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
    type Signal = AllowanceExceeded;

    /// It matters as much as the losses that it explains.
    fn threshold((): (), _: &Counter) -> Threshold {
        Threshold::Silence
    }

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, context: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Failure(judged) = event else { return None };
        if judged.outcome != Outcome::LostInNetwork(NetworkLoss::NoReply) {
            return None;
        }
        let counter = exceeded_counter(judged, context.facts)?;
        Some(RuleMatch::new((), None, counter))
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        Proof::full_if(view.silence_has_settled())
    }

    fn signal(view: &CaseView<'_, Self>) -> AllowanceExceeded {
        AllowanceExceeded { counter: *view.detail, talkers: TopTalkers::of(view) }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct AllowanceExceeded {
    pub counter: Counter,
    pub talkers: TopTalkers,
}

impl SignalData for AllowanceExceeded {
    /// Other traffic shares each allowance, so a rising counter does not prove that DNS was hit.
    fn confidence(&self) -> Confidence {
        Confidence::Suspected
    }

    fn subject(&self, _: &Impact) -> Subject {
        Subject::Cluster
    }

    fn variant(&self) -> &'static str {
        self.counter.into()
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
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
