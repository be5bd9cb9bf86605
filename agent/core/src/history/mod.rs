//! An agent's memory of the last hour, in bounded space: findings, counts and sample failures.

mod counts;
mod ledger;
mod report;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashMap;

use self::{
    counts::{HopCounts, Row},
    ledger::Ledger,
};
use crate::{
    correlate::{Exit, Origin, Stage},
    diagnose::{Asker, Change, Finding, Judged, Update, Verdict},
    facts::{Facts, PodIdentity},
    record::{BackendRef, FindingState, Query},
    time::{Calendar, Time},
    wire::packet::Endpoint,
};

pub use ledger::{Arrivals, Claim, SKEW};
pub use report::{Hops, NodeReport, PathCount, PodPath, ReportRequest};

pub const SPAN: Duration = Duration::from_secs(65 * 60);
const MAX_RESOLVED: usize = 512;
/// A change of the wall clock by more than this is a jump.
const CLOCK_STEP: Duration = Duration::from_millis(500);
/// Sample failures: a few for each client, so that a noisy one does not push out the rest.
const SAMPLES_PER_CLIENT: usize = 3;
const MAX_SAMPLED_CLIENTS: usize = 512;

/// A pod's namespace and name, which outlive its interface.
type PodName = (Arc<str>, Arc<str>);

fn name_of(identity: &PodIdentity) -> PodName {
    (identity.namespace.clone(), identity.name.clone())
}

pub struct History {
    started: Time,
    counts: HopCounts,
    resolved: VecDeque<(Time, Finding, Vec<PodName>)>,
    samples: HashMap<Option<PodName>, VecDeque<(Time, Query)>>,
    /// Queries that left by an uplink, and those that came in by one.
    sent: Ledger,
    received: Ledger,
    /// The calendar that the ledgers' seconds are by.
    calendar: Calendar,
    now: Time,
}

impl History {
    pub fn new(now: Time, facts: &Facts) -> Self {
        let second = facts.calendar.date(now).as_second();
        let (counts, resolved, samples) = Default::default();
        Self {
            started: now,
            counts,
            calendar: facts.calendar,
            resolved,
            samples,
            sent: Ledger::new(second),
            received: Ledger::new(second),
            now,
        }
    }

    /// Takes in a query, or a TCP handshake that was accepted.
    pub fn add(&mut self, judged: &Judged<'_>, facts: &Facts) {
        let Judged { journey, backend, outcome, .. } = *judged;
        let usual = facts.is_cluster_dns(journey.asked.to.ip)
            || backend.is_some_and(|backend| facts.cluster.known_backend(backend.ip).is_some());
        let left = matches!(journey.exit, Some(Exit::Uplink(_)));
        if journey.origin == Origin::Network {
            return self.received.add(judged, journey.asked, facts);
        }
        // Only a DNS pod has an agent beside it to ask.
        if let Some(route) = journey.forwarded.filter(|_| left && usual) {
            self.sent.add(judged, route, facts);
        }
        if judged.is_handshake() {
            return;
        }

        let pod = Asker::of(journey).identity(facts).map(name_of);
        let failed = outcome.verdict.is_failure();
        if failed && (self.samples.len() < MAX_SAMPLED_CLIENTS || self.samples.contains_key(&pod)) {
            let samples = self.samples.entry(pod.clone()).or_default();
            // One a second is plenty, and keeps a flood cheap.
            if samples.len() < SAMPLES_PER_CLIENT
                || samples
                    .back()
                    .is_some_and(|(sent, _)| *sent + Duration::from_secs(1) < journey.sent)
            {
                samples.push_back((
                    journey.sent,
                    Query { answers: Vec::new(), ..Query::of(judged, false, facts) },
                ));
                samples.drain(..samples.len().saturating_sub(SAMPLES_PER_CLIENT));
            }
        }
        let handed = journey.reply.as_ref().is_some_and(|reply| reply.stage > Stage::OnNode)
            && journey.dropped.is_none();
        let hops = Hops {
            asked: 1,
            translated: backend.is_some_and(|backend| backend != journey.asked.to).into(),
            left: (journey.exit.is_some() || journey.reply.is_some()).into(),
            came_back: journey.reply.is_some().into(),
            returned: (handed || outcome.verdict == Verdict::Ok).into(),
            failed: failed.into(),
            unknown: (outcome.verdict == Verdict::Unanswered).into(),
        };
        let source = journey.forwarded.filter(|_| left && pod.is_some()).map(|route| route.from.ip);
        let row = Row {
            transport: journey.transport,
            nameserver: Some(journey.asked.to.ip),
            backend,
            source,
        };
        self.counts.add(pod, row, usual, journey.sent, &hops);
    }

