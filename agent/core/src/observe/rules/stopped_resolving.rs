//! A whole zone keeps failing while the rest of DNS works, or a name that the operator has asked to have watched does.

use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::{
    lookup_failed::is_only_probed_for,
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Details, SignalData, Subject},
};
use crate::{
    facts::{Facts, probes::ProbePurpose},
    observe::{
        IDLE,
        impact::Impact,
        lookups::{Learned, Lookup, LookupEnd, Miss},
        memory::{LastAnswer, NameDigest},
        verdict::{Judged, Leg, Outcome, is_private},
    },
    time::Time,
    wire::dns::{Name, Rcode},
};

/// How many lookups in a row must fail before a zone keeps failing.
const IN_A_ROW: u64 = 3;
/// The least time over which they must fail.
const LONG_ENOUGH: Duration = Duration::from_secs(8);
/// The most zones whose failures are counted at once.
const MAX_ZONES: usize = 1024;

/// Why its failing matters.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Standing {
    ForwardedZone,
    PrivateZone,
    WatchedName,
    PublicZone,
}

/// The failures since the last success. Each time is when a query was sent.
#[derive(Clone, Copy)]
struct Streak {
    first: Time,
    last: Time,
    failures: u64,
    is_told: bool,
}

#[derive(Default)]
pub struct StoppedResolvingRule {
    streaks: HashMap<(Standing, Name), Streak>,
    /// When each forwarded zone and watched name was last answered. A silence is known only after later answers.
    answered: HashMap<Name, Time>,
}

impl Rule for StoppedResolvingRule {
    type Reason = Standing;
    /// The zone or the watched name, whether it is denied, and when it began to fail.
    type Detail = (Name, bool, Time);
    type Signal = StoppedResolving;

    const OPTIONS: RuleOptions = RuleOptions {
        has_unbounded_detail: true,
        takes_no_excuse: true,
        counts_failures: true,
        follows_detours: false,
        ..RuleOptions::DEFAULT
    };

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, context: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        match event {
            Event::Failure(judged) | Event::Other(judged) => {
                let (standing, name) = listed_for(judged, context.facts)?;
                self.count_query(standing, name, judged)
            }
            Event::Lookup(lookup, _)
                if lookup.end == LookupEnd::Resolved && self.streaks.is_empty() =>
            {
                None
            }
            Event::Lookup(lookup, known) => self.count_lookup(lookup, known, context),
            Event::Sweep => {
                self.streaks.retain(|_, streak| context.now < streak.last + IDLE);
                self.answered.retain(|_, time| context.now < *time + IDLE);
                None
            }
            _ => None,
        }
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        if view.reason == Standing::PublicZone { Proof::Notice } else { Proof::Full }
    }

    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        listed_for(judged, view.facts) == Some((view.reason, &view.detail.0))
            && is_success(view.reason, judged)
    }

    fn began(view: &CaseView<'_, Self>) -> Option<Time> {
        Some(view.detail.2)
    }

    fn signal(view: &CaseView<'_, Self>) -> StoppedResolving {
        let (zone, is_denied, _) = view.detail;
        let last_answer = view.memory.of_zone(zone, view.facts.calendar.date(view.now));
        let failed_last = view.facts.calendar.date(view.case.last_bad);
        StoppedResolving {
            standing: view.reason,
            zone: Some(zone.typed()),
            names: view.case.typed_names(),
            failures: view.case.amount,
            is_denied: *is_denied,
            rcode: view.case.example.reply_status.rcode.map(|rcode| rcode.mnemonic().into()),
            last_answer: last_answer
                .filter(|it| it.time < failed_last && view.reason != Standing::WatchedName)
                .cloned(),
        }
    }
}

