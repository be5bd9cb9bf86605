//! What every cause must be able to say about itself, and the types that it says it with.

use std::{fmt, net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::{contrast::Split, detour::Detour, links::Ties, published::FindingRecord, verdict::Leg};
use crate::{
    correlate::Direction,
    facts::{BackendRef, ClientRef, environment::Environment},
    phrases::{count, listed_among},
    wire::packet::Transport,
};

/// The most clients that a finding lists.
pub const MAX_AFFECTED: usize = 20;

/// The evidence for one kind of finding. Each file in `causes` has one type that implements this.
///
/// Evidence holds plain values and never a sentence. It travels from an agent to a command, which
/// compares it with other nodes' evidence, and it is put into words last.
pub trait Evidence {
    /// The most that a finding of this kind can matter.
    const SEVERITY: Severity = Severity::Fault;

    /// Every word that [`Self::reason`] can return. A test checks each against the docs.
    const REASONS: &[&str] = &[];

    fn reason(&self) -> Option<&'static str> {
        None
    }

    fn confidence(&self) -> Confidence {
        Confidence::Observed
    }

    fn particulars(&self) -> Particulars {
        Particulars::default()
    }

    /// What was seen, and the step that ends the investigation.
    ///
    /// The words state only what was seen, and call what is inferred "likely". They never contain a
    /// query's name: findings go to logs and Events, which more people may read than may trace.
    fn words(&self, impact: &Impact) -> Words;

    /// What a finding of this kind is about. Two nodes' findings are merged only if they agree in
    /// this. It is read from the record, so that it needs no evidence that only a newer agent knows.
    fn subject(record: &FindingRecord) -> Subject {
        Subject::backend(record)
    }

    /// A name for what else separates two causes of one kind, reason and subject, if anything does.
    /// Agents of different versions compare these names, so a name must never change.
    fn variant(&self) -> &'static str {
        ""
    }
}

/// How much a finding matters, from the most to the least. Only a fault makes DNS unhealthy.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    /// DNS is broken for someone, and an operator has something to mend.
    Fault,
    /// Something real that is part of a healthy cluster's day, or one application's own mistake.
    Notice,
    /// Something that could be better, although no query has failed for it.
    Advice,
}

/// How sure whydns is of a finding's cause, from the least sure to the most.
#[derive(Clone, Copy, Debug, Deserialize, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Confidence {
    /// One node inferred it.
    Suspected,
    /// The agent on the backend's node agrees.
    Corroborated,
    /// The cloud's own rules agree.
    Confirmed,
    /// It was seen directly.
    Observed,
}

/// Which traffic a blocked path cuts off.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockScope {
    Node,
    Uplink,
    Pod,
}

/// The fields of a finding's record that only some kinds fill in.
#[derive(Clone, Debug, Default)]
pub struct Particulars {
    pub direction: Option<Direction>,
    pub drop_reason: Option<String>,
    pub scope: Option<BlockScope>,
    pub loss_rate: Option<f64>,
    pub names: Vec<String>,
}

/// What a finding is about, as a key that is only ever compared and sorted.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Subject(String);

impl Subject {
    /// The subject that the given fields of a record make up.
    pub fn of(fields: impl fmt::Debug) -> Self {
        Self(format!("{fields:?}"))
    }

    /// The workload that was hit. A pod that has no names is taken for a workload of its own.
    pub fn workload(record: &FindingRecord) -> Self {
        match record.affected.first() {
            Some(client) if client.workload.is_some() => {
                Self::of((&client.namespace, &client.workload))
            }
            client => Self::of((&record.node, client.map(|client| &client.interface))),
        }
    }

    /// The server that the queries were last sent to.
    pub fn backend(record: &FindingRecord) -> Self {
        match &record.backend {
            Some(backend) => Self::of(backend.endpoint()),
            None => Self::of(record.nameserver),
        }
    }
}

/// A finding in words.
#[derive(Clone, Debug, Default)]
pub struct Words {
    /// What was seen.
    pub seen: String,
    /// A guess at the cause. It is kept apart so that better evidence can replace it.
    pub guess: Option<&'static str>,
    pub next_step: String,
}

impl Words {
    pub fn new(seen: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self { seen: seen.into(), guess: None, next_step: next_step.into() }
    }

    /// The finding's message: what was seen, and then the guess.
    pub fn message(&self) -> String {
        match self.guess {
            Some(guess) => format!("{}. {guess}", self.seen),
            None => self.seen.clone(),
        }
    }
}

/// The server that a finding blames.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Blamed {
    One(BackendRef),
    /// So many servers failed alike that they share one finding.
    Many {
        example: IpAddr,
    },
}

impl fmt::Display for Blamed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(server) => server.fmt(f),
            Self::Many { example } => write!(f, "many servers, such as {example}"),
        }
    }
}

/// The traffic and the clients that a cause has hit on one node.
#[derive(Clone, Debug, Default)]
pub struct Impact {
    /// The node's name, which a capture file lacks.
    pub node: Option<Arc<str>>,
    /// These three fields describe the latest of the queries.
    pub nameserver: Option<IpAddr>,
    pub backend: Option<BackendRef>,
    pub transport: Option<Transport>,
    /// The leg of the client that was hit hardest.
    pub leg: Option<Leg>,
    /// When the first of the queries was sent, and when the latest was.
    pub since: Timestamp,
    pub last_seen: Option<Timestamp>,
    pub queries: u64,
    pub clients: usize,
    /// Up to [`MAX_AFFECTED`] of the clients, with the hardest hit first.
    pub affected: Vec<ClientRef>,
    /// The place in `affected` of the node itself, if its own queries were hit.
    pub node_as_client: Option<usize>,
    /// How many of the queries and the clients are those of other nodes, which count them too.
    pub remote: RemoteImpact,
    /// What the queries share that others on the same path, which succeeded, do not.
    pub split: Option<Split>,
    /// What sent the latest of the queries out of the usual way.
    pub detour: Option<Detour>,
    pub ties: Ties,
    /// The kind of cluster that the advice must suit.
    pub environment: Environment,
}

/// The part of an [`Impact`] that came to a resolver on this node from elsewhere.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct RemoteImpact {
    pub queries: u64,
    pub clients: usize,
}

impl Impact {
    /// The node, as a sentence names it.
    pub fn node(&self) -> &str {
        self.node.as_deref().unwrap_or("the node")
    }

    /// The clients, as in "shop/api and node-a itself".
    pub fn who(&self) -> String {
        let names = self.affected.iter().enumerate().map(|(place, client)| {
            if self.node_as_client == Some(place) {
                format!("{} itself", self.node())
            } else {
                client.to_string()
            }
        });
        listed_among(names, self.clients)
    }

    /// The queries and their clients, as in "3 queries from shop/api".
    pub fn queries(&self) -> String {
        format!("{} from {}", count(self.queries, "query"), self.who())
    }

    /// The verb that agrees with the number of queries.
    pub fn were(&self) -> &'static str {
        if self.queries == 1 { "was" } else { "were" }
    }
}
