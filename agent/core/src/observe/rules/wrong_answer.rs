//! A query is answered, but other answers show that this one cannot be right.

use std::{net::IpAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::{
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Details, Server, SignalData, Subject},
};
use crate::observe::{
    cases::{Comparison, Contests, Dissent, Wildcards},
    impact::Impact,
    verdict::{Judged, Leg},
};

/// How long caches may differ over a name that has just been made or removed. Kubernetes' Corefile
/// lets CoreDNS keep any answer for this long.
const CACHES_DIFFER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum WrongAnswerReason {
    /// A name that was meant for elsewhere was answered under a search domain that answers everything.
    SearchWildcard,
    /// Whether a name exists depends on which backend or upstream is asked, or when.
    Inconsistent,
}

/// What shows that an answer is wrong.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Contradiction {
    /// This search domain answers everything with this address.
    Wildcard(Arc<str>, IpAddr),
    Dissent(Dissent),
}

#[derive(Default)]
pub struct WrongAnswerRule {
    wildcards: Wildcards,
    contests: Contests,
}

impl Rule for WrongAnswerRule {
    type Reason = WrongAnswerReason;
    type Detail = Contradiction;
    type Signal = WrongAnswer;

    const OPTIONS: RuleOptions = RuleOptions {
        has_unbounded_detail: true,
        comparison: Some(Comparison::Denials),
        ..RuleOptions::DEFAULT
    };

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, context: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        match event {
            Event::Lookup(lookup, _) => {
                let (domain, address) = self.wildcards.captor_of(lookup)?;
                let detail = Contradiction::Wildcard(domain.typed().into(), address);
                Some(RuleMatch::new(WrongAnswerReason::SearchWildcard, None, detail))
            }
            Event::Other(judged) => {
                let detail = Contradiction::Dissent(self.contests.dissent(judged, context.facts)?);
                Some(RuleMatch::new(
                    WrongAnswerReason::Inconsistent,
                    Some(judged.destination()),
                    detail,
                ))
            }
            Event::Sweep => {
                self.wildcards.expire(context.now);
                self.contests.expire(context.now);
                None
            }
            _ => None,
        }
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        let case = view.case;
        match view.detail {
            Contradiction::Wildcard(..) => Proof::Full,
            Contradiction::Dissent(Dissent::FromItsFellows)
                if case.last_bad > case.since + CACHES_DIFFER =>
            {
                Proof::Full
            }
            // Caches differ for a while, and the name of a pod whose readiness flaps does come and go.
            Contradiction::Dissent(_) => Proof::Notice,
        }
    }

    /// The fix shows when that server confirms the name too.
    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        let journey = judged.journey;
        journey.reply.as_ref().is_some_and(|reply| reply.status.has_data)
            && journey.question == view.case.example.question
            && view.is_answer_on_same_path(judged)
    }

    fn signal(view: &CaseView<'_, Self>) -> WrongAnswer {
        WrongAnswer {
            wildcard: match view.detail.clone() {
                Contradiction::Wildcard(domain, address) => Some((domain, address)),
                Contradiction::Dissent(_) => None,
            },
            wavers: *view.detail == Contradiction::Dissent(Dissent::FromItself),
            server: view.named_server(),
            is_upstream: view.case.example.leg == Leg::Upstream,
            names: view.case.typed_names(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WrongAnswer {
    /// The search domain that answers everything, and its address. Without one, the servers differ.
    pub wildcard: Option<(Arc<str>, IpAddr)>,
    /// Whether it is one server that differs from itself.
    pub wavers: bool,
    pub server: Server,
    pub is_upstream: bool,
    #[serde(default)]
    pub names: Vec<String>,
}

impl SignalData for WrongAnswer {
    const REASONS: &[&str] = WrongAnswerReason::VARIANTS;

    fn reason(&self) -> Option<&str> {
        let is_wildcard = self.wildcard.is_some();
        Some(
            if is_wildcard {
                WrongAnswerReason::SearchWildcard
            } else {
                WrongAnswerReason::Inconsistent
            }
            .into(),
        )
    }

    fn details(&self) -> Details {
        Details { names: self.names.clone(), ..Details::default() }
    }

    /// Every backend passes on a wildcard's answers, so that is one cause whichever was asked.
    fn subject(&self, impact: &Impact) -> Subject {
        if self.wildcard.is_some() { Subject::Cluster } else { Subject::backend(impact) }
    }

    fn variant(&self) -> &'static str {
        if self.wavers { "wavers" } else { "" }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::testing::scenario::prelude::*;

    const WITH_CORP: Step = Given(|facts, _| {
        whole_resolv_conf(facts, "nameserver 172.20.0.10\nsearch corp.test\noptions ndots:5")
    });

    const fn answered(name: &'static str) -> Step {
        Ask(Queries { name, ..ONE })
    }

    const DENIED: Step = Ask(Queries { fate: NXDOMAIN, ..ONE });
    const CONFIRMED_BY_ANOTHER: Step = Ask(Queries { backend: OTHER_BACKEND, ..ONE });
    const PRIVATE: Queries =
        Queries { name: "db.corp.test", pod: RESOLVER_POD, ..direct(VPC_RESOLVER) };
    const PUBLIC: Queries = Queries { nameserver: "8.8.8.8:53", backend: "8.8.8.8:53", ..PRIVATE };

    fn with_another_address(query: &[u8]) -> Vec<u8> {
        let mut reply = build::reply(query, 0);
        *reply.last_mut().unwrap() = 77;
        reply
    }

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "two unrelated names that get one address under a search domain are a fault, until one gets its own",
            steps: &[
                WITH_CORP,
                answered("example.com.corp.test"),
                answered("api.example.org.corp.test"),
                Wait(500),
                Ask(Queries { name: "api.example.org.corp.test", fate: NXDOMAIN, ..ONE }),
                answered("api.example.org"),
                Wait(2000),
            ],
            verdicts: &[("ok", 4)],
            findings: &["+wrong_answer/search_wildcard", "-wrong_answer/search_wildcard"],
        },
        Scenario {
            name: "a wildcard that completes short names is meant",
            steps: &[
                WITH_CORP,
                answered("wiki.corp.test"),
                answered("api.dev.corp.test"),
                answered("shop.eu.corp.test"),
            ],
            verdicts: &[("ok", 3)],
            findings: &[],
        },
        Scenario {
            name: "so are outside names that the search domain gives addresses of their own",
            steps: &[
                WITH_CORP,
                answered("example.com.corp.test"),
                Ask(Queries {
                    name: "example.org.corp.test",
                    fate: Replied(with_another_address),
                    ..ONE
                }),
            ],
            verdicts: &[("ok", 2)],
            findings: &[],
        },
        Scenario {
            name: "an upstream that denies what another confirms is named, and is a fault once no cache explains it",
            steps: &[
                Given(kubernetes),
                Repeat(10, &[Ask(Queries { fate: NXDOMAIN, ..PUBLIC }), Ask(PRIVATE), Wait(5000)]),
                Ask(PUBLIC),
                Wait(2000),
            ],
            verdicts: &[("ok", 21)],
            findings: &[
                "~wrong_answer/inconsistent",
                "+wrong_answer/inconsistent",
                "-wrong_answer/inconsistent",
            ],
        },
        Scenario {
            name: "a backend whose cache lags behind a new Service is only a notice",
            steps: &[Given(kubernetes), Repeat(9, &[DENIED, CONFIRMED_BY_ANOTHER, Wait(10)])],
            verdicts: &[("ok", 18)],
            findings: &["~wrong_answer/inconsistent", "~lookup_failed/no_such_name"],
        },
        Scenario {
            name: "one backend that confirms and denies a name in turn is a notice",
            steps: &[Given(kubernetes), Repeat(8, &[DENIED, Wait(1000), Ask(ONE), Wait(1000)])],
            verdicts: &[("ok", 16)],
            findings: &[
                "~lookup_failed/no_such_name",
                "~wrong_answer/inconsistent",
                "-wrong_answer/inconsistent",
                "-lookup_failed/no_such_name",
            ],
        },
        Scenario {
            name: "if it denies the name to only one pod, contrast says so",
            steps: &[Repeat(40, &[DENIED, Wait(100), Ask(Queries { pod: 2, ..ONE }), Wait(100)])],
            verdicts: &[("ok", 80)],
            findings: &[
                "~wrong_answer/inconsistent",
                "~lookup_failed/no_such_name",
                "~wrong_answer/inconsistent",
                "~lookup_failed/no_such_name",
            ],
        },
        Scenario {
            name: "a name that is made and later removed is no disagreement",
            steps: &[DENIED, Repeat(9, &[CONFIRMED_BY_ANOTHER]), Repeat(9, &[DENIED])],
            verdicts: &[("ok", 19)],
            findings: &["~lookup_failed/no_such_name"],
        },
        Scenario {
            name: "nor are addresses that differ by server, as round-robin and geographic ones do",
            steps: &[
                Given(kubernetes),
                Repeat(
                    20,
                    &[Ask(Queries { fate: Replied(with_another_address), ..PUBLIC }), Ask(PRIVATE)],
                ),
            ],
            verdicts: &[("ok", 40)],
            findings: &[],
        },
    ];
}
