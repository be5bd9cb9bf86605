//! The records of a trace. Scripts rely on these names, so add fields and change none.

use std::{collections::BTreeMap, io::Write, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use whydns_core::{
    observe::{Verdict, lookups::LookupOutcome, rules::blind_spot::BlindSpot},
    record::{LateReply, LookupRecord, Query},
    versions::Word,
};
use whydns_diagnose::model::Finding;

pub const SCHEMA: u32 = 1;

/// One line of a trace.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[expect(
    clippy::large_enum_variant,
    reason = "records are written as they are made, and never kept"
)]
pub enum Record {
    Ready(Ready),
    Query(Query),
    LateReply(LateReply),
    Lookup(LookupRecord),
    Finding(Finding),
    Gap(Gap),
    Summary(Summary),
    /// A record from a newer agent that this version cannot read. Its `type` is among the fields.
    #[serde(skip)]
    Unknown(Map<String, Value>),
}

impl Record {
    /// Reads a line that an agent wrote, perhaps a newer one. It fails only if that is no JSON object.
    pub fn parse(line: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(line).or_else(|_| serde_json::from_slice(line).map(Self::Unknown))
    }

    /// Reads whole lines that this very program wrote.
    pub fn parse_lines(lines: &[u8]) -> impl Iterator<Item = Self> {
        serde_json::Deserializer::from_slice(lines).into_iter().map_while(Result::ok)
    }

    /// Writes the record as one line of JSON.
    pub fn write_line(&self, out: &mut impl Write) -> std::io::Result<()> {
        match self {
            Self::Unknown(fields) => serde_json::to_writer(&mut *out, fields)?,
            known => serde_json::to_writer(&mut *out, known)?,
        }
        out.write_all(b"\n")
    }
}

/// The first record of a trace, which says that capture has begun and what it cannot see.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Ready {
    pub schema: u32,
    pub node: Option<Arc<str>>,
    pub interfaces: Vec<Arc<str>>,
    pub blind_spots: Vec<BlindSpot>,
}

/// A notice that records are missing from this trace, although whydns may have seen their queries.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Gap {
    pub reason: Word<GapReason>,
    /// How many are missing, if that is known.
    pub records_lost: Option<u64>,
    pub message: String,
}

impl Gap {
    pub fn new(reason: GapReason, records_lost: Option<u64>, message: String) -> Self {
        Self { reason: reason.into(), records_lost, message }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    SlowReader,
    /// Only the query log has a limit on its rate.
    RateLimit,
    Reconnected,
    /// One of several nodes cannot be traced. Only a command writes this.
    Untraced,
}

/// The last record of a trace, with its totals.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Summary {
    /// The selected clients' queries, including those that `--failures` left out.
    pub queries: u64,
    pub verdicts: BTreeMap<Word<Verdict>, u64>,
    /// Their lookups by outcome, if the trace is of lookups.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub lookups: BTreeMap<Word<LookupOutcome>, u64>,
    pub events_lost: u64,
    pub records_lost: u64,
}

impl Summary {
    /// Adds the totals of a later session.
    pub fn add(&mut self, later: Self) {
        self.queries += later.queries;
        self.events_lost += later.events_lost;
        self.records_lost += later.records_lost;
        for (verdict, count) in later.verdicts {
            *self.verdicts.entry(verdict).or_default() += count;
        }
        for (outcome, count) in later.lookups {
            *self.lookups.entry(outcome).or_default() += count;
        }
    }
}
