//! A workload's search list multiplies its queries: it asks for a name with several suffixes in
//! vain, and only then for the name itself.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Cause;
use crate::{
    diagnose::{
        case::Asker,
        evidence::{Evidence, Impact, Severity, Subject, Words},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Judged, Leg},
    },
    facts::{Facts, PodId},
    phrases::count,
    time::Time,
    wire::dns::{Question, Rcode},
};

/// How many misses are remembered for each pod. That is enough for two lookups at once, each of A
/// and AAAA through a search list of six.
const REMEMBERED: usize = 24;
/// How long one lookup may take to walk its search list.
const ONE_LOOKUP: Duration = Duration::from_secs(2);
/// The fewest queries that a lookup must waste to be counted.
const MIN_WASTED: u64 = 2;
/// The fewest such lookups that make a finding.
const MIN_EXPANSIONS: u64 = 10;

/// Keeps a case for each workload. A clue's amount is the number of queries that were wasted.
#[derive(Default)]
pub struct SearchPathRule {
    /// Each pod's latest questions for names that do not exist, with when they were sent.
    misses: HashMap<PodId, VecDeque<(Time, Question)>>,
}

impl SearchPathRule {
    /// Takes in an answered question, and returns how many were wasted on the way to it.
    fn wasted_before(&mut self, pod: PodId, sent: Time, question: &Question, rcode: Rcode) -> u64 {
        let mut wasted = 0;
        if let Some(misses) = self.misses.get_mut(&pod) {
            while misses.pop_front_if(|(time, _)| *time + ONE_LOOKUP < sent).is_some() {}
            misses.retain(|(_, miss)| {
                let is_expansion =
                    miss.qtype == question.qtype && miss.name.extends(&question.name);
                wasted += u64::from(is_expansion);
                !is_expansion
            });
        }
        if rcode == Rcode::NXDOMAIN && wasted == 0 {
            let misses = self.misses.entry(pod).or_default();
            if misses.len() == REMEMBERED {
                misses.pop_front();
            }
            misses.push_back((sent, question.clone()));
        }
        wasted
    }
}

impl Rule for SearchPathRule {
    type Reason = ();
    /// The workload's name.
    type Detail = Arc<str>;

    const DETAIL_IS_UNBOUNDED: bool = true;

    fn observe_other(&mut self, judged: &Judged<'_>, scene: &Scene<'_>) -> Option<Clue<Self>> {
        let journey = judged.journey;
        if judged.leg != Leg::Client || journey.counted {
            return None;
        }
        let pod = Asker::of(journey).pod()?;
        let rcode = journey.reply.as_ref()?.status.rcode?;
        let wasted = self.wasted_before(pod, journey.sent, journey.question.as_ref()?, rcode);
        if wasted < MIN_WASTED {
            return None;
        }
        let pod = scene.facts.pods.get(&pod)?;
        let workload = match &pod.identity {
            Some(identity) => format!("{}/{}", identity.namespace, identity.workload),
            None => pod.label(),
        };
        Some(Clue { reason: (), server: None, detail: workload.into(), amount: wasted })
    }

    fn expire(&mut self, now: Time, facts: &Facts) {
        self.misses.retain(|&pod, misses| {
            facts.exists(pod) && misses.back().is_some_and(|(time, _)| now < *time + ONE_LOOKUP)
        });
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        brief.case.queries >= MIN_EXPANSIONS
    }

    /// The fix shows when the same name is asked for without the misses before it.
    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        judged.journey.question == brief.case.example.question
            && brief.case.has_same_client(judged, brief.facts)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        Cause::from(SearchPath { workload: brief.detail.clone(), wasted: brief.case.amount })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SearchPath {
    workload: Arc<str>,
    /// The queries that were sent in vain. The finding's own count is of those that were needed.
    wasted: u64,
}

impl Evidence for SearchPath {
    const SEVERITY: Severity = Severity::Advice;

    /// The workload. A pod that has no names is taken for a workload of its own.
    fn subject(record: &FindingRecord) -> Subject {
        match record.affected.first() {
            Some(client) if client.workload.is_some() => {
                Subject::of((&client.namespace, &client.workload))
            }
            client => Subject::of((&record.node, client.map(|client| &client.interface))),
        }
    }

    fn words(&self, impact: &Impact) -> Words {
        let needed = impact.queries;
        let sent = needed.saturating_add(self.wasted);
        let factor = sent as f64 / needed.max(1) as f64;
        Words::new(
            format!(
                "The search list makes {} send {factor:.0} times the queries that it needs for \
                 full names: {} for {needed}",
                self.workload,
                count(sent, "query")
            ),
            "Set the dnsConfig option ndots to 2 in its pod template, or end external names with \
             a dot",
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
