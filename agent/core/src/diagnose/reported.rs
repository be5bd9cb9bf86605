//! A finding as an agent reports it to a command, with the evidence from which its words are made.

use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    causes::Cause,
    detour::Detour,
    evidence::{Impact, RemoteImpact, Subject, Words},
    finding::{Finding, words_for},
    links::Ties,
    published::FindingRecord,
};
use crate::{facts::environment::Environment, versions::Word};

/// A finding as an agent reports it to a command: its record, and the evidence behind the words.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ReportedFinding {
    #[serde(flatten)]
    pub record: FindingRecord,
    evidence: ReportedEvidence,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
struct ReportedEvidence {
    /// The subject, for a command that does not know the finding's kind and so cannot work it out.
    subject: Subject,
    variant: String,
    #[serde(default, deserialize_with = "if_understood")]
    cause: Option<Cause>,
    node_as_client: Option<usize>,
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
        Self { record, evidence }
    }
}

impl ReportedFinding {
    /// A finding that a command has made from the Kubernetes API alone, without any query.
    pub fn from_the_api(record: FindingRecord) -> Self {
        Self { record, evidence: ReportedEvidence::default() }
    }

    /// Removes its query names. The cause has them too, so that goes as well, and the words stay as they are.
    pub fn forget_names(&mut self) {
        if !self.record.names.is_empty() {
            self.record.names.clear();
            self.evidence.cause = None;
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
        let evidence = &self.evidence;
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
        self.evidence.cause.as_ref()
    }

    /// How much of the finding's counts came from other nodes, which count it too.
    pub fn remote(&self) -> RemoteImpact {
        self.evidence.remote
    }

    /// What ties the finding to others.
    pub fn ties(&self) -> Ties {
        self.evidence.ties.clone().unwrap_or_default()
    }

    /// What the finding's node had recognised of its cluster.
    pub fn environment(&self) -> Environment {
        self.evidence.environment.unwrap_or_default()
    }

    /// What the finding is about.
    pub fn subject(&self) -> Subject {
        match self.record.kind.known() {
            Some(kind) => kind.subject(&self.record),
            None => self.evidence.subject.clone(),
        }
    }

    /// What else separates two causes of one kind, reason and subject.
    pub fn variant(&self) -> &str {
        &self.evidence.variant
    }
}

/// Reads a value that another version may have laid out in a way that this one does not know.
fn if_understood<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Value::deserialize(deserializer).map(|value| T::deserialize(value).ok())
}
