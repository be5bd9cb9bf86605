//! A finding: one cause with its evidence, however many queries and pods it hits.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    case::Asker,
    causes::{Cause, Kind},
    evidence::{Impact, Severity, Words},
    links::Outline,
    published::{FindingRecord, finding_id},
};
use crate::phrases::title;

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingState {
    Open,
    Resolved,
}

#[derive(Clone, Debug)]
pub struct Finding {
    /// A name that stays the same from its opening to its resolution.
    pub id: String,
    pub state: FindingState,
    /// When its evidence was last looked at, or when it resolved.
    pub time: Timestamp,
    pub cause: Cause,
    pub severity: Severity,
    /// The ID of the finding that this one is only a symptom of.
    pub caused_by: Option<String>,
    pub impact: Impact,
}

impl Finding {
    /// A finding that opens at `time`, and is as severe as its kind can be.
    pub fn open(time: Timestamp, cause: Cause, impact: Impact) -> Self {
        let mut finding = Self::unnamed(time, cause, Severity::Fault, impact);
        finding.name();
        finding
    }

    /// An open finding that has no ID yet. It is at most as severe as its kind allows.
    pub(super) fn unnamed(
        time: Timestamp,
        cause: Cause,
        severity: Severity,
        impact: Impact,
    ) -> Self {
        Self {
            id: String::new(),
            state: FindingState::Open,
            time,
            severity: severity.max(cause.kind().severity()),
            caused_by: None,
            cause,
            impact,
        }
    }

    /// Gives the finding its ID.
    pub(super) fn name(&mut self) {
        self.id = finding_id(self.time, &self.impact.node, &self.words().message());
    }

    pub fn resolve(&mut self, time: Timestamp) {
        self.state = FindingState::Resolved;
        self.time = time;
    }

    /// The kind, and the reason if there is one.
    pub fn title(&self) -> String {
        title(self.cause.kind(), self.cause.reason())
    }

    pub fn words(&self) -> Words {
        words_for(&self.cause, &self.impact, self.caused_by.is_some())
    }

    /// Whether it is what a DNS pod's clients see when that pod's upstream fails. Only that pod's
    /// node can tell whether it has.
    pub fn may_come_from_upstream(&self) -> bool {
        self.impact.ties.is_cluster_dns && self.outline().may_come_from_upstream()
    }

    pub(super) fn outline(&self) -> Outline<'_> {
        let impact = &self.impact;
        Outline {
            kind: Some(self.cause.kind()),
            reason: self.cause.reason(),
            severity: self.severity,
            nodes: vec![impact.node()],
            leg: impact.leg,
            backend: impact.backend.as_ref().map(|backend| backend.ip),
            transport: impact.transport,
            scope: self.cause.particulars().scope,
            since: impact.since,
            told: self.time,
            until: (self.state == FindingState::Resolved).then_some(self.time),
            ties: impact.ties.clone(),
        }
    }

    /// The finding in words, as people and scripts read it.
    pub fn record(&self) -> FindingRecord {
        let words = self.words();
        let impact = self.impact.clone();
        let particulars = self.cause.particulars();
        FindingRecord {
            time: self.time,
            id: self.id.clone(),
            state: self.state.into(),
            kind: self.cause.kind().into(),
            reason: self.cause.reason().map(Into::into),
            severity: self.severity.into(),
            caused_by: self.caused_by.clone(),
            confidence: self.cause.confidence().into(),
            node: impact.node,
            nameserver: impact.nameserver,
            backend: impact.backend,
            transport: impact.transport.map(Into::into),
            direction: particulars.direction.map(Into::into),
            drop_reason: particulars.drop_reason,
            scope: particulars.scope.map(Into::into),
            loss_rate: particulars.loss_rate,
            leg: impact.leg.map(Into::into),
            since: impact.since,
            last_seen: impact.last_seen,
            queries: impact.queries,
            clients: impact.clients,
            affected: impact.affected,
            contrast: impact.split,
            names: particulars.names,
            is_unfinished: false,
            message: words.message(),
            next_step: words.next_step,
        }
    }
}

/// The words for a cause, or for its excuse if it has one. A symptom makes no guess, because
/// another finding has been found to be the cause.
pub(super) fn words_for(cause: &Cause, impact: &Impact, is_symptom: bool) -> Words {
    let mut words = cause.words(impact);
    if let Some(split) = &impact.split {
        let is_loss = match cause {
            Cause::LostInNetwork(loss) => loss.is_plain_silence(),
            _ => cause.kind() == Kind::PathBlocked,
        };
        words = split.reword(words, is_loss, impact);
    }
    if let Some(detour) = &impact.detour {
        words = detour.reword(words, impact.node());
    }
    match impact.ties.excuse {
        _ if is_symptom => Words { guess: None, ..words },
        Some(excuse) => excuse.reword(words),
        None => words,
    }
}

/// A finding as the engine publishes it, with every client that it involves.
#[derive(Clone, Debug)]
pub struct Update {
    pub finding: Finding,
    pub askers: Vec<Asker>,
}

/// Why an [`Update`] is published.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Change {
    /// The finding opened or resolved, became a symptom or stopped being one, or its severity,
    /// reason, variant, confidence, scope, contrast or detour changed.
    State,
    /// The finding is the same, but it hits a different number of clients.
    Clients,
}
