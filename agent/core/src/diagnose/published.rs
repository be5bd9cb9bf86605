//! A finding as JSON. Scripts and other versions of whydns rely on these names, so add fields and
//! change none.

use std::{hash::BuildHasher, net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};

use super::{
    causes::Kind,
    contrast::Split,
    evidence::{BlockScope, Confidence, Severity, Words},
    finding::FindingState,
    links::{Outline, Ties},
    verdict::Leg,
};
use crate::{
    correlate::Direction,
    facts::{BackendRef, ClientRef},
    phrases::title,
    versions::Word,
    wire::packet::Transport,
};

/// A finding in words.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FindingRecord {
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub id: String,
    pub state: Word<FindingState>,
    pub kind: Word<Kind>,
    pub reason: Option<String>,
    pub severity: Word<Severity>,
    /// The ID of the finding that this one is only a symptom of.
    pub caused_by: Option<String>,
    pub confidence: Word<Confidence>,
    pub node: Option<Arc<str>>,
    pub nameserver: Option<IpAddr>,
    pub backend: Option<BackendRef>,
    pub transport: Option<Word<Transport>>,
    pub direction: Option<Word<Direction>>,
    pub drop_reason: Option<String>,
    pub scope: Option<Word<BlockScope>>,
    /// The share of queries that were lost, on a path that loses only some.
    pub loss_rate: Option<f64>,
    /// The leg of the client that it hit most often.
    pub leg: Option<Word<Leg>>,
    /// When its first query was sent.
    #[serde(serialize_with = "microseconds")]
    pub since: Timestamp,
    /// When its latest query was sent.
    #[serde(serialize_with = "microseconds_or_null")]
    pub last_seen: Option<Timestamp>,
    pub queries: u64,
    pub clients: usize,
    /// The clients that it hit most often.
    pub affected: Vec<ClientRef>,
    /// What its queries share that the successes do not, on the node that it hit hardest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contrast: Option<Split>,
    /// A few of the names that it is about. They are for authorised readers, and never for a log, an
    /// Event or a metric.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// Whether it was still open when its agent stopped, so that `time` is only when it was last seen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unfinished: bool,
    pub message: String,
    pub next_step: String,
}

impl FindingRecord {
    /// The record of something that a command has observed for itself, without any query.
    pub fn without_queries(time: Timestamp, kind: Kind, reason: &str, words: Words) -> Self {
        let message = words.message();
        Self {
            time,
            id: finding_id(time, &None, &message),
            state: FindingState::Open.into(),
            kind: kind.into(),
            reason: Some(reason.into()),
            severity: kind.severity().into(),
            caused_by: None,
            confidence: Confidence::Observed.into(),
            node: None,
            nameserver: None,
            backend: None,
            transport: None,
            direction: None,
            drop_reason: None,
            scope: None,
            loss_rate: None,
            leg: None,
            since: time,
            last_seen: None,
            queries: 0,
            clients: 0,
            affected: Vec::new(),
            contrast: None,
            names: Vec::new(),
            is_unfinished: false,
            message,
            next_step: words.next_step,
        }
    }

    /// The kind, and the reason if there is one.
    pub fn title(&self) -> String {
        title(&self.kind, self.reason.as_deref())
    }

    pub fn has_reason(&self, reason: impl Into<&'static str>) -> bool {
        self.reason.as_deref() == Some(reason.into())
    }

    /// Whether the finding still holds. A state that this version does not know may be one that does.
    pub fn is_open(&self) -> bool {
        self.state != FindingState::Resolved
    }

    /// How much the finding matters. A word that this version does not know counts as a fault,
    /// because calling it harmless could hide an outage.
    pub fn severity(&self) -> Severity {
        self.severity.known().unwrap_or(Severity::Fault)
    }

    pub fn is_fault(&self) -> bool {
        self.severity() == Severity::Fault
    }

    /// The finding as it is compared with others, given the `nodes` that have it.
    pub fn outline<'a>(&'a self, nodes: Vec<&'a str>, ties: Ties) -> Outline<'a> {
        Outline {
            kind: self.kind.known(),
            reason: self.reason.as_deref(),
            severity: self.severity(),
            nodes,
            leg: self.leg.as_ref().and_then(Word::known),
            backend: self.backend.as_ref().map(|backend| backend.ip),
            transport: self.transport.as_ref().and_then(Word::known),
            scope: self.scope.as_ref().and_then(Word::known),
            since: self.since,
            told: self.since,
            until: (!self.is_open()).then_some(self.time),
            ties,
        }
    }
}

/// Names a finding after when and where it opened, and what it said then.
pub(super) fn finding_id(time: Timestamp, node: &Option<Arc<str>>, message: &str) -> String {
    let digest = foldhash::quality::FixedState::default().hash_one((time, node, message));
    format!("{:08x}", digest as u32)
}

fn microseconds_or_null<S: Serializer>(
    time: &Option<Timestamp>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    time.map(|time| format!("{time:.6}")).serialize(serializer)
}

/// Writes a time with six decimals, so that all times have one width and sort as text.
pub fn microseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}
