//! A backend does answer, but slowly enough to hurt.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::{
    rule::{CaseState, CaseView, Event, Extent, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Server, SignalData},
};
use crate::{
    correlate::Exit,
    facts::BackendRef,
    observe::{
        cases::{Comparison, QUICK, Threshold},
        verdict::{Judged, Leg, Outcome},
    },
    wire::packet::Transport,
};

/// A reply that takes this long hurts: many clients give a lookup no more time than this.
const SLOW: Duration = Duration::from_secs(1);
/// The fewest such replies that make a finding.
const MIN_SLOW_REPLIES: u64 = 2;
/// A backend lags once its latest so many replies that were not quick are this share of its
/// replies. Any resolver takes that long now and then, for a name that it has not cached.
const LAGS: (u64, f64) = (10, 0.5);
/// It has caught up once the latest so many are below this share.
const CAUGHT_UP: (u64, f64) = (20, 0.2);

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Slowness {
    /// The replies took [`SLOW`] or longer.
    Slow,
    /// They took less, but were not quick.
    Lagging,
}

/// Where the time goes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Bottleneck {
    Resolver,
    Upstream,
    Network,
}

/// Keeps a case for each backend that answers slowly. A match's amount is its latency in microseconds.
#[derive(Default)]
pub struct SlowResolverRule;

impl Rule for SlowResolverRule {
    type Reason = ();
    type Detail = Slowness;
    type Signal = SlowResolver;

    const OPTIONS: RuleOptions = RuleOptions {
        comparison: Some(Comparison::Failures { without: &[] }),
        ..RuleOptions::DEFAULT
    };

    fn threshold((): (), slowness: &Slowness) -> Threshold {
        if *slowness == Slowness::Slow { Threshold::Silence } else { Threshold::Minor }
    }

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, _: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        match event {
            Event::Other(judged) => {
                let delay = judged.journey.reply_delay().filter(|delay| *delay >= QUICK)?;
                (judged.outcome == Outcome::Ok && !judged.is_handshake())
                    .then(|| match_of(judged, delay))
            }
            Event::LateReply(judged, latency) => Some(match_of(judged, latency)),
            _ => None,
        }
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        let (count, threshold) = LAGS;
        Proof::full_if(match view.detail {
            Slowness::Slow => view.case.queries >= MIN_SLOW_REPLIES,
            Slowness::Lagging => {
                view.case.queries >= count
                    && view.share_of_path().is_some_and(|it| it.of_latest(count).1 >= threshold)
            }
        })
    }

    fn extent(view: &CaseView<'_, Self>) -> Extent {
        match (view.detail, view.share_of_path()) {
            (Slowness::Lagging, Some(share)) if !view.is_published => {
                Extent { since: Some(share.of_latest(LAGS.0).0.start), clients: None }
            }
            _ => Extent::default(),
        }
    }

    fn state(view: &mut CaseView<'_, Self>) -> Option<CaseState> {
        let (count, threshold) = CAUGHT_UP;
        let lagged = view.is_published && *view.detail == Slowness::Lagging;
        let has_caught_up = lagged && view.share_of_path()?.since_latest(count) < threshold;
        has_caught_up.then_some(CaseState::Over)
    }

    fn signal(view: &CaseView<'_, Self>) -> SlowResolver {
        let case = view.case;
        let mean_latency = Duration::from_micros(case.amount / case.queries.max(1));
        let server = case.example.destination();
        let is_quick = |&other: &_| {
            let path = view.traffic.path(other);
            other.0 != server && path.is_some_and(|path| path.answers_quickly_since(case.since))
        };
        let others = view.traffic.answering(case.since, view.facts).filter(is_quick);
        let mut quick: Vec<_> =
            others.map(|(other, _)| BackendRef::new(other, view.facts)).collect();
        quick.sort();
        quick.dedup();
        // The backends of cluster DNS are no contrast to a server that has nothing to do with it.
        if !view.facts.is_cluster_dns(case.example.nameserver.ip) || case.is_outside() {
            quick.clear();
        }
        SlowResolver {
            slowness: *view.detail,
            bottleneck: bottleneck(view, mean_latency),
            server: view.named_server(),
            backend: view.destination(),
            mean_latency,
            quick,
            upstream: case
                .example
                .provenance
                .as_ref()
                .and_then(|it| it.upstream())
                .map(|leg| leg.server.ip),
        }
    }
}

