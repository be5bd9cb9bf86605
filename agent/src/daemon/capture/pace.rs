//! Decides how long the ring is left to fill. Waking up costs as much as dozens of queries.

use std::time::Duration;

use whydns_common::RING_BYTES;
use whydns_core::time::Time;

/// While someone reads records, each of which is due within 100 ms and is held for 30 of them.
const READ: Duration = Duration::from_millis(25);
/// Otherwise only findings have a deadline, of 250 ms.
const UNREAD: Duration = Duration::from_millis(50);
/// The pause in which the ring fills this far, so that the traffic can grow sixfold unharmed.
const FILL: f64 = RING_BYTES as f64 / 8.0;

#[derive(Default)]
pub struct Pace {
    emptied: Time,
    bytes: usize,
}

impl Pace {
    /// The longest that anything which is due may wait.
    pub fn longest(has_readers: bool) -> Duration {
        if has_readers { READ } else { UNREAD }
    }

    pub fn took(&mut self, bytes: usize) {
        self.bytes += bytes;
    }

    /// How long to pause, now that the ring has been emptied.
    pub fn pause(&mut self, now: Time, has_readers: bool) -> Duration {
        let Self { emptied, bytes } = std::mem::replace(self, Self { emptied: now, bytes: 0 });
        let longest = Self::longest(has_readers);
        let filling = now.since(emptied).min(longest).mul_f64(FILL / bytes.max(1) as f64);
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
