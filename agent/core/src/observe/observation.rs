//! An observation: one case that a node has proven, however many queries and pods it hits.

use std::hash::BuildHasher;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::{
    impact::{Impact, or_default},
    rules::{
        Kind, Opaque, OpaqueProvider, Severity, Signal, lookup_failed::LookupFailed,
        stopped_resolving::StoppedResolving,
    },
    verdict::ClientId,
    verdict::Leg,
};
use crate::facts::ClientRef;
use crate::{phrases::title, versions::Word};

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingState {
    /// A state that this version does not know counts as open.
    #[default]
    Open,
    Resolved,
}

/// This is what agents send and store. It has no sentence: `whydns-diagnose` makes those.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Observation {
    /// A name that stays the same from its opening to its resolution.
    pub id: String,
    #[serde(deserialize_with = "or_default")]
    pub state: FindingState,
    /// When its case was last reviewed, or when it resolved.
    pub time: Timestamp,
    #[serde(deserialize_with = "signal_or_opaque")]
    pub signal: Signal,
    #[serde(deserialize_with = "or_default")]
    pub severity: Severity,
    /// The ID of the observation on the same node that this one is only a symptom of.
    pub caused_by: Option<String>,
    pub impact: Impact,
    /// Whether it was still open when its agent stopped, so that `time` is only when it was last seen.
    #[serde(default)]
    pub is_unfinished: bool,
}

impl Observation {
    /// An open observation that has no ID yet. It is at most as severe as its kind allows.
    pub(super) fn without_id(
        time: Timestamp,
        signal: Signal,
        severity: Severity,
        impact: Impact,
    ) -> Self {
        Self {
            id: String::new(),
            state: FindingState::Open,
            time,
            severity: severity.max(signal.kind().known().map_or(severity, Kind::severity)),
            caused_by: None,
            signal,
            impact,
            is_unfinished: false,
        }
    }

    /// An observation that opens at `time`.
    pub fn open(time: Timestamp, signal: Signal, severity: Severity, impact: Impact) -> Self {
        let mut observation = Self::without_id(time, signal, severity, impact);
        observation.assign_id();
        observation
    }

    /// Derives the ID from when and where the observation opened, and from what it had seen then.
    pub(super) fn assign_id(&mut self) {
        let data = serde_json::to_vec(&(&self.signal, &self.impact)).unwrap_or_default();
        let digest = foldhash::quality::FixedState::default().hash_one((self.time, data));
        self.id = format!("{:08x}", digest as u32);
    }

    pub fn resolve(&mut self, time: Timestamp) {
        self.state = FindingState::Resolved;
        self.time = time;
    }

    pub fn is_open(&self) -> bool {
        self.state == FindingState::Open
    }

    pub fn is_fault(&self) -> bool {
        self.severity == Severity::Fault
    }

    /// The kind, and the reason if there is one.
    pub fn title(&self) -> String {
        title(self.signal.kind(), self.signal.reason())
    }

    /// Removes the clients of other namespaces. A resolver whose own queries fail concerns every namespace.
    pub fn narrow_to(&mut self, namespace: &str) {
        let is_kept =
            |client: &ClientRef| client.namespace.as_deref().is_none_or(|it| it == namespace);
        match &mut self.signal {
            Signal::AllowanceExceeded(signal) => {
                signal.talkers.0.retain(|(client, _)| is_kept(client))
            }
            Signal::LostInNetwork(signal) => signal
                .cloud_talkers
                .iter_mut()
                .for_each(|it| it.0.retain(|(client, _)| is_kept(client))),
            _ => {}
        }
        if let Signal::LookupFailed(LookupFailed { last_answer, .. })
        | Signal::StoppedResolving(StoppedResolving { last_answer, .. }) = &mut self.signal
            && let Some(last) =
                last_answer.as_mut().filter(|it| it.namespace.as_deref() != Some(namespace))
        {
            (last.namespace, last.workload) = (None, None);
        }
        let impact = &mut self.impact;
        if impact.leg != Some(Leg::Upstream) && !impact.affected.iter().all(is_kept) {
            impact.node_as_client = impact
                .node_as_client
                .map(|at| impact.affected.iter().take(at).filter(|it| is_kept(it)).count());
            impact.affected.retain(is_kept);
            impact.split.take_if(|split| split.is_by_source());
        }
    }

    /// Removes the query names from its signal.
    pub fn forget_names(&mut self) {
        match &mut self.signal {
            Signal::LookupFailed(signal) => signal.names.clear(),
            Signal::WrongAnswer(signal) => signal.names.clear(),
            Signal::StoppedResolving(signal) => {
                signal.names.clear();
                if !signal.is_configured() {
                    signal.zone = None;
                }
            }
            _ => {}
        }
    }
}

/// Reads a signal. Of one that only a newer agent knows, the kind and the reason are kept.
fn signal_or_opaque<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Signal, D::Error> {
    let value = Value::deserialize(deserializer)?;
    if let Ok(signal) = Signal::deserialize(&value) {
        return Ok(signal);
    }
    let Some((kind, data)) = value.as_object().and_then(|object| object.iter().next()) else {
        return Err(serde::de::Error::custom("a signal has no kind"));
    };
    Ok(Signal::Opaque(Opaque {
        kind: Word::parse(kind),
        reason: data["reason"].as_str().map(Into::into),
        provider: OpaqueProvider::NewerAgent,
    }))
}

/// An observation as the engine publishes it, with every client that it involves.
#[derive(Clone, Debug)]
pub struct Update {
    pub observation: Observation,
    pub client_ids: Vec<ClientId>,
}

/// Why an [`Update`] is published.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Change {
    /// The observation opened or resolved, became a symptom or stopped being one, or its severity,
    /// reason, variant, confidence, scope, contrast or detour changed.
    State,
    /// The observation is the same, but it hits a different number of clients.
    Clients,
}
