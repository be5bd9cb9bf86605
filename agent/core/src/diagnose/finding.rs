//! A finding as it is published: one cause, however many pods it hits.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use strum::{Display, EnumIter, IntoStaticStr};

use super::verdict::Verdict;
use crate::{
    correlate::Direction,
    facts::{Facts, PodId},
    wire::packet::{Endpoint, Transport},
};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    WrongNameserver,
    ResolverUnavailable,
    StaleBackend,
    DroppedOnNode,
    BadReply,
    ServiceNotProgrammed,
    PathBlocked,
    AllowanceExceeded,
    LostInNetwork,
    SlowResolver,
    ErrorAnswer,
    SearchPath,
    BlindSpot,
}

impl Kind {
    pub fn of(verdict: Verdict) -> Option<Self> {
        Some(match verdict {
            Verdict::Ok | Verdict::Unanswered => return None,
            Verdict::WrongNameserver => Self::WrongNameserver,
            Verdict::ResolverUnavailable => Self::ResolverUnavailable,
            Verdict::StaleBackend => Self::StaleBackend,
            Verdict::DroppedOnNode => Self::DroppedOnNode,
            Verdict::BadReply => Self::BadReply,
            Verdict::ErrorAnswer => Self::ErrorAnswer,
            Verdict::ServiceNotProgrammed => Self::ServiceNotProgrammed,
            Verdict::LostInNetwork => Self::LostInNetwork,
        })
    }

    pub fn is_fault(self) -> bool {
        !matches!(self, Self::SearchPath | Self::BlindSpot)
    }
}

/// From least to most sure of the cause.
#[derive(Clone, Copy, Debug, Deserialize, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Confidence {
    Suspected,
    Corroborated,
    Confirmed,
    Observed,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingState {
    Open,
    Resolved,
}

/// Whom a blocked path holds for.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockScope {
    Node,
    Uplink,
    Pod,
}

/// A backend, with its names where the cluster gives them.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct BackendRef {
    pub ip: IpAddr,
    pub port: u16,
    pub pod: Option<Arc<str>>,
    pub node: Option<Arc<str>>,
}

impl BackendRef {
    pub fn new(Endpoint { ip, port }: Endpoint, facts: &Facts) -> Self {
        let known = facts.cluster.known_backend(ip);
        let (pod, node) =
            known.map(|backend| (backend.pod.clone(), backend.node.clone())).unwrap_or_default();
        Self { ip, port, pod, node }
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint { ip: self.ip, port: self.port }
    }
}

impl std::fmt::Display for BackendRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let address =
            if self.port == 53 { self.ip.to_string() } else { self.endpoint().to_string() };
        match &self.pod {
            Some(pod) => write!(f, "{pod} ({address})"),
            None => f.write_str(&address),
        }
    }
}

/// A client, with its names where they are known.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ClientRef {
    pub ip: IpAddr,
    pub interface: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
    pub pod: Option<Arc<str>>,
    pub workload: Option<Arc<str>>,
}

impl ClientRef {
    pub fn new(ip: IpAddr, pod: Option<PodId>, facts: &Facts) -> Self {
        let pod = pod.and_then(|pod| facts.pods.get(&pod));
        let identity = pod.and_then(|pod| pod.identity.as_ref());
        Self {
            ip,
            interface: pod.map(|pod| pod.interface.clone()),
            namespace: identity.map(|it| it.namespace.clone()),
            pod: identity.map(|it| it.name.clone()),
            workload: identity.map(|it| it.workload.clone()),
        }
    }
}

impl std::fmt::Display for ClientRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.namespace, &self.pod, &self.interface) {
            (Some(namespace), Some(pod), _) => write!(f, "{namespace}/{pod}"),
            (_, _, Some(interface)) if self.ip.is_loopback() || self.ip.is_unspecified() => {
                write!(f, "the pod on {interface}")
            }
            _ => self.ip.fmt(f),
        }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Finding {
    #[serde(serialize_with = "microseconds")]
    pub time: Timestamp,
    pub id: String,
    pub state: FindingState,
    pub kind: Kind,
    pub reason: Option<String>,
    pub confidence: Confidence,
    pub node: Option<Arc<str>>,
    pub nameserver: Option<IpAddr>,
    pub backend: Option<BackendRef>,
    pub transport: Option<Transport>,
    pub direction: Option<Direction>,
    pub drop_reason: Option<String>,
    pub scope: Option<BlockScope>,
    /// The share of queries lost, for partial loss.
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
}

/// The most clients that a finding lists.
pub const MAX_AFFECTED: usize = 20;

/// How one node's `path_blocked` message ends.
pub const LIKELY_FILTER: &str = ". A security group or network ACL is the likely cause";

impl Finding {
    /// The message without its guess at the cause, for better evidence to follow.
    pub fn observation(&self) -> &str {
        self.message.strip_suffix(LIKELY_FILTER).unwrap_or(&self.message)
    }

    /// A finding that rests on no queries.
    pub fn bare(
        time: Timestamp,
        kind: Kind,
        reason: Option<&str>,
        message: String,
        next_step: String,
    ) -> Self {
        Self {
            time,
            id: String::new(),
            state: FindingState::Open,
            kind,
            reason: reason.map(Into::into),
            confidence: Confidence::Observed,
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
            next_step,
        }
    }

    /// Names the finding after what it says when it opens.
    pub fn identified(self) -> Self {
        use std::hash::BuildHasher;
        let digest = foldhash::quality::FixedState::default().hash_one((
            self.time,
            &self.node,
            &self.message,
        ));
        Self { id: format!("{:08x}", digest as u32), ..self }
    }

    /// The kind, and the reason if there is one.
    pub fn title(&self) -> String {
        match &self.reason {
            Some(reason) => format!("{}/{reason}", self.kind),
            None => self.kind.to_string(),
        }
    }
}

/// Writes a time with six decimals, so that times have one width and sort as text.
pub fn microseconds<S: Serializer>(time: &Timestamp, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}
