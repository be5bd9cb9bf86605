//! The means to read what a newer whydns wrote.
//!
//! A fleet is in the middle of an upgrade most weeks, so a command often reads an agent that knows
//! more words and fields than it does. It keeps them as they came, and shows them.

use std::{cmp::Ordering, collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// One of the words that the enum `T` lists, or a word that a newer version has added to them.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(untagged)]
pub enum Word<T> {
    Known(T),
    Unknown(Arc<str>),
}

impl<T: Copy> Word<T> {
    pub fn known(&self) -> Option<T> {
        match self {
            Self::Known(word) => Some(*word),
            Self::Unknown(_) => None,
        }
    }
}

impl<T> From<T> for Word<T> {
    fn from(word: T) -> Self {
        Self::Known(word)
    }
}

impl<T: PartialEq> PartialEq<T> for Word<T> {
    fn eq(&self, other: &T) -> bool {
        matches!(self, Self::Known(word) if word == other)
    }
}

impl<T: fmt::Display> fmt::Display for Word<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(word) => word.fmt(f),
            Self::Unknown(word) => word.fmt(f),
        }
    }
}

/// The fields of a JSON object that this version does not know. Use it with `#[serde(flatten)]`.
///
/// Any two of these compare as equal, so that a pod or a backend is still the same one when a newer
/// agent says more about it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub struct ExtraFields(pub BTreeMap<String, Value>);

impl ExtraFields {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each field that has a value, as `name=value` with `prefix` before the name.
    pub fn pairs(&self, prefix: &str) -> impl Iterator<Item = String> {
        let set = self.0.iter().filter(|(_, value)| !value.is_null());
        set.map(move |(name, value)| match value {
            Value::String(text) => format!("{prefix}{name}={text}"),
            other => format!("{prefix}{name}={other}"),
        })
    }
}

impl PartialEq for ExtraFields {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for ExtraFields {}

impl PartialOrd for ExtraFields {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for ExtraFields {
    fn cmp(&self, _: &Self) -> Ordering {
        Ordering::Equal
    }
}
