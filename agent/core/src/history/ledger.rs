//! Exact counts of the queries that crossed an uplink, by source, backend and second.
//!
//! Two nodes' ledgers for the same seconds show whether lost queries arrived. Samples could not show
//! that, because a query that was not sampled may still have come.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use foldhash::HashMap;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::SPAN;
use crate::{
    correlate::{Direction, Journey},
    diagnose::{
        Judged, Outcome, Verdict,
        causes::{lost_in_network::NetworkLoss, resolver_unavailable::Unavailability},
    },
    facts::Facts,
    time::Time,
    versions::Word,
    wire::packet::{Endpoint, Route, Transport},
};

/// Past this many counts, the oldest seconds are joined into minutes, and then forgotten.
const MAX_ENTRIES: usize = 24_000;
/// The most counts in one bucket. A bucket that needed more proves nothing.
const MAX_KEYS: usize = 4096;
/// A minute is joined only once one of its seconds is this many seconds old.
const ALWAYS_EXACT: i64 = 120;
/// How many seconds apart two nodes' clocks may be.
pub const SKEW: i64 = 1;
/// The most seconds and sources that one claim covers.
const CLAIM_SECONDS: i64 = 30;
const CLAIM_SOURCES: usize = 16;

/// A source address, a backend and a transport.
type LedgerKey = (IpAddr, Endpoint, Transport);

/// How some queries ended.
#[derive(Clone, Copy, Debug, Default)]
struct Fates {
    all: u32,
    /// Those whose reply was seen, and was not dropped on this node.
    answered: u32,
    dropped: u32,
    /// On a client's node, those that were lost in the network. On a server's node, those that the
    /// resolver did not answer.
    silent: u32,
}

impl Fates {
    fn of(judged: &Judged<'_>) -> Self {
        use Unavailability::{Overloaded, Silent};
        let is_answered =
            judged.journey.reply.is_some() && judged.direction() != Some(Direction::Reply);
        let is_silent = matches!(
            judged.outcome,
            Outcome::LostInNetwork(NetworkLoss::NoReply)
                | Outcome::ResolverUnavailable(Silent | Overloaded)
        );
        Self {
            all: 1,
            answered: is_answered.into(),
            dropped: (judged.outcome.verdict() == Verdict::DroppedOnNode).into(),
            silent: is_silent.into(),
        }
    }

    fn add(&mut self, other: &Self) {
        self.all += other.all;
        self.answered += other.answered;
        self.dropped += other.dropped;
        self.silent += other.silent;
    }
}

/// The counts of one second, or of one minute.
#[derive(Default)]
struct Bucket {
    /// The last second that it covers.
    last: i64,
    counts: HashMap<LedgerKey, Fates>,
    overflowed: bool,
}

impl Bucket {
    fn add(&mut self, key: LedgerKey, counts: &Fates) {
        if self.counts.len() < MAX_KEYS || self.counts.contains_key(&key) {
            self.counts.entry(key).or_default().add(counts);
        } else {
            self.overflowed = true;
        }
    }
}

/// A client node's statement that queries to a backend were lost.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Claim {
    pub backend: IpAddr,
    pub port: u16,
    pub transport: Word<Transport>,
    pub sources: Vec<IpAddr>,
    /// The first and the last second that it covers, counted from 1970.
    pub seconds: (i64, i64),
    /// How many queries those sources sent there in that time, and how many of them were lost.
    pub sent: u64,
    pub lost: u64,
}

impl Claim {
    /// Whether, by `now`, every query of its seconds has had time to end.
    pub fn is_settled(&self, now: Time, facts: &Facts) -> bool {
        self.seconds.1 <= last_settled_second(now, facts)
    }

    /// A claim about UDP port 53 that names no source.
    #[cfg(any(test, feature = "testing"))]
    pub fn for_test(backend: IpAddr, sent: u64, lost: u64) -> Self {
        Self {
            backend,
            port: 53,
            transport: Transport::Udp.into(),
            sources: Vec::new(),
            seconds: (0, 9),
            sent,
            lost,
        }
    }
}

/// What a backend's node saw of a [`Claim`]'s queries.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Arrivals {
    /// Whether nothing can have arrived unseen.
    pub complete: bool,
    /// Whether the counts cover no more than the claim's seconds.
    pub exact: bool,
    pub arrived: u64,
    pub answered: u64,
    pub dropped: u64,
    pub silent: u64,
}

/// The latest stretch of losses on one path, while a claim is being put together.
struct LatestLosses {
    sources: BTreeSet<IpAddr>,
    first: i64,
    last: i64,
}

pub struct Ledger {
    /// The buckets, by their first seconds.
    buckets: BTreeMap<i64, Bucket>,
    /// The first second that is wholly covered.
    since: i64,
}

impl Ledger {
    pub fn new(now: i64) -> Self {
        Self { buckets: BTreeMap::new(), since: now + 1 }
    }

