//! Gathers verdicts into cases, and publishes a case as a finding while its evidence holds.

use std::{collections::BTreeMap, time::Duration};

use super::{
    advice::Brief,
    answering::Answering,
    blind::{BlindCode, BlindSpot},
    case::{Asker, Case, Cause, Detail},
    finding::{Finding, Kind},
    paths::{Block, IDLE, PathKey, PathTable},
    search::Searches,
    verdict::{Judged, Leg, Outcome, Reason, Verdict},
};
use crate::{
    correlate::{Direction, Journey, Refusal},
    facts::{Counter, Facts},
    record::FindingState,
    time::Time,
};

/// Past this many servers for one kind of fault, or this many cases, further servers share a case.
const MAX_SERVERS: usize = 16;
const MAX_CASES: usize = 256;
/// How often cases are looked at again.
const REVIEW: Duration = Duration::from_millis(100);
/// How long loss waits to see whether it is a blocked path.
const LOSS_GRACE: Duration = Duration::from_millis(1500);
/// How long a fault must stay away, unless the timeout is longer still.
const QUIET: Duration = Duration::from_secs(8);
const MIN_LATE_REPLIES: u64 = 2;
const MIN_EXPANSIONS: u64 = 10;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Change {
    /// It opened or resolved, or its confidence or scope changed.
    State,
    /// It is the same, but hits more clients.
    Clients,
}

/// A finding, with every client that it involves.
#[derive(Clone, Debug)]
pub struct Update {
    pub finding: Finding,
    pub askers: Vec<Asker>,
}

struct Entry {
    case: Case,
    published: Option<Update>,
}

#[derive(Default)]
pub struct Findings {
    cases: BTreeMap<Cause, Entry>,
    blind: BTreeMap<BlindCode, (BlindSpot, Finding)>,
    paths: PathTable,
    answering: Answering,
    searches: Searches,
    next_review: Time,
    next_sweep: Time,
}

impl Findings {
    /// Takes in a query's verdict.
    pub fn observe(&mut self, judged: &Judged<'_>, now: Time, facts: &Facts) {
        let journey = judged.journey;
        let outcome = judged.outcome;
        let reply_dropped = journey.dropped.is_some_and(|it| it.direction == Direction::Reply);
        if journey.reply.is_some() || journey.partial_reply || reply_dropped {
            self.paths.answered(journey, facts);
        } else if matches!(
            journey.refusal,
            Some(Refusal::Closed | Refusal::Unreachable { from_backend: true })
        ) {
            self.paths.refused(journey, facts);
        }
        if outcome.verdict == Verdict::Ok {
            self.answering.note(judged, facts);
        }
        let cause = Cause::of(judged);
        if outcome.verdict != Verdict::Unanswered && !self.cases.is_empty() {
            self.note_recovery(judged, cause.as_ref(), facts);
        }
        match cause {
            _ if journey.counted => {}
            Some(cause) if outcome.reason == Some(Reason::NoReply) => {
                self.loss(cause, judged, now, facts)
            }
            Some(cause) => self.add(cause, judged, 0, now, facts),
            None => self.search(judged, now, facts),
        }
    }

    /// Counts a query to a wrong nameserver without waiting for its end.
    pub fn misdirected(&mut self, journey: &mut Journey, reason: Reason, now: Time, facts: &Facts) {
        journey.counted = true;
        let outcome = Outcome::new(Verdict::WrongNameserver, reason);
        let judged = Judged { journey, leg: Leg::Client, backend: journey.backend(facts), outcome };
        if let Some(cause) = Cause::of(&judged) {
            self.add(cause, &judged, 0, now, facts);
        }
    }

    /// Takes in a reply that came at `now`, after its query's record.
    pub fn late(&mut self, journey: &Journey, now: Time, facts: &Facts) {
        self.paths.late(journey, now, facts);
        if now < journey.sent + facts.settings.timeout {
            return;
        }
        let backend = journey.forwarded.unwrap_or(journey.asked).to;
        let outcome = Outcome::new(Verdict::LostInNetwork, Reason::NoReply);
        let judged =
            Judged { journey, leg: Leg::of(journey, facts), backend: Some(backend), outcome };
        let cause = Cause {
            kind: Kind::SlowResolver,
            reason: None,
            server: Some(backend),
            detail: Detail::None,
        };
        self.add(cause, &judged, now.since(journey.sent).as_micros() as u64, now, facts);
    }

    fn loss(&mut self, cause: Cause, judged: &Judged<'_>, now: Time, facts: &Facts) {
        let journey = judged.journey;
        let cloud = cause.server.is_some_and(|server| facts.is_cloud_resolver(server.ip));
        let counters: &[Counter] = if cloud {
            &[Counter::LinkLocalAllowance]
        } else {
            &[Counter::ConntrackAllowance, Counter::PacketAllowance]
        };
        let exceeded = counters
            .iter()
            .copied()
            .find(|&counter| facts.rose(counter, journey.sent, journey.sent));
        // The packet allowance also counts packets that were only queued, so it rules nothing out.
        let filterable =
            !cloud && !journey.partial_reply && exceeded != Some(Counter::ConntrackAllowance);
        if !self.paths.lost(journey, filterable, now, facts) {
            return;
        }
        let blocked = path_key(&cause)
            .and_then(|key| self.paths.get(key))
            .is_some_and(|path| path.is_blocked());
        if let Some(counter) = exceeded.filter(|_| !blocked) {
            let cause = Cause {
                kind: Kind::AllowanceExceeded,
                reason: None,
                server: None,
                detail: Detail::Counter(counter),
            };
            self.add(cause, judged, 0, now, facts);
        }
        self.add(cause, judged, 0, now, facts);
    }

