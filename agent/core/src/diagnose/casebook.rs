//! Keeps one rule's cases, and decides where each of them stands.

use std::{collections::BTreeMap, time::Duration};

use super::{
    case::{Asker, Case, IDLE, RELAPSE},
    contrast::Comparison,
    degree::{Failures, Gravity, Hurt},
    evidence::Severity,
    excuse::Excuse,
    filed::FiledCase,
    finding::Update,
    lookups::{Lookup, LookupEnd},
    rule::{Brief, Clue, Rule, Scene, Standing},
    traffic::Population,
    verdict::{Judged, Leg, Verdict},
};
use crate::{time::Time, wire::packet::Endpoint};

/// Once one kind, reason and excuse has this many cases, further servers share a single case.
const MAX_SERVERS: usize = 16;
/// The same happens for every kind once all the rules together have this many cases. Excused queries
/// get only half of that room, so that they can never take it from a fault.
const MAX_CASES: usize = 256;
/// A case that has just seen a success does not look for another one for this long.
const RECOVERY_SPACING: Duration = Duration::from_millis(100);

/// What the failures that are counted together agree in.
type Trouble<R> = (<R as Rule>::Reason, <R as Rule>::Detail, Option<Excuse>);
/// What the clues of one case agree in: the trouble, and the server that is blamed for it.
type CaseKey<R> = (Trouble<R>, Option<Endpoint>);

#[derive(Default)]
pub struct Casebook<R: Rule> {
    rule: R,
    cases: BTreeMap<CaseKey<R>, FiledCase>,
    /// The failures of each trouble that is a matter of degree. They are counted across its cases,
    /// because one workload's queries are spread over all the backends.
    failures: BTreeMap<Trouble<R>, Failures>,
    /// When the last failure of each fault that has lately resolved was sent.
    resolved: BTreeMap<CaseKey<R>, Time>,
}

impl<R: Rule> Casebook<R> {
    /// Shows a query to the rule and to its cases.
    ///
    /// Whether it `FAILED` is a constant, so that a healthy query costs next to nothing in a rule that
    /// looks only at failures.
    #[inline]
    pub fn observe<const FAILED: bool>(&mut self, judged: &Judged<'_>, scene: &mut Scene<'_>) {
        let clue = if FAILED {
            self.rule.observe_failure(judged, scene)
        } else {
            self.rule.observe_other(judged, scene)
        };
        if !self.cases.is_empty() && judged.outcome.verdict() != Verdict::Unanswered {
            self.note_recovery(judged, clue.as_ref(), scene);
        }
        if let Some(clue) = clue.filter(|_| !judged.journey.counted) {
            self.add(clue, judged, scene);
        }
    }

    pub fn observe_late(&mut self, judged: &Judged<'_>, latency: Duration, scene: &mut Scene<'_>) {
        if let Some(clue) = self.rule.observe_late(judged, latency) {
            self.add(clue, judged, scene);
        }
    }

    /// Shows a lookup to the rule and to its cases.
    #[inline]
    pub fn observe_lookup(&mut self, lookup: &Lookup<'_>, scene: &mut Scene<'_>) {
        if let Some(Clue { reason, server, detail, mut amount }) =
            self.rule.observe_lookup(lookup, scene)
        {
            for query in lookup.deciding_tries() {
                let amount = std::mem::take(&mut amount);
                let clue = Clue { reason, server, detail: detail.clone(), amount };
                query.as_judged(lookup.question(), scene.facts, |judged| {
                    self.add(clue, judged, scene)
                });
            }
        } else if !self.cases.is_empty() && lookup.end == LookupEnd::Resolved {
            for (((reason, ..), _), FiledCase { case, .. }) in &mut self.cases {
                if R::watches_lookups(*reason)
                    && case.example.question.as_ref().is_some_and(|it| lookup.is_for(&it.name))
                    && case.has_client(lookup.asker, scene.facts)
                {
                    case.note_success(lookup.asker, lookup.deciding.sent);
                }
            }
        }
    }

