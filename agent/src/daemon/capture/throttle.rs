//! Lets something happen at most so often, without forgetting that it was wanted.

use std::time::Duration;

use whydns_core::time::Time;

/// A limit on how often one action happens.
#[derive(Default)]
pub struct Throttle {
    /// Whether the action has been wanted since it last happened.
    wanted: bool,
    /// The earliest time at which it may happen again.
    pub next: Time,
}

impl Throttle {
    /// Says whether the action should happen now, and if so blocks it for `period`. If it is wanted
    /// too early, a later call returns true instead.
    pub fn fire(&mut self, want: bool, now: Time, period: Duration) -> bool {
        self.wanted |= want;
        let fire = self.wanted && now >= self.next;
        if fire {
            *self = Self { wanted: false, next: now + period };
        }
        fire
    }
}
