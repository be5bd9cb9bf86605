//! Sums by key and by period of time. The older a period is, the longer it is.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use super::{Sum, grid::Grid};
use crate::time::Time;

/// The periods of one length.
#[derive(Clone, Copy)]
pub struct Tier {
    pub length: Duration,
    /// How long after its end a period is merged into the next tier, or forgotten after the last.
    pub age: Duration,
    /// The most keys in one period.
    pub max_keys: usize,
}

/// The sums of one period.
pub struct Period<K, V> {
    /// They are sorted by their keys.
    cells: Vec<(K, V)>,
    /// Whether a key has found no room, so that the sums are incomplete.
    pub has_overflowed: bool,
}

impl<K: Copy + Ord, V: Sum> Period<K, V> {
    fn new() -> Self {
        Self { cells: Vec::new(), has_overflowed: false }
    }

    fn find(&self, key: K) -> Result<usize, usize> {
        self.cells.binary_search_by_key(&key, |(key, _)| *key)
    }

    #[inline]
    fn entry(&mut self, key: K, max_keys: usize) -> Option<&mut V> {
        let at = match self.find(key) {
            Ok(at) => at,
            Err(_) if self.cells.len() >= max_keys => {
                self.has_overflowed = true;
                return None;
            }
            Err(at) => {
                self.cells.insert(at, (key, V::default()));
                at
            }
        };
        Some(&mut self.cells[at].1)
    }

    pub fn get(&self, key: K) -> Option<&V> {
        Some(&self.cells[self.find(key).ok()?].1)
    }

    pub fn cells(&self) -> &[(K, V)] {
        &self.cells
    }
}

/// The periods of one tier, by their start.
type Periods<K, V> = BTreeMap<Time, Period<K, V>>;

pub struct Series<K, V> {
    /// The finest tier comes first.
    tiers: Vec<(Tier, Periods<K, V>)>,
    pub grid: Grid,
}

impl<K: Copy + Ord, V: Sum> Series<K, V> {
    pub fn new(tiers: &[Tier], grid: Grid) -> Self {
        Self { tiers: tiers.iter().map(|&tier| (tier, BTreeMap::new())).collect(), grid }
    }

    /// The sum of `key` at `time`, unless its period is full.
    #[inline]
    pub fn entry(&mut self, time: Time, key: K) -> Option<&mut V> {
        let (tier, periods) = &mut self.tiers[0];
        let start = self.grid.floor(time, tier.length);
        periods.entry(start).or_insert_with(Period::new).entry(key, tier.max_keys)
    }

    /// The sum that `key` already has at `time`, in whichever tier that is by now.
    pub fn get_mut(&mut self, time: Time, key: K) -> Option<&mut V> {
        self.tiers.iter_mut().find_map(|(tier, periods)| {
            let period = periods.get_mut(&self.grid.floor(time, tier.length))?;
            let at = period.find(key).ok()?;
            Some(&mut period.cells[at].1)
        })
    }

    /// Whether `key` would be new to a period that has `limit` keys already.
    pub fn is_crowded(&self, time: Time, key: K, limit: usize) -> bool {
        let (tier, periods) = &self.tiers[0];
        let period = periods.get(&self.grid.floor(time, tier.length));
        period.is_some_and(|period| period.cells.len() >= limit && period.find(key).is_err())
    }

    /// Merges each period that is too old for its tier into the next, or forgets it after the last.
    pub fn expire(&mut self, now: Time) {
        for index in 0..self.tiers.len() {
            let Tier { length, age, .. } = self.tiers[index].0;
            self.merge_before(index, now.before(length + age));
        }
    }

    /// Merges the periods of one tier that start before `limit` into the next tier.
    fn merge_before(&mut self, index: usize, limit: Time) {
        while let Some(oldest) = self.tiers[index].1.first_entry()
            && *oldest.key() < limit
        {
            let (start, period) = oldest.remove_entry();
            let Some((tier, periods)) = self.tiers.get_mut(index + 1) else { continue };
            let longer =
                periods.entry(self.grid.floor(start, tier.length)).or_insert_with(Period::new);
            longer.has_overflowed |= period.has_overflowed;
            for (key, value) in &period.cells {
                if let Some(sum) = longer.entry(*key, tier.max_keys) {
                    sum.merge(value);
                }
            }
            longer.cells.shrink_to_fit();
        }
    }

