//! Identifies the sender of a query.

use std::net::IpAddr;

use crate::{
    correlate::{Journey, Origin},
    facts::{Facts, PodId, PodIdentity},
};

/// Who sent a query. A pod is known by its interface, because it can claim any source address.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum ClientId {
    Pod(PodId),
    Node,
    /// A client that is not on this node, or whose packet was not seen entering it.
    Address(IpAddr),
}

impl ClientId {
    #[inline]
    pub fn of(journey: &Journey) -> Self {
        match journey.origin {
            Origin::Pod(pod) => Self::Pod(pod),
            Origin::Node => Self::Node,
            _ => Self::Address(journey.asked.from.ip),
        }
    }

    pub fn pod(self) -> Option<PodId> {
        if let Self::Pod(pod) = self { Some(pod) } else { None }
    }

    #[inline]
    pub fn identity(self, facts: &Facts) -> Option<&PodIdentity> {
        match self {
            Self::Pod(pod) => facts.pods.get(&pod)?.identity.as_deref(),
            Self::Address(ip) => facts.named_in_file.get(&ip),
            Self::Node => None,
        }
    }

    /// Whether the client can still ask. Only a pod is ever known to have gone.
    pub fn exists(self, facts: &Facts) -> bool {
        self.pod().is_none_or(|pod| facts.exists(pod))
    }
}
