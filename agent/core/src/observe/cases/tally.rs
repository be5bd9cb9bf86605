//! Counts queries by when they were sent, in bounded space.
//!
//! An answer is known at once, but a loss only a timeout later. A share of failures is therefore
//! right only if both counts are taken over the same stretch of *sending* time.

use std::{collections::VecDeque, time::Duration};

use crate::time::Time;

/// The finest step that a tally tells apart.
pub const TICK: Duration = Duration::from_millis(250);
/// How far back a tally reaches.
pub const MEMORY: Duration = Duration::from_secs(3600);
/// The most stretches in a tally. Past it, two older ones are joined.
const MAX_STRETCHES: usize = 80;
/// How many of the newest stretches are never joined. They cover ten seconds or more.
const EXACT: usize = 40;

/// The number of queries that were sent from `start` until just before `end`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Stretch {
    pub start: Time,
    pub end: Time,
    pub count: u64,
}

/// The stretches that had queries, with the oldest first.
#[derive(Clone, Debug, Default)]
pub struct Tally(VecDeque<Stretch>);

impl Tally {
    #[inline]
    pub fn add(&mut self, sent: Time) {
        match self.0.back_mut() {
            Some(newest) if newest.start <= sent && sent < newest.end => newest.count += 1,
            _ => self.add_many(sent, 1),
        }
    }

    pub fn add_many(&mut self, sent: Time, count: u64) {
        match self.find(sent) {
            Ok(at) => self.0[at].count += count,
            Err(at) => {
                let start = sent.floor(TICK);
                self.0.insert(at, Stretch { start, end: start + TICK, count });
                self.trim();
            }
        }
    }

    /// Takes one query back, and returns whether any had been counted at that time.
    pub fn remove(&mut self, sent: Time) -> bool {
        let Ok(at) = self.find(sent) else { return false };
        self.0[at].count -= 1;
        if self.0[at].count == 0 {
            self.0.remove(at);
        }
        true
    }

    /// Forgets the stretches that had ended by `start`, and returns how many queries remain.
    pub fn forget_before(&mut self, start: Time) -> u64 {
        self.0.retain(|stretch| stretch.end > start);
        self.0.iter().map(|stretch| stretch.count).sum()
    }

    /// The end of the newest stretch, or zero if there is none.
    pub fn end(&self) -> Time {
        self.0.back().map_or(Time(0), |newest| newest.end)
    }

    /// The shortest stretch that has the latest `count` queries, or all of them if there are fewer.
    pub fn latest(&self, count: u64) -> Stretch {
        let mut latest = Stretch { start: self.end(), end: self.end(), count: 0 };
        for stretch in self.0.iter().rev() {
            if latest.count >= count {
                break;
            }
            latest.start = stretch.start;
            latest.count += stretch.count;
        }
        latest
    }

    /// How many queries were sent in the ticks from `start` until just before `end`. Stretches that
    /// have been joined are taken to be evenly filled.
    pub fn between(&self, start: Time, end: Time) -> f64 {
        let start = start.floor(TICK);
        let newest_first = self.0.iter().rev().take_while(|stretch| stretch.end > start);
        let part_within = |stretch: &Stretch| {
            let overlap = stretch.end.min(end).since(stretch.start.max(start));
            let length = stretch.end.since(stretch.start).max(TICK);
            stretch.count as f64 * overlap.div_duration_f64(length)
        };
        newest_first.map(part_within).sum()
    }

    /// The position of the stretch that `sent` falls in, or else the position at which it belongs.
    fn find(&self, sent: Time) -> Result<usize, usize> {
        let at = self.0.partition_point(|stretch| stretch.end <= sent);
        if self.0.get(at).is_some_and(|stretch| stretch.start <= sent) { Ok(at) } else { Err(at) }
    }

    /// Forgets what is too old, and joins the two neighbours that are shortest for their age.
    fn trim(&mut self) {
        let end = self.end();
        while self.0.pop_front_if(|oldest| oldest.end + MEMORY < end).is_some() {}
        if self.0.len() <= MAX_STRETCHES {
            return;
        }
        let coarseness = |&at: &usize| {
            let length = self.0[at].end.since(self.0[at - 1].start);
            length.as_millis() * 1000 / end.since(self.0[at].start).as_millis().max(1)
        };
        if let Some(at) = (1..self.0.len() - EXACT).min_by_key(coarseness)
            && let Some(later) = self.0.remove(at)
        {
            self.0[at - 1].end = later.end;
            self.0[at - 1].count += later.count;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_tally_stays_small_and_its_counts_stay_close() {
        let at = |tenths: u64| Time(tenths * 100_000_000);
        let mut tally = Tally::default();
        (0..30_000).for_each(|tenths| tally.add(at(tenths)));
        assert_eq!(tally.0.len(), MAX_STRETCHES);
        assert_eq!(tally.between(Time(0), Time::NEVER), 30_000.0);
        assert_eq!(tally.between(at(29_920), at(29_940)), 20.0);
        assert!((tally.between(at(10_000), at(13_000)) - 3000.0).abs() < 5.0);
        assert_eq!(tally.latest(4), Stretch { start: at(29_995), end: at(30_000), count: 5 });
    }

    #[test]
    fn only_what_was_counted_can_be_taken_back() {
        let mut tally = Tally::default();
        tally.add(Time(5));
        let removed = [Time(0) + TICK, Time(5), Time(5)].map(|sent| tally.remove(sent));
        assert_eq!(removed, [false, true, false]);
    }
}
