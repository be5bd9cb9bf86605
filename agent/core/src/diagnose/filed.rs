//! A case together with its finding: what the finding says now, and what of that is news.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    case::{Asker, Case},
    causes::Kind,
    contrast::{Cohort, Comparison, Split},
    detour::Detour,
    evidence::{Impact, MAX_AFFECTED, RemoteImpact, Severity},
    finding::{Change, Finding, Update},
    links::{Outline, Ties},
    rule::{Brief, Rule, Scene},
    verdict::Leg,
};
use crate::{facts::BackendRef, time::Time};

/// How often a case's failures are compared with the successes.
const COMPARISON_SPACING: Duration = Duration::from_secs(1);
/// How often the way of a case's latest query is looked up.
const DETOUR_SPACING: Duration = Duration::from_secs(10);

pub struct FiledCase {
    pub case: Case,
    pub published: Option<Update>,
    /// How the finding has changed since it was last handed to the sink.
    pub news: Option<Change>,
    /// Whether, at the last review, time alone could yet change its standing.
    pub is_ripening: bool,
    /// How many queries the case had when its cause was last seen to hold.
    explained: u64,
    /// When the finding was first told with its present severity.
    told: Timestamp,
    /// What its failures share. That is worked out again from this time on, once it has more queries
    /// than this.
    split: Option<(Cohort, Split)>,
    next_comparison: (Time, u64),
    /// The detour that its queries take, which is looked up again in the same manner.
    detour: Option<Detour>,
    next_detour: (Time, u64),
}

impl FiledCase {
    pub fn new(case: Case) -> Self {
        Self {
            case,
            published: None,
            news: None,
            is_ripening: false,
            explained: 0,
            told: Timestamp::UNIX_EPOCH,
            split: None,
            next_comparison: (Time(0), 0),
            detour: None,
            next_detour: (Time(0), 0),
        }
    }

    /// The detour that the case's queries take, if they take one. It is kept once they stop failing,
    /// because the route may have been mended by then.
    pub fn detour(&mut self, scene: &Scene<'_>) -> Option<Detour> {
        let (due, queries) = self.next_detour;
        let still_fails = self.case.queries != queries && self.case.last_good <= self.case.last_bad;
        if scene.now >= due && (still_fails || queries == 0) {
            self.next_detour = (scene.now + DETOUR_SPACING, self.case.queries);
            self.detour = Detour::of(&self.case.example, scene.facts);
        }
        self.detour.clone()
    }

    /// What the case's failures share that the successes do not.
    pub fn split(&mut self, comparison: Comparison, scene: &Scene<'_>) -> Option<Split> {
        let (due, compared) = self.next_comparison;
        if scene.now >= due && self.case.queries != compared {
            self.next_comparison = (scene.now + COMPARISON_SPACING, self.case.queries);
            let known = self.split.as_ref().map(|(cohort, _)| cohort);
            let mut found = scene.contrast.split(&self.case, comparison, known, scene.facts);
            // The samples from before a change are soon pushed out.
            if let Some(((_, new), (_, old))) = found.as_mut().zip(self.split.as_ref()) {
                new.has_changed |= old.has_changed && old.shared == new.shared;
            }
            self.split = found;
        }
        self.split.as_ref().map(|(_, split)| split.clone())
    }

    pub fn is_fault(&self) -> bool {
        self.published.as_ref().is_some_and(|update| update.finding.severity == Severity::Fault)
    }

    pub fn is_symptom(&self) -> bool {
        self.published.as_ref().is_some_and(|update| update.finding.caused_by.is_some())
    }

    /// The finding for a case as it stands now. It has no ID yet.
    pub fn conclude<R: Rule>(brief: &Brief<'_, R>, severity: Severity) -> Update {
        let (impact, askers) = impact(brief);
        let time = brief.facts.calendar.date(brief.now);
        Update { finding: Finding::unnamed(time, R::conclude(brief), severity, impact), askers }
    }

