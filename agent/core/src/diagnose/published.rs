//! A finding as JSON. Scripts and other versions of whydns rely on these names, so add fields and
//! change none.

use std::{hash::BuildHasher, net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_json::Value;

use super::{
    causes::{Cause, Kind},
    contrast::Split,
    detour::Detour,
    evidence::{BlockScope, Confidence, Impact, RemoteImpact, Severity, Subject, Words},
    finding::{Finding, FindingState, words_for},
    links::{Outline, Ties},
    verdict::Leg,
};
use crate::{
    correlate::Direction,
    facts::{BackendRef, ClientRef, environment::Environment},
    phrases::title,
    versions::{ExtraFields, Word},
    wire::packet::Transport,
};

/// A finding in words, which an agent of any version may have written.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(remote = "Self")]
pub struct FindingRecord {
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub id: String,
    pub state: Word<FindingState>,
    pub kind: Word<Kind>,
    pub reason: Option<String>,
    /// An older agent states none. Its record is given that of its kind when it is read.
    pub severity: Option<Word<Severity>>,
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
    #[serde(flatten)]
    pub extra: ExtraFields,
}

impl<'de> Deserialize<'de> for FindingRecord {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // With `remote = "Self"`, this is the derived function and not the trait's.
        let mut record = Self::deserialize(deserializer)?;
        let of_its_kind = record.kind.known().map_or(Severity::Fault, Kind::severity);
        record.severity.get_or_insert(of_its_kind.into());
        Ok(record)
    }
}

impl Serialize for FindingRecord {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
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
            severity: Some(kind.severity().into()),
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

    /// How much the finding matters. A word that this version does not know counts as a fault,
    /// because calling it harmless could hide an outage.
    pub fn severity(&self) -> Severity {
        self.severity.as_ref().and_then(Word::known).unwrap_or(Severity::Fault)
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
    #[serde(default)]
    remote: RemoteImpact,
    #[serde(default, deserialize_with = "if_understood")]
    ties: Option<Ties>,
    #[serde(default, deserialize_with = "if_understood")]
    detour: Option<Detour>,
    #[serde(default, deserialize_with = "if_understood")]
    environment: Option<Environment>,
}

impl From<&Finding> for ReportedFinding {
    fn from(finding: &Finding) -> Self {
        let record = finding.record();
        let excuse = finding.impact.ties.excuse.map_or("", Into::into);
        let detour = finding.impact.detour.as_ref().map_or("", Detour::variant);
        let evidence = ReportedEvidence {
            subject: finding.cause.kind().subject(&record),
            variant: [finding.cause.variant(), excuse, detour].concat(),
            cause: Some(finding.cause.clone()),
            node_as_client: finding.impact.node_as_client,
            remote: finding.impact.remote,
            ties: Some(finding.impact.ties.clone()),
            detour: finding.impact.detour.clone(),
            environment: Some(finding.impact.environment),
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
    /// Removes its query names. The cause has them too, so that goes as well, and the words stay as they are.
    pub fn forget_names(&mut self) {
        let had_names = !std::mem::take(&mut self.record.names).is_empty();
        if let Some(evidence) = self.evidence.as_mut().filter(|_| had_names) {
            evidence.cause = None;
        }
    }

    /// The finding's words, with its guess apart from what was seen if its evidence allows that.
    ///
    /// Another version may word the same evidence differently, or mean something else by it. Its own
    /// sentences are then used, whole.
    pub fn words(&self) -> Words {
        let FindingRecord { message, next_step, .. } = &self.record;
        let agree = |words: &Words| words.message() == *message && words.next_step == *next_step;
        self.words_from_evidence().filter(agree).unwrap_or_else(|| Words::new(message, next_step))
    }

    /// The finding's words if it is, or is not, another's symptom, whatever its own node thought.
    pub fn words_as(&self, is_symptom: bool) -> Words {
        let words = self.words();
        let is_understood = self.words_from_evidence().is_some_and(|it| it.seen == words.seen);
        self.evidence_in_words(is_symptom).filter(|_| is_understood).unwrap_or(words)
    }

    pub(crate) fn words_from_evidence(&self) -> Option<Words> {
        self.evidence_in_words(self.record.caused_by.is_some())
    }

    fn evidence_in_words(&self, is_symptom: bool) -> Option<Words> {
        let record = &self.record;
        let evidence = self.evidence.as_ref()?;
        let impact = Impact {
            node: record.node.clone(),
            nameserver: record.nameserver,
            backend: record.backend.clone(),
            transport: record.transport.as_ref().and_then(Word::known),
            leg: record.leg.as_ref().and_then(Word::known),
            since: record.since,
            last_seen: record.last_seen,
            queries: record.queries,
            clients: record.clients,
            affected: record.affected.clone(),
            node_as_client: evidence.node_as_client,
            remote: evidence.remote,
            split: record.contrast.clone(),
            detour: evidence.detour.clone(),
            ties: self.ties(),
            environment: self.environment(),
        };
        Some(words_for(evidence.cause.as_ref()?, &impact, is_symptom))
    }

    /// The evidence behind the words, if the agent sent some that this version can read.
    pub fn cause(&self) -> Option<&Cause> {
        self.evidence.as_ref()?.cause.as_ref()
    }

    /// How much of the finding's counts came from other nodes, which count it too.
    pub fn remote(&self) -> RemoteImpact {
        self.evidence.as_ref().map(|evidence| evidence.remote).unwrap_or_default()
    }

    /// What ties the finding to others. An older agent's record shows only whether it is about a
    /// DNS pod.
    pub fn ties(&self) -> Ties {
        let stated = self.evidence.as_ref().and_then(|evidence| evidence.ties.clone());
        let is_cluster_dns = self.record.backend.as_ref().is_some_and(|it| it.pod.is_some());
        stated.unwrap_or(Ties { is_cluster_dns, ..Ties::default() })
    }

    /// What the finding's node had recognised of its cluster.
    pub fn environment(&self) -> Environment {
        self.evidence.as_ref().and_then(|evidence| evidence.environment).unwrap_or_default()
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
