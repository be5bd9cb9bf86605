//! A finding: one cause in words, with the evidence for it. Scripts and other versions of whydns rely
//! on these names, so add fields and change none.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use strum::Display;
use whydns_core::{
    correlate::Direction,
    facts::{BackendRef, ClientRef},
    observe::{
        FindingState, LastAnswer, Leg, Split,
        rules::{BlockScope, Confidence, Kind, Severity},
    },
    phrases::title,
    record::microseconds,
    versions::Word,
    wire::packet::Transport,
};

use super::change::ClusterChange;

/// The part of a lookup's way in which a fault lies, in the order in which a lookup passes them.
#[derive(Clone, Copy, Debug, Deserialize, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Stage {
    Pod,
    SearchList,
    Proxy,
    Node,
    Service,
    Network,
    Resolver,
    Upstream,
    Record,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Finding {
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
    /// The node that was hit hardest. The fields from here to `leg` are that node's.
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
    pub contrast: Option<Split<String>>,
    /// A few of the names that it is about. They are for authorised readers, and never for a log, an
    /// Event or a metric.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// The zone or the watched name that has stopped resolving. It is as private as `names`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// When its name or its zone last resolved, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_answer: Option<LastAnswer>,
    /// Whether it was still open when its agent stopped, so that `time` is only when it was last seen.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_unfinished: bool,
    pub message: String,
    pub next_step: String,
    /// It is `None` if the evidence does not show where the fault lies.
    #[serde(default)]
    pub stage: Option<Word<Stage>>,
    /// The code of the cause, once that is confirmed.
    #[serde(default)]
    pub root_cause: Option<String>,
    /// Each fact that the message rests on.
    #[serde(default)]
    pub evidence: Vec<String>,
    #[serde(default)]
    pub ruled_out: Vec<WeighedCause>,
    /// The causes that remain, with the likeliest first. It is empty once the cause is confirmed.
    #[serde(default)]
    pub candidates: Vec<WeighedCause>,
    /// What changed at its stage just before it began, with the latest first.
    #[serde(default)]
    pub changes: Vec<ClusterChange>,
    /// How far it reaches. A finding in a trace has none, because it is always one node's.
    #[serde(flatten)]
    pub spread: Option<Spread>,
}

/// The only candidate of a finding for which no known cause remains.
pub const UNKNOWN_CAUSE: &str = "unknown";

/// A cause that was considered for a finding, and what speaks for or against it.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct WeighedCause {
    pub cause: String,
    pub message: String,
    /// Whether it is the candidate that the finding's own message offers as the likely cause.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_likeliest: bool,
}

impl WeighedCause {
    pub fn new(cause: &str, message: impl Into<String>) -> Self {
        Self { cause: cause.into(), message: message.into(), is_likeliest: false }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Spread {
    /// All the nodes that have the finding, with the hardest hit first.
    pub nodes: Vec<String>,
    pub backends: Vec<BackendRef>,
    pub transports: Vec<Word<Transport>>,
    /// The node group that all those nodes are in, if the cluster has other nodes too.
    pub group: Option<String>,
    /// What the victims have in common, in words.
    pub shared: Option<String>,
    /// What became of lost queries, if the backend's agent could tell.
    pub cause: Option<Word<LossCause>>,
}

/// Why queries that left their node were not answered, as the backend's agent has shown.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum LossCause {
    PathBlocked,
    ReturnPathBlocked,
    DroppedOnBackendNode,
    SilentResolver,
}

impl Finding {
    /// The kind, and the reason if there is one.
    pub fn title(&self) -> String {
        title(&self.kind, self.reason.as_deref())
    }

    /// The message without any guess at the cause.
    pub fn statement(&self) -> String {
        if self.candidates.iter().any(|it| it.is_likeliest) {
            self.evidence.join(". ")
        } else {
            self.message.clone()
        }
    }

    /// The first sentence of that.
    pub fn summary(&self) -> String {
        self.statement().split(". ").next().unwrap_or_default().into()
    }

    /// Whether the finding still holds. A state that this version does not know may be one that does.
    pub fn is_open(&self) -> bool {
        self.state != FindingState::Resolved
    }

    /// How much the finding matters. A word that this version does not know counts as a fault.
    pub fn severity(&self) -> Severity {
        self.severity.known().unwrap_or_default()
    }

    pub fn is_fault(&self) -> bool {
        self.severity() == Severity::Fault
    }

    pub fn is_open_fault(&self) -> bool {
        self.is_open() && self.is_fault()
    }

    /// The candidates that its message does not mention.
    pub fn other_candidates(&self) -> impl Iterator<Item = &WeighedCause> {
        self.candidates.iter().filter(|it| !it.is_likeliest && it.cause != UNKNOWN_CAUSE)
    }

    pub fn nodes(&self) -> &[String] {
        self.spread.as_ref().map_or(&[], |spread| &spread.nodes)
    }
}

fn microseconds_or_null<S: Serializer>(
    time: &Option<Timestamp>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    time.map(|time| format!("{time:.6}")).serialize(serializer)
}
