//! The path works, but the resolver answered with an error.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{
    rule::{CaseView, Event, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Server, SignalData},
};
use crate::{
    correlate::Provenance,
    facts::BackendRef,
    observe::{
        cases::{Comparison, Example, Threshold},
        verdict::{ErrorCode, Judged, Leg, Outcome, is_denied_by_policy},
    },
    wire::dns::Rcode,
};

#[derive(Default)]
pub struct ErrorAnswerRule;

impl Rule for ErrorAnswerRule {
    type Reason = ErrorCode;
    /// Whether a policy is behind it.
    type Detail = bool;
    type Signal = ErrorAnswer;

    const OPTIONS: RuleOptions = RuleOptions {
        comparison: Some(Comparison::Failures { without: &[] }),
        ..RuleOptions::DEFAULT
    };

    fn threshold(_: ErrorCode, _: &bool) -> Threshold {
        Threshold::Degree
    }

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, context: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Failure(judged) = event else { return None };
        let Outcome::ErrorAnswer(reason) = judged.outcome else { return None };
        let detail = is_denied_by_policy(judged, context.facts);
        Some(RuleMatch::new(reason, Some(judged.destination()), detail))
    }

    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        // The cluster's own names say nothing about those that need an upstream.
        view.is_answer_on_same_path(judged)
            && view.case.has_same_client(judged, view.facts)
            && (judged.is_outside || !view.case.is_outside())
    }

    fn signal(view: &CaseView<'_, Self>) -> ErrorAnswer {
        ErrorAnswer {
            reason: view.reason,
            server: view.named_server(),
            backend: view.destination(),
            leg: view.case.example.leg,
            is_in_cluster: view.case.is_in_cluster(),
            extended_error: view.case.example.reply_status.extended_error,
            source: ErrorSource::of(&view.case.example),
            is_by_policy: *view.detail,
        }
    }
}

/// Where a resolver on this node got an error from.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorSource {
    /// This upstream gave an error too.
    PassedOn(IpAddr),
    /// This upstream did not reply in time.
    SilenceOf(IpAddr),
    /// This upstream answered well, so the error is the resolver's own.
    Despite(IpAddr),
    Cache,
    ClusterZone,
}

