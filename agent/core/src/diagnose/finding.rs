//! A finding: one cause with its evidence, however many queries and pods it hits.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    case::Asker,
    causes::Cause,
    evidence::{Impact, Words},
    published::{FindingRecord, finding_id},
};
use crate::{phrases::title, versions::ExtraFields};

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
    pub impact: Impact,
}

impl Finding {
    /// A finding that opens at `time`.
    pub fn open(time: Timestamp, cause: Cause, impact: Impact) -> Self {
        let id = finding_id(time, &impact.node, &cause.words(&impact).message());
        Self { id, state: FindingState::Open, time, cause, impact }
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
        self.cause.words(&self.impact)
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
            confidence: self.cause.confidence().into(),
            node: impact.node,
            nameserver: impact.nameserver,
            backend: impact.backend,
            transport: impact.transport.map(Into::into),
            direction: particulars.direction.map(Into::into),
            drop_reason: particulars.drop_reason,
            scope: particulars.scope.map(Into::into),
            loss_rate: particulars.loss_rate,
            since: impact.since,
            queries: impact.queries,
            clients: impact.clients,
            affected: impact.affected,
            message: words.message(),
            next_step: words.next_step,
            extra: ExtraFields::default(),
        }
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
    /// The finding opened or resolved, or its confidence or scope changed.
    State,
    /// The finding is the same, but it hits a different number of clients.
    Clients,
}
