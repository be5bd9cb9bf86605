//! Time as the core sees it: handed in with events, never read from a clock.

use std::{
    collections::VecDeque,
    ops::{Add, AddAssign},
    time::Duration,
};

use jiff::Timestamp;

/// Nanoseconds on the monotonic clock, or since 1970 in a capture file.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Self = Self(u64::MAX);

    /// How long after `earlier` this is; zero if it is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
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

/// Turns a [`Time`] into a date. No timeout rests on it, so a jump of the wall clock ends no query.
#[derive(Clone, Copy, Debug, Default)]
pub struct Calendar {
    /// Nanoseconds since 1970 at `Time(0)`.
    pub offset: i128,
}

impl Calendar {
    pub fn date(self, time: Time) -> Timestamp {
        Timestamp::from_nanosecond(self.offset + i128::from(time.0)).unwrap_or_default()
    }
}

/// The recent stretches of time in which something held, such as events being lost.
#[derive(Clone, Debug, Default)]
pub struct Periods(VecDeque<(Time, Time)>);

impl Periods {
    /// Beyond this many, the two oldest are joined, which can only widen what is covered.
    const MAX: usize = 128;

    pub fn add(&mut self, from: Time, to: Time) {
        match self.0.back_mut() {
            Some(last) if from <= last.1 => *last = (last.0.min(from), last.1.max(to)),
            _ => self.0.push_back((from, to)),
        }
        if self.0.len() > Self::MAX
            && let Some((oldest, _)) = self.0.pop_front()
        {
            self.0[0].0 = oldest;
        }
    }

    pub fn overlap(&self, from: Time, to: Time) -> bool {
        self.0.iter().rev().take_while(|period| period.1 >= from).any(|period| period.0 <= to)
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