    /// Counts a query, which had the addresses in `route` when it crossed the uplink.
    pub fn add(&mut self, judged: &Judged<'_>, route: Route, facts: &Facts) {
        let journey = judged.journey;
        let second = facts.calendar.second(journey.sent);
        let key = (route.from.ip, route.to, journey.transport);
        if let Some(mut newest) = self.buckets.last_entry().filter(|it| *it.key() == second) {
            return newest.get_mut().add(key, &Fates::of(judged));
        }
        let first = match self.buckets.range(..=second).next_back() {
            Some((first, bucket)) if bucket.last >= second => *first,
            _ => second,
        };
        let new_bucket = || Bucket { last: second, ..Bucket::default() };
        let bucket = self.buckets.entry(first).or_insert_with(new_bucket);
        bucket.add(key, &Fates::of(judged));
    }

    /// Counts a query as answered that had been counted as silent, because its reply has come late.
    pub fn answered_late(&mut self, journey: &Journey, route: Route, facts: &Facts) {
        let second = facts.calendar.second(journey.sent);
        let key = (route.from.ip, route.to, journey.transport);
        if let Some((_, bucket)) = self.buckets.range_mut(..=second).next_back()
            && bucket.last >= second
            && let Some(fates) = bucket.counts.get_mut(&key).filter(|fates| fates.silent > 0)
        {
            fates.silent -= 1;
            fates.answered += 1;
        }
    }

    /// Keeps the ledger within its size and its span, first by making it coarser.
    pub fn expire(&mut self, now: i64) {
        let mut entries: usize = self.buckets.values().map(|bucket| bucket.counts.len()).sum();
        while entries > MAX_ENTRIES
            && let Some(second) = self.oldest_single_second(now - ALWAYS_EXACT)
        {
            let minute = second - second.rem_euclid(60);
            let mut joined = Bucket { last: minute + 59, ..Bucket::default() };
            for (_, bucket) in self.buckets.extract_if(minute..=minute + 59, |_, _| true) {
                entries -= bucket.counts.len();
                joined.overflowed |= bucket.overflowed;
                bucket.counts.iter().for_each(|(key, counts)| joined.add(*key, counts));
            }
            entries += joined.counts.len();
            self.buckets.insert(minute, joined);
        }
        let too_old = now - SPAN.as_secs().cast_signed();
        while let Some(oldest) = self.buckets.first_entry()
            && (entries > MAX_ENTRIES || oldest.get().last < too_old)
        {
            let bucket = oldest.remove();
            entries -= bucket.counts.len();
            self.since = self.since.max(bucket.last + 1);
        }
        self.since = self.since.max(too_old);
    }

    /// The oldest second before `limit` that has not been joined into a minute.
    fn oldest_single_second(&self, limit: i64) -> Option<i64> {
        let mut buckets = self.buckets.range(..limit);
        buckets.find(|(first, bucket)| bucket.last == **first).map(|(first, _)| *first)
    }

    /// The buckets that cover any of these seconds, each with its first second. The newest is first.
    fn overlapping(&self, (from, to): (i64, i64)) -> impl Iterator<Item = (i64, &Bucket)> {
        let newest_first = self.buckets.range(..=to).rev().map(|(first, bucket)| (*first, bucket));
        newest_first.take_while(move |(_, bucket)| bucket.last >= from)
    }

    fn has_overflowed(&self, seconds: (i64, i64)) -> bool {
        self.overlapping(seconds).any(|(_, bucket)| bucket.overflowed)
    }

    /// How the queries that `claim` is about ended, by this ledger.
    fn sum(&self, claim: &Claim, transport: Transport) -> Fates {
        let backend = Endpoint { ip: claim.backend, port: claim.port };
        let mut sum = Fates::default();
        for (_, bucket) in self.overlapping(claim.seconds) {
            for &source in claim.sources.iter().take(CLAIM_SOURCES) {
                if let Some(counts) = bucket.counts.get(&(source, backend, transport)) {
                    sum.add(counts);
                }
            }
        }
        sum
    }

    /// A claim for each path's latest losses in those seconds, by the sources that are wanted.
    pub fn claims(
        &self,
        (from, to): (i64, i64),
        now: Time,
        facts: &Facts,
        is_wanted: impl Fn(IpAddr) -> bool,
    ) -> Vec<Claim> {
        let mut paths = BTreeMap::new();
        let to = to.min(last_claimed_second(now, facts));
        for (first, bucket) in self.overlapping((from, to)) {
            for (&(source, backend, transport), fates) in &bucket.counts {
                // Only a DNS pod has an agent beside it that can check a claim.
                let is_dns_pod = || facts.cluster.known_backend(backend.ip).is_some();
                if fates.silent == 0 || !is_wanted(source) || !is_dns_pod() {
                    continue;
                }
                let new = || LatestLosses { sources: BTreeSet::new(), first, last: bucket.last };
                let losses = paths.entry((backend, transport)).or_insert_with(new);
                if bucket.last > losses.last - CLAIM_SECONDS {
                    losses.first = first;
                    if losses.sources.len() < CLAIM_SOURCES {
                        losses.sources.insert(source);
                    }
                }
            }
        }
        let claims = paths.into_iter();
        claims.filter_map(|((to, transport), losses)| self.claim(to, transport, losses)).collect()
    }

