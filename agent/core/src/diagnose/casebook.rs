//! Keeps one rule's cases, and publishes each as a finding while it holds.

use std::{collections::BTreeMap, time::Duration};

use super::{
    case::{Asker, Case},
    causes::Cause,
    evidence::{Impact, MAX_AFFECTED},
    finding::{Change, Finding, FindingState, Update},
    rule::{Brief, Clue, Rule, Scene, Standing},
    verdict::{Judged, Verdict},
};
use crate::{facts::BackendRef, wire::packet::Endpoint};

/// Once one kind and reason has this many cases, further servers share a single case.
const MAX_SERVERS: usize = 16;
/// The same happens for every kind once all the rules together have this many cases.
const MAX_CASES: usize = 256;

/// What the clues of one case agree in.
type CaseKey<R> = (<R as Rule>::Reason, Option<Endpoint>, <R as Rule>::Detail);

/// A case, and its finding if it has one.
pub struct FiledCase {
    pub case: Case,
    pub published: Option<Update>,
}

#[derive(Default)]
pub struct Casebook<R: Rule> {
    rule: R,
    cases: BTreeMap<CaseKey<R>, FiledCase>,
}

impl<R: Rule> Casebook<R> {
    /// Shows a query to the rule and to its cases. The query is added to a case only if `is_news`.
    ///
    /// Whether it `FAILED` is a constant, so that a healthy query costs next to nothing in a rule that
    /// looks only at failures.
    #[inline]
    pub fn observe<const FAILED: bool>(
        &mut self,
        judged: &Judged<'_>,
        is_news: bool,
        scene: &mut Scene<'_>,
    ) {
        let clue = if FAILED {
            self.rule.observe_failure(judged, scene)
        } else {
            self.rule.observe_other(judged, scene)
        };
        if !self.cases.is_empty() && judged.outcome.verdict() != Verdict::Unanswered {
            self.note_recovery(judged, clue.as_ref(), scene);
        }
        if is_news && let Some(clue) = clue {
            self.add(clue, judged, scene);
        }
    }

    pub fn observe_late(&mut self, judged: &Judged<'_>, latency: Duration, scene: &mut Scene<'_>) {
        if let Some(clue) = self.rule.observe_late(judged, latency) {
            self.add(clue, judged, scene);
        }
    }

    pub fn expire(&mut self, scene: &Scene<'_>) {
        self.rule.expire(scene.now, scene.facts);
    }

    pub fn cases(&self) -> impl Iterator<Item = &FiledCase> {
        self.cases.values()
    }

    /// Adds a query to the case that `clue` names, and opens that case if need be.
    pub fn add(&mut self, clue: Clue<R>, judged: &Judged<'_>, scene: &mut Scene<'_>) {
        let mut key = (clue.reason, clue.server, clue.detail);
        if !self.cases.contains_key(&key) {
            let alike = self.cases.keys().filter(|(reason, ..)| *reason == clue.reason);
            let is_crowded = alike.count() >= MAX_SERVERS;
            if is_crowded && R::DETAIL_IS_UNBOUNDED {
                return;
            }
            // Cluster DNS keeps a case of its own, so that noise about others cannot hide it.
            let is_cluster_dns = scene.facts.is_cluster_dns(judged.journey.asked.to.ip);
            if *scene.case_count >= MAX_CASES || (is_crowded && !is_cluster_dns) {
                key.1 = None;
            }
        }
        let filed = self.cases.entry(key).or_insert_with(|| {
            *scene.case_count += 1;
            FiledCase { case: Case::new(judged, scene.now), published: None }
        });
        filed.case.add(judged, clue.amount, scene.facts);
    }

    /// Marks the cases whose traffic has just ended in another way than theirs did.
    fn note_recovery(
        &mut self,
        judged: &Judged<'_>,
        clue: Option<&Clue<R>>,
        scene: &mut Scene<'_>,
    ) {
        let sent = judged.journey.sent;
        for (key, FiledCase { case, .. }) in &mut self.cases {
            let (reason, server, detail) = key;
            let is_own_case = clue.is_some_and(|clue| {
                (&clue.reason, &clue.server, &clue.detail) == (reason, server, detail)
            });
            let is_newer = sent > case.last_good.max(case.last_bad);
            if !is_own_case && is_newer && R::is_same_traffic(&brief(key, case, scene), judged) {
                case.last_good = sent;
            }
        }
    }

