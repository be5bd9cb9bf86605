//! What was read for each request, or why it could not be.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Why something is not in the evidence.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Unread {
    pub error: String,
}

impl Unread {
    pub fn new(error: impl Into<String>) -> Self {
        Self { error: error.into() }
    }
}

impl fmt::Display for Unread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.error)
    }
}

pub type Reading<T> = Result<T, Unread>;

/// The readings of one sort, by what each was a reading of.
#[derive(Clone, Debug)]
pub struct Readings<K, V>(pub BTreeMap<K, Reading<V>>);

impl<K, V> Default for Readings<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

/// They are written as a list of pairs, because JSON's keys can only be strings.
impl<K: Serialize, V: Serialize> Serialize for Readings<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(&self.0)
    }
}

impl<'de, K: Deserialize<'de> + Ord, V: Deserialize<'de>> Deserialize<'de> for Readings<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(|pairs| Self(BTreeMap::from_iter(pairs)))
    }
}
