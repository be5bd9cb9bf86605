//! A workload's search list multiplies its queries: it asks for a name with several suffixes in
//! vain, and only then for the name itself.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Cause;
use crate::{
    diagnose::{
        evidence::{Evidence, Impact, Severity, Subject, Words},
        lookups::{Lookup, LookupEnd},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
    },
    phrases::count,
    wire::dns::Name,
};

/// The fewest names that a lookup must ask for in vain to be counted.
const MIN_WASTED: usize = 2;
/// The fewest queries for the names themselves that make a finding.
const MIN_EXPANSIONS: u64 = 10;
/// The highest `ndots` that is advised. Most outside names have at least this many dots.
const ADVISED_NDOTS: usize = 2;

/// Keeps a case for each workload. A clue's amount is the number of queries that were wasted.
#[derive(Default)]
pub struct SearchPathRule;

impl Rule for SearchPathRule {
    type Reason = ();
    /// The workload's name.
    type Detail = Arc<str>;

    const DETAIL_IS_UNBOUNDED: bool = true;
    const FOLLOWS_DETOURS: bool = false;

    fn watches_lookups((): ()) -> bool {
        true
    }

    fn observe_lookup(&mut self, lookup: &Lookup<'_>, scene: &Scene<'_>) -> Option<Clue<Self>> {
        let was_found_last = lookup.has_searched()
            && lookup.end == LookupEnd::Resolved
            && lookup.suffix_of(lookup.deciding).is_root();
        let pod = lookup.asker.pod().filter(|_| was_found_last)?;
        // A client that searches although its ndots says not to would not obey a lower one either.
        let dots = lookup.name().dots();
        let is_for_ndots = scene.facts.search_list_of(pod).is_none_or(|list| dots < list.ndots);
        if !is_for_ndots || dots == 0 || lookup.names().count() <= MIN_WASTED {
            return None;
        }
        let amount = (lookup.tries().len() - lookup.deciding_tries().count()) as u64;
        let workload = scene.facts.pods.get(&pod)?.workload_label();
        Some(Clue { reason: (), server: None, detail: workload.into(), amount })
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        brief.case.queries >= MIN_EXPANSIONS
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let case = brief.case;
        let pod = case.latest_client().and_then(|asker| brief.facts.pods.get(&asker.pod()?));
        Cause::from(SearchPath {
            workload: brief.detail.clone(),
            wasted: case.amount,
            ndots: case.names.iter().map(Name::dots).fold(ADVISED_NDOTS, usize::min),
            has_musl: pod.and_then(|pod| pod.inside.as_ref()).is_some_and(|it| it.has_musl),
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SearchPath {
    workload: Arc<str>,
    /// The queries that were sent in vain. The finding's own count is of those that were needed.
    wasted: u64,
    /// The `ndots` under which the latest names would have been asked for at once.
    ndots: usize,
    has_musl: bool,
}

impl Evidence for SearchPath {
    const SEVERITY: Severity = Severity::Advice;

    fn subject(record: &FindingRecord) -> Subject {
        Subject::workload(record)
    }

    fn words(&self, impact: &Impact) -> Words {
        let needed = impact.queries;
        let sent = needed.saturating_add(self.wasted);
        let factor = sent as f64 / needed.max(1) as f64;
        let ndots = self.ndots;
        let next_step = if self.has_musl {
            let broken = if ndots == 1 { "db.shop" } else { "db.shop.svc" };
            format!(
                "End external names with a dot. Its image has musl, under which an ndots of {ndots} \
                 would stop names like {broken} from resolving"
            )
        } else {
            format!(
                "Set the dnsConfig option ndots to {ndots} in its pod template, or end external \
                 names with a dot"
            )
        };
        Words::new(
            format!(
                "The search list makes {} send {factor:.0} times the queries that it needs for \
                 full names: {} for {needed}",
                self.workload,
                count(sent, "query")
            ),
            next_step,
        )
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const fn miss(name: &'static str) -> Step {
        Ask(Queries { name, fate: NXDOMAIN, ..ONE })
    }

    const FULL_NAME: Step = Ask(Queries { name: "example.com", ..ONE });
    const WALK: &[Step] = &[
        miss("example.com.shop.svc.cluster.local"),
        miss("example.com.svc.cluster.local"),
        miss("example.com.cluster.local"),
        FULL_NAME,
        Wait(100),
    ];

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "ten walks through the search list are advice, until the name is asked directly",
            steps: &[Given(kubernetes), Repeat(10, WALK), Wait(200), FULL_NAME, Wait(8000)],
            verdicts: &[("ok", 41)],
            findings: &["+search_path", "-search_path"],
        },
        Scenario {
            name: "a pod with musl is not told to lower its ndots",
            steps: &[
                Given(|facts, _| search_list(facts, "")),
                Given(|facts, _| {
                    facts.pods.entry(POD).or_default().inside.as_mut().unwrap().has_musl = true
                }),
                Repeat(10, WALK),
            ],
            verdicts: &[("ok", 40)],
            findings: &["+search_path"],
        },
        Scenario {
            name: "a name that resolves nowhere gets no advice about ndots",
            steps: &[Repeat(
                20,
                &[
                    miss("example.com.shop.svc.cluster.local"),
                    miss("example.com.svc.cluster.local"),
                    miss("example.com.cluster.local"),
                    miss("example.com"),
                ],
            )],
            verdicts: &[("ok", 80)],
            findings: &["~lookup_failed/no_such_name"],
        },
        Scenario {
            name: "nine walks are too few",
            steps: &[Repeat(9, WALK)],
            verdicts: &[("ok", 36)],
            findings: &[],
        },
        Scenario {
            name: "a short name that the search list completes wastes nothing",
            steps: &[Repeat(
                20,
                &[
                    miss("db.data.shop.svc.cluster.local"),
                    Ask(Queries { name: "db.data.svc.cluster.local", ..ONE }),
                ],
            )],
            verdicts: &[("ok", 40)],
            findings: &[],
        },
    ];
}
