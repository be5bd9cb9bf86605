//! Lets something happen at most so often, without forgetting that it was wanted.

use std::time::Duration;

use whydns_core::time::Time;

#[derive(Default)]
pub struct Throttle {
    wanted: bool,
    pub next: Time,
}

impl Throttle {
    /// Whether it should happen now.
    pub fn fire(&mut self, want: bool, now: Time, period: Duration) -> bool {
        self.wanted |= want;
        let fire = self.wanted && now >= self.next;
        if fire {
            *self = Self { wanted: false, next: now + period };
        }
        fire
    }
}
