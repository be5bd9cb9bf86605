//! Asks what a case's failures share that the successes on the same path do not.
//!
//! No rule has to know why. A bounded sample of recent queries is kept, and each [`Property`] is
//! tried on it. One is told only if it splits the sample cleanly, and chance is ruled out.

mod property;
mod split;

use std::{collections::VecDeque, hash::BuildHasher, time::Duration};

use foldhash::quality::FixedState;
use strum::IntoEnumIterator;

use self::split::Score;
use super::{
    case::Case,
    traffic::{Population, QUICK},
};
use crate::{
    correlate::{Exit, Journey},
    facts::Facts,
    observe::verdict::{ClientId, Judged, Outcome},
    time::Time,
    wire::{
        dns::{Qtype, Rcode},
        packet::{Endpoint, Transport},
    },
};

pub use property::{Cohort, Property, Shared};
pub use split::Split;

/// The most samples that are kept, of the successes and again of the others.
const MAX_SAMPLES: usize = 1024;
/// How many queries of each of the two kinds are sampled in a second, before only some are.
const PER_SECOND: u32 = 64;
const SECOND: Duration = Duration::from_secs(1);
/// How long before a case's first failure, and after its last, a success is still compared with it.
const MARGIN: Duration = Duration::from_secs(2);
/// A clean split has at least this share of the failures.
const OF_THE_FAILURES: f64 = 0.9;
/// At least this share of a clean split's queries fail.
const OF_ITS_QUERIES: f64 = 0.8;
/// The most of the other queries that may fail.
const OF_THE_OTHERS: f64 = 0.1;
/// The odds below which a split is not put down to chance. They are long, because a dozen properties
/// are tried again and again.
const CHANCE: f64 = 1e-7;

/// Which queries a case's are compared with.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Comparison {
    /// Its failures with the successes on the same path. Some properties may be left out, because
    /// the rule's own words tell of them.
    Failures { without: &'static [Property] },
    /// The denials of its latest question with the same server's answers to that question.
    Denials,
}

/// What is kept of a question. The name and its domain are only digests.
#[derive(Clone, Copy, Debug)]
struct Topic {
    qtype: Qtype,
    is_outside: bool,
    domain: u64,
    whole: u64,
}

/// One query's properties.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    sent: Time,
    /// How many queries it stands for.
    weight: u32,
    outcome: Outcome,
    client_id: ClientId,
    workload: Option<u64>,
    /// The client's socket, and what the network saw of it after any source NAT.
    client: Endpoint,
    outside: Endpoint,
    has_nodes_address: bool,
    nameserver: Endpoint,
    destination: Endpoint,
    transport: Transport,
    exit: Option<Exit>,
    question: Option<Topic>,
    offered_size: Option<u16>,
    is_paired: bool,
    is_denied: bool,
}

impl Sample {
    fn of(judged: &Judged<'_>, weight: u32, facts: &Facts) -> Self {
        let journey = judged.journey;
        let outside = journey.last_route().from;
        let workload = match Population::workload_of(judged, facts) {
            Some(Population::Workload(digest)) => Some(digest),
            _ => None,
        };
        Self {
            sent: journey.sent,
            weight,
            outcome: judged.outcome,
            client_id: ClientId::of(journey),
            workload,
            client: journey.asked.from,
            outside,
            has_nodes_address: facts.is_local(outside.ip),
            nameserver: journey.asked.to,
            destination: judged.destination(),
            transport: journey.transport,
            exit: journey.exit,
            question: journey.question.as_ref().map(|question| Topic {
                qtype: question.qtype,
                is_outside: judged.is_outside,
                domain: FixedState::default().hash_one(question.name.last_labels(2)),
                whole: FixedState::default().hash_one(question),
            }),
            offered_size: journey.offered_size,
            is_paired: journey.paired,
            is_denied: journey
                .reply
                .as_ref()
                .is_some_and(|it| it.status.rcode == Some(Rcode::NXDOMAIN)),
        }
    }