    /// The second of the oldest loss that is too recent to be in a claim.
    pub fn oldest_unclaimed_loss(&self, now: Time, facts: &Facts) -> Option<Timestamp> {
        let has_loss = |bucket: &Bucket| {
            bucket.counts.iter().any(|((_, backend, _), fates)| {
                fates.silent > 0 && facts.cluster.known_backend(backend.ip).is_some()
            })
        };
        let mut recent = self.buckets.range(last_claimed_second(now, facts) + 1..);
        let (second, _) = recent.find(|(_, bucket)| has_loss(bucket))?;
        Timestamp::from_second(*second).ok()
    }

    /// The claim for some losses, unless the counts of their seconds are incomplete.
    fn claim(
        &self,
        backend: Endpoint,
        transport: Transport,
        losses: LatestLosses,
    ) -> Option<Claim> {
        // The margin for the clocks may reach into a joined minute, which is then counted whole.
        let with_margin = (losses.first - SKEW, losses.last + SKEW);
        let widen = |(from, to): (i64, i64), (first, bucket): (i64, &Bucket)| {
            (from.min(first), to.max(bucket.last))
        };
        let seconds = self.overlapping(with_margin).fold(with_margin, widen);
        let mut claim = Claim {
            backend: backend.ip,
            port: backend.port,
            transport: transport.into(),
            sources: Vec::from_iter(losses.sources),
            seconds,
            sent: 0,
            lost: 0,
        };
        let fates = self.sum(&claim, transport);
        claim.sent = fates.all.into();
        claim.lost = fates.silent.into();
        (!self.has_overflowed(seconds)).then_some(claim)
    }

    /// What this ledger has of the queries that another node's `claim` is about.
    pub fn arrivals(&self, claim: &Claim, now: Time, facts: &Facts) -> Arrivals {
        // This version cannot have counted a transport that it does not know, so it proves nothing.
        let Some(transport) = claim.transport.known() else { return Arrivals::default() };
        let (from, to) = claim.seconds;
        let start_of = |second: i64| {
            let nanoseconds = i128::from(second) * 1_000_000_000 - facts.calendar.offset;
            Time(nanoseconds.clamp(0, u64::MAX.into()) as u64)
        };
        let start = start_of(from);
        let end = start_of(to.saturating_add(1));
        let is_covered = self.since <= from && claim.is_settled(now, facts);
        let was_watching = !facts.uplinks.is_empty()
            && !facts.losses.overlap(start, end)
            && !facts.shedding.overlap(start, end);
        let is_within = |(first, bucket): (i64, &Bucket)| from <= first && bucket.last <= to;
        let fates = self.sum(claim, transport);
        Arrivals {
            complete: is_covered && was_watching && !self.has_overflowed(claim.seconds),
            exact: self.overlapping(claim.seconds).all(is_within),
            arrived: fates.all.into(),
            answered: fates.answered.into(),
            dropped: fates.dropped.into(),
            silent: fates.silent.into(),
        }
    }
}

/// The last second whose queries have all had their verdicts.
fn last_settled_second(now: Time, facts: &Facts) -> i64 {
    facts.calendar.date(now.before(facts.settings.timeout)).as_second() - 1
}

/// The last second whose losses can be claimed. A claim also counts the second after it.
fn last_claimed_second(now: Time, facts: &Facts) -> i64 {
    last_settled_second(now, facts) - SKEW
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{facts::UplinkId, testing::build::endpoint};

    #[test]
    fn a_busy_ledger_grows_coarse_and_then_admits_what_it_has_forgotten() {
        let mut ledger = Ledger::new(0);
        let backend = endpoint("10.0.2.4:53");
        let mut facts = Facts::default();
        let one = Fates { all: 1, ..Fates::default() };
        facts.uplinks.insert(UplinkId(2), Default::default());
        let mut fill = |seconds: std::ops::Range<i64>, sources: u32| {
            for second in seconds.clone() {
                let bucket = ledger
                    .buckets
                    .entry(second)
                    .or_insert(Bucket { last: second, ..Bucket::default() });
                (0..sources).for_each(|n| {
                    bucket.add((IpAddr::from(n.to_be_bytes()), backend, Transport::Udp), &one)
                });
                ledger.expire(second);
                assert!(
                    ledger.buckets.values().map(|it| it.counts.len()).sum::<usize>() <= MAX_ENTRIES
                );
            }
            let claim = |seconds| Claim {
                sources: vec![[0; 4].into()],
                seconds,
                ..Claim::for_test(backend.ip, 0, 0)
            };
            let now = Time(seconds.end as u64 * 1_000_000_000);
            [(70, 79), (seconds.end - 20, seconds.end - 11)]
                .map(|it| ledger.arrivals(&claim(it), now, &facts))
                .map(|it| (it.complete, it.exact, it.arrived))
        };
        assert_eq!(fill(1..3600, 100), [(true, false, 60), (true, true, 10)]);
        assert_eq!(fill(3600..3660, 1000), [(false, true, 0), (true, true, 10)]);
        assert!(!fill(3660..3690, 5000)[1].0);
    }
}
