//! The records of `trace -o json`. Scripts rely on these names: add fields, and change none.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};
use whydns_core::{
    diagnose::{BlindSpot, Finding, Verdict},
    record::{LateReply, Query},
};

pub const SCHEMA: u32 = 1;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Record {
    Ready(Ready),
    Query(Query),
    LateReply(LateReply),
    Finding(Finding),
    Gap(Gap),
    Summary(Summary),
}

impl Record {
    /// The records in whole lines of JSON that this very program wrote.
    pub fn parse_lines(lines: &[u8]) -> impl Iterator<Item = Self> {
        serde_json::Deserializer::from_slice(lines).into_iter().map_while(Result::ok)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Ready {
    pub schema: u32,
    pub node: Option<Arc<str>>,
    pub interfaces: Vec<Arc<str>>,
    pub blind_spots: Vec<BlindSpot>,
}

/// Records are missing from this trace, although whydns may have seen their queries.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Gap {
    pub reason: GapReason,
    pub records_lost: Option<u64>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    SlowReader,
    Reconnected,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Summary {
    /// The selected clients' queries, including those that `--failures` left out.
    pub queries: u64,
    pub verdicts: BTreeMap<Verdict, u64>,
    pub events_lost: u64,
    pub records_lost: u64,
}

impl Summary {
    pub fn add(&mut self, other: &Self) {
        self.queries += other.queries;
        self.events_lost += other.events_lost;
        self.records_lost += other.records_lost;
        for (verdict, count) in &other.verdicts {
            *self.verdicts.entry(*verdict).or_default() += count;
        }
    }
}