    /// Whether it went the same way as the case's queries.
    fn is_comparable(&self, case: &Case) -> bool {
        let example = &case.example;
        // Queries that got no further than a Service's address are compared with all that asked it.
        let is_same_server = self.destination == example.destination()
            || (self.nameserver == example.nameserver
                && example.destination() == example.nameserver);
        is_same_server && self.transport == example.transport
    }
}

/// The latest samples of one kind of query.
#[derive(Default)]
struct Sampler {
    samples: VecDeque<Sample>,
    /// When this second ends, and how many queries it has had and sampled.
    second_ends: Time,
    seen: u32,
    taken: u32,
    /// One query in two to the power of this is sampled.
    sparseness: u32,
}

impl Sampler {
    #[inline]
    fn offer(&mut self, judged: &Judged<'_>, now: Time, facts: &Facts) {
        if now >= self.second_ends {
            let was_just_now = now < self.second_ends + SECOND;
            let rate = if was_just_now { self.seen } else { 0 };
            self.sparseness = (rate / PER_SECOND + 1).ilog2();
            self.second_ends = now + SECOND;
            self.seen = 0;
            self.taken = 0;
        }
        self.seen = self.seen.saturating_add(1);
        // Taking every nth query would pick the same side of traffic that alternates.
        let lot = FixedState::default().hash_one(judged.journey.sent);
        if lot.trailing_zeros() < self.sparseness {
            return;
        }
        if self.samples.len() == MAX_SAMPLES {
            self.samples.pop_front();
        }
        self.samples.push_back(Sample::of(judged, 1 << self.sparseness, facts));
        self.taken += 1;
        if self.taken.is_multiple_of(PER_SECOND * 2) {
            self.sparseness = (self.sparseness + 2).min(24);
        }
    }

    /// From when on no sample has been pushed out.
    fn complete_since(&self) -> Time {
        let oldest = if self.samples.len() == MAX_SAMPLES { self.samples.front() } else { None };
        oldest.map_or(Time(0), |sample| sample.sent)
    }
}

#[derive(Default)]
pub struct Contrast {
    /// The queries that were answered well and quickly, and those that were not.
    good: Sampler,
    bad: Sampler,
}

impl Contrast {
    /// Takes in a query's verdict. Excuses are not waited for: only some kinds of query can have one,
    /// and those would then seem never to fail.
    #[inline]
    pub fn note(&mut self, judged: &Judged<'_>, now: Time, facts: &Facts) {
        let is_slow = judged.journey.reply_delay().is_some_and(|delay| delay >= QUICK);
        let is_good = judged.outcome == Outcome::Ok && !is_slow;
        if is_good { &mut self.good } else { &mut self.bad }.offer(judged, now, facts);
    }

    /// Takes back a query that was taken for lost, and has been answered after all.
    pub fn answered_late(&mut self, journey: &Journey) {
        let is_it = |it: &&mut Sample| it.sent == journey.sent && it.client == journey.asked.from;
        if let Some(sample) = self.bad.samples.iter_mut().rev().find(is_it) {
            // Among the queries that were not good, that is the outcome of the slow ones.
            sample.outcome = Outcome::Ok;
        }
    }

    /// Whether queries that went the case's way were translated and answered between its first
    /// failure and its last.
    pub fn has_translated_among(&self, case: &Case) -> bool {
        let is_among = |it: &Sample| (case.since..case.last_bad).contains(&it.sent);
        let mut translated = self.good.samples.iter().filter(|it| it.destination != it.nameserver);
        translated.any(|it| is_among(it) && it.is_comparable(case))
    }

