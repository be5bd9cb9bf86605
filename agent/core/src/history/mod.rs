//! An agent's memory of the last hour, in bounded space: findings, counts and sample failures.

mod counts;
mod excerpt;
mod grid;
mod latency;
mod ledger;
mod missed;
mod popular;
mod report;
mod request;
mod sums;

use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock},
    time::Duration,
};

use foldhash::HashMap;
use jiff::Timestamp;

use self::{
    counts::{HopCounts, Row},
    grid::Grid,
    latency::LatencyLog,
    ledger::Ledger,
    missed::MissedNames,
    popular::Popularity,
};
use crate::{
    correlate::{Exit, Journey, Origin, Stage},
    diagnose::{
        Asker, Change, Finding, FindingState, Judged, Lookup, Outcome, Severity, Update, Verdict,
    },
    engine::Engine,
    facts::{Facts, PodIdentity},
    record::Query,
    time::Time,
    wire::packet::{Endpoint, Route},
};

pub use excerpt::{Bookmark, Chapter, EXCERPT, Excerpt};
pub use latency::Latencies;
pub use ledger::{Arrivals, Claim, SKEW};
pub use missed::MissedName;
pub use popular::{
    AskedName, AskingWorkload, LOWER_NDOTS, NameCounts, NamesReport, WorkloadCounts,
};
pub use report::{Hops, NodeReport, PathCount, PodPath, ResolvConfReport, Served, Unwatched};
pub use request::ReportRequest;
pub use sums::{PathSums, PodPathSums, TimeSlice, Timeline};

/// How far back the memory reaches.
pub const SPAN: Duration = Duration::from_secs(65 * 60);
/// The age at which recent counts and latencies are merged into periods of [`COARSE`].
const FINE_SPAN: Duration = Duration::from_secs(90);
/// The length of an older period.
const COARSE: Duration = Duration::from_secs(60);
const MAX_RESOLVED: usize = 512;
/// The most pods that a finding remembers having hit.
const MAX_PODS_PER_FINDING: usize = 256;
/// A change of the wall clock by more than this is a jump.
const CLOCK_STEP: Duration = Duration::from_millis(500);
/// Each client keeps a few sample failures of its own, so that a noisy one cannot push out the rest.
const SAMPLES_PER_CLIENT: usize = 3;
const MAX_SAMPLED_CLIENTS: usize = 512;
/// Once a client has its samples, they are replaced no more often than this, to keep a flood cheap.
const SAMPLE_SPACING: Duration = Duration::from_secs(1);

/// A pod's namespace and name, which outlive its interface.
pub type PodName = (Arc<str>, Arc<str>);

fn name_of(identity: &PodIdentity) -> PodName {
    (identity.namespace.clone(), identity.name.clone())
}

/// The name under which the node's own queries are kept, which no pod can have. Those of its
/// `hostNetwork` pods are among them.
static THE_NODE: LazyLock<PodName> = LazyLock::new(PodName::default);

/// The name under which a client's queries are kept, if it has one.
fn owner_of(asker: Asker, facts: &Facts) -> Option<PodName> {
    borrow_owner(asker, facts).map(owned)
}

/// A [`PodName`] for work that is done for every query, where even copying it would show.
type BorrowedName<'a> = (&'a Arc<str>, &'a Arc<str>);

fn borrow_owner(asker: Asker, facts: &Facts) -> Option<BorrowedName<'_>> {
    match asker {
        Asker::Node => Some((&THE_NODE.0, &THE_NODE.1)),
        _ => asker.identity(facts).map(|pod| (&pod.namespace, &pod.name)),
    }
}

fn owned((namespace, name): BorrowedName<'_>) -> PodName {
    (namespace.clone(), name.clone())
}

/// A finding that has resolved, with when it did and the pods that it had hit.
struct PastFinding {
    time: Time,
    finding: Finding,
    pods: Vec<PodName>,
}

pub struct History {
    started: Time,
    counts: HopCounts,
    resolved: VecDeque<PastFinding>,
    /// Each pod's latest failures. Clients that have no name share the key `None`.
    samples: HashMap<Option<PodName>, VecDeque<(Time, Query)>>,
    missed: MissedNames,
    popular: Popularity,
    /// The queries that left by an uplink, and those that came in by one.
    sent: Ledger,
    received: Ledger,
    /// How long this node's resolvers took to answer clients elsewhere.
    served: LatencyLog<Endpoint>,
    /// The wall clock by which the periods and the ledgers' seconds are counted.
    grid: Grid,
    now: Time,
}

