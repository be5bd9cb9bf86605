//! What every signal says about itself. A signal is the data that a rule has gathered for one case.

use std::{fmt, net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use crate::{
    correlate::Direction,
    facts::{BackendRef, ClientRef},
    observe::{impact::Impact, memory::LastAnswer},
    wire::packet::Endpoint,
};

/// Each file in `rules` has one type that implements this. Such a type holds plain values and never
/// a sentence, because agents send it to commands and store it.
pub trait SignalData {
    /// The highest severity that an observation of this kind can have.
    const SEVERITY: Severity = Severity::Fault;

    /// Every word that [`Self::reason`] can return. A test checks each against the docs.
    const REASONS: &[&str] = &[];

    fn reason(&self) -> Option<&str> {
        None
    }

    fn confidence(&self) -> Confidence {
        Confidence::Observed
    }

    fn details(&self) -> Details {
        Details::default()
    }

    /// What the observation is about. Two nodes' observations are merged only if they agree in this.
    fn subject(&self, impact: &Impact) -> Subject {
        Subject::backend(impact)
    }

    /// A name for whatever else separates two signals of one kind, reason and subject.
    fn variant(&self) -> &'static str {
        ""
    }
}

/// How much a finding matters, from the most to the least. Only a fault makes DNS unhealthy.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Severity {
    /// DNS is broken for someone, and an operator has something to mend. A severity that this version
    /// does not know counts as a fault, because calling it harmless could hide an outage.
    #[default]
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
    /// The configuration of the cluster or of the cloud agrees.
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

/// The fields of a finding that only some kinds fill in.
#[derive(Clone, Debug, Default)]
pub struct Details {
    pub direction: Option<Direction>,
    pub drop_reason: Option<String>,
    pub scope: Option<BlockScope>,
    pub loss_rate: Option<f64>,
    pub names: Vec<String>,
    pub zone: Option<String>,
    pub last_answer: Option<LastAnswer>,
}

/// What an observation is about.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Subject {
    Cluster,
    Nameserver(Option<IpAddr>),
    Backend(Endpoint),
    Zone(Option<String>),
    Workload {
        namespace: Option<Arc<str>>,
        name: Arc<str>,
    },
    /// A client that has no names, which is taken for a workload of its own.
    Interface {
        node: Option<Arc<str>>,
        name: Option<Arc<str>>,
    },
}

impl Subject {
    /// The workload that was hit hardest.
    pub fn workload(impact: &Impact) -> Self {
        match impact.affected.first() {
            Some(ClientRef { namespace, workload: Some(name), .. }) => {
                Self::Workload { namespace: namespace.clone(), name: name.clone() }
            }
            client => Self::Interface {
                node: impact.node.clone(),
                name: client.and_then(|client| client.interface.clone()),
            },
        }
    }

    /// The server that the queries were last sent to.
    pub fn backend(impact: &Impact) -> Self {
        match &impact.backend {
            Some(backend) => Self::Backend(backend.endpoint()),
            None => Self::Nameserver(impact.nameserver),
        }
    }
}

/// The server that a case is about.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Server {
    One(BackendRef),
    /// So many servers failed alike that they share one case.
    Many {
        example: IpAddr,
    },
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(server) => server.fmt(f),
            Self::Many { example } => write!(f, "many servers, such as {example}"),
        }
    }
}
