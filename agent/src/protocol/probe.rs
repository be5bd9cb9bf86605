//! What a command asks of an agent in order to have queries sent, and what the agent reports.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use whydns_core::{
    facts::BackendRef,
    history::{NodeReport, ResolvConfReport},
    probe::TypedName,
    record::Query,
    versions::Word,
    wire::packet::Transport,
};

/// The value of `app.kubernetes.io/name` on whydns's own idle pods, which exist to be probed from.
pub const PROBE_POD: &str = "whydns-probe";

/// A request to test the DNS Service and each of its backends.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ProbeRequest {
    /// The operator's user name, as the command states it.
    pub asked_by: String,
    /// A name outside the cluster that is to be tested too.
    pub name: Option<TypedName>,
}

/// A request to look a name up as one pod would.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ResolveRequest {
    pub asked_by: String,
    pub namespace: String,
    pub pod: String,
    /// The UID that the pod's cgroup is named after.
    pub uid: String,
    pub host_network: bool,
    pub name: TypedName,
    /// The library to act as. By default it is the one that the pod's images have.
    pub libc: Option<Libc>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[derive(Deserialize, Serialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Libc {
    Glibc,
    Musl,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ProbeReport {
    /// The diagnosis of these queries alone.
    pub report: NodeReport,
    /// The lookup, if one was asked for.
    pub walk: Option<WalkReport>,
    pub tests: Vec<PathTest>,
    /// What the tests left out, in words.
    pub notes: Vec<String>,
}

/// How a lookup went.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct WalkReport {
    pub libc: Word<Libc>,
    pub resolv_conf: Option<ResolvConfReport>,
    /// Whether the pod's hosts file has the name, so that no query was sent.
    pub is_in_hosts_file: bool,
    pub resolved_as: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub tried: Vec<SentQuery>,
    pub duration_us: u64,
}

/// One query, with what capture saw and what its socket got.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SentQuery {
    pub record: Query,
    /// Whether the socket got the answer that was hoped for.
    pub succeeded: bool,
    /// The error that the socket gave, if any.
    pub error: Option<String>,
}

/// What a server is to the client that tests it.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ServerRole {
    Service,
    Backend,
    /// It is in the pod's resolv.conf, and is not the Service.
    Nameserver,
}

/// One name, asked of one server over one transport.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PathTest {
    /// The pod that it was asked from, or `None` for the node itself.
    pub from: Option<String>,
    pub role: Word<ServerRole>,
    pub server: BackendRef,
    pub transport: Word<Transport>,
    pub name: String,
    /// One query, or several if the first was not answered promptly.
    pub tries: Vec<SentQuery>,
}

impl PathTest {
    pub fn failures(&self) -> impl Iterator<Item = &SentQuery> {
        self.tries.iter().filter(|it| !it.succeeded)
    }
}