    /// The cohort that the case's failures belong to. One that
    /// is `known` already stays for as long as it is clean.
    pub fn split(
        &self,
        case: &Case,
        comparison: Comparison,
        known: Option<&Cohort>,
        facts: &Facts,
    ) -> Option<(Cohort, Split)> {
        let complete_since = self.good.complete_since().max(self.bad.complete_since());
        let window = case.since.before(MARGIN).max(complete_since)..=case.last_bad + MARGIN;
        let is_relevant = |it: &&Sample| window.contains(&it.sent) && it.is_comparable(case);
        let has_the_trouble = |it: &&Sample| it.outcome == case.example.outcome;
        let answered = self.good.samples.iter().filter(is_relevant);
        let (bad, good, skipped): (Vec<_>, Vec<_>, _) = match comparison {
            Comparison::Failures { without } => {
                let failed = self.bad.samples.iter().filter(is_relevant).filter(has_the_trouble);
                (failed.collect(), answered.collect(), without)
            }
            Comparison::Denials => {
                let question = FixedState::default().hash_one(case.example.question.as_ref()?);
                let asks_it = |it: &&Sample| it.question.is_some_and(|it| it.whole == question);
                let (denied, confirmed) = answered.filter(asks_it).partition(|it| it.is_denied);
                (denied, confirmed, &[])
            }
        };
        let table_of = |cohort: Cohort| Some((cohort, Table::of(&cohort, &bad, &good)?));

        // A cohort that has nine failures in ten has one of these three, or very nearly always does.
        let examples = [*bad.first()?, bad[bad.len() / 2], *bad.last()?];
        let properties = Property::iter().filter(|property| !skipped.contains(property));
        let cohorts = properties
            .flat_map(|it| examples.into_iter().flat_map(move |&e| Cohort::all_of(e, it)));
        let proven = cohorts.filter_map(table_of).filter(|(_, table)| table.chance() < CHANCE);
        let best = proven.min_by(|(_, a), (_, b)| a.chance().total_cmp(&b.chance()));
        let (cohort, table) = best.or_else(|| table_of(*known?))?;

        let was_outside_it = |it: &Sample| {
            it.sent < case.since && it.client_id == cohort.example.client_id && !cohort.has(it)
        };
        let split = Split {
            property: cohort.property.into(),
            shared: cohort.shared(facts),
            with: table.scaled[0],
            without: table.scaled[1],
            is_estimate: table.scaled != table.sampled,
            has_changed: self
                .good
                .samples
                .iter()
                .any(|it| it.is_comparable(case) && was_outside_it(it)),
        };
        Some((cohort, split))
    }
}

/// The scores inside a cohort and outside it: of the samples, and of the queries that they stand for.
#[derive(Default)]
struct Table {
    sampled: [Score; 2],
    scaled: [Score; 2],
}

impl Table {
    /// The table for `cohort`, if that splits the samples cleanly.
    fn of(cohort: &Cohort, bad: &[&Sample], good: &[&Sample]) -> Option<Self> {
        let mut table = Self::default();
        let share = |part: u64, whole: u64| part as f64 / whole as f64;
        bad.iter().for_each(|sample| table.count(cohort, sample, true));
        let [with, without] = table.scaled;
        if share(with.failed, with.failed + without.failed) < OF_THE_FAILURES {
            return None;
        }
        good.iter().for_each(|sample| table.count(cohort, sample, false));
        let [with, without] = table.scaled;
        let is_clean = share(with.failed, with.queries) >= OF_ITS_QUERIES
            && share(without.failed, without.queries) <= OF_THE_OTHERS;
        is_clean.then_some(table)
    }

    fn count(&mut self, cohort: &Cohort, sample: &Sample, has_failed: bool) {
        let side = usize::from(!cohort.has(sample));
        for (score, amount) in
            [(&mut self.sampled[side], 1), (&mut self.scaled[side], sample.weight)]
        {
            score.queries += u64::from(amount);
            score.failed += u64::from(amount) * u64::from(has_failed);
        }
    }

    /// The odds that failures which fall at random would fall like this, as in Fisher's exact test.
    /// A clean table is near the extreme, so the still more extreme ones add little.
    fn chance(&self) -> f64 {
        let log_choose =
            |n: u64, k: u64| (0..k).map(|i| ((n - i) as f64 / (i + 1) as f64).ln()).sum::<f64>();
        let [with, without] = self.sampled;
        let ways =
            log_choose(with.queries, with.failed) + log_choose(without.queries, without.failed);
        (ways - log_choose(with.queries + without.queries, with.failed + without.failed)).exp()
    }
}
