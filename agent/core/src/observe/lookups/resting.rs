//! Holds the walks that have their answer, for the moment in which a twin could still join them.
//!
//! That is nearly every walk, and few of them are ever looked for again. So they wait in a queue,
//! which costs far less than a place in a map.

use std::collections::VecDeque;

use super::walk::Walk;
use crate::{observe::verdict::ClientId, time::Time};

/// The number of places in the index. A walk whose place is wanted has to leave the queue.
const PLACES: usize = 8192;

/// A walk with its client, and with the digest by which it is looked for.
pub struct OwnedWalk {
    pub key: u64,
    pub client_id: ClientId,
    pub walk: Walk,
}

pub struct Resting {
    /// The walks, in the order in which they came. One that has been taken out leaves a gap.
    queue: VecDeque<Option<OwnedWalk>>,
    /// How many have left the front of the queue, which makes a position into a lasting number.
    passed: u32,
    /// For each place, the number of the last walk whose key leads there.
    index: Box<[u32]>,
}

impl Default for Resting {
    fn default() -> Self {
        Self { queue: VecDeque::new(), passed: 0, index: vec![0; PLACES].into() }
    }
}

impl Resting {
    /// Adds a walk. Its place must have been cleared with [`Self::clear_place`].
    pub fn push(&mut self, walk: OwnedWalk) {
        self.index[walk.key as usize % PLACES] = self.passed.wrapping_add(self.queue.len() as u32);
        self.queue.push_back(Some(walk));
    }

    /// Takes out the walk that has the place of `key`. It may have that key, or another.
    pub fn clear_place(&mut self, key: u64) -> Option<OwnedWalk> {
        let place = key as usize % PLACES;
        let entry = self.queue.get_mut(self.index[place].wrapping_sub(self.passed) as usize)?;
        entry.take_if(|it| it.key as usize % PLACES == place)
    }

    /// Moves the walks that are due by `due_by` to `over`.
    pub fn take_due(&mut self, due_by: Time, over: &mut Vec<(ClientId, Walk)>) {
        let due = self.queue.iter_mut().filter_map(|it| it.take_if(|it| it.walk.due <= due_by));
        over.extend(due.map(|it| (it.client_id, it.walk)));
        while self.queue.pop_front_if(|it| it.is_none()).is_some() {
            self.passed = self.passed.wrapping_add(1);
        }
    }

    pub fn walks(&self) -> impl Iterator<Item = &Walk> {
        self.queue.iter().flatten().map(|owned| &owned.walk)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn shrink_to(&mut self, room: usize) {
        self.queue.shrink_to(room);
    }
}
