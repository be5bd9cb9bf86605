//! Cuts time into periods that begin on the wall clock's seconds and minutes.
//!
//! People ask about times such as 03:00, and the disk keeps whole minutes. A period that crossed the
//! start of a minute would have the first queries of that minute filed under the one before.

use std::time::Duration;

use crate::time::{Calendar, Time};

/// The length of every period divides this.
const LONGEST: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default)]
pub struct Grid {
    /// The calendar that the periods follow. Unlike the one in the facts, which is read from the
    /// clocks again and again, it does not waver by microseconds.
    pub calendar: Calendar,
    /// How far into one of the longest periods `Time(0)` is.
    phase: Duration,
}

impl Grid {
    pub fn new(calendar: Calendar) -> Self {
        let phase = calendar.offset.rem_euclid(LONGEST.as_nanos().cast_signed());
        Self { calendar, phase: Duration::from_nanos(phase as u64) }
    }

    /// The start of the period of this `length` that `time` is in.
    #[inline]
    pub fn floor(self, time: Time, length: Duration) -> Time {
        (time + self.phase).floor(length).before(self.phase)
    }
}
