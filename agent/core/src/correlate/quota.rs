//! Shares a table among clients, so that one noisy pod cannot crowd out the rest.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::journey::Origin;

/// A number of places, such as table entries or bytes, and how many of them each client holds.
pub struct Quota {
    free: usize,
    held: HashMap<Origin, usize>,
}

impl Quota {
    pub fn new(capacity: usize) -> Self {
        Self { free: capacity, held: HashMap::default() }
    }

    /// Takes `places` for `origin`, and returns whether they were granted.
    ///
    /// They are refused if too few are free, or if `origin` would then hold more than seven times as
    /// many as are left. One client can therefore fill seven eighths of an empty table, and the next still
    /// finds room.
    pub fn take(&mut self, origin: Origin, places: usize) -> bool {
        if places == 0 || self.free < places {
            return places == 0;
        }
        let most = 7 * (self.free - places);
        match self.held.entry(origin) {
            Entry::Occupied(mut held) if held.get() + places <= most => *held.get_mut() += places,
            Entry::Vacant(held) if places <= most => _ = held.insert(places),
            _ => return false,
        }
        self.free -= places;
        true
    }

    /// Returns places that `origin` took earlier.
    pub fn give_back(&mut self, origin: Origin, places: usize) {
        if places > 0
            && let Entry::Occupied(mut held) = self.held.entry(origin)
        {
            self.free += places;
            *held.get_mut() -= places;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::facts::PodId;

    #[test]
    fn a_greedy_client_leaves_room_for_its_neighbours() {
        let mut quota = Quota::new(800);
        let mut fill = |pod| (0..1000).filter(|_| quota.take(Origin::Pod(PodId(pod)), 1)).count();
        assert_eq!([fill(1), fill(2), fill(3)], [700, 87, 11]);
    }

    #[test]
    fn one_large_request_has_no_more_than_many_small_ones() {
        let mut quota = Quota::new(800);
        assert!(!quota.take(Origin::Node, 701));
        assert!(quota.take(Origin::Node, 700));
    }
}
