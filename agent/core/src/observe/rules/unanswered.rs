//! Queries keep getting no answer, and whydns cannot see where they end.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch},
    signal::{Server, SignalData},
};
use crate::{
    correlate::{Exit, Origin},
    observe::{
        cases::Threshold,
        verdict::{Judged, NoVerdict, Outcome, client_is_hidden},
    },
};

const REASON: &str = "no_visibility";

/// The fewest queries that make a finding.
const MIN_QUERIES: u64 = 3;
/// A query that was sent less than this before its capture file ends may yet have been answered.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);

/// The part of a query's way that is out of sight.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unseen {
    /// The query was not seen leaving the node, and was not seen being dropped.
    Exit,
    /// It was handed to a resolver on this node, where a drop would not be seen.
    Resolver,
    /// A reply could have reached the client unseen.
    Client,
    /// The query is in a capture file, which shows only one point of its way.
    File,
}

#[derive(Default)]
pub struct UnansweredRule;

impl Rule for UnansweredRule {
    type Reason = ();
    type Detail = Unseen;
    type Signal = Unanswered;

    /// A client that may have had its replies is not known to be hurt.
    fn threshold((): (), unseen: &Unseen) -> Threshold {
        if *unseen == Unseen::Client { Threshold::Minor } else { Threshold::Silence }
    }

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, context: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Other(judged) = event else { return None };
        let journey = judged.journey;
        if judged.outcome != Outcome::Unanswered(NoVerdict::NoVisibility)
            || context.now < journey.sent + SHORTEST_WAIT
        {
            return None;
        }
        let server = judged.destination();
        let detail = if journey.origin == Origin::File {
            Unseen::File
        } else if client_is_hidden(journey, context.facts) {
            Unseen::Client
        } else if matches!(journey.exit, Some(Exit::Pod(_))) || context.facts.is_local(server.ip) {
            Unseen::Resolver
        } else {
            Unseen::Exit
        };
        Some(RuleMatch::new((), Some(server), detail))
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        // A file may end before the time in which late replies are awaited.
        let has_settled = *view.detail == Unseen::File || view.silence_has_settled();
        Proof::full_if(view.case.queries >= MIN_QUERIES && has_settled)
    }

    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        view.is_same_client_and_nameserver(judged)
    }

    fn signal(view: &CaseView<'_, Self>) -> Unanswered {
        Unanswered {
            unseen: *view.detail,
            server: view.named_server(),
            address: view.case.example.destination().ip,
            sees_drops: view.facts.node.sees_drops,
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Unanswered {
    pub unseen: Unseen,
    pub server: Server,
    pub address: IpAddr,
    pub sees_drops: bool,
}

impl SignalData for Unanswered {
    const REASONS: &[&str] = &[REASON];

    fn reason(&self) -> Option<&str> {
        Some(REASON)
    }

    fn variant(&self) -> &'static str {
        match self.unseen {
            Unseen::Exit => "exit",
            Unseen::Resolver => "resolver",
            Unseen::Client => "client",
            Unseen::File => "file",
        }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::{testing::scenario::prelude::*, time::Time};

    const OUT_OF_SIGHT: Queries = Queries { fate: Vanishes, count: 3, ..ONE };
    const NO_DROPS: Step = Given(|facts, _| facts.node.sees_drops = false);

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "queries that leave unseen and get no answer are a fault, until one gets one",
            steps: &[Ask(OUT_OF_SIGHT), Wait(7000), Ask(ONE), Wait(3000)],
            verdicts: &[("ok", 1), ("unanswered/no_visibility", 3)],
            findings: &["+unanswered/no_visibility", "-unanswered/no_visibility"],
        },
        Scenario {
            name: "the odd such query among many that are answered is a notice",
            steps: &[Repeat(
                6,
                &[Ask(Queries { count: 1, ..OUT_OF_SIGHT }), Repeat(100, &[Ask(ONE), Wait(10)])],
            )],
            verdicts: &[("ok", 600), ("unanswered/no_visibility", 6)],
            findings: &["~unanswered/no_visibility"],
        },
        Scenario {
            name: "a pod whose second interface takes its queries past the node is told so",
            steps: &[
                Given(|facts, _| {
                    facts
                        .pods
                        .entry(POD)
                        .or_default()
                        .inside
                        .get_or_insert_default()
                        .side_interface = Some("net1".into())
                }),
                Ask(OUT_OF_SIGHT),
            ],
            verdicts: &[("unanswered/no_visibility", 3)],
            findings: &["+unanswered/no_visibility"],
        },
        Scenario {
            name: "queries whose replies come late are slow, and not unanswered",
            steps: &[
                NO_DROPS,
                Ask(Queries { backend: LOCAL_BACKEND, delay: 6000, count: 3, ..ONE }),
            ],
            verdicts: &[("unanswered/no_visibility", 3)],
            findings: &["+slow_resolver/resolver"],
        },
        Scenario {
            name: "two such queries are no finding",
            steps: &[Ask(Queries { count: 2, ..OUT_OF_SIGHT })],
            verdicts: &[("unanswered/no_visibility", 2)],
            findings: &[],
        },
        Scenario {
            name: "where drops cannot be seen, such queries may have been dropped",
            steps: &[NO_DROPS, Ask(OUT_OF_SIGHT)],
            verdicts: &[("unanswered/no_visibility", 3)],
            findings: &["+unanswered/no_visibility"],
        },
        Scenario {
            name: "where drops cannot be seen, a resolver on this node may never have had them",
            steps: &[NO_DROPS, Ask(Queries { fate: Lost, backend: LOCAL_BACKEND, ..OUT_OF_SIGHT })],
            verdicts: &[("unanswered/no_visibility", 3)],
            findings: &["+unanswered/no_visibility"],
        },
        Scenario {
            name: "a pod whose replies can pass unseen is only a notice",
            steps: &[
                Given(|facts, _| facts.pods.entry(POD).or_default().hidden_until = Time::NEVER),
                Ask(Queries { fate: Lost, count: 30, ..ONE }),
            ],
            verdicts: &[("unanswered/no_visibility", 30)],
            findings: &["~unanswered/no_visibility"],
        },
    ];
}
