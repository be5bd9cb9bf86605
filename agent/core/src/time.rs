//! The core's types for time. The core is given the time with each event, and never reads a clock.

use std::{
    collections::VecDeque,
    ops::{Add, AddAssign},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// An instant, in nanoseconds on the monotonic clock, or since 1970 in a capture file. Its
/// arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Time(pub u64);

impl Time {
    /// A time that is later than any other.
    pub const NEVER: Self = Self(u64::MAX);

    /// How long after `earlier` this is, or zero if it is not later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    /// This time, rounded down to a multiple of `step`.
    pub fn floor(self, step: Duration) -> Self {
        Self(self.0 - self.0 % nanos(step))
    }

    /// The time `span` before this one.
    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

impl AddAssign<Duration> for Time {
    fn add_assign(&mut self, span: Duration) {
        *self = *self + span;
    }
}

fn nanos(span: Duration) -> u64 {
    span.as_secs().saturating_mul(1_000_000_000).saturating_add(span.subsec_nanos().into())
}

/// Turns a [`Time`] into a date for people to read. No timeout depends on it, so a jump of the wall
/// clock cannot end a query.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Calendar {
    /// Nanoseconds since 1970 at `Time(0)`.
    pub offset: i128,
}

impl Calendar {
    pub fn date(self, time: Time) -> Timestamp {
        Timestamp::from_nanosecond(self.offset + i128::from(time.0)).unwrap_or_default()
    }

    /// The inverse of [`Self::date`], clamped to the times that there are.
    pub fn time(self, date: Timestamp) -> Time {
        Time((date.as_nanosecond() - self.offset).clamp(0, u64::MAX.into()) as u64)
    }

    /// The second of that date, counted from 1970. It takes far less work than the date.
    #[inline]
    pub fn second(self, time: Time) -> i64 {
        i64::try_from(self.offset + i128::from(time.0)).unwrap_or_default() / 1_000_000_000
    }
}

/// The date that is `span` before `date`, but not before 1970.
pub fn earlier(date: Timestamp, span: Duration) -> Timestamp {
    date.checked_sub(span).unwrap_or_default().max(Timestamp::UNIX_EPOCH)
}

/// The stretches of time in which some condition held, such as events being lost. Each is a start
/// and an end, and the oldest comes first.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Periods(VecDeque<(Time, Time)>);

impl Periods {
    /// The most periods that are kept apart. Beyond it the two oldest are joined, so the time that
    /// is covered can grow but is never forgotten.
    const MAX: usize = 128;

    /// Adds a period, and joins it to the latest one unless it starts after that has ended.
    pub fn add(&mut self, from: Time, to: Time) {
        match self.0.back_mut() {
            Some((start, end)) if from <= *end => {
                *start = from.min(*start);
                *end = to.max(*end);
            }
            _ => self.0.push_back((from, to)),
        }
        if self.0.len() > Self::MAX
            && let Some((oldest, _)) = self.0.pop_front()
        {
            self.0[0].0 = oldest;
        }
    }

    /// Whether any period overlaps the time from `from` to `to`, both included.
    pub fn overlap(&self, from: Time, to: Time) -> bool {
        let newest_first = self.0.iter().rev();
        newest_first.take_while(|&&(_, end)| end >= from).any(|&(start, _)| start <= to)
    }
}

/// When a condition has held, including a spell of it that has not ended yet.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Intervals {
    current: Option<Time>,
    past: Periods,
}

impl Intervals {
    /// Notes whether the condition holds from `now` on.
    pub fn set(&mut self, now: Time, holds: bool) {
        if holds {
            self.current.get_or_insert(now);
        } else if let Some(since) = self.current.take() {
            self.past.add(since, now);
        }
    }

    /// Since when the condition has held, if it holds now.
    pub fn since(&self) -> Option<Time> {
        self.current
    }

    /// Whether it held at some time from `from` to `to`, both included.
    pub fn overlap(&self, from: Time, to: Time) -> bool {
        self.current.is_some_and(|since| since <= to) || self.past.overlap(from, to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_cover_what_was_added_and_never_forget() {
        let mut periods = Periods::default();
        for start in (0..10_000).step_by(10) {
            periods.add(Time(start + 2), Time(start + 4));
        }
        assert!(periods.overlap(Time(3), Time(3)));
        assert!(periods.overlap(Time(9_980), Time(9_982)));
        assert!(!periods.overlap(Time(9_985), Time(9_991)));
        assert!(!periods.overlap(Time(9_995), Time(20_000)));
    }
}