fn match_of(judged: &Judged<'_>, latency: Duration) -> RuleMatch<SlowResolverRule> {
    let slowness = if latency >= SLOW { Slowness::Slow } else { Slowness::Lagging };
    RuleMatch::new((), Some(judged.destination()), slowness).with_amount(latency.as_micros() as u64)
}

/// Where the time goes, if this node has seen something that tells.
fn bottleneck(view: &CaseView<'_, SlowResolverRule>, mean_latency: Duration) -> Option<Bottleneck> {
    let CaseView { case, facts, traffic, .. } = *view;
    let example = &case.example;
    let server = example.destination();
    let handshake = traffic.path((server, Transport::Tcp)).and_then(|path| path.handshake);
    let round_trip = handshake.filter(|(sent, _)| *sent >= case.since).map(|(_, took)| took);
    let is_on_this_node = matches!(example.exit, Some(Exit::Pod(_))) || facts.is_local(server.ip);
    let is_quick_by_itself =
        traffic.paths_to(server).any(|path| path.answered_quickly > case.since);
    if !is_on_this_node && round_trip.is_some_and(|took| took >= mean_latency / 2) {
        Some(Bottleneck::Network)
    } else if case.held_by_upstream > case.held_by_resolver {
        Some(Bottleneck::Upstream)
    } else if case.held_by_resolver > 0 {
        Some(Bottleneck::Resolver)
    } else if example.leg == Leg::Upstream || (case.is_outside() && is_quick_by_itself) {
        Some(Bottleneck::Upstream)
    } else {
        // A name in the cluster needs no upstream, so a quick network leaves only the resolver.
        let network_is_quick = is_on_this_node || round_trip.is_some_and(|took| took < QUICK);
        (network_is_quick && !case.is_outside() && !facts.is_the_nodes_cache(server.ip))
            .then_some(Bottleneck::Resolver)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SlowResolver {
    pub slowness: Slowness,
    pub bottleneck: Option<Bottleneck>,
    pub server: Server,
    pub backend: BackendRef,
    pub mean_latency: Duration,
    /// The other backends of cluster DNS that answered quickly meanwhile.
    pub quick: Vec<BackendRef>,
    /// The upstream that was asked on behalf of the latest query, if this node saw that.
    pub upstream: Option<IpAddr>,
}

impl SignalData for SlowResolver {
    const REASONS: &[&str] = Bottleneck::VARIANTS;

    fn reason(&self) -> Option<&str> {
        self.bottleneck.map(Into::into)
    }

    fn variant(&self) -> &'static str {
        if self.slowness == Slowness::Lagging { "lagging" } else { "" }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::testing::scenario::prelude::*;

    const SLOW: Queries = Queries { delay: 4000, count: 5, ..ONE };
    const OUTSIDE: &str = "example.com";

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a cache that is slow while a DNS pod leaves is no fault",
            steps: &[
                Given(kubernetes),
                Given(node_local_cache),
                Given(|facts, now| endpoints(facts, now, &[OTHER_BACKEND])),
                Ask(Queries { delay: 2000, count: 5, fate: ONE.fate, ..direct(CACHE) }),
            ],
            verdicts: &[("ok", 5)],
            findings: &["~slow_resolver"],
        },
        Scenario {
            name: "at any other time it is one",
            steps: &[
                Given(kubernetes),
                Given(node_local_cache),
                Wait(60_000),
                Ask(Queries { delay: 2000, count: 5, fate: ONE.fate, ..direct(CACHE) }),
            ],
            verdicts: &[("ok", 5)],
            findings: &["+slow_resolver"],
        },
        Scenario {
            name: "replies that take four seconds are a fault, until they are quick again",
            steps: &[Given(kubernetes), Ask(SLOW), Wait(5000), Ask(ONE), Wait(4000)],
            verdicts: &[("ok", 6)],
            findings: &["+slow_resolver", "-slow_resolver"],
        },
        Scenario {
            name: "two late replies are slowness and no loss",
            steps: &[Given(kubernetes), Ask(Queries { delay: 6000, count: 2, ..ONE })],
            verdicts: &[("lost_in_network/no_reply", 2)],
            findings: &["~slow_resolver"],
        },
        Scenario {
            name: "late replies disprove a block, even if the last query's comes first",
            steps: &[
                Ask(Queries { delay: 6900, ..ONE }),
                Ask(Queries { delay: 6600, ..ONE }),
                Ask(Queries { delay: 6300, ..ONE }),
            ],
            verdicts: &[("lost_in_network/no_reply", 3)],
            findings: &["+path_blocked", "-path_blocked", "~slow_resolver", "+slow_resolver"],
        },
        Scenario {
            name: "one late reply is no finding",
            steps: &[Ask(Queries { delay: 6000, ..ONE })],
            verdicts: &[("lost_in_network/no_reply", 1)],
            findings: &[],
        },
        Scenario {
            name: "a resolver on this node that is slow with the cluster's names is slow itself",
            steps: &[Given(kubernetes), Ask(Queries { backend: LOCAL_BACKEND, ..SLOW })],
            verdicts: &[("ok", 5)],
            findings: &["+slow_resolver/resolver"],
        },
        Scenario {
            name: "a quick handshake clears the network",
            steps: &[Given(kubernetes), Ask(SLOW), Ask(Queries { fate: HandshakeAccepted, ..ONE })],
            verdicts: &[("ok", 5)],
            findings: &["+slow_resolver/resolver"],
        },
        Scenario {
            name: "a slow handshake blames the network",
            steps: &[
                Given(kubernetes),
                Ask(SLOW),
                Ask(Queries { fate: HandshakeAccepted, delay: 3900, ..ONE }),
            ],
            verdicts: &[("ok", 5)],
            findings: &["+slow_resolver/network"],
        },
        Scenario {
            name: "a resolver that is slow only with outside names waits for its upstream",
            steps: &[Given(kubernetes), Ask(Queries { name: OUTSIDE, ..SLOW }), Ask(ONE)],
            verdicts: &[("ok", 6)],
            findings: &["+slow_resolver/upstream"],
        },
        Scenario {
            name: "a slow upstream is the cause of its resolver's slowness",
            steps: &[
                Given(kubernetes),
                Ask(Queries {
                    name: OUTSIDE,
                    pod: RESOLVER_POD,
                    delay: 4000,
                    count: 5,
                    ..direct(VPC_RESOLVER)
                }),
                Ask(Queries { name: OUTSIDE, backend: LOCAL_BACKEND, ..SLOW }),
                Ask(Queries { backend: LOCAL_BACKEND, ..ONE }),
            ],
            verdicts: &[("ok", 11)],
            findings: &["+slow_resolver/upstream", "+slow_resolver/upstream <"],
        },
        Scenario {
            name: "a resolver that is slow although its upstream is quick is slow itself",
            steps: &[
                Given(kubernetes),
                Ask(Queries { name: OUTSIDE, backend: LOCAL_BACKEND, ..SLOW }),
                Ask(Queries { name: OUTSIDE, pod: RESOLVER_POD, delay: 5, ..direct(VPC_RESOLVER) }),
                Ask(Queries { backend: LOCAL_BACKEND, ..ONE }),
            ],
            verdicts: &[("ok", 7)],
            findings: &["+slow_resolver/resolver"],
        },
        Scenario {
            name: "a replica that takes 300 ms is a notice, which names it and its quick twin",
            steps: &[
                Given(kubernetes),
                Repeat(
                    12,
                    &[
                        Ask(Queries { delay: 300, ..ONE }),
                        Ask(Queries { backend: OTHER_BACKEND, ..ONE }),
                        Wait(100),
                    ],
                ),
            ],
            verdicts: &[("ok", 24)],
            findings: &["~slow_resolver"],
        },
        Scenario {
            name: "the odd name that takes 300 ms is no finding",
            steps: &[Repeat(
                30,
                &[Ask(Queries { delay: 300, ..ONE }), Ask(Queries { count: 4, ..ONE }), Wait(100)],
            )],
            verdicts: &[("ok", 150)],
            findings: &[],
        },
    ];
}
