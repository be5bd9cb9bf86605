//! An agent's memory of the last hour, in bounded space: findings, counts and sample failures.

#![forbid(unsafe_code)]

mod ledger;
mod report;

use std::{
    collections::{BTreeMap, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
pub use ledger::{Arrivals, Claim};
pub use report::{Hops, NodeReport, PathCount, PodPath, ReportRequest};

use self::ledger::Ledger;
use crate::{
    correlate::{Exit, Origin, Stage},
    diagnose::{Asker, BackendRef, Change, Finding, Judged, Leg, State, Update, Verdict},
    facts::{Facts, PodIdentity},
    report::record::Query,
    time::Time,
    wire::packet::{Endpoint, Transport},
};

pub const SPAN: Duration = Duration::from_secs(65 * 60);
const MAX_RESOLVED: usize = 512;
/// Rows of counts in one period. Past it, new rows lose their pod; past twice as many, their server.
const MAX_ROWS: usize = 512;
/// Counts are kept by the second at first, so that a short `--since` means what it says.
const FINE: Duration = Duration::from_secs(1);
const FINE_SPAN: Duration = Duration::from_secs(90);
const COARSE: Duration = Duration::from_secs(60);
/// Sample failures: a few for each client, so that a noisy one does not push out the rest.
const SAMPLES_PER_CLIENT: usize = 3;
const MAX_SAMPLED_CLIENTS: usize = 512;

/// A pod's namespace and name, which outlive its interface.
type PodName = (Arc<str>, Arc<str>);

fn name_of(identity: &PodIdentity) -> PodName {
    (identity.namespace.clone(), identity.name.clone())
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
struct Row {
    pod: Option<PodName>,
    leg: Leg,
    transport: Transport,
    nameserver: Option<IpAddr>,
    backend: Option<Endpoint>,
    /// The pod's address as the network sees it.
    source: Option<IpAddr>,
}

#[derive(Default)]
struct Period(HashMap<Row, Hops>);

impl Period {
    fn add(&mut self, mut row: Row, hops: &Hops) {
        for limit in [MAX_ROWS, 2 * MAX_ROWS] {
            if self.0.len() >= limit && !self.0.contains_key(&row) {
                (row.pod, row.source) = (None, None);
                if limit > MAX_ROWS {
                    (row.nameserver, row.backend) = (None, None);
                }
            }
        }
        self.0.entry(row).or_default().add(hops);
    }
}

pub struct History {
    started: Time,
    /// Each by its start.
    fine: BTreeMap<Time, Period>,
    coarse: BTreeMap<Time, Period>,
    resolved: VecDeque<(Time, Finding, Vec<PodName>)>,
    samples: HashMap<Option<PodName>, VecDeque<(Time, Query)>>,
    /// Queries that left by an uplink, and those that came in by one.
    sent: Ledger,
    received: Ledger,
    now: Time,
}

fn floor(time: Time, step: Duration) -> Time {
    Time(time.0 - time.0 % step.as_nanos() as u64)
}

impl History {
    pub fn new(now: Time, facts: &Facts) -> Self {
        let second = facts.calendar.date(now).as_second();
        let (fine, coarse, resolved, samples) = Default::default();
        Self {
            started: now,
            fine,
            coarse,
            resolved,
            samples,
            sent: Ledger::new(second),
            received: Ledger::new(second),
            now,
        }
    }

    /// Takes in a query, or a TCP handshake that was accepted.
    pub fn add(&mut self, judged: &Judged<'_>, facts: &Facts) {
        let Judged { journey, leg, backend, outcome } = *judged;
        let left = matches!(journey.exit, Some(Exit::Uplink(_)));
        if journey.origin == Origin::Network {
            return self.received.add(judged, journey.asked, facts);
        }
        if let Some(route) = journey.forwarded.filter(|_| left) {
            self.sent.add(judged, route, facts);
        }
        if judged.is_handshake() {
            return;
        }

        let pod = Asker::of(journey)
            .pod()
            .and_then(|pod| facts.pods.get(&pod)?.identity.as_deref())
            .map(name_of);
        let failed = outcome.verdict.is_failure();
        if failed && (self.samples.len() < MAX_SAMPLED_CLIENTS || self.samples.contains_key(&pod)) {
            let samples = self.samples.entry(pod.clone()).or_default();
            // One a second is plenty, and keeps a flood cheap.
            if samples.len() < SAMPLES_PER_CLIENT
                || samples.back().is_some_and(|(sent, _)| *sent + FINE < journey.sent)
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
            pod,
            leg,
            transport: journey.transport,
            nameserver: Some(journey.asked.to.ip),
            backend,
            source,
        };
        self.fine.entry(floor(journey.sent, FINE)).or_default().add(row, &hops);
    }

    pub fn finding(&mut self, update: &Update, change: Change, facts: &Facts) {
        if change == Change::State && update.finding.state == State::Resolved {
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
        while let Some(oldest) =
            self.fine.first_entry().filter(|oldest| *oldest.key() + FINE_SPAN < now)
        {
            let (start, Period(rows)) = oldest.remove_entry();
            let period = self.coarse.entry(floor(start, COARSE)).or_default();
            rows.into_iter().for_each(|(row, hops)| period.add(row, &hops));
        }
        self.coarse.retain(|&start, _| now < start + SPAN);
        self.resolved.retain(|&(time, ..)| now < time + SPAN);
        self.samples
            .retain(|_, samples| samples.back().is_some_and(|&(time, _)| now < time + SPAN));
        let second = facts.calendar.date(now).as_second();
        self.sent.expire(second);
        self.received.expire(second);
    }

    /// What this node saw of the queries that another node claims to have sent it.
    pub fn arrivals(&self, claim: &Claim, now: Time, facts: &Facts) -> Arrivals {
        self.received.arrivals(claim, now, facts)
    }
}

fn pods_of(update: &Update, facts: &Facts) -> Vec<PodName> {
    let known =
        update.askers.iter().filter_map(|asker| facts.pods.get(&asker.pod()?)?.identity.as_deref());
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