/// The forwarded zone that a DNS pod's query is for, or the watched name that a scheduled probe is for.
#[inline(always)]
fn listed_for<'a>(judged: &Judged<'_>, facts: &'a Facts) -> Option<(Standing, &'a Name)> {
    let (zones, watched) = (&facts.node.forwarded_zones, &facts.settings.watched_names);
    if judged.leg == Leg::Upstream {
        let name = &judged.journey.question.as_ref()?.name;
        let zone =
            zones.iter().filter(|zone| name.is_in(zone)).max_by_key(|zone| zone.wire_len())?;
        return Some((Standing::ForwardedZone, zone));
    }
    if watched.is_empty() || judged.journey.purpose(facts) != Some(ProbePurpose::Scheduled) {
        return None;
    }
    let name = &judged.journey.question.as_ref()?.name;
    Some((Standing::WatchedName, watched.iter().find(|it| *it == name)?))
}

fn is_success(standing: Standing, judged: &Judged<'_>) -> bool {
    let is_denied =
        judged.journey.reply.as_ref().is_some_and(|it| it.status.rcode == Some(Rcode::NXDOMAIN));
    judged.outcome == Outcome::Ok && !(is_denied && standing == Standing::WatchedName)
}

impl StoppedResolvingRule {
    fn count_query(
        &mut self,
        standing: Standing,
        name: &Name,
        judged: &Judged<'_>,
    ) -> Option<RuleMatch<Self>> {
        let sent = judged.journey.sent;
        if is_success(standing, judged) {
            self.streaks.remove(&(standing, name.clone()));
            self.answered.insert(name.clone(), sent);
            return None;
        }
        let is_denied = judged.outcome == Outcome::Ok;
        let has_failed = is_denied || judged.outcome.verdict().is_failure();
        if !has_failed || self.answered.get(name).is_some_and(|answered| *answered > sent) {
            return None;
        }
        self.count_failure(standing, name.clone(), is_denied, sent)
    }

    fn count_lookup(
        &mut self,
        lookup: &Lookup<'_>,
        known: Option<NameDigest>,
        context: &RuleContext<'_>,
    ) -> Option<RuleMatch<Self>> {
        let query = lookup.deciding;
        if lookup.end == LookupEnd::Resolved {
            let zone = query.question.name.zone();
            self.streaks
                .retain(|(standing, it), _| *it != zone || *standing == Standing::ForwardedZone);
            return None;
        }
        if is_only_probed_for(&lookup.question()) {
            return None;
        }
        let now = context.facts.calendar.date(context.now);
        let is_denied = lookup.end == LookupEnd::Missed(Miss::NoSuchName);
        let (query, last) = if is_denied {
            // The zone's own servers would deny a name with their own SOA record. One from above shows that they are
            // no longer asked.
            let known = known?;
            let last = context.memory.get(known, now)?;
            let query =
                lookup.tries().iter().find(|it| NameDigest::of_name(&it.question.name) == known)?;
            let is_from_above = query.status.zone_labels? < last.zone_labels.unwrap_or(2);
            (is_from_above
                && query.learned == Learned::NoName
                && !query.question.name.is_cluster_name())
            .then_some((query, last))?
        } else {
            // A name that never resolved and is only tried under a search domain is no name of that zone's.
            let is_meant = known.is_some() || lookup.suffix_of(query).is_root();
            let is_the_zones = matches!(query.learned, Learned::Failure(_))
                && context.domains.is_dead(&query.question, query.sent);
            (
                query,
                context
                    .memory
                    .of_zone(&query.question.name.zone(), now)
                    .filter(|_| is_meant && is_the_zones)?,
            )
        };
        let standing =
            if is_private(last.address) { Standing::PrivateZone } else { Standing::PublicZone };
        let zone = query.question.name.zone();
        let has_resolved_since = context
            .memory
            .of_zone(&zone, now)
            .is_some_and(|it| it.time > context.facts.calendar.date(query.sent));
        if has_resolved_since {
            return None;
        }
        self.count_failure(standing, zone, is_denied, query.sent)
    }