    /// Takes back a query that was counted as a silence, because its reply has come after all.
    pub fn retract(&mut self, judged: &Judged<'_>, scene: &Scene<'_>) {
        let Some(clue) = self.rule.observe_failure(judged, scene) else { return };
        // If two cases could have counted it, taking it from the excused one can hide no fault.
        for excuse in Excuse::ALL.map(Some).into_iter().chain([None]) {
            let key = ((clue.reason, clue.detail.clone(), excuse), clue.server);
            if self.cases.get_mut(&key).is_some_and(|filed| filed.case.retract(judged, scene.now)) {
                if let Some(failures) = self.failures.get_mut(&key.0) {
                    populations(judged, scene)
                        .for_each(|it| failures.remove(it, judged.journey.sent));
                }
                return;
            }
        }
    }

    pub fn expire(&mut self, scene: &Scene<'_>) {
        let now = scene.now;
        self.rule.expire(now, scene.facts);
        self.failures.retain(|_, failures| failures.expire(now));
        self.resolved.retain(|_, last_bad| now < *last_bad + RELAPSE * 2);
    }

    pub fn cases(&self) -> impl Iterator<Item = &FiledCase> {
        self.cases.values()
    }

    pub fn cases_mut(&mut self) -> impl Iterator<Item = &mut FiledCase> {
        self.cases.values_mut()
    }

    /// Adds a query to the case that `clue` names, and opens that case if need be.
    pub fn add(&mut self, clue: Clue<R>, judged: &Judged<'_>, scene: &mut Scene<'_>) {
        let gravity = R::gravity(clue.reason, &clue.detail);
        let key = ((clue.reason, clue.detail, scene.excuse), clue.server);
        let Some(key) = self.find_room(key, judged, scene) else { return };
        let hurt = (gravity != Gravity::Certain).then(|| self.weigh(&key, gravity, judged, scene));
        let earlier_failure = self.resolved.remove(&key);
        let filed = self.cases.entry(key).or_insert_with(|| {
            *scene.case_count += 1;
            FiledCase::new(Case::new(judged, earlier_failure, scene.facts))
        });
        filed.case.add(judged, clue.amount, scene.now, scene.facts);
        if let Some(hurt) = hurt.flatten() {
            filed.case.note_hurt(hurt);
        }
    }

    /// The key of the case that takes a clue, which is `key` itself unless there are too many.
    fn find_room(
        &self,
        key: CaseKey<R>,
        judged: &Judged<'_>,
        scene: &Scene<'_>,
    ) -> Option<CaseKey<R>> {
        if self.cases.contains_key(&key) {
            return Some(key);
        }
        let (trouble @ (reason, _, excuse), server) = &key;
        let alike = self.cases.keys().filter(|((it, _, why), _)| (it, why) == (reason, excuse));
        let is_crowded = alike.count() >= MAX_SERVERS;
        // Cluster DNS keeps a case of its own, so that noise about others cannot hide it.
        let is_cluster_dns = scene.facts.is_cluster_dns(judged.journey.asked.to.ip);
        let room = if excuse.is_some() { MAX_CASES / 2 } else { MAX_CASES };
        let must_share =
            *scene.case_count >= room || (is_crowded && (excuse.is_some() || !is_cluster_dns));
        (!is_crowded || !R::DETAIL_IS_UNBOUNDED)
            .then(|| (trouble.clone(), server.filter(|_| !must_share)))
    }

    /// Counts a failure that is a matter of degree, and says whom it hurts, if anyone.
    fn weigh(
        &mut self,
        key: &CaseKey<R>,
        gravity: Gravity,
        judged: &Judged<'_>,
        scene: &Scene<'_>,
    ) -> Option<Hurt> {
        let failures = self.failures.entry(key.0.clone()).or_default();
        populations(judged, scene).for_each(|it| failures.add(it, judged.journey.sent));
        if gravity == Gravity::Minor || scene.excuse.is_some() {
            return None;
        }
        // A workload that one backend hurts still loses the odd query to another, which is innocent.
        let is_explained = || {
            let mut hurting = self.cases.iter().filter(|(_, filed)| filed.case.hurt.is_some());
            let has_hurt = self.cases.get(key).is_some_and(|filed| filed.case.hurt.is_some());
            !has_hurt && hurting.any(|(other, _)| other.0 == key.0)
        };
        populations(judged, scene).find_map(|population| {
            let is_path = matches!(population, Population::Path(_));
            let share = failures.among(population, scene.traffic)?;
            let is_narrowest = is_path || judged.backend.is_none();
            let since = share.hurts_since(is_narrowest && gravity == Gravity::Silence)?;
            (is_path || !is_explained()).then_some(Hurt { population, since, confirmed: scene.now })
        })
    }

