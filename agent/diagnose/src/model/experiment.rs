//! The single steps of an investigation: a query that is sent from somewhere, and a look at a setting there.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use whydns_core::{
    correlate::Direction,
    facts::{BackendRef, environment::Cni},
    history::Second,
    observe::DropSource,
    probe::Libc,
    versions::Word,
    wire::{
        dns::Answer,
        packet::{Endpoint, Transport},
    },
};

use super::{
    corefile::CorefileRoute,
    firewall::{FirewallTrace, FlowPacket},
    request::ObjectName,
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
    /// A handful of queries, which shows heavy loss and stays under any limit on the rate.
    Few,
    /// Enough queries to measure loss and latency, each from a new socket.
    Burst,
    /// A TCP handshake and no query, for a port that is not DNS.
    Connect,
}

impl Manner {
    /// The ports that a handshake may be tried with: those of CoreDNS's readiness, health and metrics.
    pub const OTHER_PORTS: [u16; 3] = [8181, 8080, ResolverMetrics::PORT];
}

/// What came of a trial.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct TrialReport {
    pub attempts: Vec<Attempt>,
    /// The answer section of the first reply.
    pub answers: Vec<Answer>,
    /// The length of the longest reply.
    pub size: usize,
    /// For how many more seconds the first reply may be cached, if it says so.
    pub ttl: Option<u32>,
    /// The first attempt that got no reply, if there was one.
    pub failure: Option<FailedFlow>,
}

/// The addresses of a query that got no reply, before and after NAT on its sender's node.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FailedFlow {
    pub client: Endpoint,
    /// These two are what conntrack has for the flow, or else the untranslated addresses.
    pub source: Endpoint,
    pub server: Endpoint,
    /// What dropped which packet, if the sender's node did.
    pub drop: Option<(Word<DropSource>, Direction)>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Attempt {
    pub ending: Ending,
    pub latency_us: u64,
    /// Its source port beyond the node. It is noted only if some attempt of the trial got no reply.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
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
    /// The handshake of [`Manner::Connect`] has succeeded.
    Connected,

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
    /// The metrics of the CoreDNS there.
    Metrics,
    Firewall(FlowPacket),
    Route {
        to: IpAddr,
    },
    /// How a server has answered the node's DNS pods during the last minute.
    Load {
        server: Endpoint,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Inspected {
    Settings(LookupSettings),
    Corefile(CorefileRoute),
    CpuUse(CpuUse),
    Metrics(ResolverMetrics),
    Firewall(FirewallTrace),
    /// It is `None` if there is no route.
    Route(Option<RouteReport>),
    Load(Vec<Second>),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RouteReport {
    /// The route, much as `ip route` prints it.
    pub route: String,
    /// A default route has no prefix.
    pub prefix: Option<IpNet>,
    pub has_gateway: bool,
    pub leads_to: RouteEnd,
    /// If it leads into a tunnel, what a firewall between the nodes sees, such as "UDP 8472".
    pub tunnel: Option<String>,
    /// The address that a VXLAN tunnel sends these packets to.
    pub peer: Option<IpAddr>,
    /// A tunnel over UDP that the node has, whether or not the route uses it.
    pub overlay: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RouteEnd {
    Uplink,
    /// The address is the node's own, or one of its pods'.
    Here,
    /// The route refuses packets, or leads to an interface with no way out, such as Docker's bridge.
    Nowhere,
}

/// What CoreDNS's own counters say, from two readings about a second apart.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ResolverMetrics {
    pub queries_a_second: u64,
    /// These count from its start.
    pub over_max_concurrent: u64,
    pub failed_reloads: u64,
    pub panics: u64,
    /// Its requests that the API server has forbidden, and those that did not get there.
    pub api_refusals: u64,
    pub api_errors: u64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LookupSettings {
    pub nameservers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub ndots: usize,
    /// Whether resolv.conf was written to after it was made. Not every file system tells.
    pub is_edited: Option<bool>,
    pub libc: Libc,
    /// Whether nsswitch.conf has host names looked up without DNS.
    pub skips_dns: bool,

    /// Whether resolv.conf has the options `use-vc` and `rotate`.
    pub uses_tcp: bool,
    pub rotates: bool,
    pub has_only_ipv6: bool,
    /// Whether a service mesh's DNS proxy listens there.
    pub has_dns_proxy: bool,
    /// The second interface by which the pod reaches its nameserver, if it does.
    pub side_interface: Option<String>,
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
    pub cni: Option<Cni>,
}

/// How a container fared under its CPU limit during about a second.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct CpuUse {
    pub limit_millicores: Option<u64>,
    /// The scheduler's periods in which it wanted to run, and those in which it hit its limit.
    pub periods: u64,
    pub throttled: u64,
}

impl ResolverMetrics {
    pub const PORT: u16 = 9153;
}
