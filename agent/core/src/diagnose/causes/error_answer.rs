//! The path works, but the resolver answered with an error.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    diagnose::{
        degree::Gravity,
        domains::is_outside,
        evidence::{Blamed, Evidence, Impact, Words},
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Judged, Leg, Outcome},
    },
    facts::BackendRef,
    wire::dns::{Rcode, ReplyStatus},
};

/// The reply code of an error.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ErrorCode {
    Servfail,
    Refused,
    Formerr,
    Notimp,
    Other,
}

/// What a reply that reached its client comes to: an error, or `ok`.
pub(crate) fn judge(status: ReplyStatus) -> Outcome {
    Outcome::ErrorAnswer(match status.rcode {
        // A client that gets BADCOOKIE simply asks again with the server's cookie.
        None | Some(Rcode::NOERROR | Rcode::NXDOMAIN | Rcode::BADCOOKIE) => return Outcome::Ok,
        Some(Rcode::SERVFAIL) => ErrorCode::Servfail,
        Some(Rcode::REFUSED) => ErrorCode::Refused,
        Some(Rcode::FORMERR) => ErrorCode::Formerr,
        Some(Rcode::NOTIMP) => ErrorCode::Notimp,
        Some(_) => ErrorCode::Other,
    })
}

#[derive(Default)]
pub struct ErrorAnswerRule;

impl Rule for ErrorAnswerRule {
    type Reason = ErrorCode;
    type Detail = ();

    fn gravity(_: ErrorCode, (): &()) -> Gravity {
        Gravity::Degree
    }

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::ErrorAnswer(reason) = judged.outcome else { return None };
        Some(Clue::against(judged.destination(), reason))
    }

    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        // The cluster's own names say nothing about those that need an upstream.
        brief.is_answer_on_same_path(judged)
            && brief.case.has_same_client(judged, brief.facts)
            && (is_outside(judged) || !brief.case.is_outside())
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        Cause::from(ErrorAnswer {
            reason: brief.reason,
            server: brief.blamed(),
            backend: brief.destination(),
            leg: brief.case.example.leg,
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ErrorAnswer {
    reason: ErrorCode,
    server: Blamed,
    backend: BackendRef,
    leg: Leg,
}

impl Evidence for ErrorAnswer {
    const REASONS: &[&str] = ErrorCode::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        Some(self.reason.into())
    }

    fn words(&self, impact: &Impact) -> Words {
        let code = match self.reason {
            ErrorCode::Other => "an error".into(),
            code => <&str>::from(code).to_uppercase(),
        };
        let next_step = match (self.reason, self.leg) {
            (ErrorCode::Servfail, Leg::Client | Leg::Server) => format!(
                "The path to the resolver works; it could not get the answer. Trace on {} and \
                 look at the upstream leg, or read the resolver's log",
                self.backend.host()
            ),
            (ErrorCode::Refused, _) => "The resolver does not serve this client or this zone: \
                 check its ACLs and forwarding rules"
                .into(),
            _ => "The path works, so read the resolver's log; `whydns trace --failures` shows the \
                  names"
                .into(),
        };
        Words::new(format!("{} answered {code} to {}", self.server, impact.queries()), next_step)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const fn answered(rcode: u8) -> Step {
        Ask(Queries { fate: Answered(rcode), ..ONE })
    }

    const DEAD_DOMAIN: Queries = Queries { name: "api.dead.example", fate: Answered(2), ..ONE };
    const GOOD: Step = Ask(Queries { name: "example.com", pod: 2, ..ONE });

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "one SERVFAIL is a notice",
            steps: &[Given(kubernetes), answered(2)],
            verdicts: &[("error_answer/servfail", 1)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "five in a row are a fault that points to the upstream leg, until the pod is answered",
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
            name: "so it is when its SERVFAIL takes six seconds",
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
            name: "a name that does not exist is no error",
            steps: &[Ask(Queries { fate: NXDOMAIN, ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
