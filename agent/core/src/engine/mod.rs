//! The engine, which drives the correlator and the diagnosis.
//!
//! Its owner gives it sightings with [`Engine::observe`], and then moves time on with
//! [`Engine::advance`]. Only the second call hands anything to the [`Sink`].

#[cfg(test)]
mod matching;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, time::Duration};

use crate::{
    correlate::{Correlator, Detail, Ending, Handle, Journey, Notice, Origin, Sighting, SocketUse},
    facts::{Facts, PodId, probes::ProbePurpose},
    observe::{
        Change, Judged, LastAnswer, Outcome, Tracker, Update, judge,
        lookups::{Lookup, Lookups, OVERDUE},
        misdirection,
        rules::blind_spot::BlindSpot,
    },
    time::Time,
    wire::dns::ReplyStatus,
};

/// How long a query to an unusual address waits before its nameserver is judged. That is long enough
/// to see where the node sends it, and well within the 250 ms that the finding is promised in.
const NAMESERVER_DELAY: Duration = Duration::from_millis(50);
/// A pod that asks an unusual address is inspected again if its last inspection is older than this.
const INSPECTION_AGE: Duration = Duration::from_secs(1);

/// Receives what the engine concludes. It is passed as `dyn`, so that the engine is compiled once, in this crate, for speed.
pub trait Sink {
    /// Takes a query's verdict. Each query gets one, and a second if only its resend was answered.
    fn query(&mut self, judged: &Judged<'_>, facts: &Facts);
    /// Takes a TCP handshake that succeeded, which has no record.
    fn handshake(&mut self, _judged: &Judged<'_>, _facts: &Facts) {}
    /// Takes a lookup that has ended, some time after the verdicts of its queries. One that has failed comes with
    /// the last answer for its name, if there was any.
    fn lookup(&mut self, _lookup: &Lookup<'_>, _last_answer: Option<&LastAnswer>, _facts: &Facts) {}
    /// Takes a reply that came at `time`, after its query's verdict.
    fn late_reply(&mut self, journey: &Journey, time: Time, status: ReplyStatus, facts: &Facts);
    /// Takes the verdict, given at `now`, of a query or a handshake that whydns itself sent. Such a
    /// one goes nowhere else, and is part of no lookup.
    fn probe(&mut self, _judged: &Judged<'_>, _purpose: ProbePurpose, _now: Time, _facts: &Facts) {}
    /// Takes an observation that has opened, changed or resolved.
    fn observation(&mut self, update: &Update, change: Change, facts: &Facts);
}

#[derive(Default)]
pub struct Engine {
    pub facts: Facts,
    pub tracker: Tracker,
    correlator: Correlator,
    lookups: Lookups,
    /// Queries to unusual addresses, each with the time at which its nameserver is to be judged.
    unusual: VecDeque<(Time, Handle)>,
    to_inspect: Vec<PodId>,
    /// Late replies that wait for time to advance, since only then is there a sink to tell.
    late: Vec<(Handle, Time, ReplyStatus)>,
    missed_sighting: bool,
    now: Time,
    complete_until: Time,
}

impl Engine {
    pub fn new(facts: Facts) -> Self {
        Self { facts, ..Self::default() }
    }

    /// How far time has advanced.
    pub fn now(&self) -> Time {
        self.now
    }

    /// The time before which every query has had its verdict, and is reflected in the findings. A
    /// lookup that is under way counts from its latest query.
    pub fn complete_until(&self) -> Time {
        self.complete_until
    }

    /// Says how much of each query's packets is to be kept for readers.
    pub fn set_detail(&mut self, detail: Detail) {
        self.correlator.detail = detail;
    }

    pub fn observe(&mut self, seen: &Sighting<'_>) {
        self.correlator.observe(seen, &self.facts);
        self.read_notices(seen.time);
    }

    pub fn socket_used(&mut self, used: &SocketUse) {
        self.correlator.socket_used(used, &self.facts);
        self.read_notices(used.time);
    }

    fn read_notices(&mut self, time: Time) {
        while let Some(notice) = self.correlator.notices.pop() {
            match notice {
                Notice::Unusual(id, handle) => {
                    self.unusual.push_back((time + NAMESERVER_DELAY, handle));
                    if let Some(pod) = self.facts.pods.get_mut(&id)
                        && pod.inspected.is_none_or(|inspected| inspected + INSPECTION_AGE < time)
                    {
                        pod.inspected = Some(time);
                        self.to_inspect.push(id);
                    }
                }
                Notice::Answers(id) => {
                    if let Some(pod) = self.facts.pods.get_mut(&id) {
                        pod.answers = true;
                    }
                }
                Notice::TranslatedBeyond => self.facts.node.is_translated_beyond = true,
                Notice::Late(handle, time, status) => self.late.push((handle, time, status)),
            }
        }
    }

    /// The pods whose [`Inside`](crate::facts::Inside) should be read again before time advances.
    pub fn take_pods_to_inspect(&mut self) -> Vec<PodId> {
        std::mem::take(&mut self.to_inspect)
    }

    /// Moves time on. Every sighting before `now` must have been given, and every loss of events
    /// before it must be in the facts.
    pub fn advance(&mut self, now: Time, sink: &mut dyn Sink) {
        self.now = self.now.max(now);
        let Self { facts, tracker, correlator, lookups, now, missed_sighting, .. } = self;
        let facts = &*facts;
        let now = *now;
        for (handle, time, status) in self.late.drain(..) {
            if let Some(journey) =
                correlator.journey(handle).filter(|journey| !journey.is_passed_on)
            {
                if is_evidence(journey, facts) {
                    tracker.late(journey, status, time, facts);
                }
                sink.late_reply(journey, time, status, facts);
                correlator.forget(handle);
            }
        }
        correlator.advance(now, facts, |journey, ending| {
            *missed_sighting |= journey.origin == Origin::Unseen
                || (ending == Ending::TimedOut && journey.reply.is_some());
            conclude(journey, ending, now, facts, tracker, lookups, sink)
        });
        correlator.overdue(now.before(OVERDUE), facts, |journey| {
            if journey.purpose(facts).is_none() {
                lookups.overdue(journey, facts);
            }
        });
        lookups.advance(now, facts, |lookup| tell(lookup, now, facts, tracker, sink));
        while let Some((_, handle)) = self.unusual.pop_front_if(|(due, _)| *due <= now) {
            let Some(journey) = correlator.open_journey(handle) else { continue };
            // A pod's first query is seen before anything is known of the pod.
            journey.dropped.take_if(|dropped| facts.has_own_stack(dropped.by.pod));
            if is_evidence(journey, facts)
                && !journey.is_passed_on
                && let Some(reason) = misdirection(journey, facts)
            {
                tracker.misdirected(journey, reason, now, facts);
            }
        }
        let is_reviewing = tracker.is_review_due(now);
        tracker.review(now, facts, |update, change| sink.observation(update, change, facts));
        if is_reviewing {
            let pending =
                [correlator.oldest_open(now), lookups.oldest_pending(), tracker.oldest_pending()];
            self.complete_until = pending.into_iter().flatten().fold(now, Time::min);
        }
    }

    /// Gives every query that is still open its record.
    pub fn stop(&mut self, now: Time, sink: &mut dyn Sink) {
        self.advance(now, sink);
        let Self { facts, tracker, correlator, lookups, now, .. } = self;
        correlator.stop(*now, |journey, ending| {
            conclude(journey, ending, *now, facts, tracker, lookups, sink)
        });
        lookups.stop(*now, facts, |lookup| tell(lookup, *now, facts, tracker, sink));
        tracker.stop(*now, facts);
        tracker.review(*now, facts, |update, change| sink.observation(update, change, facts));
    }

    /// Gives answered queries and lookups their records without moving time, for input that has paused.
    pub fn release_answered(&mut self, sink: &mut dyn Sink) {
        let Self { facts, tracker, correlator, lookups, now, .. } = self;
        correlator.release_answered(*now, |journey, ending| {
            conclude(journey, ending, *now, facts, tracker, lookups, sink)
        });
        let soon = *now + OVERDUE;
        correlator.overdue(soon, facts, |journey| lookups.overdue(journey, facts));
        lookups.advance(soon + OVERDUE, facts, |lookup| tell(lookup, *now, facts, tracker, sink));
    }

    /// Sets time back to zero after [`Self::stop`], for a file whose timestamps go backwards.
    pub fn rewind(&mut self) {
        let detail = self.correlator.detail;
        self.correlator = Correlator::default();
        self.lookups = Lookups::default();
        self.now = Time(0);
        self.set_detail(detail);
        self.tracker.review_soon();
    }

    pub fn set_blind_spots(&mut self, spots: Vec<BlindSpot>, now: Time, sink: &mut dyn Sink) {
        let facts = &self.facts;
        self.tracker.set_blind_spots(spots, now, facts, |update, change| {
            sink.observation(update, change, facts)
        });
    }

    /// How many queries, connections and datagrams found no room since this was last asked.
    pub fn take_shed(&mut self) -> u64 {
        self.correlator.take_shed()
    }

    /// Whether a packet has been seen that was not seen entering or leaving the node, since this was
    /// last asked. That suggests that a hook has been removed.
    pub fn take_missed_sighting(&mut self) -> bool {
        std::mem::take(&mut self.missed_sighting)
    }

    /// Frees the room that a flood has left empty, and returns whether there was any.
    pub fn shrink(&mut self) -> bool {
        self.correlator.shrink()
    }

    /// Whether something will fall due soon even if no more packets come.
    pub fn is_busy(&self) -> bool {
        self.correlator.is_busy()
            || self.lookups.is_busy()
            || self.tracker.is_busy(self.now, &self.facts)
    }
}

/// Judges a journey that has ended, and hands the verdict to the rules and to the sink.
fn conclude(
    journey: &Journey,
    ending: Ending,
    now: Time,
    facts: &Facts,
    tracker: &mut Tracker,
    lookups: &mut Lookups,
    sink: &mut dyn Sink,
) {
    let Some(judged) = judge(journey, ending, now, facts) else { return };
    // The resend's record has told of this query already. A second one is due only if an attempt was lost.
    if journey.is_superseded && !judged.is_lost() {
        if judged.outcome == Outcome::Ok {
            tracker.observe(&judged, now, facts);
        }
        return;
    }
    // The sink still hears of the query first, because findings wait for the next review.
    if is_evidence(journey, facts) && !journey.is_passed_on {
        tracker.observe(&judged, now, facts);
    }
    if let Some(purpose) = journey.purpose(facts) {
        return sink.probe(&judged, purpose, now, facts);
    }
    if !journey.is_superseded {
        lookups.observe(&judged, now, facts);
    }
    if judged.is_handshake() {
        sink.handshake(&judged, facts);
    } else if !journey.is_passed_on {
        sink.query(&judged, facts);
    }
}

/// Whether a query bears on the node's findings. One that an operator asked for does not.
fn is_evidence(journey: &Journey, facts: &Facts) -> bool {
    journey.purpose(facts).and_then(ProbePurpose::probe).is_none()
}

/// Hands a lookup that has ended to the rules and to the sink.
fn tell(lookup: &Lookup<'_>, now: Time, facts: &Facts, tracker: &mut Tracker, sink: &mut dyn Sink) {
    let last_answer = tracker.observe_lookup(lookup, now, facts);
    sink.lookup(lookup, last_answer.as_ref(), facts);
}
