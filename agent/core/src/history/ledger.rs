//! Exact counts of the queries that crossed an uplink, by source, backend and second.
//!
//! Two nodes' ledgers for the same seconds show whether lost queries arrived. Samples could not:
//! that none was sampled does not prove that none came.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::SPAN;
use crate::{
    correlate::Direction,
    diagnose::{Judged, Reason, Verdict},
    facts::Facts,
    time::Time,
    wire::packet::{Endpoint, Route, Transport},
};

/// Past this many counts, the oldest seconds are joined into minutes, and then forgotten.
const MAX_ENTRIES: usize = 24_000;
/// Sources in one second. A second with more proves nothing.
const MAX_KEYS: usize = 4096;
/// How far apart two nodes' clocks may be, in seconds.
pub const SKEW: i64 = 1;
/// The most seconds and sources that one claim covers.
const CLAIM_SECONDS: i64 = 30;
const CLAIM_SOURCES: usize = 16;

type LedgerKey = (IpAddr, Endpoint, Transport);

#[derive(Clone, Copy, Debug, Default)]
struct Fates {
    all: u32,
    /// A reply was seen, and not dropped here.
    answered: u32,
    dropped: u32,
    /// Lost in the network for a client; ignored by the resolver for a server.
    silent: u32,
}

impl Fates {
    fn add(&mut self, other: &Self) {
        self.all += other.all;
        self.answered += other.answered;
        self.dropped += other.dropped;
        self.silent += other.silent;
    }
}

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
    pub transport: Transport,
    pub sources: Vec<IpAddr>,
    /// The first and the last second since 1970 that it covers.
    pub seconds: (i64, i64),
    /// What those sources sent there in that time.
    pub sent: u64,
    pub lost: u64,
}

/// What a backend's node saw of a [`Claim`]'s queries.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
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

pub struct Ledger {
    /// By first second.
    buckets: BTreeMap<i64, Bucket>,
    /// The first second that is wholly covered.
    since: i64,
}

impl Ledger {
    pub fn new(now: i64) -> Self {
        Self { buckets: BTreeMap::new(), since: now + 1 }
    }

    pub fn add(
        &mut self,
        Judged { journey, outcome, .. }: &Judged<'_>,
        route: Route,
        facts: &Facts,
    ) {
        let dropped = outcome.verdict == Verdict::DroppedOnNode;
        let counts = Fates {
            all: 1,
            answered: (journey.reply.is_some() && outcome.direction != Some(Direction::Reply))
                .into(),
            dropped: dropped.into(),
            silent: matches!(
                outcome.reason,
                Some(Reason::NoReply | Reason::Silent | Reason::Overloaded)
            )
            .into(),
        };
        let second = facts.calendar.date(journey.sent).as_second();
        let first = self
            .buckets
            .range(..=second)
            .next_back()
            .filter(|(_, it)| it.last >= second)
            .map_or(second, |(first, _)| *first);
        let bucket = self
            .buckets
            .entry(first)
            .or_insert_with(|| Bucket { last: second, ..Bucket::default() });
        bucket.add((route.from.ip, route.to, journey.transport), &counts);
    }

