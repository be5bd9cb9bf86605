//! The verdicts that a query can get, and their reasons.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr, VariantNames};

/// The reasons of the two verdicts that have only one.
pub const ENDPOINT_GONE: &str = "endpoint_gone";
pub const UNTRANSLATED: &str = "untranslated";

/// Where a query ended.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Ok,
    WrongNameserver,
    ResolverUnavailable,
    StaleBackend,
    DroppedOnNode,
    BadReply,
    ErrorAnswer,
    ServiceNotProgrammed,
    LostInNetwork,
    Unanswered,
}

impl Verdict {
    /// Whether a fault was seen. `Unanswered` is no fault: it says that whydns does not know.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Ok | Self::Unanswered)
    }
}

/// A verdict together with its reason.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Outcome {
    Ok,
    WrongNameserver(Misdirection),
    ResolverUnavailable(Unavailability),
    StaleBackend,
    DroppedOnNode(DropSource),
    BadReply(ReplyFlaw),
    ErrorAnswer(ErrorCode),
    ServiceNotProgrammed,
    LostInNetwork(NetworkLoss),
    Unanswered(NoVerdict),
}

impl Outcome {
    /// The outcomes that a late reply can still prove wrong.
    pub const SILENCES: [Self; 3] = [
        Self::LostInNetwork(NetworkLoss::NoReply),
        Self::ResolverUnavailable(Unavailability::Silent),
        Self::Unanswered(NoVerdict::NoVisibility),
    ];

    pub fn verdict(self) -> Verdict {
        match self {
            Self::Ok => Verdict::Ok,
            Self::WrongNameserver(_) => Verdict::WrongNameserver,
            Self::ResolverUnavailable(_) => Verdict::ResolverUnavailable,
            Self::StaleBackend => Verdict::StaleBackend,
            Self::DroppedOnNode(_) => Verdict::DroppedOnNode,
            Self::BadReply(_) => Verdict::BadReply,
            Self::ErrorAnswer(_) => Verdict::ErrorAnswer,
            Self::ServiceNotProgrammed => Verdict::ServiceNotProgrammed,
            Self::LostInNetwork(_) => Verdict::LostInNetwork,
            Self::Unanswered(_) => Verdict::Unanswered,
        }
    }

    /// The reason, as records and metrics spell it.
    pub fn reason(self) -> Option<&'static str> {
        Some(match self {
            Self::Ok => return None,
            Self::WrongNameserver(reason) => reason.into(),
            Self::ResolverUnavailable(reason) => reason.into(),
            Self::StaleBackend => ENDPOINT_GONE,
            Self::DroppedOnNode(reason) => reason.into(),
            Self::BadReply(reason) => reason.into(),
            Self::ErrorAnswer(reason) => reason.into(),
            Self::ServiceNotProgrammed => UNTRANSLATED,
            Self::LostInNetwork(reason) => reason.into(),
            Self::Unanswered(reason) => reason.into(),
        })
    }
}

/// Why whydns cannot say what became of a query.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum NoVerdict {
    /// Events were lost while it was under way.
    CaptureLoss,
    /// Part of its path cannot be watched.
    NoVisibility,
    /// Capture ended, or a pod at one end exited, before it did.
    Stopped,
}

/// What a pod was given in place of cluster DNS.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Misdirection {
    /// Some other address, which is often another cluster's.
    NotClusterDns,
    /// The node's own resolver.
    NodeResolverFallback,
    /// A loopback address where nothing listens.
    Loopback,
    /// An address of a family that the pod has no route for.
    WrongFamily,
}

/// The way in which a resolver was unavailable.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Unavailability {
    /// The DNS Service had no ready endpoint.
    NoEndpoints,
    /// No socket was bound to the backend's port.
    NotListening,
    /// The resolver's receive buffer was full.
    Overloaded,
    /// The resolver took the query and never answered.
    Silent,
}

/// The part of the kernel that dropped a packet.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DropSource {
    Netfilter,
    Tc,
    /// The call on the socket was refused, so there was no packet.
    Socket,
    Routing,
    Neighbour,
    /// The interface that it had to leave by had no carrier.
    LinkDown,
    ConntrackFull,
    ConntrackRace,
    Checksum,
    Fragment,
    Other,
}

/// What is wrong with a reply.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ReplyFlaw {
    /// It came from another address than the one that was asked.
    WrongSource,
    /// It is not valid DNS.
    Malformed,
    /// It is larger than its query offered to take. Some clients take it all the same, so this is
    /// never a query's verdict.
    Oversize,
}

/// The reply code of an error.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ErrorCode {
    Servfail,
    Refused,
    Formerr,
    Notimp,
    Other,
}

/// What came back in place of a reply.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NetworkLoss {
    /// Nothing came, or only a part of the reply.
    NoReply,
    /// An ICMP error came.
    IcmpUnreachable,
}

impl DropSource {
    /// Whether a network policy drops packets in this way.
    pub fn may_be_a_policy(self) -> bool {
        matches!(self, Self::Netfilter | Self::Tc)
    }
}