impl History {
    pub fn new(now: Time, facts: &Facts) -> Self {
        let second = facts.calendar.date(now).as_second();
        let grid = Grid::new(facts.calendar);
        let mut counts = HopCounts::default();
        counts.align(grid);
        Self {
            started: now,
            counts,
            resolved: VecDeque::new(),
            samples: HashMap::default(),
            missed: MissedNames::default(),
            popular: Popularity::default(),
            sent: Ledger::new(second),
            received: Ledger::new(second),
            served: LatencyLog::default(),
            grid,
            now,
        }
    }

    /// Takes in a query, or a TCP handshake that was accepted.
    pub fn add(&mut self, judged: &Judged<'_>, facts: &Facts) {
        let Judged { journey, backend, outcome, .. } = *judged;
        if journey.origin == Origin::Network {
            if let Some(delay) = journey.reply_delay().filter(|_| !judged.is_handshake()) {
                self.served.add(journey.asked.to, journey.sent, delay);
            }
            return self.received.add(judged, journey.asked, facts);
        }
        // A firewall can drop a tunnel's packet before the query in it reaches any hook.
        if journey.origin == Origin::Unseen && journey.first_point.kernel_drop().is_some() {
            self.received.add(judged, journey.asked, facts);
        }
        self.add_departure(judged, facts);
        if judged.is_handshake() {
            return;
        }

        let pod = borrow_owner(Asker::of(journey), facts);
        let failed = outcome.verdict().is_failure();
        if failed {
            self.keep_sample(&pod.map(owned), judged, facts);
        }
        let was_handed_over = journey.dropped.is_none()
            && journey.reply.as_ref().is_some_and(|reply| reply.stage > Stage::OnNode);
        let hops = Hops {
            asked: 1,
            translated: backend.is_some_and(|backend| backend != journey.asked.to).into(),
            left: (journey.exit.is_some() || journey.reply.is_some()).into(),
            came_back: journey.reply.is_some().into(),
            returned: (was_handed_over || outcome == Outcome::Ok).into(),
            failed: failed.into(),
            unknown: (outcome.verdict() == Verdict::Unanswered).into(),
        };
        self.count(journey, pod, &hops, journey.latency(), facts);
    }

    /// Notes only that a query has left the node. That is all that is kept of a probe's queries: the
    /// backend's node counts them with the rest, so the two nodes' counts would otherwise differ.
    #[inline]
    pub fn add_departure(&mut self, judged: &Judged<'_>, facts: &Facts) {
        let Judged { journey, backend, .. } = *judged;
        // Only a DNS pod has an agent beside it whose ledger this one can be compared with.
        if let Some(route) =
            outside_route(journey).filter(|_| is_to_cluster_dns(journey, backend, facts))
        {
            self.sent.add(judged, route, facts);
        }
    }

    /// Notes only that a query which had left the node was answered after all.
    pub fn add_late_return(&mut self, journey: &Journey, facts: &Facts) {
        if let Some(route) = outside_route(journey) {
            self.sent.answered_late(journey, route, facts);
        }
    }

    pub fn add_lookup(&mut self, lookup: &Lookup<'_>, facts: &Facts) {
        self.missed.add(lookup, facts);
        self.popular.add(lookup, facts);
    }

    /// Who has asked most, and for what.
    pub fn names(&self, request: &ReportRequest, now: Time, facts: &Facts) -> NamesReport {
        self.popular.report(request, self.started, now, facts)
    }

    /// Takes in a reply that came at `time`, after its query had been counted.
    pub fn add_late_reply(&mut self, journey: &Journey, time: Time, facts: &Facts) {
        let latency = time.since(journey.sent);
        if journey.origin == Origin::Network {
            self.served.add(journey.asked.to, journey.sent, latency);
            return self.received.answered_late(journey, journey.asked, facts);
        }
        self.add_late_return(journey, facts);
        let pod = borrow_owner(Asker::of(journey), facts);
        self.count(journey, pod, &Hops::default(), Some(latency), facts);
    }

    fn count(
        &mut self,
        journey: &Journey,
        pod: Option<BorrowedName<'_>>,
        hops: &Hops,
        latency: Option<Duration>,
        facts: &Facts,
    ) {
        let backend = journey.backend(facts);
        let row = Row {
            transport: journey.transport,
            nameserver: Some(journey.asked.to.ip),
            backend,
            source: outside_route(journey).filter(|_| pod.is_some()).map(|route| route.from.ip),
        };
        self.counts.add(
            pod,
            row,
            is_to_cluster_dns(journey, backend, facts),
            journey.sent,
            hops,
            latency,
        );
    }