    fn search(&mut self, judged: &Judged<'_>, now: Time, facts: &Facts) {
        let journey = judged.journey;
        if let (Leg::Client, Asker::Pod(id)) = (judged.leg, Asker::of(journey))
            && let (Some(question), Some(rcode)) =
                (&journey.question, journey.reply.as_ref().and_then(|it| it.status.rcode))
            && let wasted @ 2.. = self.searches.answered(id, journey.sent, question, rcode)
            && let Some(pod) = facts.pods.get(&id)
        {
            let workload = match &pod.identity {
                Some(identity) => format!("{}/{}", identity.namespace, identity.workload),
                None => format!("the pod on {}", pod.interface),
            };
            let cause = Cause {
                kind: Kind::SearchPath,
                reason: None,
                server: None,
                detail: Detail::Workload(workload.into()),
            };
            self.add(cause, judged, wasted, now, facts);
        }
    }

    fn add(
        &mut self,
        mut cause: Cause,
        judged: &Judged<'_>,
        amount: u64,
        now: Time,
        facts: &Facts,
    ) {
        if !self.cases.contains_key(&cause) {
            let alike = self
                .cases
                .keys()
                .filter(|other| (other.kind, other.reason) == (cause.kind, cause.reason));
            let crowded = alike.count() >= MAX_SERVERS;
            if crowded && cause.kind == Kind::SearchPath {
                return;
            }
            // Noise about other servers must not hide a fault of cluster DNS.
            if self.cases.len() >= MAX_CASES
                || (crowded && !facts.is_cluster_dns(judged.journey.asked.to.ip))
            {
                cause.server = None;
            }
        }
        let entry = self.cases.entry(cause).or_insert_with(|| {
            self.next_review = Time(0);
            Entry { case: Case::new(judged, now), published: None }
        });
        entry.case.add(judged, facts);
        entry.case.amount += amount;
    }

    /// Marks the cases whose traffic has just ended otherwise.
    fn note_recovery(&mut self, judged: &Judged<'_>, own: Option<&Cause>, facts: &Facts) {
        let journey = judged.journey;
        let asker = Asker::of(judged.journey);
        for (cause, Entry { case, .. }) in
            self.cases.iter_mut().filter(|(cause, _)| own != Some(*cause))
        {
            if journey.sent <= case.last_good.max(case.last_bad) {
                continue;
            }
            // Pods that are gone cannot show the fix, so their successors do.
            let same_client = || {
                case.clients.contains_key(&asker) || !case.clients.keys().any(|it| it.exists(facts))
            };
            let example = &case.example;
            let same_server =
                journey.asked.to == example.nameserver && journey.transport == example.transport;
            let same_backend = judged.backend.is_some() && judged.backend == example.backend;
            let same_traffic = match (cause.kind, cause.reason) {
                (Kind::WrongNameserver, _) => judged.leg == Leg::Client && same_client(),
                (Kind::SearchPath, _) => journey.question == example.question && same_client(),
                (
                    Kind::StaleBackend | Kind::DroppedOnNode | Kind::BadReply | Kind::ErrorAnswer,
                    _,
                ) => same_server && same_client(),
                (Kind::ServiceNotProgrammed, _) | (_, Some(Reason::NoEndpoints)) => same_server,
                // A backend that has been replaced will never answer again.
                _ if cause
                    .server
                    .is_some_and(|server| facts.cluster.former(server.ip).is_some()) =>
                {
                    same_server
                }
                _ => same_backend && journey.transport == example.transport,
            };
            if same_traffic {
                case.last_good = journey.sent;
            }
        }
    }

    /// Makes the next review a real one, whenever the last was.
    pub fn review_soon(&mut self) {
        self.next_review = Time(0);
    }

    /// Opens and resolves findings as of `now`.
    pub fn review(&mut self, now: Time, facts: &Facts, mut publish: impl FnMut(&Update, Change)) {
        if now >= self.next_sweep {
            self.next_sweep = now + Duration::from_secs(5);
            self.paths.expire(now, facts);
            self.searches.expire(now, facts);
        }
        if now < self.next_review {
            return;
        }
        self.next_review = now + REVIEW;
        let paths = &mut self.paths;
        let answering = &self.answering;
        self.cases.retain(|cause, entry| {
            let standing = standing(cause, entry, paths, now, facts);
            let kind = match &standing {
                Standing::Holds(Some(_)) => Some(Kind::PathBlocked),
                Standing::Holds(None) => Some(cause.kind),
                Standing::Unproven | Standing::Over => None,
            };
            if let Some(mut old) = entry.published.take_if(|old| Some(old.finding.kind) != kind) {
                old.finding = Finding {
                    time: facts.calendar.date(now),
                    state: FindingState::Resolved,
                    ..old.finding
                };
                publish(&old, Change::State);
            }
            if let Standing::Holds(block) = &standing {
                let brief = Brief {
                    cause,
                    case: &entry.case,
                    block: block.as_ref(),
                    paths,
                    answering,
                    facts,
                };
                entry.refresh(brief.finding(now), &mut publish);
            }
            !matches!(standing, Standing::Over)
        });
    }

