//! Two ways to find a handle: exactly by key, or cheaply among the most recent.

use std::{
    collections::hash_map::Entry,
    hash::{BuildHasher, Hash},
};

use foldhash::{HashMap, fast::RandomState};
use smallvec::SmallVec;

use super::arena::Handle;

pub type Handles = SmallVec<[Handle; 2]>;

/// Handles by key, oldest first.
pub struct Index<K>(HashMap<K, Handles>);

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Eq + Hash> Index<K> {
    /// Keeps a look-up short when a flood repeats one key.
    const MAX_PER_KEY: usize = 32;

    /// Adds `handle`, and returns the oldest one if that had to make way.
    pub fn insert(&mut self, key: K, handle: Handle) -> Option<Handle> {
        let handles = self.0.entry(key).or_default();
        handles.push(handle);
        (handles.len() > Self::MAX_PER_KEY).then(|| handles.remove(0))
    }

    pub fn get(&self, key: &K) -> &[Handle] {
        self.0.get(key).map_or(&[], |handles| handles)
    }

    pub fn remove(&mut self, key: K, handle: Handle) {
        if let Entry::Occupied(mut entry) = self.0.entry(key) {
            entry.get_mut().retain(|other| *other != handle);
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }
}

/// A fixed table in which a new entry overwrites whichever shares its slot.
pub struct Recent<K, V> {
    slots: Box<[Option<(K, V)>]>,
    hasher: RandomState,
}

impl<K: Copy + Eq + Hash, V: Copy> Default for Recent<K, V> {
    fn default() -> Self {
        Self { slots: vec![None; Self::SLOTS].into(), hasher: RandomState::default() }
    }
}

impl<K: Copy + Eq + Hash, V: Copy> Recent<K, V> {
    const SLOTS: usize = 2048;

    /// Stores `value`, and returns what `key` had before.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let slot = self.slot(key);
        self.slots[slot]
            .replace((key, value))
            .filter(|(old, _)| *old == key)
            .map(|(_, value)| value)
    }

    pub fn get(&self, key: K) -> Option<V> {
        self.slots[self.slot(key)].filter(|(stored, _)| *stored == key).map(|(_, value)| value)
    }

    fn slot(&self, key: K) -> usize {
        self.hasher.hash_one(key) as usize % Self::SLOTS
    }
}
