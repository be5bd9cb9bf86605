//! A query is answered, but other answers show that this one cannot be right.

use std::{net::IpAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    diagnose::{
        answers::{Contests, Dissent, Wildcards},
        contrast::Comparison,
        evidence::{Blamed, Evidence, Impact, Particulars, Subject, Words},
        lookups::Lookup,
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Judged, Leg},
    },
    facts::Facts,
    time::Time,
};

/// How long caches may differ over a name that has just been made or removed. Kubernetes' Corefile
/// lets CoreDNS keep any answer for this long.
const CACHES_DIFFER: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Wrongness {
    /// A name that was meant for elsewhere was answered under a search domain that answers everything.
    SearchWildcard,
    /// Whether a name exists depends on which backend or upstream is asked, or when.
    Inconsistent,
}

/// What shows that an answer is wrong.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Giveaway {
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
    type Reason = Wrongness;
    type Detail = Giveaway;

    const DETAIL_IS_UNBOUNDED: bool = true;
    const COMPARISON: Option<Comparison> = Some(Comparison::Denials);

    fn watches_lookups(reason: Wrongness) -> bool {
        reason == Wrongness::SearchWildcard
    }

    fn observe_lookup(&mut self, lookup: &Lookup<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let (domain, address) = self.wildcards.captor_of(lookup)?;
        let detail = Giveaway::Wildcard(domain.typed().into(), address);
        Some(Clue { reason: Wrongness::SearchWildcard, server: None, detail, amount: 0 })
    }

    fn observe_other(&mut self, judged: &Judged<'_>, scene: &Scene<'_>) -> Option<Clue<Self>> {
        let dissent = self.contests.dissent(judged, scene.facts)?;
        Some(Clue {
            reason: Wrongness::Inconsistent,
            server: Some(judged.destination()),
            detail: Giveaway::Dissent(dissent),
            amount: 0,
        })
    }

    fn expire(&mut self, now: Time, _: &Facts) {
        self.wildcards.expire(now);
        self.contests.expire(now);
    }

    fn is_only_a_notice(brief: &Brief<'_, Self>) -> bool {
        let case = brief.case;
        match brief.detail {
            Giveaway::Wildcard(..) => false,
            Giveaway::Dissent(Dissent::FromItsFellows) => {
                case.last_bad <= case.since + CACHES_DIFFER
            }
            // The name of a pod that keeps failing its readiness probe does come and go.
            Giveaway::Dissent(Dissent::FromItself) => true,
        }
    }

    /// The fix shows when that server confirms the name too.
    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        let journey = judged.journey;
        journey.reply.as_ref().is_some_and(|reply| reply.status.has_data)
            && journey.question == brief.case.example.question
            && brief.is_answer_on_same_path(judged)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        Cause::from(WrongAnswer {
            wildcard: match brief.detail.clone() {
                Giveaway::Wildcard(domain, address) => Some((domain, address)),
                Giveaway::Dissent(_) => None,
            },
            wavers: *brief.detail == Giveaway::Dissent(Dissent::FromItself),
            server: brief.blamed(),
            is_upstream: brief.case.example.leg == Leg::Upstream,
            names: brief.case.typed_names(),
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WrongAnswer {
    /// The search domain that answers everything, and its address. Without one, the servers differ.
    wildcard: Option<(Arc<str>, IpAddr)>,
    /// Whether it is one server that differs from itself.
    wavers: bool,
    server: Blamed,
    is_upstream: bool,
    names: Vec<String>,
}

impl Evidence for WrongAnswer {
    const REASONS: &[&str] = Wrongness::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        let is_wildcard = self.wildcard.is_some();
        Some(if is_wildcard { Wrongness::SearchWildcard } else { Wrongness::Inconsistent }.into())
    }

    fn particulars(&self) -> Particulars {
        Particulars { names: self.names.clone(), ..Particulars::default() }
    }

    /// Every backend passes on a wildcard's answers, so that is one cause whichever was asked.
    fn subject(record: &FindingRecord) -> Subject {
        if record.has_reason(Wrongness::SearchWildcard) {
            Subject::default()
        } else {
            Subject::backend(record)
        }
    }

    fn variant(&self) -> &'static str {
        if self.wavers { "wavers" } else { "" }
    }

    fn words(&self, impact: &Impact) -> Words {
        let server = &self.server;
        let queries = impact.queries();
        match &self.wildcard {
            Some((domain, address)) => Words::new(
                format!(
                    "Unrelated names all get the address {address} under the search domain \
                     {domain}, so {queries} never reached the name that was meant"
                ),
                format!(
                    "Remove the wildcard record of {domain}, or take that domain off the search \
                     list, which pods get from the node's resolv.conf"
                ),
            ),
            None if self.wavers => Words::new(
                format!(
                    "{server} answered NXDOMAIN to {queries}, for names that it keeps confirming in \
                     between"
                ),
                "For a name in the cluster, look for a pod whose readiness comes and goes. For \
                 another, the servers behind that one likely differ: trace on its node",
            ),
            None if self.is_upstream => Words::new(
                format!(
                    "The upstream {server} answered NXDOMAIN to {queries}, for names that another \
                     upstream of that resolver keeps confirming"
                ),
                format!(
                    "The resolver picks either upstream, and believes a denial. Forward that zone \
                     only to servers that know it, or take {server} out of `forward`"
                ),
            ),
            None => Words::new(
                format!(
                    "{server} answered NXDOMAIN to {queries}, for names that another backend keeps \
                     confirming"
                ),
                "Caches can differ for 30 s after a name is made. Beyond that, one of the two has \
                 lost its watch: this one if the Service exists, and the other if it was deleted. \
                 For an outside name, compare their upstreams",
            ),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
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