    /// Replaces the list of blind spots, publishing those that come and go.
    pub fn set_blind_spots(
        &mut self,
        spots: Vec<BlindSpot>,
        now: Time,
        facts: &Facts,
        mut publish: impl FnMut(&Update, Change),
    ) {
        let time = facts.calendar.date(now);
        let mut before = std::mem::take(&mut self.blind);
        for spot in spots {
            let finding = match before.remove(&spot.code) {
                Some((_, finding)) => Finding { message: spot.message.clone(), ..finding },
                None => {
                    let finding = spot.finding(time, facts.node.name.clone());
                    publish(
                        &Update { finding: finding.clone(), askers: Vec::new() },
                        Change::State,
                    );
                    finding
                }
            };
            self.blind.insert(spot.code, (spot, finding));
        }
        for (_, finding) in before.into_values() {
            let finding = Finding { time, state: FindingState::Resolved, ..finding };
            publish(&Update { finding, askers: Vec::new() }, Change::State);
        }
    }

    pub fn blind_spots(&self) -> Vec<BlindSpot> {
        self.blind.values().map(|(spot, _)| spot.clone()).collect()
    }

    pub fn blind_findings(&self) -> impl Iterator<Item = &Finding> {
        self.blind.values().map(|(_, finding)| finding)
    }

    /// The open findings, apart from blind spots, with their latest figures.
    pub fn open(&self) -> impl Iterator<Item = &Update> {
        self.cases.values().filter_map(|entry| entry.published.as_ref())
    }

    /// Whether a case awaits a decision that is due soon.
    pub fn is_busy(&self, now: Time, facts: &Facts) -> bool {
        self.cases.values().any(|entry| now < entry.case.last_bad + facts.settings.timeout + QUIET)
    }
}

impl Entry {
    fn refresh(&mut self, mut update: Update, publish: &mut impl FnMut(&Update, Change)) {
        let change = match &self.published {
            None => {
                update.finding = update.finding.identified();
                Some(Change::State)
            }
            Some(old) => {
                update.finding.id.clone_from(&old.finding.id);
                if (old.finding.confidence, old.finding.scope)
                    != (update.finding.confidence, update.finding.scope)
                {
                    Some(Change::State)
                } else {
                    (update.askers.len() != old.askers.len()).then_some(Change::Clients)
                }
            }
        };
        change.inspect(|&change| publish(&update, change));
        self.published = Some(update);
    }
}

enum Standing {
    Unproven,
    Holds(Option<Block>),
    Over,
}

fn path_key(cause: &Cause) -> Option<PathKey> {
    match (cause.reason, &cause.detail) {
        (Some(Reason::NoReply), Detail::Transport(transport)) => Some((cause.server?, *transport)),
        _ => None,
    }
}

fn standing(
    cause: &Cause,
    entry: &Entry,
    paths: &mut PathTable,
    now: Time,
    facts: &Facts,
) -> Standing {
    let case = &entry.case;
    let quiet = now >= case.last_bad + QUIET.max(facts.settings.timeout + Duration::from_secs(1));
    let recovered = quiet && case.last_good > case.last_bad;
    let idle = now >= case.last_bad + IDLE;
    if let Some(path) = path_key(cause).and_then(|key| paths.get_mut(key)) {
        let replaced = recovered
            && cause.server.is_some_and(|server| facts.cluster.former(server.ip).is_some());
        if idle || replaced {
            path.forget_losses();
            return Standing::Over;
        }
        let was_blocked = path.is_blocked();
        match path.assess(now, facts) {
            Some(block) => return Standing::Holds(Some(block)),
            None if was_blocked || path.explains(case.last_bad, now) => return Standing::Over,
            None => {}
        }
    }
    let proven = match cause.kind {
        Kind::LostInNetwork | Kind::AllowanceExceeded
            if cause.reason != Some(Reason::IcmpUnreachable) =>
        {
            now >= case.noticed + LOSS_GRACE
        }
        Kind::SlowResolver => case.queries >= MIN_LATE_REPLIES,
        Kind::SearchPath => case.queries >= MIN_EXPANSIONS,
        _ => true,
    };
    // A case that arrives already over, as after a stall, is still told once.
    let told = entry.published.is_some() || !proven;
    if told && (idle || recovered) {
        Standing::Over
    } else if proven {
        Standing::Holds(None)
    } else {
        Standing::Unproven
    }
}
