//! The path works, but the resolver answered with an error.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    correlate::Provenance,
    diagnose::{
        case::Example,
        contrast::Comparison,
        degree::Gravity,
        evidence::{Blamed, Evidence, Impact, Words},
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Judged, Leg, Outcome},
    },
    facts::{BackendRef, Facts},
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

/// Whether a proxy on the node refused the query without asking any server, which is what Cilium's
/// does for a name that no policy allows.
pub(crate) fn is_denied_by_policy(judged: &Judged<'_>, facts: &Facts) -> bool {
    let journey = judged.journey;
    let answered = journey.sent + journey.latency().unwrap_or_default();
    judged.outcome == Outcome::ErrorAnswer(ErrorCode::Refused)
        && journey.went_to_a_proxy(facts)
        && journey.provenance(facts).is_none()
        && !facts.may_have_missed_events(journey.sent, answered)
}

#[derive(Default)]
pub struct ErrorAnswerRule;

impl Rule for ErrorAnswerRule {
    type Reason = ErrorCode;
    /// Whether a policy is behind it.
    type Detail = bool;

    const COMPARISON: Option<Comparison> = Some(Comparison::Failures { without: &[] });

    fn gravity(_: ErrorCode, _: &bool) -> Gravity {
        Gravity::Degree
    }

    fn observe_failure(&mut self, judged: &Judged<'_>, scene: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::ErrorAnswer(reason) = judged.outcome else { return None };
        let detail = is_denied_by_policy(judged, scene.facts);
        Some(Clue { reason, server: Some(judged.destination()), detail, amount: 0 })
    }

    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        // The cluster's own names say nothing about those that need an upstream.
        brief.is_answer_on_same_path(judged)
            && brief.case.has_same_client(judged, brief.facts)
            && (judged.is_outside || !brief.case.is_outside())
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        Cause::from(ErrorAnswer {
            reason: brief.reason,
            server: brief.blamed(),
            backend: brief.destination(),
            leg: brief.case.example.leg,
            is_in_cluster: brief.case.is_in_cluster(),
            extended_error: brief.case.example.reply_status.extended_error,
            source: ErrorSource::of(&brief.case.example),
            is_by_policy: *brief.detail,
        })
    }
}

/// Where a resolver on this node got an error from.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum ErrorSource {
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

    /// Adds to a finding's words where its latest error came from.
    fn reword(self, words: Words, node: &str) -> Words {
        let (seen, next_step) = match self {
            Self::PassedOn(upstream) => (
                format!("It passed the latest on from its upstream {upstream}"),
                format!(
                    "The error is the upstream's: try `dig @{upstream}` for that name on {node}"
                ),
            ),
            Self::SilenceOf(upstream) => (
                format!("For the latest it had asked its upstream {upstream}, which did not reply"),
                format!("Try `dig @{upstream}` for that name on {node}, and for another name"),
            ),
            Self::Despite(upstream) => (
                format!("For the latest its upstream {upstream} had answered well"),
                "The resolver made the error itself, so read its log".into(),
            ),
            Self::Cache => ("The latest was an upstream's, from its cache".into(), words.next_step),
            Self::ClusterZone => ("It asked no upstream about the latest".into(), words.next_step),
        };
        Words::new(format!("{}. {seen}", words.seen), next_step)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ErrorAnswer {
    reason: ErrorCode,
    server: Blamed,
    backend: BackendRef,
    leg: Leg,
    /// Whether all the names were in the cluster, where a resolver needs no upstream.
    is_in_cluster: bool,
    /// The latest reply's Extended DNS Error.
    extended_error: Option<u16>,
    source: Option<ErrorSource>,
    #[serde(default)]
    is_by_policy: bool,
}

/// What an Extended DNS Error says, by the codes of RFC 8914.
fn meaning_of(extended_error: u16) -> String {
    let meaning = match extended_error {
        1 | 2 | 5..=12 => "DNSSEC validation failed",
        3 | 19 => "only a stale answer was left",
        13 => "the error was cached",
        14 => "the server is not ready",
        15..=17 => "the name is blocked by policy",
        18 => "this client is prohibited",
        20 => "the server does not recurse for this client",
        22 => "none of the name's own servers could be reached",
        23 => "the server met a network error",
        _ => return format!("extended error {extended_error}"),
    };
    format!("extended error {extended_error}: {meaning}")
}

impl Evidence for ErrorAnswer {
    const REASONS: &[&str] = ErrorCode::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        Some(self.reason.into())
    }

    fn variant(&self) -> &'static str {
        if self.is_by_policy { "policy" } else { "" }
    }

    fn words(&self, impact: &Impact) -> Words {
        if self.is_by_policy {
            return Words::new(
                format!(
                    "{} {} REFUSED on {} without leaving it, as Cilium's DNS proxy does for a name \
                     that no policy allows",
                    impact.queries(),
                    impact.were(),
                    impact.node()
                ),
                "Add the names that `whydns trace --failures` shows to the dns rules of these pods' \
                 CiliumNetworkPolicy. `cilium-dbg monitor --type l7` shows each denial",
            );
        }
        let code = match self.reason {
            ErrorCode::Other => "an error".into(),
            code => <&str>::from(code).to_uppercase(),
        };
        let next_step = match (self.reason, self.leg) {
            (ErrorCode::Servfail, Leg::Client | Leg::Server) if self.is_in_cluster => {
                "These names are in the cluster and need no upstream, so the resolver likely cannot \
                 reach the API server. Read its log, and check its way to the kubernetes Service"
                    .into()
            }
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
        let why =
            self.extended_error.map(|code| format!(" ({})", meaning_of(code))).unwrap_or_default();
        let words = Words::new(
            format!("{} answered {code} to {}{why}", self.server, impact.queries()),
            next_step,
        );
        match self.source {
            Some(source) => source.reword(words, impact.node()),
            None => words,
        }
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
