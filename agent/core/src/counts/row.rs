//! Counts as reports and the disk carry them, and the ways in which they are added up.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Counts, Sum, latency::Latencies};
use crate::{
    facts::BackendRef,
    versions::Word,
    wire::packet::{Endpoint, Transport},
};

/// The most rows that one table tells apart. Further ones lose their servers.
const MAX_ROWS: usize = 2048;

/// The counts of some queries. Each field that is set says what all those queries have in common.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Row {
    /// The start of their step in a timeline.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<Timestamp>,
    /// The address that they were sent to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nameserver: Option<IpAddr>,
    /// The server that the node sent them on to, if they got that far.
    pub backend: Option<BackendRef>,
    pub transport: Option<Word<Transport>>,
    /// Their source address beyond the node, if they left it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<IpAddr>,
    #[serde(rename = "hops")]
    pub counts: Counts,
    pub latencies: Latencies,
}

/// What the rows that are added together must have in common.
#[derive(Clone, Copy, Debug)]
pub enum Grouping {
    Nothing,
    /// The backend and the transport.
    Backend,
    /// The nameserver and the source as well.
    Path,
    /// The step of this length in which they were sent. Steps begin at multiples of their length.
    Time(Duration),
}

impl Grouping {
    /// The same counts, with only the fields that this grouping keeps.
    fn reduce(self, row: &Row) -> Row {
        let total = Row { counts: row.counts, latencies: row.latencies.clone(), ..Row::default() };
        match self {
            Self::Nothing => total,
            Self::Backend => {
                Row { backend: row.backend.clone(), transport: row.transport.clone(), ..total }
            }
            Self::Path => Row { start: None, ..row.clone() },
            Self::Time(step) => {
                let step = i64::try_from(step.as_secs()).unwrap_or(i64::MAX).max(1);
                let second = row.start.unwrap_or_default().as_second();
                Row {
                    start: Timestamp::from_second(second - second.rem_euclid(step)).ok(),
                    ..total
                }
            }
        }
    }
}

type RowKey =
    (Option<Timestamp>, Option<IpAddr>, Option<Endpoint>, Option<Word<Transport>>, Option<IpAddr>);

impl Row {
    fn key(&self) -> RowKey {
        let backend = self.backend.as_ref().map(BackendRef::endpoint);
        (self.start, self.nameserver, backend, self.transport.clone(), self.source)
    }

    /// The sum of all `rows`.
    pub fn total<'a>(rows: impl IntoIterator<Item = &'a Self>) -> Self {
        RowTable::of(Grouping::Nothing, rows).into_rows().pop().unwrap_or_default()
    }
}

/// Rows that are being added up.
pub struct RowTable {
    grouping: Grouping,
    rows: BTreeMap<RowKey, Row>,
}

impl RowTable {
    pub fn new(grouping: Grouping) -> Self {
        Self { grouping, rows: BTreeMap::new() }
    }

    pub fn of<'a>(grouping: Grouping, rows: impl IntoIterator<Item = &'a Row>) -> Self {
        let mut table = Self::new(grouping);
        table.extend(rows);
        table
    }

    pub fn extend<'a>(&mut self, rows: impl IntoIterator<Item = &'a Row>) {
        for row in rows {
            self.add(row);
        }
    }

    pub fn add(&mut self, row: &Row) {
        let mut row = self.grouping.reduce(row);
        if self.rows.len() >= MAX_ROWS && !self.rows.contains_key(&row.key()) {
            row = Row { nameserver: None, backend: None, source: None, ..row };
        }
        if let Some(sum) = self.rows.get_mut(&row.key()) {
            sum.counts.merge(&row.counts);
            sum.latencies.merge(&row.latencies);
        } else {
            self.rows.insert(row.key(), row);
        }
    }

    pub fn into_rows(self) -> Vec<Row> {
        self.rows.into_values().collect()
    }
}

/// The steps that a timeline can have, in seconds, and how many of them fit on a page.
const STEPS: [u64; 10] = [1, 5, 15, 60, 300, 600, 1800, 3600, 21_600, 86_400];
const MAX_SLICES: u64 = 240;

/// The shortest step of at least `finest` with which `span` fits on a page.
pub fn step_for(span: Duration, finest: Duration) -> Duration {
    let needed = span.as_secs().div_ceil(MAX_SLICES).max(finest.as_secs());
    let fitting = STEPS.into_iter().find(|step| *step >= needed);
    Duration::from_secs(fitting.unwrap_or(needed.next_multiple_of(86_400)))
}