    fn count_failure(
        &mut self,
        standing: Standing,
        zone: Name,
        is_denied: bool,
        sent: Time,
    ) -> Option<RuleMatch<Self>> {
        let key = (standing, zone);
        if self.streaks.len() >= MAX_ZONES && !self.streaks.contains_key(&key) {
            return None;
        }
        let streak = self.streaks.entry(key.clone()).or_insert(Streak {
            first: sent,
            last: sent,
            failures: 0,
            is_told: false,
        });
        streak.last = streak.last.max(sent);
        streak.failures += 1;
        if streak.failures < IN_A_ROW || streak.last < streak.first + LONG_ENOUGH {
            return None;
        }
        // The first match brings the earlier failures with it.
        let amount = if std::mem::replace(&mut streak.is_told, true) { 1 } else { streak.failures };
        Some(RuleMatch::new(standing, None, (key.1, is_denied, streak.first)).with_amount(amount))
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StoppedResolving {
    pub standing: Standing,
    /// The zone, or the watched name. It is `None` once the names that pods asked for have been forgotten.
    pub zone: Option<String>,
    pub names: Vec<String>,
    /// How many lookups have failed, or for a forwarded zone or a watched name how many queries.
    pub failures: u64,
    pub is_denied: bool,
    /// That of the latest query, if it got a reply.
    pub rcode: Option<String>,
    pub last_answer: Option<LastAnswer>,
}

impl StoppedResolving {
    /// Whether its zone is known from the configuration, and not from what pods asked for.
    pub fn is_configured(&self) -> bool {
        matches!(self.standing, Standing::ForwardedZone | Standing::WatchedName)
    }
}

impl SignalData for StoppedResolving {
    const REASONS: &[&str] = Standing::VARIANTS;

    fn reason(&self) -> Option<&str> {
        Some(self.standing.into())
    }

    fn details(&self) -> Details {
        Details {
            names: self.names.clone(),
            zone: self.zone.clone(),
            last_answer: self.last_answer.clone(),
            ..Details::default()
        }
    }

    fn subject(&self, _: &Impact) -> Subject {
        Subject::Zone(self.zone.clone())
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::{
        facts::probes::{ProbePurpose, ProbeSocket},
        testing::scenario::prelude::*,
        wire::{dns::Name, packet::Transport},
    };

    const PG: &str = "pg.corp.example";
    const PRIVATE: Fate = Replied(build::private_reply);
    const FORWARDER: &str = "10.0.0.53:53";
    const FORWARDS: Step =
        Given(|facts, _| facts.node.forwarded_zones = vec![Name::parse("corp.example").unwrap()]);

    /// One lookup of `name`, one of a name that works, and a pause.
    const fn round(name: &'static str, fate: Fate) -> [Step; 3] {
        [
            Ask(Queries { name, fate, ..ONE }),
            Ask(Queries { name: "www.example.com", ..ONE }),
            Wait(3000),
        ]
    }

    const fn forwarded(fate: Fate, server: &'static str) -> Step {
        Ask(Queries { pod: RESOLVER_POD, name: PG, fate, ..direct(server) })
    }

    const UPSTREAM_WORKS: Step =
        Ask(Queries { pod: RESOLVER_POD, name: "www.example.com", ..direct(VPC_RESOLVER) });

    const WATCHES: Step =
        Given(|facts, _| facts.settings.watched_names = vec![Name::parse(PG).unwrap()]);
    const PROBE_SOCKET: Step = Given(|facts, now| {
        let socket = ProbeSocket { pod: Some(POD), transport: Transport::Udp, port: 4000 };
        facts.probes.open(socket, ProbePurpose::Scheduled, now);
    });

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a zone that gave private addresses and now fails is a fault, until it resolves again",
            steps: &[
                Repeat(2, &round(PG, PRIVATE)),
                Repeat(8, &round(PG, Answered(2))),
                Repeat(6, &round(PG, PRIVATE)),
            ],
            verdicts: &[("error_answer/servfail", 8), ("ok", 24)],
            findings: &[
                "~error_answer/servfail",
                "+stopped_resolving/private_zone",
                "~error_answer/servfail <",
                "-stopped_resolving/private_zone",
            ],
        },
        Scenario {
            name: "one that gave public addresses is a notice",
            steps: &[Repeat(2, &round(PG, ONE.fate)), Repeat(8, &round(PG, Answered(2)))],
            verdicts: &[("error_answer/servfail", 8), ("ok", 12)],
            findings: &[
                "~error_answer/servfail",
                "~stopped_resolving/public_zone",
                "~error_answer/servfail <",
            ],
        },
        Scenario {
            name: "one that never resolved is only a dead domain",
            steps: &[Ask(ONE), Repeat(8, &round(PG, Answered(2)))],
            verdicts: &[("error_answer/servfail", 8), ("ok", 9)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "one broken name among others that resolve is no zone's fault",
            steps: &[Repeat(
                8,
                &[
                    Repeat(1, &round(PG, PRIVATE)),
                    Repeat(1, &round("old.corp.example", Answered(2))),
                ],
            )],
            verdicts: &[("error_answer/servfail", 8), ("ok", 24)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "a private zone that the root now denies has lost its forwarder",
            steps: &[
                Repeat(2, &round(PG, PRIVATE)),
                Repeat(5, &round(PG, Replied(|query| build::denial(query, 0)))),
            ],
            verdicts: &[("ok", 14)],
            findings: &[
                "~lookup_failed/no_such_name",
                "+stopped_resolving/private_zone",
                "~lookup_failed/no_such_name <",
            ],
        },
        Scenario {
            name: "a zone whose own forwarder has died is a fault on the DNS pod's node",
            steps: &[
                Given(kubernetes),
                FORWARDS,
                Repeat(8, &[forwarded(Lost, FORWARDER), UPSTREAM_WORKS, Wait(3000)]),
            ],
            verdicts: &[("lost_in_network/no_reply", 8), ("ok", 8)],
            findings: &[
                "~lost_in_network/no_reply",
                "+stopped_resolving/forwarded_zone",
                "~lost_in_network/no_reply <",
            ],
        },
        Scenario {
            name: "two late replies from that forwarder are not three failures",
            steps: &[
                Given(kubernetes),
                FORWARDS,
                Repeat(
                    2,
                    &[
                        Ask(Queries {
                            pod: RESOLVER_POD,
                            name: PG,
                            delay: 9000,
                            ..direct(FORWARDER)
                        }),
                        Repeat(10, &[UPSTREAM_WORKS, Wait(3000)]),
                    ],
                ),
            ],
            verdicts: &[("lost_in_network/no_reply", 2), ("ok", 20)],
            findings: &[
                "~lost_in_network/no_reply",
                "-lost_in_network/no_reply",
                "~lost_in_network/no_reply",
                "-lost_in_network/no_reply",
                "~slow_resolver/upstream",
            ],
        },
        Scenario {
            name: "it is none while its second forwarder answers",
            steps: &[
                Given(kubernetes),
                FORWARDS,
                UPSTREAM_WORKS,
                Repeat(
                    8,
                    &[
                        forwarded(Answered(2), FORWARDER),
                        forwarded(PRIVATE, "10.0.0.54:53"),
                        Wait(3000),
                    ],
                ),
            ],
            verdicts: &[("error_answer/servfail", 8), ("ok", 9)],
            findings: &["~error_answer/servfail"],
        },
        Scenario {
            name: "a watched name that is denied is a fault although it never resolved",
            steps: &[
                WATCHES,
                Repeat(
                    4,
                    &[
                        PROBE_SOCKET,
                        Ask(Queries { name: PG, fate: NXDOMAIN, port: Some(4000), ..ONE }),
                        Wait(5000),
                    ],
                ),
            ],
            verdicts: &[],
            findings: &["+stopped_resolving/watched_name"],
        },
    ];
}