impl ErrorSource {
    fn of(example: &Example) -> Option<Self> {
        Some(match example.provenance.as_ref()? {
            Provenance::Upstream(leg) => match leg.rcode {
                None => Self::SilenceOf(leg.server.ip),
                Some(Rcode::NOERROR | Rcode::NXDOMAIN) => Self::Despite(leg.server.ip),
                Some(_) => Self::PassedOn(leg.server.ip),
            },
            Provenance::Cache => Self::Cache,
            Provenance::ClusterZone => Self::ClusterZone,
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ErrorAnswer {
    pub reason: ErrorCode,
    pub server: Server,
    pub backend: BackendRef,
    pub leg: Leg,
    /// Whether all the names were in the cluster, where a resolver needs no upstream.
    pub is_in_cluster: bool,
    /// The latest reply's Extended DNS Error.
    pub extended_error: Option<u16>,
    pub source: Option<ErrorSource>,
    #[serde(default)]
    pub is_by_policy: bool,
}

impl SignalData for ErrorAnswer {
    const REASONS: &[&str] = ErrorCode::VARIANTS;

    fn reason(&self) -> Option<&str> {
        Some(self.reason.into())
    }

    fn variant(&self) -> &'static str {
        if self.is_by_policy { "policy" } else { "" }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::testing::scenario::prelude::*;

    const fn answered(rcode: u8) -> Step {
        Ask(Queries { fate: Answered(rcode), ..ONE })
    }

    const DEAD_DOMAIN: Queries = Queries { name: "api.dead.example", fate: Answered(2), ..ONE };
    const GOOD: Step = Ask(Queries { name: "example.com", pod: 2, ..ONE });

    const FAILS_HERE: Queries = Queries { backend: LOCAL_BACKEND, delay: 20, ..DEAD_DOMAIN };

    const fn upstream(fate: Fate) -> Step {
        Ask(Queries { name: DEAD_DOMAIN.name, pod: RESOLVER_POD, fate, ..direct(VPC_RESOLVER) })
    }

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a resolver on this node is seen to fail the cluster's names without asking anyone",
            steps: &[
                Given(kubernetes),
                Given(resolver_listens),
                Ask(Queries { backend: LOCAL_BACKEND, fate: Answered(2), count: 5, ..ONE }),
            ],
            verdicts: &[("error_answer/servfail", 5)],
            findings: &["+error_answer/servfail"],
        },
        Scenario {
            name: "an error that is passed on names the upstream",
            steps: &[Given(kubernetes), Ask(FAILS_HERE), upstream(Answered(2))],
            verdicts: &[("error_answer/servfail", 2)],
            findings: &["~error_answer/servfail", "~error_answer/servfail <"],
        },
        Scenario {
            name: "an error despite a good answer from upstream is the resolver's own",
            steps: &[Given(kubernetes), Ask(FAILS_HERE), upstream(Answered(0))],
            verdicts: &[("error_answer/servfail", 1), ("ok", 1)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "a proxy that refuses all of a pod's names points to its policy",
            steps: &[Given(cilium), Ask(Queries { fate: AnsweredByProxy(5), count: 5, ..ONE })],
            verdicts: &[("error_answer/refused", 5)],
            findings: &["+error_answer/refused"],
        },
        Scenario {
            name: "a policy that allows the pod other names is a notice",
            steps: &[
                Given(cilium),
                Ask(ONE),
                Wait(200),
                Ask(Queries { fate: AnsweredByProxy(5), count: 20, ..DEAD_DOMAIN }),
            ],
            verdicts: &[("error_answer/refused", 20), ("ok", 1)],
            findings: &["~error_answer/refused"],
        },
        Scenario {
            name: "a refusal is not put down to a policy if the query to a server may have been shed",
            steps: &[
                Given(cilium),
                Ask(ONE),
                Wait(200),
                Given(|facts, now| facts.shedding.add(now, now + ms(1000))),
                Ask(Queries { fate: AnsweredByProxy(5), count: 20, ..DEAD_DOMAIN }),
            ],
            verdicts: &[("error_answer/refused", 20), ("ok", 1)],
            findings: &["+error_answer/refused"],
        },
        Scenario {
            name: "one SERVFAIL is a notice",
            steps: &[Given(kubernetes), answered(2)],
            verdicts: &[("error_answer/servfail", 1)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "five in a row are a fault that points to the API server, until the pod is answered",
            steps: &[
                Given(kubernetes),
                Ask(Queries { fate: Answered(2), count: 5, ..ONE }),
                Wait(300),
                Ask(ONE),
                Wait(8000),
            ],
            verdicts: &[("error_answer/servfail", 5), ("ok", 1)],
            findings: &["+error_answer/servfail", "-error_answer/servfail"],
        },
        Scenario {
            name: "a dead outside domain is a notice however often it is asked for",
            steps: &[Given(kubernetes), Repeat(40, &[Ask(DEAD_DOMAIN), GOOD, Wait(500)])],
            verdicts: &[("error_answer/servfail", 40), ("ok", 40)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "a dead outside domain is a notice even if its name has the label svc",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| search_list(facts, "")),
                Repeat(
                    40,
                    &[
                        Ask(Queries { name: "api.svc.dead.example", ..DEAD_DOMAIN }),
                        GOOD,
                        Wait(500),
                    ],
                ),
            ],
            verdicts: &[("error_answer/servfail", 40), ("ok", 40)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "answers to others do not excuse a server that refuses one client",
            steps: &[
                Given(kubernetes),
                GOOD,
                Repeat(5, &[Ask(Queries { fate: Answered(5), ..DEAD_DOMAIN }), Wait(10)]),
            ],
            verdicts: &[("error_answer/refused", 5), ("ok", 1)],
            findings: &["+error_answer/refused"],
        },
        Scenario {
            name: "a dead domain is a notice too when its SERVFAIL takes six seconds",
            steps: &[
                Given(kubernetes),
                Repeat(40, &[Ask(Queries { delay: 6000, ..DEAD_DOMAIN }), GOOD, Wait(500)]),
                Wait(2000),
            ],
            verdicts: &[("lost_in_network/no_reply", 40), ("ok", 40)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "a resolver that fails every outside domain is at fault itself",
            steps: &[
                Given(kubernetes),
                Repeat(
                    5,
                    &[
                        Ask(Queries { name: "a.example", ..DEAD_DOMAIN }),
                        Ask(Queries { name: "b.example", ..DEAD_DOMAIN }),
                        Ask(Queries { name: "c.example", ..DEAD_DOMAIN }),
                        Ask(ONE),
                    ],
                ),
            ],
            verdicts: &[("error_answer/servfail", 15), ("ok", 5)],
            findings: &["+error_answer/servfail"],
        },
        Scenario {
            name: "SERVFAIL on the upstream leg points to that resolver's log",
            steps: &[
                Given(kubernetes),
                Ask(Queries {
                    pod: RESOLVER_POD,
                    fate: Answered(2),
                    count: 5,
                    ..direct(VPC_RESOLVER)
                }),
            ],
            verdicts: &[("error_answer/servfail", 5)],
            findings: &["+error_answer/servfail"],
        },
        Scenario {
            name: "each other error is a finding of its own",
            steps: &[answered(5), answered(1), answered(4), answered(9)],
            verdicts: &[
                ("error_answer/formerr", 1),
                ("error_answer/notimp", 1),
                ("error_answer/other", 1),
                ("error_answer/refused", 1),
            ],
            findings: &[
                "~error_answer/refused",
                "~error_answer/formerr",
                "~error_answer/notimp",
                "~error_answer/other",
            ],
        },
        Scenario {
            name: "an Extended DNS Error is put into words",
            steps: &[Ask(Queries {
                name: "signed.example",
                fate: Replied(|query| {
                    let mut reply = build::reply(query, 2);
                    reply[11] = 1;
                    reply.extend([0, 0, 41, 4, 0, 0, 0, 0, 0, 0, 6, 0, 15, 0, 2, 0, 6]);
                    reply
                }),
                ..ONE
            })],
            verdicts: &[("error_answer/servfail", 1)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "a name that does not exist is no error",
            steps: &[Ask(Queries { fate: NXDOMAIN, ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
