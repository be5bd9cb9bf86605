//! Shows each verdict to every rule, and keeps the list of what is open.

use std::{collections::BTreeMap, time::Duration};

use super::{
    answering::Answering,
    case::QUIET,
    causes::{
        Casebooks, Cause,
        blind_spot::{BlindCode, BlindSpot},
        lost_in_network::NetworkLoss,
        path_blocked,
        wrong_nameserver::Misdirection,
    },
    finding::{Change, Finding, Update},
    paths::PathTable,
    rule::{Clue, Scene},
    verdict::{Judged, Leg, Outcome},
};
use crate::{correlate::Journey, facts::Facts, time::Time, versions::Word};

/// How often the cases are looked at again. A new case is looked at without waiting for that.
const REVIEW: Duration = Duration::from_millis(100);
/// How often the rules and the table of paths forget what has grown too old.
const SWEEP: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Findings {
    casebooks: Casebooks,
    case_count: usize,
    blind_spots: BTreeMap<Word<BlindCode>, Finding>,
    paths: PathTable,
    answering: Answering,
    next_review: Time,
    next_sweep: Time,
}

impl Findings {
    /// Takes in a query's verdict.
    pub fn observe(&mut self, judged: &Judged<'_>, now: Time, facts: &Facts) {
        let is_news = path_blocked::follow(&mut self.paths, judged, now, facts);
        if judged.outcome == Outcome::Ok {
            self.answering.note(judged, facts);
        }
        self.with_scene(now, facts, |casebooks, scene| {
            let is_news = is_news && !judged.journey.counted;
            if judged.outcome.verdict().is_failure() {
                casebooks.observe::<true>(judged, is_news, scene)
            } else {
                casebooks.observe::<false>(judged, is_news, scene)
            }
        });
    }

    /// Counts a query to a wrong nameserver at once, without waiting for the query to end.
    pub fn misdirected(
        &mut self,
        journey: &mut Journey,
        reason: Misdirection,
        now: Time,
        facts: &Facts,
    ) {
        journey.counted = true;
        let outcome = Outcome::WrongNameserver(reason);
        let judged = Judged { journey, leg: Leg::Client, backend: journey.backend(facts), outcome };
        self.with_scene(now, facts, |casebooks, scene| {
            casebooks.wrong_nameserver.add(Clue::against(journey.asked.to, reason), &judged, scene)
        });
    }

    /// Takes in a reply that came at `now`, after its query had been given its record.
    pub fn late(&mut self, journey: &Journey, now: Time, facts: &Facts) {
        self.paths.late(journey, now, facts);
        let latency = now.since(journey.sent);
        // A query can get its record early, as when one copy of it is dropped.
        if latency < facts.settings.timeout {
            return;
        }
        let judged = Judged {
            journey,
            leg: Leg::of(journey, facts),
            backend: Some(journey.forwarded.unwrap_or(journey.asked).to),
            outcome: Outcome::LostInNetwork(NetworkLoss::NoReply),
        };
        self.with_scene(now, facts, |casebooks, scene| {
            casebooks.observe_late(&judged, latency, scene)
        });
    }

    /// Makes the next call of [`Self::review`] look at the cases, however recent the last look was.
    pub fn review_soon(&mut self) {
        self.next_review = Time(0);
    }

    /// Opens and resolves findings as of `now`.
    pub fn review(&mut self, now: Time, facts: &Facts, mut publish: impl FnMut(&Update, Change)) {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP;
            self.paths.expire(now, facts);
            self.with_scene(now, facts, |casebooks, scene| casebooks.expire(scene));
        }
        if now >= self.next_review {
            self.next_review = now + REVIEW;
            self.with_scene(now, facts, |casebooks, scene| casebooks.review(scene, &mut publish));
        }
    }

    /// Lets `work` use the casebooks. If it opens a case, a review is brought forward.
    fn with_scene(
        &mut self,
        now: Time,
        facts: &Facts,
        work: impl FnOnce(&mut Casebooks, &mut Scene<'_>),
    ) {
        let count_before = self.case_count;
        let mut scene = Scene {
            now,
            facts,
            paths: &mut self.paths,
            answering: &self.answering,
            case_count: &mut self.case_count,
        };
        work(&mut self.casebooks, &mut scene);
        if self.case_count > count_before {
            self.review_soon();
        }
    }

    /// Replaces the list of blind spots, and publishes those that have come or gone.
    pub fn set_blind_spots(
        &mut self,
        spots: Vec<BlindSpot>,
        now: Time,
        facts: &Facts,
        mut publish: impl FnMut(&Update, Change),
    ) {
        let time = facts.calendar.date(now);
        let mut announce =
            |finding: Finding| publish(&Update { finding, askers: Vec::new() }, Change::State);
        let mut before = std::mem::take(&mut self.blind_spots);
        for spot in spots {
            let code = spot.code.clone();
            let finding = match before.remove(&code) {
                Some(finding) => Finding { cause: spot.into(), ..finding },
                None => {
                    let finding = spot.into_finding(time, facts);
                    announce(finding.clone());
                    finding
                }
            };
            self.blind_spots.insert(code, finding);
        }
        for mut finding in before.into_values() {
            finding.resolve(time);
            announce(finding);
        }
    }

    pub fn blind_spots(&self) -> Vec<BlindSpot> {
        let spot = |finding: &Finding| match &finding.cause {
            Cause::BlindSpot(spot) => Some(spot.clone()),
            _ => None,
        };
        self.blind_findings().filter_map(spot).collect()
    }

    pub fn blind_findings(&self) -> impl Iterator<Item = &Finding> {
        self.blind_spots.values()
    }

    /// The open findings other than blind spots, with their latest figures.
    pub fn open(&self) -> impl Iterator<Item = &Update> {
        self.casebooks.cases().filter_map(|filed| filed.published.as_ref())
    }

    /// Whether some case awaits a decision that is due soon.
    pub fn is_busy(&self, now: Time, facts: &Facts) -> bool {
        let longest_wait = facts.settings.timeout + QUIET;
        self.case_count > 0
            && self.casebooks.cases().any(|filed| now < filed.case.last_bad + longest_wait)
    }
}