    /// Makes the series fit into `max_cells`. It merges the finest periods that start before `limit`,
    /// and then forgets the oldest periods. It returns the end of the last that it forgot.
    pub fn shrink(&mut self, max_cells: usize, limit: Time) -> Option<Time> {
        let mut forgotten_until = None;
        while self.cell_count() > max_cells {
            let finest = self.tiers[0].1.keys().next().copied();
            if let Some(start) = finest.filter(|&start| start < limit)
                && let Some((coarser, _)) = self.tiers.get(1)
            {
                self.merge_before(0, self.grid.floor(start, coarser.length) + coarser.length);
            } else {
                let mut coarsest_first = self.tiers.iter_mut().rev();
                forgotten_until = coarsest_first
                    .find_map(|(tier, periods)| Some(periods.pop_first()?.0 + tier.length));
            }
        }
        forgotten_until
    }

    fn cell_count(&self) -> usize {
        self.tiers.iter().flat_map(|(_, periods)| periods.values()).map(|it| it.cells.len()).sum()
    }

    /// The periods that overlap `span`, each with its own span. The newest comes first.
    pub fn overlapping(
        &self,
        span: Range<Time>,
    ) -> impl Iterator<Item = (Range<Time>, &Period<K, V>)> {
        self.tiers.iter().flat_map(move |(tier, periods)| {
            let newest_first = periods.range(..span.end).rev();
            newest_first
                .map(|(&start, period)| (start..start + tier.length, period))
                .take_while(move |(own, _)| own.end > span.start && span.start < span.end)
        })
    }

    /// Each key's sum over the periods that overlap `span`.
    pub fn during<S: Sum + From<V>>(&self, span: Range<Time>) -> BTreeMap<K, S>
    where
        V: Clone,
    {
        sum(self.overlapping(span).map(|(_, period)| period))
    }

    /// Each key's sum over the periods that start in `span`, so that spans which adjoin share nothing.
    pub fn starting_in<S: Sum + From<V>>(&self, span: Range<Time>) -> BTreeMap<K, S>
    where
        V: Clone,
    {
        let periods = self.overlapping(span.clone()).filter(|(own, _)| own.start >= span.start);
        sum(periods.map(|(_, period)| period))
    }
}

fn sum<'a, K: Copy + Ord + 'a, V: Clone + 'a, S: Sum + From<V>>(
    periods: impl Iterator<Item = &'a Period<K, V>>,
) -> BTreeMap<K, S> {
    let mut sums = BTreeMap::<K, S>::new();
    for (key, value) in periods.flat_map(|period| &period.cells) {
        sums.entry(*key).or_default().merge(&value.clone().into());
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::counts::Counts;

    const SECOND: Duration = Duration::from_secs(1);
    const MINUTE: Duration = Duration::from_secs(60);
    const TIERS: [Tier; 2] = [
        Tier { length: SECOND, age: MINUTE, max_keys: 4 },
        Tier { length: MINUTE, age: Duration::from_secs(3600), max_keys: 4 },
    ];

    fn at(second: u32) -> Time {
        Time(0) + SECOND * second
    }

    fn asked(sums: BTreeMap<u8, Counts>) -> u64 {
        sums.values().map(|counts| counts.asked).sum()
    }

    #[test]
    fn spans_that_adjoin_add_up_to_the_whole_in_every_tier() {
        let mut random = fastrand::Rng::with_seed(25);
        let mut series = Series::<u8, Counts<u32>>::new(&TIERS, Grid::default());
        for second in 0..1000 {
            series.entry(at(second), random.u8(..4)).unwrap().asked += 1;
            series.expire(at(second));
        }
        for _ in 0..100 {
            let cut = at(random.u32(..1000));
            let parts =
                [Time(0)..cut, cut..Time::NEVER].map(|span| asked(series.starting_in(span)));
            assert_eq!(parts[0] + parts[1], 1000);
        }
        assert_eq!(asked(series.during(at(990)..at(995))), 5);
        assert_eq!(asked(series.during(at(61)..at(62))), 60);
    }

    #[test]
    fn a_full_period_says_so_also_after_it_has_been_merged() {
        let mut series = Series::<u8, Counts<u32>>::new(&TIERS, Grid::default());
        let accepted = (0..9).filter(|&key| series.entry(at(1), key).is_some());
        assert_eq!(accepted.count(), 4);
        series.expire(at(600));
        let (span, period) = series.overlapping(at(0)..at(5)).next().unwrap();
        assert!(span == (at(0)..at(60)) && period.has_overflowed);
    }

    #[test]
    fn shrinking_merges_before_it_forgets() {
        let mut series = Series::<u8, Counts<u32>>::new(&TIERS, Grid::default());
        (0..180).for_each(|second| series.entry(at(second), 0).unwrap().asked += 1);
        assert_eq!(series.shrink(70, at(120)), None);
        assert_eq!(asked(series.during(Time(0)..Time::NEVER)), 180);
        assert_eq!(series.shrink(61, at(120)), Some(at(60)));
    }
}