    fn keep_sample(&mut self, pod: &Option<PodName>, judged: &Judged<'_>, facts: &Facts) {
        if self.samples.len() >= MAX_SAMPLED_CLIENTS && !self.samples.contains_key(pod) {
            return;
        }
        let sent = judged.journey.sent;
        let samples = self.samples.entry(pod.clone()).or_default();
        if samples.len() == SAMPLES_PER_CLIENT {
            if samples.back().is_some_and(|(last, _)| sent <= *last + SAMPLE_SPACING) {
                return;
            }
            samples.pop_front();
        }
        samples.push_back((sent, Query { answers: Vec::new(), ..Query::of(judged, false, facts) }));
    }

    /// Takes in a change to a finding, and remembers the finding if it has resolved.
    pub fn finding(&mut self, update: &Update, change: Change, facts: &Facts) {
        let finding = &update.finding;
        if change != Change::State || finding.state != FindingState::Resolved {
            return;
        }
        if self.resolved.len() == MAX_RESOLVED {
            // Noise must not push a fault out, and a finding that flaps must not push the others out.
            let title = finding.title();
            let worth = |past: &PastFinding| {
                (past.finding.severity == Severity::Fault, past.finding.title() != title)
            };
            let least = (0..MAX_RESOLVED).min_by_key(|&at| worth(&self.resolved[at]));
            self.resolved.remove(least.unwrap_or(0));
        }
        let pods = pods_of(update, facts);
        self.resolved.push_back(PastFinding { time: self.now, finding: finding.clone(), pods });
    }

    /// Forgets what is older than [`SPAN`].
    pub fn expire(&mut self, now: Time, facts: &Facts) {
        self.now = now;
        self.counts.expire(now);
        self.served.expire(now);
        self.missed.expire(now);
        self.popular.expire(now);
        self.resolved.retain(|past| now < past.time + SPAN);
        self.samples
            .retain(|_, samples| samples.back().is_some_and(|&(time, _)| now < time + SPAN));
        let second = facts.calendar.date(now).as_second();
        let clock_step = self.grid.calendar.offset - facts.calendar.offset;
        if clock_step.unsigned_abs() > CLOCK_STEP.as_nanos() {
            self.grid = Grid::new(facts.calendar);
            self.counts.align(self.grid);
            // The seconds that a clock skips would look like seconds in which nothing arrived.
            self.sent = Ledger::new(second);
            self.received = Ledger::new(second);
        }
        self.sent.expire(second);
        self.received.expire(second);
    }

    /// This node's claims about the queries that it has lost since `from`.
    pub fn claims(&self, from: Time, now: Time, facts: &Facts) -> Vec<Claim> {
        self.sent.claims((facts.calendar.second(from), i64::MAX), now, facts, |_| true)
    }

    /// The date before which every query has been judged, counted and weighed, and every loss can be
    /// checked by the backend's agent.
    pub fn complete_until(&self, engine: &Engine) -> Timestamp {
        let judged = engine.facts.calendar.date(engine.complete_until());
        let unclaimed = self.sent.oldest_unclaimed_loss(engine.now(), &engine.facts);
        unclaimed.map_or(judged, |lost| lost.min(judged))
    }

    /// What this node saw of the queries that another node claims to have sent to it.
    pub fn arrivals(&self, claim: &Claim, now: Time, facts: &Facts) -> Arrivals {
        self.received.arrivals(claim, now, facts)
    }
}

/// The addresses that a query had when it crossed an uplink, if it left by one.
fn outside_route(journey: &Journey) -> Option<Route> {
    journey.forwarded.filter(|_| matches!(journey.exit, Some(Exit::Uplink(_))))
}

fn is_to_cluster_dns(journey: &Journey, backend: Option<Endpoint>, facts: &Facts) -> bool {
    facts.is_cluster_dns(journey.asked.to.ip)
        || backend.is_some_and(|backend| facts.cluster.known_backend(backend.ip).is_some())
}

/// The pods that a finding has hit. Those that have gone are known only from the finding's own list.
fn pods_of(update: &Update, facts: &Facts) -> Vec<PodName> {
    let present = update.askers.iter().filter_map(|&asker| owner_of(asker, facts));
    let affected = update.finding.impact.affected.iter();
    let listed = affected.filter_map(|client| client.namespace.clone().zip(client.pod.clone()));
    present.chain(listed).take(MAX_PODS_PER_FINDING).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::rig;

    #[test]
    fn seconds_that_the_clock_skipped_prove_nothing() {
        let mut facts = rig::facts();
        let at = |second| Time(0) + Duration::from_secs(second);
        let mut history = History::new(at(0), &facts);
        let mut complete = |now, offset: i128, seconds| {
            facts.calendar.offset = offset * 1_000_000_000;
            history.expire(at(now), &facts);
            let claim = Claim { seconds, ..Claim::for_test(rig::NODE.into(), 1, 1) };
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