    /// Opens, updates and resolves the findings of this rule's cases.
    pub fn review(&mut self, scene: &mut Scene<'_>, publish: &mut dyn FnMut(&Update, Change)) {
        let count_before = self.cases.len();
        self.cases.retain(|key, FiledCase { case, published }| {
            let mut brief = brief::<R>(key, case, scene);
            let standing = standing(&mut brief, published.is_some());
            let cause = (standing == Standing::Holds).then(|| R::conclude(&brief));
            // A case can change its kind, as when loss turns out to be a blocked path.
            let kind = cause.as_ref().map(Cause::kind);
            if let Some(mut old) = published.take_if(|old| Some(old.finding.cause.kind()) != kind) {
                old.finding.resolve(brief.facts.calendar.date(brief.now));
                publish(&old, Change::State);
            }
            if let Some(cause) = cause {
                let (update, change) = refresh(published.take(), cause, &brief);
                if let Some(change) = change {
                    publish(&update, change);
                }
                *published = Some(update);
            }
            standing != Standing::Over
        });
        *scene.case_count -= count_before - self.cases.len();
    }
}

fn brief<'a, R: Rule>(
    (reason, server, detail): &'a CaseKey<R>,
    case: &'a Case,
    scene: &'a mut Scene<'_>,
) -> Brief<'a, R> {
    Brief {
        reason: *reason,
        server: *server,
        detail,
        case,
        now: scene.now,
        facts: scene.facts,
        paths: scene.paths,
        answering: scene.answering,
    }
}

fn standing<R: Rule>(brief: &mut Brief<'_, R>, is_published: bool) -> Standing {
    if let Some(standing) = R::overrule(brief) {
        return standing;
    }
    let is_proven = R::is_proven(brief);
    let has_ended =
        brief.case.is_idle(brief.now) || brief.case.has_recovered(brief.now, brief.facts);
    // After a stall, a case can be over by the time that it is first seen. It is still told once.
    let is_untold = is_proven && !is_published;
    if has_ended && !is_untold {
        Standing::Over
    } else if is_proven {
        Standing::Holds
    } else {
        Standing::Unproven
    }
}

/// The finding for a case as it stands now, and how it differs from the `old` one, if that matters.
fn refresh<R: Rule>(
    old: Option<Update>,
    cause: Cause,
    brief: &Brief<'_, R>,
) -> (Update, Option<Change>) {
    let time = brief.facts.calendar.date(brief.now);
    let (impact, askers) = impact(brief);
    let Some(old) = old else {
        let finding = Finding::open(time, cause, impact);
        return (Update { finding, askers }, Some(Change::State));
    };
    let gist = |cause: &Cause| (cause.confidence(), cause.particulars().scope);
    let change = if gist(&old.finding.cause) != gist(&cause) {
        Some(Change::State)
    } else {
        (askers.len() != old.askers.len()).then_some(Change::Clients)
    };
    let finding = Finding { id: old.finding.id, state: FindingState::Open, time, cause, impact };
    (Update { finding, askers }, change)
}

/// What a case has hit, and all the clients that its finding is about.
fn impact<R: Rule>(brief: &Brief<'_, R>) -> (Impact, Vec<Asker>) {
    let Brief { case, facts, .. } = *brief;
    let mut clients = case.ranked();
    clients.retain(|(asker, _)| R::involves(brief, *asker));
    let named = || clients.iter().take(MAX_AFFECTED);
    let impact = Impact {
        node: facts.node.name.clone(),
        nameserver: Some(case.example.nameserver.ip),
        backend: case.example.backend.map(|backend| BackendRef::new(backend, facts)),
        transport: Some(case.example.transport),
        since: facts.calendar.date(case.since),
        queries: case.queries,
        clients: clients.len(),
        affected: named().map(|(_, client)| (*client).clone()).collect(),
        node_as_client: named().position(|(asker, _)| *asker == Asker::Node),
    };
    (impact, clients.into_iter().map(|(asker, _)| asker).collect())
}