    pub fn finding(&mut self, update: &Update, change: Change, facts: &Facts) {
        if change == Change::State && update.finding.state == FindingState::Resolved {
            self.resolved.push_back((self.now, update.finding.clone(), pods_of(update, facts)));
            // A finding that flaps must not push the others out, so its earlier rounds go first.
            if self.resolved.len() > MAX_RESOLVED {
                let repeated = self
                    .resolved
                    .iter()
                    .position(|(_, old, _)| old.title() == update.finding.title());
                self.resolved.remove(repeated.filter(|&at| at < MAX_RESOLVED).unwrap_or(0));
            }
        }
    }

    pub fn expire(&mut self, now: Time, facts: &Facts) {
        self.now = now;
        self.counts.expire(now);
        self.resolved.retain(|&(time, ..)| now < time + SPAN);
        self.samples
            .retain(|_, samples| samples.back().is_some_and(|&(time, _)| now < time + SPAN));
        let second = facts.calendar.date(now).as_second();
        let step =
            std::mem::replace(&mut self.calendar, facts.calendar).offset - facts.calendar.offset;
        // The seconds that a clock skips would look like seconds in which nothing arrived.
        if step.unsigned_abs() > CLOCK_STEP.as_nanos() {
            self.sent = Ledger::new(second);
            self.received = Ledger::new(second);
        }
        self.sent.expire(second);
        self.received.expire(second);
    }

    /// What this node saw of the queries that another node claims to have sent it.
    pub fn arrivals(&self, claim: &Claim, now: Time, facts: &Facts) -> Arrivals {
        self.received.arrivals(claim, now, facts)
    }
}

fn pods_of(update: &Update, facts: &Facts) -> Vec<PodName> {
    let known = update.askers.iter().filter_map(|asker| asker.identity(facts));
    let listed = update
        .finding
        .affected
        .iter()
        .filter_map(|client| client.namespace.clone().zip(client.pod.clone()));
    known.map(name_of).chain(listed).take(256).collect()
}

fn named(backend: Option<Endpoint>, facts: &Facts) -> Option<BackendRef> {
    backend.map(|backend| BackendRef::new(backend, facts))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{testing::rig, wire::packet::Transport};

    #[test]
    fn seconds_that_the_clock_skipped_prove_nothing() {
        let mut facts = rig::facts();
        let at = |second| Time(0) + Duration::from_secs(second);
        let mut history = History::new(at(0), &facts);
        let mut complete = |now, offset: i128, seconds| {
            facts.calendar.offset = offset * 1_000_000_000;
            history.expire(at(now), &facts);
            let backend = rig::NODE.into();
            let transport = Transport::Udp;
            let claim =
                Claim { backend, port: 53, transport, sources: vec![], seconds, sent: 1, lost: 1 };
            history.arrivals(&claim, at(now), &facts).complete
        };
        assert_eq!(
            [
                complete(100, 0, (50, 60)),
                complete(101, 600, (300, 310)),
                complete(130, 600, (710, 720))
            ],
            [true, false, true]
        );
    }
}