    /// Marks the cases whose traffic has just ended in another way than theirs did.
    fn note_recovery(
        &mut self,
        judged: &Judged<'_>,
        clue: Option<&Clue<R>>,
        scene: &mut Scene<'_>,
    ) {
        let sent = judged.journey.sent;
        for (key, filed) in &mut self.cases {
            let case = &filed.case;
            let is_known =
                case.last_good > case.last_bad && sent < case.last_good + RECOVERY_SPACING;
            let ((reason, detail, _), server) = key;
            if (is_known && !R::EACH_CLIENT_MUST_RECOVER) || R::watches_lookups(*reason) {
                continue;
            }
            let is_own_trouble = clue.is_some_and(|clue| {
                (&clue.reason, &clue.detail) == (reason, detail)
                    && (clue.server == *server || server.is_none())
            });
            if !is_own_trouble && R::is_same_traffic(&brief(key, filed, None, scene), judged) {
                filed.case.note_success(Asker::of(judged.journey), sent);
            }
        }
    }

    /// Brings the findings of this rule's cases up to date, and returns those that have resolved.
    pub fn review(&mut self, scene: &mut Scene<'_>, resolved: &mut Vec<Update>) {
        if let Some((clue, since)) = self.rule.observe_facts(scene) {
            let key = ((clue.reason, clue.detail, None), clue.server);
            self.cases.entry(key).or_insert_with(|| {
                *scene.case_count += 1;
                FiledCase::new(Case::without_queries(since, scene.facts))
            });
        }
        let failures = &self.failures;
        let is_over = |key: &CaseKey<R>, filed: &mut FiledCase| {
            review_case::<R>(key, filed, failures.get(&key.0), scene) == Standing::Over
        };
        let ended: Vec<_> = self.cases.extract_if(.., is_over).collect();
        *scene.case_count -= ended.len();
        for (key, filed) in ended {
            if filed.case.hurt.is_some() {
                self.forget_failures(&key, &filed.case);
            }
            if filed.is_fault() && self.resolved.len() < MAX_CASES {
                self.resolved.insert(key, filed.case.last_bad);
            }
            resolved.extend(filed.resolve(scene.facts.calendar.date(scene.now)));
        }
    }

    /// Forgets the failures of a fault that has ended, or the next stray one would revive it.
    fn forget_failures(&mut self, (trouble, _): &CaseKey<R>, ended: &Case) {
        let hurting = self.cases.iter().filter(|((other, _), _)| other == trouble);
        let still_hurt: Vec<_> =
            hurting.filter_map(|(_, filed)| Some(filed.case.hurt?.population)).collect();
        let own_path = Population::Path(ended.example.path());
        if let Some(failures) = self.failures.get_mut(trouble) {
            failures.forget(|population| {
                let is_anothers_path = matches!(population, Population::Path(_))
                    && population != own_path
                    && !still_hurt.is_empty();
                !is_anothers_path && !still_hurt.contains(&population)
            });
        }
    }
}

/// The populations that a query is part of: its path if it got as far as one, and its workload.
fn populations(judged: &Judged<'_>, scene: &Scene<'_>) -> impl Iterator<Item = Population> {
    // A query that vanished on its way to a Service has no path. The ones that are answered are
    // counted for their backends, so it would seem that all of the Service's queries vanish.
    let has_vanished = judged.outcome.verdict() == Verdict::Unanswered;
    // A client on another node has chosen its backend already, however early the query ends here.
    let has_path = judged.backend.is_some()
        || judged.leg == Leg::Server
        || (judged.is_silence() && !has_vanished);
    let path = has_path.then(|| Population::Path(judged.path()));
    path.into_iter().chain(Population::workload_of(judged, scene.facts))
}

