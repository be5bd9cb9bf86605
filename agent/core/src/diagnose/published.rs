//! A finding as JSON. Scripts and other versions of whydns rely on these names, so add fields and
//! change none.

use std::{hash::BuildHasher, net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_json::Value;

use super::{
    causes::{Cause, Kind},
    evidence::{BlockScope, Confidence, Impact, Severity, Subject, Words},
    finding::{Finding, FindingState},
};
use crate::{
    correlate::Direction,
    facts::{BackendRef, ClientRef},
    phrases::title,
    versions::{ExtraFields, Word},
    wire::packet::Transport,
};

/// A finding in words, which an agent of any version may have written.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FindingRecord {
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub id: String,
    pub state: Word<FindingState>,
    pub kind: Word<Kind>,
    pub reason: Option<String>,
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
    /// When its first query was sent.
    #[serde(serialize_with = "microseconds")]
    pub since: Timestamp,
    pub queries: u64,
    pub clients: usize,
    /// The clients that it hit most often.
    pub affected: Vec<ClientRef>,
    pub message: String,
    pub next_step: String,
    #[serde(flatten)]
    pub extra: ExtraFields,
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
            confidence: Confidence::Observed.into(),
            node: None,
            nameserver: None,
            backend: None,
            transport: None,
            direction: None,
            drop_reason: None,
            scope: None,
            loss_rate: None,
            since: time,
            queries: 0,
            clients: 0,
            affected: Vec::new(),
            message,
            next_step: words.next_step,
            extra: ExtraFields::default(),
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

    /// How much the finding matters. A newer agent may say so itself. Whatever this version cannot
    /// read counts as a fault, because calling it harmless could hide an outage.
    pub fn severity(&self) -> Severity {
        let severity = match self.extra.0.get("severity") {
            Some(stated) => Severity::deserialize(stated).ok(),
            None => self.kind.known().map(Kind::severity),
        };
        severity.unwrap_or(Severity::Fault)
    }

    pub fn is_fault(&self) -> bool {
        self.severity() == Severity::Fault
    }
}

/// A finding as an agent reports it to a command: its record, and the evidence behind the words.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ReportedFinding {
    #[serde(flatten)]
    pub record: FindingRecord,
    /// Older agents send none. No command prints it, so its layout may change between versions.
    #[serde(default, deserialize_with = "if_understood")]
    evidence: Option<ReportedEvidence>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct ReportedEvidence {
    /// The subject, for a command that does not know the finding's kind and so cannot work it out.
    subject: Subject,
    variant: String,
    #[serde(default, deserialize_with = "if_understood")]
    cause: Option<Cause>,
    node_as_client: Option<usize>,
}

impl From<&Finding> for ReportedFinding {
    fn from(finding: &Finding) -> Self {
        let record = finding.record();
        let evidence = ReportedEvidence {
            subject: finding.cause.kind().subject(&record),
            variant: finding.cause.variant().into(),
            cause: Some(finding.cause.clone()),
            node_as_client: finding.impact.node_as_client,
        };
        Self { record, evidence: Some(evidence) }
    }
}

impl From<FindingRecord> for ReportedFinding {
    fn from(record: FindingRecord) -> Self {
        Self { record, evidence: None }
    }
}

impl ReportedFinding {
    /// The finding's words, with its guess apart from what was seen if its evidence allows that.
    ///
    /// Another version may word the same evidence differently, or mean something else by it. Its own
    /// sentences are then used, whole.
    pub fn words(&self) -> Words {
        let FindingRecord { message, next_step, .. } = &self.record;
        let agree = |words: &Words| words.message() == *message && words.next_step == *next_step;
        self.words_from_evidence().filter(agree).unwrap_or_else(|| Words::new(message, next_step))
    }

    pub(crate) fn words_from_evidence(&self) -> Option<Words> {
        let record = &self.record;
        let evidence = self.evidence.as_ref()?;
        Some(evidence.cause.as_ref()?.words(&Impact {
            node: record.node.clone(),
            nameserver: record.nameserver,
            backend: record.backend.clone(),
            transport: record.transport.as_ref().and_then(Word::known),
            since: record.since,
            queries: record.queries,
            clients: record.clients,
            affected: record.affected.clone(),
            node_as_client: evidence.node_as_client,
        }))
    }

    /// What the finding is about.
    pub fn subject(&self) -> Subject {
        let record = &self.record;
        match (record.kind.known(), &self.evidence) {
            (Some(kind), _) => kind.subject(record),
            (None, Some(evidence)) => evidence.subject.clone(),
            // Nothing says which of the fields matter, so all of them do.
            (None, None) => Subject::of((
                record.nameserver,
                record.backend.as_ref().map(BackendRef::endpoint),
                &record.transport,
                &record.direction,
                &record.drop_reason,
                &record.scope,
            )),
        }
    }

    pub fn has_evidence(&self) -> bool {
        self.evidence.is_some()
    }

    /// Whether two findings of one kind, reason and subject may have the same cause.
    pub fn agrees_with(&self, other: &Self) -> bool {
        match (&self.evidence, &other.evidence) {
            (Some(ours), Some(theirs)) => ours.variant == theirs.variant,
            // An older agent's record shows which allowance was exceeded only in its advice.
            _ if self.record.kind == Kind::AllowanceExceeded => {
                self.record.next_step == other.record.next_step
            }
            _ => true,
        }
    }
}

/// Reads a value that another version may have laid out in a way that this one does not know.
fn if_understood<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Value::deserialize(deserializer).map(|value| T::deserialize(value).ok())
}

/// Names a finding after when and where it opened, and what it said then.
pub(super) fn finding_id(time: Timestamp, node: &Option<Arc<str>>, message: &str) -> String {
    let digest = foldhash::quality::FixedState::default().hash_one((time, node, message));
    format!("{:08x}", digest as u32)
}

/// Writes a time with six decimals, so that all times have one width and sort as text.
pub fn microseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}
