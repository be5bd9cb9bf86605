//! A workload's search list multiplies its queries: it asks for a name with several suffixes in
//! vain, and only then for the name itself.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Severity, SignalData, Subject},
};
use crate::{
    observe::{impact::Impact, lookups::LookupEnd},
    wire::dns::Name,
};

/// The fewest names that a lookup must ask for in vain to be counted.
const MIN_WASTED: usize = 2;
/// The fewest queries for the names themselves that make a finding.
const MIN_EXPANSIONS: u64 = 10;
/// The highest `ndots` that is advised. Most outside names have at least this many dots.
const ADVISED_NDOTS: usize = 2;

/// Keeps a case for each workload. A match's amount is the number of queries that were wasted.
#[derive(Default)]
pub struct SearchPathRule;

impl Rule for SearchPathRule {
    type Reason = ();
    /// The workload's name.
    type Detail = Arc<str>;
    type Signal = SearchPath;

    const OPTIONS: RuleOptions =
        RuleOptions { has_unbounded_detail: true, follows_detours: false, ..RuleOptions::DEFAULT };

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, context: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Lookup(lookup, _) = event else { return None };
        let was_found_last = lookup.has_searched()
            && lookup.end == LookupEnd::Resolved
            && lookup.suffix_of(lookup.deciding).is_root();
        if !was_found_last {
            return None;
        }
        let pod = lookup.client_id.pod()?;
        // A client that searches although its ndots says not to would not obey a lower one either.
        let dots = lookup.name().dots();
        let is_for_ndots = context.facts.search_list_of(pod).is_none_or(|list| dots < list.ndots);
        if !is_for_ndots || dots == 0 || lookup.names().count() <= MIN_WASTED {
            return None;
        }
        let amount = (lookup.tries().len() - lookup.deciding_tries().count()) as u64;
        let workload = context.facts.pods.get(&pod)?.workload_label();
        Some(RuleMatch::new((), None, workload.into()).with_amount(amount))
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        Proof::full_if(view.case.queries >= MIN_EXPANSIONS)
    }

    fn signal(view: &CaseView<'_, Self>) -> SearchPath {
        let case = view.case;
        let pod = case.latest_client().and_then(|client_id| view.facts.pods.get(&client_id.pod()?));
        SearchPath {
            workload: view.detail.clone(),
            wasted: case.amount,
            ndots: case.names.iter().map(Name::dots).fold(ADVISED_NDOTS, usize::min),
            has_musl: pod.and_then(|pod| pod.inside.as_ref()).is_some_and(|it| it.has_musl),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SearchPath {
    pub workload: Arc<str>,
    /// The queries that were sent in vain. The finding's own count is of those that were needed.
    pub wasted: u64,
    /// The `ndots` under which the latest names would have been asked for at once.
    pub ndots: usize,
    pub has_musl: bool,
}

impl SignalData for SearchPath {
    const SEVERITY: Severity = Severity::Advice;

    fn subject(&self, impact: &Impact) -> Subject {
        Subject::workload(impact)
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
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