fn brief<'a, R: Rule>(
    ((reason, detail, excuse), server): &'a CaseKey<R>,
    filed: &'a FiledCase,
    failures: Option<&'a Failures>,
    scene: &'a mut Scene<'_>,
) -> Brief<'a, R> {
    Brief {
        reason: *reason,
        server: *server,
        detail,
        excuse: *excuse,
        case: &filed.case,
        is_published: filed.published.is_some(),
        failures,
        now: scene.now,
        facts: scene.facts,
        paths: scene.paths,
        traffic: scene.traffic,
        contrast: scene.contrast,
    }
}

/// Decides where one case stands, and opens or refreshes its finding if it holds.
fn review_case<R: Rule>(
    key: &CaseKey<R>,
    filed: &mut FiledCase,
    failures: Option<&Failures>,
    scene: &mut Scene<'_>,
) -> Standing {
    let standing = standing(&mut brief::<R>(key, filed, failures, scene));
    filed.is_ripening = !filed.is_fault() && R::is_ripening(&brief(key, filed, failures, scene));
    if standing != Standing::Holds {
        return standing;
    }
    if filed.published.is_none()
        && let Some(began) = R::began(&brief(key, filed, failures, scene))
    {
        filed.case.forget_before(began);
    }
    let brief = brief::<R>(key, filed, failures, scene);
    let severity = if filed.is_fault() { Severity::Fault } else { severity(&brief) };
    let mut conclusion = FiledCase::conclude(&brief, severity);
    let is_excused = brief.excuse.is_some();
    let impact = &mut conclusion.finding.impact;
    // Failures that are only a notice are too few to compare, which denials need not be.
    let is_worthwhile = |it: &Comparison| severity == Severity::Fault || *it == Comparison::Denials;
    if let Some(comparison) = R::COMPARISON.filter(is_worthwhile) {
        impact.split = filed.split(comparison, scene);
    }
    if R::FOLLOWS_DETOURS && !is_excused {
        impact.detour = filed.detour(scene);
    }
    filed.refresh(conclusion);
    standing
}

fn standing<R: Rule>(brief: &mut Brief<'_, R>) -> Standing {
    if let Some(standing) = R::overrule(brief) {
        return standing;
    }
    if brief.case.queries == 0 {
        return Standing::Over;
    }
    let is_proven = brief.is_published || R::is_proven(brief);
    // After a stall, a case can be over by the time that it is first seen. It is still told once.
    let is_untold = is_proven && !brief.is_published;
    if has_ended(brief) && !is_untold {
        Standing::Over
    } else if is_proven {
        Standing::Holds
    } else {
        Standing::Unproven
    }
}

fn has_ended<R: Rule>(brief: &Brief<'_, R>) -> bool {
    let Brief { case, now, facts, .. } = *brief;
    let hurt = case.hurt.as_ref();
    let population = hurt.map_or(Population::Path(case.example.path()), |hurt| hurt.population);
    let has_recovered = case.has_recovered(now, facts)
        && (!R::EACH_CLIENT_MUST_RECOVER || case.each_client_has_recovered(now, facts));
    let Some(share) = brief.share_of(population) else { return case.is_idle(now) || has_recovered };
    // A backend that has been replaced gets no more queries that could show it cured.
    let was_replaced = matches!(population, Population::Path((server, _)) if facts.cluster.former(server.ip).is_some());
    let has_passed = |hurt| share.has_subsided(hurt, now) || now >= share.last_failure() + IDLE;
    case.is_idle(now)
        || hurt.is_some_and(has_passed)
        || (has_recovered && (was_replaced || share.is_cured(hurt)))
}

fn severity<R: Rule>(brief: &Brief<'_, R>) -> Severity {
    let hurts = match R::gravity(brief.reason, brief.detail) {
        Gravity::Certain => true,
        Gravity::Degree | Gravity::Silence | Gravity::Minor => brief.case.hurt.is_some(),
    };
    if hurts && brief.excuse.is_none() && !R::is_only_a_notice(brief) {
        Severity::Fault
    } else {
        Severity::Notice
    }
}
