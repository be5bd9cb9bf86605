//! The answer of `check`: an audit of one node.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use whydns_core::diagnose::{BlindSpot, Finding};

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grade {
    Ok,
    /// Worth knowing, but no fault of DNS.
    Note,
    Fault,
    /// It could not be read, or does not apply.
    Skipped,
}

/// One thing that was looked at.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Item {
    pub name: String,
    pub status: Grade,
    pub message: String,
}

impl Item {
    pub fn new(name: &str, status: Grade, message: impl Into<String>) -> Self {
        Self { name: name.into(), status, message: message.into() }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Audit {
    pub node: Option<Arc<str>>,
    /// `None` if no fault was found, but a blind spot could hide one.
    pub healthy: Option<bool>,
    pub checks: Vec<Item>,
    pub findings: Vec<Finding>,
    pub blind_spots: Vec<BlindSpot>,
    /// Each uplink's driver counters, as `ethtool -S` gives them.
    pub uplink_counters: BTreeMap<Arc<str>, BTreeMap<String, u64>>,
}
