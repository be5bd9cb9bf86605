//! A backend does answer, but slowly enough to hurt.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    correlate::Exit,
    diagnose::{
        contrast::Comparison,
        degree::Gravity,
        evidence::{Blamed, Evidence, Impact, Words},
        rule::{Brief, Clue, Rule, Scene, Standing},
        traffic::QUICK,
        verdict::{Judged, Leg, Outcome},
    },
    facts::BackendRef,
    phrases::{latency, listed},
    time::Time,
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

/// Keeps a case for each backend that answers slowly. A clue's amount is its latency in microseconds.
#[derive(Default)]
pub struct SlowResolverRule;

impl Rule for SlowResolverRule {
    type Reason = ();
    type Detail = Slowness;

    const COMPARISON: Option<Comparison> = Some(Comparison::Failures { without: &[] });

    fn gravity((): (), slowness: &Slowness) -> Gravity {
        if *slowness == Slowness::Slow { Gravity::Silence } else { Gravity::Minor }
    }

    fn observe_other(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let delay = judged.journey.reply_delay().filter(|delay| *delay >= QUICK)?;
        (judged.outcome == Outcome::Ok && !judged.is_handshake()).then(|| clue(judged, delay))
    }

    fn observe_late(&mut self, judged: &Judged<'_>, latency: Duration) -> Option<Clue<Self>> {
        Some(clue(judged, latency))
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        let (count, threshold) = LAGS;
        match brief.detail {
            Slowness::Slow => brief.case.queries >= MIN_SLOW_REPLIES,
            Slowness::Lagging => {
                brief.case.queries >= count
                    && brief.share_of_path().is_some_and(|it| it.of_latest(count).1 >= threshold)
            }
        }
    }

    fn began(brief: &Brief<'_, Self>) -> Option<Time> {
        let share = brief.share_of_path().filter(|_| *brief.detail == Slowness::Lagging)?;
        Some(share.of_latest(LAGS.0).0.start)
    }

    fn overrule(brief: &mut Brief<'_, Self>) -> Option<Standing> {
        let (count, threshold) = CAUGHT_UP;
        let lagged = brief.is_published && *brief.detail == Slowness::Lagging;
        let has_caught_up = lagged && brief.share_of_path()?.since_latest(count) < threshold;
        has_caught_up.then_some(Standing::Over)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let case = brief.case;
        let mean_latency = Duration::from_micros(case.amount / case.queries.max(1));
        let server = case.example.destination();
        let is_quick = |&other: &_| {
            let path = brief.traffic.path(other);
            other.0 != server && path.is_some_and(|path| path.answers_quickly_since(case.since))
        };
        let others = brief.traffic.answering(case.since).filter(is_quick);
        let mut quick: Vec<_> =
            others.map(|(other, _)| BackendRef::new(other, brief.facts)).collect();
        quick.sort();
        quick.dedup();
        // The backends of cluster DNS are no contrast to a server that has nothing to do with it.
        quick.retain(|_| {
            brief.facts.is_cluster_dns(case.example.nameserver.ip) && !case.is_outside()
        });
        Cause::from(SlowResolver {
            slowness: *brief.detail,
            bottleneck: bottleneck(brief, mean_latency),
            server: brief.blamed(),
            backend: brief.destination(),
            mean_latency,
            quick,
            upstream: case
                .example
                .provenance
                .as_ref()
                .and_then(|it| it.upstream())
                .map(|leg| leg.server.ip),
        })
    }
}

fn clue(judged: &Judged<'_>, latency: Duration) -> Clue<SlowResolverRule> {
    Clue {
        reason: (),
        server: Some(judged.destination()),
        detail: if latency >= SLOW { Slowness::Slow } else { Slowness::Lagging },
        amount: latency.as_micros() as u64,
    }
}

/// Where the time goes, if this node has seen something that tells.
fn bottleneck(brief: &Brief<'_, SlowResolverRule>, mean_latency: Duration) -> Option<Bottleneck> {
    let Brief { case, facts, traffic, .. } = *brief;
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
        (network_is_quick && !case.is_outside()).then_some(Bottleneck::Resolver)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SlowResolver {
    slowness: Slowness,
    pub bottleneck: Option<Bottleneck>,
    server: Blamed,
    backend: BackendRef,
    pub mean_latency: Duration,
    /// The other backends of cluster DNS that answered quickly meanwhile.
    quick: Vec<BackendRef>,
    /// The upstream that was asked on behalf of the latest query, if this node saw that.
    upstream: Option<IpAddr>,
}

impl Evidence for SlowResolver {
    const REASONS: &[&str] = Bottleneck::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        self.bottleneck.map(Into::into)
    }

    fn variant(&self) -> &'static str {
        if self.slowness == Slowness::Lagging { "lagging" } else { "" }
    }

    fn words(&self, impact: &Impact) -> Words {
        let node = impact.node();
        let host = self.backend.host();
        let mut seen = format!(
            "{} took {} on average to answer {}",
            self.server,
            latency(self.mean_latency),
            impact.queries()
        );
        if !self.quick.is_empty() {
            seen += &format!("; {} answered in under {}", listed(&self.quick), latency(QUICK));
        }
        let (guess, next_step) = match (self.bottleneck, impact.leg) {
            (Some(Bottleneck::Resolver), _) => (
                Some(if impact.ties.is_outside {
                    "It was not waiting for an upstream, so the time goes to that resolver"
                } else {
                    "It is slow for names that need no upstream, and the network is quick, so the time goes to that resolver"
                }),
                "Look for CPU throttling of that resolver, and give it more CPU or more replicas"
                    .into(),
            ),
            (Some(Bottleneck::Upstream), Some(Leg::Upstream)) => (
                Some("It is that resolver's upstream"),
                format!(
                    "Time it from {node} with `dig @{}`. If it is slow there too, forward to \
                     another upstream, or cache for longer",
                    self.backend.ip
                ),
            ),
            (Some(Bottleneck::Upstream), _) if let Some(upstream) = self.upstream => (
                Some("It spent most of that time waiting for an upstream"),
                format!(
                    "Time each of its upstreams from {node}. The last that it asked was {upstream}"
                ),
            ),
            (Some(Bottleneck::Upstream), _) => (
                Some(
                    "It answers the cluster's own names quickly, so the time goes to its upstream",
                ),
                format!("Trace on {host}, where the upstream leg shows which upstream is slow"),
            ),
            (Some(Bottleneck::Network), _) => (
                Some("A TCP handshake takes nearly as long, so the time goes to the network"),
                format!(
                    "Look for a full link or queue between {node} and {host}: `tc -s qdisc` on both"
                ),
            ),
            (None, _) => (
                None,
                format!(
                    "Trace on {host}. If the replies are quick there, the time goes to the network; \
                     if not, to that resolver or its upstream"
                ),
            ),
        };
        Words { seen, guess, next_step }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const SLOW: Queries = Queries { delay: 4000, count: 5, ..ONE };
    const OUTSIDE: &str = "example.com";

    pub const SCENARIOS: &[Scenario] = &[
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