    /// Replaces the finding with `new`, which keeps the old one's ID and cause.
    pub fn refresh(&mut self, mut new: Update) {
        let gist = |Finding { cause, severity, impact, .. }: &Finding| {
            // A blocked path's scope already says which clients it spares.
            let is_news =
                |split: &&Split| cause.kind() != Kind::PathBlocked || !split.is_by_source();
            let shared = impact.split.as_ref().filter(is_news).map(|split| split.shared.clone());
            let variant = (cause.variant(), impact.detour.as_ref().map_or("", Detour::variant));
            (
                *severity,
                cause.reason(),
                variant,
                cause.confidence(),
                cause.particulars().scope,
                shared,
            )
        };
        if self.published.as_ref().is_none_or(|old| old.finding.severity != new.finding.severity) {
            self.told = new.finding.time;
            // What explained a notice need not explain the fault that it has become.
            self.explained = 0;
        }
        self.news = match self.published.take() {
            Some(old) => {
                let change = if gist(&old.finding) != gist(&new.finding) {
                    Some(Change::State)
                } else {
                    (new.askers.len() != old.askers.len()).then_some(Change::Clients)
                };
                new.finding.id = old.finding.id;
                new.finding.caused_by = old.finding.caused_by;
                change
            }
            None => {
                new.finding.name();
                Some(Change::State)
            }
        };
        self.published = Some(new);
    }

    /// Its finding's ID and outline, if it has a finding.
    pub fn outline(&self) -> Option<(&str, Outline<'_>)> {
        let finding = &self.published.as_ref()?.finding;
        Some((&finding.id, Outline { told: self.told, ..finding.outline() }))
    }

    /// Records which open finding is this one's cause, if any is.
    ///
    /// A symptom can outlast its cause by a moment, since it needs its own proof of recovery. It
    /// stays a symptom until it fails again, and only then stands by itself.
    pub fn link(&mut self, cause: Option<String>) {
        let Some(Update { finding, .. }) = &mut self.published else { return };
        if cause.is_none() && self.case.queries <= self.explained {
            return;
        }
        self.explained = if cause.is_some() { self.case.queries } else { 0 };
        if cause.is_some() != finding.caused_by.is_some() {
            self.news = Some(Change::State);
        }
        finding.caused_by = cause;
    }

    /// Ends the case, and returns its finding if it had one.
    pub fn resolve(self, time: Timestamp) -> Option<Update> {
        let mut update = self.published?;
        update.finding.resolve(time);
        Some(update)
    }
}

/// What a case has hit, and all the clients that its finding is about.
fn impact<R: Rule>(brief: &Brief<'_, R>) -> (Impact, Vec<Asker>) {
    let Brief { case, facts, .. } = *brief;
    let example = &case.example;
    let (hits, uninvolved): (Vec<_>, Vec<_>) =
        case.ranked().into_iter().partition(|(asker, _)| R::involves(brief, *asker));
    let named = || hits.iter().take(MAX_AFFECTED);
    let on_leg = |leg| hits.iter().map(|(_, hit)| hit).filter(move |hit| hit.leg == leg);
    let not_counted: u64 = uninvolved.iter().map(|(_, hit)| hit.queries).sum();
    let has_queries = case.queries > 0;
    let server = example.destination();
    let last_answer = brief.traffic.paths_to(server).map(|path| path.answered).max();
    let impact = Impact {
        node: facts.node.name.clone(),
        nameserver: Some(example.nameserver.ip),
        backend: example.backend.map(|backend| BackendRef::new(backend, facts)),
        transport: has_queries.then_some(example.transport),
        leg: hits.first().map(|(_, hit)| hit.leg),
        since: facts.calendar.date(case.since),
        last_seen: has_queries.then(|| facts.calendar.date(case.last_bad)),
        queries: case.queries.saturating_sub(not_counted),
        clients: hits.len(),
        affected: named().map(|(_, hit)| hit.client.clone()).collect(),
        node_as_client: named().position(|(asker, _)| *asker == Asker::Node),
        remote: RemoteImpact {
            queries: on_leg(Leg::Server).map(|hit| hit.queries).sum(),
            clients: on_leg(Leg::Server).count(),
        },
        split: None,
        detour: None,
        ties: Ties {
            excuse: brief.excuse,
            is_cluster_dns: facts.is_cluster_dns(example.nameserver.ip)
                || facts.cluster.known_backend(server.ip).is_some(),
            is_outside: case.is_outside(),
            stops_at_an_error: R::stops_at_an_error(brief.detail),
            silent_since: Some(facts.calendar.date(last_answer.unwrap_or_default())),
            resolvers: on_leg(Leg::Upstream).take(MAX_AFFECTED).map(|hit| hit.client.ip).collect(),
            feeds_cluster_dns: on_leg(Leg::Upstream)
                .any(|hit| facts.cluster.known_backend(hit.client.ip).is_some()),
            is_relayed: example.is_relayed,
            is_of_the_node: on_leg(Leg::Node).next().is_some() && !facts.is_local(server.ip),
        },
        environment: facts.node.environment,
    };
    (impact, hits.into_iter().map(|(asker, _)| asker).collect())
}
