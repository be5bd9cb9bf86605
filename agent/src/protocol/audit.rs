//! The answer of `check`: an audit of one node.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use whydns_core::{
    diagnose::{BlindSpot, FindingRecord},
    health::Health,
    versions::Word,
};

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Ok,
    /// It is worth knowing, but it is no fault of DNS.
    Note,
    Fault,
    /// It could not be read, or it does not apply.
    Skipped,
}

/// One thing that was looked at.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Item {
    pub name: String,
    pub status: Word<Grade>,
    pub message: String,
}

impl Item {
    pub fn new(name: &str, status: Grade, message: impl Into<String>) -> Self {
        Self { name: name.into(), status: status.into(), message: message.into() }
    }
}

/// Each uplink's driver counters, as `ethtool -S` gives them.
pub type UplinkCounters = BTreeMap<Arc<str>, BTreeMap<String, u64>>;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Audit {
    pub node: Option<Arc<str>>,
    pub healthy: Health,
    pub checks: Vec<Item>,
    pub findings: Vec<FindingRecord>,
    pub blind_spots: Vec<BlindSpot>,
    pub uplink_counters: UplinkCounters,
}