    pub fn expire(&mut self, now: i64) {
        let mut entries: usize = self.buckets.values().map(|bucket| bucket.counts.len()).sum();
        while entries > MAX_ENTRIES
            && let Some(first) = self
                .buckets
                .iter()
                .find(|(first, it)| it.last == **first && **first < now - 120)
                .map(|(first, _)| *first)
        {
            let minute = first - first.rem_euclid(60);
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
        while let Some(oldest) = self
            .buckets
            .first_entry()
            .filter(|oldest| entries > MAX_ENTRIES || oldest.get().last < too_old)
        {
            let bucket = oldest.remove();
            entries -= bucket.counts.len();
            self.since = self.since.max(bucket.last + 1);
        }
        self.since = self.since.max(too_old);
    }

    fn overlapping(&self, (from, to): (i64, i64)) -> impl Iterator<Item = (i64, &Bucket)> {
        self.buckets
            .range(..=to)
            .rev()
            .take_while(move |(_, it)| it.last >= from)
            .map(|(first, bucket)| (*first, bucket))
    }

    fn sum(&self, claim: &Claim) -> Fates {
        let backend = Endpoint { ip: claim.backend, port: claim.port };
        let mut sum = Fates::default();
        for (_, bucket) in self.overlapping(claim.seconds) {
            let of_source =
                |source: &IpAddr| bucket.counts.get(&(*source, backend, claim.transport));
            claim
                .sources
                .iter()
                .take(CLAIM_SOURCES)
                .filter_map(of_source)
                .for_each(|counts| sum.add(counts));
        }
        sum
    }

    /// A claim for the latest losses on each path since `from`, by the sources that are `wanted`.
    pub fn claims(
        &self,
        from: i64,
        now: Time,
        facts: &Facts,
        wanted: impl Fn(IpAddr) -> bool,
    ) -> Vec<Claim> {
        let mut paths: BTreeMap<(Endpoint, Transport), (BTreeSet<IpAddr>, i64, i64)> =
            BTreeMap::new();
        for (first, bucket) in self.overlapping((from, settled(now, facts) - SKEW)) {
            for (&(source, backend, transport), _) in
                bucket.counts.iter().filter(|((source, ..), it)| it.silent > 0 && wanted(*source))
            {
                // Only a DNS pod has an agent beside it to ask.
                if facts.cluster.known_backend(backend.ip).is_some() {
                    let (sources, earliest, latest) = paths
                        .entry((backend, transport))
                        .or_insert((BTreeSet::new(), first, bucket.last));
                    if bucket.last > *latest - CLAIM_SECONDS {
                        *earliest = first;
                        sources.extend((sources.len() < CLAIM_SOURCES).then_some(source));
                    }
                }
            }
        }
        let claim = |((backend, transport), (sources, earliest, latest)): (
            (Endpoint, _),
            (BTreeSet<_>, i64, i64),
        )| {
            // The margin may reach into a joined minute, which is then counted whole.
            let around = (earliest - SKEW, latest + SKEW);
            let seconds = self
                .overlapping(around)
                .fold(around, |(from, to), (first, it)| (from.min(first), to.max(it.last)));
            let claim = Claim {
                backend: backend.ip,
                port: backend.port,
                transport,
                sources: Vec::from_iter(sources),
                seconds,
                sent: 0,
                lost: 0,
            };
            let Fates { all, silent, .. } = self.sum(&claim);
            self.overlapping(seconds).all(|(_, it)| !it.overflowed).then_some(Claim {
                sent: all.into(),
                lost: silent.into(),
                ..claim
            })
        };
        paths.into_iter().filter_map(claim).collect()
    }

    pub fn arrivals(&self, claim: &Claim, now: Time, facts: &Facts) -> Arrivals {
        let (from, to) = claim.seconds;
        let sum = self.sum(claim);
        let moment = |second: i64| {
            Time(
                (i128::from(second) * 1_000_000_000 - facts.calendar.offset)
                    .clamp(0, u64::MAX.into()) as u64,
            )
        };
        let start = moment(from);
        let end = moment(to.saturating_add(1));
        let unbroken = !facts.uplinks.is_empty()
            && !facts.losses.overlap(start, end)
            && !facts.shedding.overlap(start, end);
        Arrivals {
            complete: self.since <= from
                && to <= settled(now, facts)
                && unbroken
                && self.overlapping(claim.seconds).all(|(_, it)| !it.overflowed),
            exact: self
                .overlapping(claim.seconds)
                .all(|(first, it)| from <= first && it.last <= to),
            arrived: sum.all.into(),
            answered: sum.answered.into(),
            dropped: sum.dropped.into(),
            silent: sum.silent.into(),
        }
    }
}

/// The last second whose queries have all had their verdicts.
fn settled(now: Time, facts: &Facts) -> i64 {
    facts.calendar.date(now.before(facts.settings.timeout)).as_second() - 1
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
                backend: backend.ip,
                port: 53,
                transport: Transport::Udp,
                sources: vec![[0; 4].into()],
                seconds,
                sent: 0,
                lost: 0,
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
