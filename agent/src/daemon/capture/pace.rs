//! Decides how long the ring is left to fill.
//!
//! Each pass finds the processor's caches cold, and fetches the state of every pod that has asked. A pass
//! over a second of traffic therefore costs half of what twenty shorter ones do. So an agent whose
//! work nobody is following sleeps until its next chores, unless the kernel programs ring the bell.

use std::time::Duration;

use whydns_common::RING_BYTES;
use whydns_core::time::Time;

/// The longest pause while someone reads records. Each record is due within 100 ms, and is held
/// back for 30 ms of that.
const WITH_READERS: Duration = Duration::from_millis(25);
/// The longest pause while a finding may be about to open, which is due within 250 ms.
const WITHOUT_READERS: Duration = Duration::from_millis(50);
/// How long pauses stay short after the bell has rung for news. It outlasts the time for which a
/// failure is held before it is judged.
const ALERT: Duration = Duration::from_millis(160);
/// How many bytes the ring should take in during one short pause. At an eighth of the ring, traffic can
/// grow sixfold before any of it is refused.
const FILL: f64 = RING_BYTES as f64 / 8.0;

/// Measures how fast the ring fills, in order to choose the pause before the next pass.
#[derive(Default)]
pub struct Pace {
    /// When the ring was last emptied.
    emptied: Time,
    /// How much has been read from the ring since then.
    bytes: usize,
    alert_until: Time,
}

impl Pace {
    /// Returns the longest pause that still meets the deadlines of records and findings.
    pub fn longest(has_readers: bool) -> Duration {
        if has_readers { WITH_READERS } else { WITHOUT_READERS }
    }

    /// Notes that the bell has rung for something that may open a finding.
    pub fn heard_news(&mut self, now: Time) {
        self.alert_until = now + ALERT;
    }

    /// Whether such a finding may still be to come.
    pub fn is_alert(&self, now: Time) -> bool {
        now < self.alert_until
    }

    /// Notes that a pass has read `bytes` from the ring.
    pub fn took(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    /// Notes that the ring has been emptied, and returns how long a short pause may be.
    pub fn pause(&mut self, now: Time, has_readers: bool) -> Duration {
        let elapsed = now.since(std::mem::replace(&mut self.emptied, now));
        let bytes = std::mem::take(&mut self.bytes);
        let longest = Self::longest(has_readers);
        let filling = elapsed.min(longest).mul_f64(FILL / bytes.max(1) as f64);
        filling.clamp(Duration::from_millis(1), longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_shortens_as_the_ring_fills_faster() {
        let mut pace = Pace::default();
        let mut pause = |now, bytes, has_readers| {
            pace.took(bytes);
            pace.pause(Time(0) + Duration::from_millis(now), has_readers).as_millis()
        };
        assert_eq!(
            [
                pause(50, 300, false),
                pause(100, 300, true),
                pause(140, 4 << 20, false),
                pause(141, 8 << 20, true)
            ],
            [50, 25, 10, 1]
        );
    }
}
