//! Keeps how long replies took, in a form that can be added up across periods and nodes.

use std::{collections::BTreeMap, hash::Hash, ops::Range, time::Duration};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{COARSE, EXCERPT, FINE_SPAN, SPAN, grid::Grid};
use crate::time::Time;

/// Each doubling of the latency has two to this power of buckets, so a percentile is within 7%.
const PRECISION: u32 = 3;
/// The shortest and the longest latency that are told apart, in microseconds.
const SHORTEST: u64 = 16;
const LONGEST: u64 = (1 << 26) - 1;
/// The length of each tier's periods, and the age at which they pass to the next tier.
const TIERS: [(Duration, Duration); 3] =
    [(EXCERPT, FINE_SPAN), (COARSE, Duration::from_secs(600)), (Duration::from_secs(600), SPAN)];
/// The most keys that are timed in one period.
const MAX_KEYS: usize = 2048;

/// A histogram of latencies: the buckets that are in use, in order, each with its count. Agents
/// send these, so the meaning of a bucket's number must never change.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Latencies(Vec<(u8, u32)>);

impl Latencies {
    pub fn add(&mut self, latency: Duration) {
        self.add_to_bucket(bucket_of(latency), 1);
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|&(bucket, count)| self.add_to_bucket(bucket, count));
    }

    fn add_to_bucket(&mut self, bucket: u8, count: u32) {
        match self.0.binary_search_by_key(&bucket, |(bucket, _)| *bucket) {
            Ok(at) => self.0[at].1 = self.0[at].1.saturating_add(count),
            Err(at) => self.0.insert(at, (bucket, count)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn count(&self) -> u64 {
        self.count_from(Duration::ZERO)
    }

    /// How many replies took about `latency` or longer.
    pub fn count_from(&self, latency: Duration) -> u64 {
        let slower = self.0.iter().filter(|(bucket, _)| *bucket >= bucket_of(latency));
        slower.map(|(_, count)| u64::from(*count)).sum()
    }

    /// The latency that this share of the replies did not exceed, if there were any.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let rank = (self.count() as f64 * share).ceil() as u64;
        let mut seen = 0;
        let (bucket, _) = self.0.iter().find(|(_, count)| {
            seen += u64::from(*count);
            seen >= rank
        })?;
        Some(middle_of(*bucket))
    }
}

/// A bucket's number is the position of the latency's highest bit, followed by its next few bits.
fn bucket_of(latency: Duration) -> u8 {
    let microseconds = latency.as_micros().clamp(SHORTEST.into(), LONGEST.into()) as u64;
    let highest_bit = microseconds.ilog2();
    let next_bits = (microseconds >> (highest_bit - PRECISION)) & ((1 << PRECISION) - 1);
    (u64::from(highest_bit << PRECISION) | next_bits) as u8
}

fn middle_of(bucket: u8) -> Duration {
    let octave = f64::from(1_u32 << (bucket >> PRECISION));
    let step = f64::from(bucket & ((1 << PRECISION) - 1));
    Duration::from_micros((octave * (1.0 + (step + 0.5) / f64::from(1 << PRECISION))) as u64)
}

/// The latencies of the last [`SPAN`] for each key, in periods that are the longer the older they are.
pub struct LatencyLog<K> {
    /// For each of the [`TIERS`], its periods by their start.
    tiers: [BTreeMap<Time, HashMap<K, Latencies>>; TIERS.len()],
    pub grid: Grid,
}

impl<K> Default for LatencyLog<K> {
    fn default() -> Self {
        Self { tiers: Default::default(), grid: Grid::default() }
    }
}

impl<K: Copy + Eq + Hash> LatencyLog<K> {
    pub fn add(&mut self, key: K, sent: Time, latency: Duration) {
        if let Some(latencies) = self.entry(0, key, sent) {
            latencies.add(latency);
        }
    }

    #[inline(always)]
    fn entry(&mut self, tier: usize, key: K, time: Time) -> Option<&mut Latencies> {
        let period = self.tiers[tier].entry(self.grid.floor(time, TIERS[tier].0)).or_default();
        (period.len() < MAX_KEYS || period.contains_key(&key))
            .then(|| period.entry(key).or_default())
    }

    /// Passes each period that is too old for its tier to the next, or forgets it after the last.
    pub fn expire(&mut self, now: Time) {
        for (tier, (length, age)) in TIERS.into_iter().enumerate() {
            while let Some(oldest) =
                self.tiers[tier].first_entry().filter(|oldest| *oldest.key() + length + age < now)
            {
                let (start, period) = oldest.remove_entry();
                for (key, latencies) in period.into_iter().filter(|_| tier + 1 < TIERS.len()) {
                    if let Some(sum) = self.entry(tier + 1, key, start) {
                        sum.merge(&latencies);
                    }
                }
            }
        }
    }

    /// Each key's latencies in the periods that overlap `span`.
    pub fn during(&self, span: Range<Time>) -> HashMap<K, Latencies> {
        if span.is_empty() {
            return HashMap::default();
        }
        self.sum(|length| self.grid.floor(span.start, length)..span.end)
    }

    /// Each key's latencies in the periods that start in the range that `starts` gives for their length.
    pub fn sum(&self, starts: impl Fn(Duration) -> Range<Time>) -> HashMap<K, Latencies> {
        let mut sums = HashMap::<K, Latencies>::default();
        for (periods, (length, _)) in self.tiers.iter().zip(TIERS) {
            for (key, latencies) in periods.range(starts(length)).flat_map(|(_, period)| period) {
                sums.entry(*key).or_default().merge(latencies);
            }
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_within_seven_percent_of_the_true_one() {
        let mut random = fastrand::Rng::with_seed(12);
        let draw = |_| Duration::from_micros(SHORTEST << random.u32(..20) | random.u64(..1000));
        let mut all: Vec<_> = (0..10_000).map(draw).collect();
        let mut latencies = Latencies::default();
        all.iter().for_each(|latency| latencies.add(*latency));
        all.sort();
        for (share, truth) in [(0.5, all[4999]), (0.99, all[9899]), (1.0, all[9999])] {
            let ratio = latencies.quantile(share).unwrap().div_duration_f64(truth);
            assert!((0.93..1.07).contains(&ratio), "{share}: {ratio}");
        }
        assert_eq!(Latencies::default().quantile(0.5), None);
    }

    #[test]
    fn a_log_keeps_recent_times_apart_and_loses_nothing_within_its_span() {
        let at = |second| Time(0) + Duration::from_secs(second);
        let mut log = LatencyLog::default();
        for second in 0..3600 {
            log.add((), at(second), Duration::from_millis(if second < 3570 { 1 } else { 300 }));
            log.expire(at(second));
        }
        assert_eq!(log.during(at(0)..Time::NEVER)[&()].count(), 3600);
        assert_eq!(log.during(at(0)..at(600))[&()].count(), 600);
        assert!(log.during(at(600)..at(0)).is_empty());
        let recent = &log.during(at(3570)..Time::NEVER)[&()];
        assert_eq!((recent.count(), recent.count_from(Duration::from_millis(100))), (30, 30));
        assert!(log.tiers.iter().map(BTreeMap::len).sum::<usize>() < 40);
        log.expire(at(4200) + SPAN);
        assert!(log.during(at(0)..Time::NEVER).is_empty());
    }
}
