//! Storage whose handles go stale, instead of dangling, when their value is removed.

use std::num::NonZeroU32;

/// A reference to a value in an arena. Once that value is removed, the handle finds nothing, even
/// if its slot has been reused.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Handle {
    index: u32,
    /// Tells this value from the others that have had the same slot.
    serial: NonZeroU32,
}

/// A vector of reusable slots, each of which holds a value and its serial number.
pub struct Arena<T> {
    slots: Vec<Option<(NonZeroU32, T)>>,
    /// The indexes of the empty slots. The last one is used next.
    free: Vec<u32>,
    /// The serial number of the latest value. It wraps around after four billion values, long after
    /// any handle with the same number has gone.
    serial: NonZeroU32,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new(), serial: NonZeroU32::MIN }
    }
}

impl<T> Arena<T> {
    /// An arena with at most this many slots is not worth shrinking.
    const SMALL: usize = 2048;

    pub fn insert(&mut self, value: T) -> Handle {
        self.insert_with(|| value)
    }

    /// Makes a value in its slot, which saves a copy of a large one.
    #[inline(always)]
    pub fn insert_with(&mut self, make: impl FnOnce() -> T) -> Handle {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        self.serial = self.serial.checked_add(1).unwrap_or(NonZeroU32::MIN);
        self.slots[index as usize].get_or_insert_with(|| (self.serial, make()));
        Handle { index, serial: self.serial }
    }

    pub fn get(&self, handle: Handle) -> Option<&T> {
        let (serial, value) = self.slots.get(handle.index as usize)?.as_ref()?;
        (*serial == handle.serial).then_some(value)
    }

    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        let (serial, value) = self.slots.get_mut(handle.index as usize)?.as_mut()?;
        (*serial == handle.serial).then_some(value)
    }

    pub fn remove(&mut self, handle: Handle) {
        if self.get(handle).is_some() {
            self.slots[handle.index as usize] = None;
            self.free.push(handle.index);
        }
    }

    fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Handle, &mut T)> {
        (0..).zip(&mut self.slots).filter_map(|(index, slot)| {
            let (serial, value) = slot.as_mut()?;
            Some((Handle { index, serial: *serial }, value))
        })
    }

    /// Frees the empty slots at the end, if the arena is mostly empty and that would at least halve
    /// it. Returns whether it did.
    ///
    /// Values cannot move, so one live value near the end prevents this. A mostly empty arena
    /// therefore gives its lowest slots to new values, so that a later call can free more.
    pub fn shrink(&mut self) -> bool {
        let before = self.slots.len();
        if before <= Self::SMALL.max(self.len() * 4) {
            return false;
        }
        self.free.sort_unstable_by(|a, b| b.cmp(a));
        let used = self.slots.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if used <= before / 2 {
            self.slots.truncate(used);
            self.slots.shrink_to_fit();
            self.free.retain(|&index| (index as usize) < used);
            self.free.shrink_to_fit();
        }
        self.slots.len() < before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shrinking_keeps_what_is_live_and_revives_nothing() {
        let mut arena = Arena::default();
        let old: Vec<_> = (0..10_000).map(|n| arena.insert(n)).collect();
        old[..9_999].iter().for_each(|&handle| arena.remove(handle));
        assert!(!arena.shrink());
        let survivor = arena.insert(-1);
        arena.remove(old[9_999]);
        assert!(arena.shrink());
        assert_eq!((arena.slots.len(), arena.get(survivor)), (1, Some(&-1)));
        (0..10_000).for_each(|n| _ = arena.insert(n));
        assert!(old.iter().all(|&handle| arena.get(handle).is_none()));
    }
}
