//! The single steps of an investigation: a query that is sent from somewhere, and a look at a setting there.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{corefile::CorefileRoute, request::ObjectName};
use crate::{
    facts::BackendRef,
    wire::{
        dns::Answer,
        packet::{Endpoint, Transport},
    },
};

/// Where an agent is to act: in a pod's network and files, or in its node's own.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Place {
    pub node: String,
    pub pod: Option<ObjectName>,
    /// The pod's UID, which is the only way to find one that is in its node's network.
    pub uid: Option<String>,
    /// The runtime's ID of the one container whose files count, if only one's do.
    pub container_id: Option<String>,
}

impl Place {
    pub fn node(node: &str) -> Self {
        Self { node: node.into(), pod: None, uid: None, container_id: None }
    }

    pub fn pod(node: &str, namespace: &str, name: &str) -> Self {
        Self {
            pod: Some(ObjectName { namespace: namespace.into(), name: name.into() }),
            ..Self::node(node)
        }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.pod {
            Some(ObjectName { namespace, name }) => write!(f, "{namespace}/{name}"),
            None => f.write_str(&self.node),
        }
    }
}

/// One question to one server.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Trial {
    pub from: Place,
    pub server: Endpoint,
    pub transport: Transport,
    /// It has its final dot.
    pub name: String,
    pub qtype: u16,
    pub manner: Manner,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Manner {
    /// One query, and two more if that is not answered promptly.
    Usual,
    /// The same, after an earlier trial of the same question.
    Again,
    /// The same with the bit that turns DNSSEC validation off.
    Unchecked,
    /// Enough queries to measure loss and latency, each from a new socket.
    Burst,
}

/// What came of a trial.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct TrialReport {
    pub attempts: Vec<Attempt>,
    /// The answer section of the first reply.
    pub answers: Vec<Answer>,
    /// The address that the queries had when they left the node, if they were seen to.
    pub source: Option<IpAddr>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Attempt {
    pub ending: Ending,
    pub latency_us: u64,
}

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Data,
    NoRecord,
    NoName,
    Error {
        rcode: String,
    },
    /// The reply says to ask again over TCP.
    Truncated,

    PortClosed,
    NoRoute,
    /// The sender's own node dropped the query or its reply.
    Dropped,
    Silence,
}

impl Ending {
    pub fn is_a_reply(&self) -> bool {
        !matches!(self, Self::PortClosed | Self::NoRoute | Self::Dropped | Self::Silence)
    }
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Inspection {
    pub place: Place,
    pub aspect: Aspect,
}

/// What is to be read at a place. Each is answered by the variant of [`Inspected`] that has its name.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Aspect {
    /// All that decides how this name, as it was typed, is looked up there.
    Settings {
        name: String,
    },
    /// What the Corefile of a DNS pod does with a query.
    Corefile {
        name: String,
        qtype: u16,
        port: u16,
        client: Option<IpAddr>,
    },
    CpuUse,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Inspected {
    Settings(LookupSettings),
    Corefile(CorefileRoute),
    CpuUse(CpuUse),
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LookupSettings {
    pub nameservers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub ndots: usize,
    /// Whether resolv.conf was written to after it was made. Not every file system tells.
    pub is_edited: Option<bool>,
    pub has_musl: bool,
    pub has_only_ipv6: bool,
    /// Whether a service mesh's DNS proxy listens there.
    pub has_dns_proxy: bool,
    /// What the hosts file gives for the name.
    pub hosts: Vec<IpAddr>,
    /// Whether the name is a domain under a public suffix.
    pub is_public_name: bool,
    /// The rest is what the node's agent knows of cluster DNS.
    pub cluster_dns: Vec<IpAddr>,
    pub dns_namespace: String,
    pub backends: Vec<BackendRef>,
    /// The node's own addresses that pods are given as their nameserver.
    pub local_nameservers: Vec<IpAddr>,
    /// The cluster domains that the node's pods search.
    pub cluster_domains: Vec<String>,
}

/// How a container fared under its CPU limit during about a second.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct CpuUse {
    pub limit_millicores: Option<u64>,
    /// The scheduler's periods in which it wanted to run, and those in which it hit its limit.
    pub periods: u64,
    pub throttled: u64,
}
