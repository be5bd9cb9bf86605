//! What an agent and the commands on a laptop agree on.
//!
//! A command reaches an agent's loopback port by port-forward, which carries no identity. So it
//! first asks Kubernetes for a short-lived token of the reader ServiceAccount, and the agent has
//! Kubernetes check that token.

#![forbid(unsafe_code)]

pub mod backlog;
pub mod briefing;
pub mod filter;
pub mod recording;
pub mod stream;
pub mod subscriber;

use std::time::Duration;

use anyhow::{Context, Result};
use data_encoding::BASE64URL_NOPAD;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use whydns_core::probe::{Libc, TypedName};
use whydns_diagnose::model::{Inspected, Inspection, Reading, Trial, TrialReport};

use self::filter::Selection;

/// The version of this protocol. It is raised only for a change that older commands or agents could
/// not work with. New fields, words and record types need no new version.
pub const PROTOCOL: u32 = 3;

/// The audience of readers' tokens, which makes them useless to the API server itself.
pub const AUDIENCE: &str = "whydns";

/// The label that selects the agents' pods.
pub const LABEL: &str = "app.kubernetes.io/name=whydns";
/// That label's key. whydns's other pods have other values for it.
pub const NAME_LABEL: &str = "app.kubernetes.io/name";

/// The annotations of an agent's pod: the names of the ServiceAccounts that may read and that may
/// have queries sent, and the port to forward to.
pub const READER_ANNOTATION: &str = "whydns/reader";
pub const PROBER_ANNOTATION: &str = "whydns/prober";
pub const PORT_ANNOTATION: &str = "whydns/api-port";

/// The headers that every response has.
pub const PROTOCOL_HEADER: &str = "whydns-protocol";
pub const VERSION_HEADER: &str = "whydns-version";
/// The request header that has the command's clock, by which an agent tells how far off its own is.
pub const TIME_HEADER: &str = "whydns-time";
/// The header of a trace that has the name by which it can be resumed.
pub const SESSION_HEADER: &str = "whydns-session";

pub const TRACE: &str = "/v1/trace";
pub const REPORT: &str = "/v1/report";
pub const ARRIVALS: &str = "/v1/arrivals";
pub const NAMES: &str = "/v1/names";
pub const CHECK: &str = "/v1/check";
pub const RESOLVE: &str = "/v1/resolve";
pub const PROBE: &str = "/v1/probe";
pub const EXPERIMENTS: &str = "/v1/experiments";

/// Whether the route of `url` makes the agent send queries. Such a route takes POST, and any other GET.
pub fn sends_queries(url: &str) -> bool {
    matches!(url.split('?').next(), Some(RESOLVE | PROBE | EXPERIMENTS))
}

/// The longest that an agent waits for its evidence to be complete. It covers the default timeout of a
/// query, and the time for which a loss is then held before it is weighed.
pub const MAX_WAIT: Duration = Duration::from_secs(12);

/// An agent's answer from its history.
#[derive(Debug, Deserialize, Serialize)]
pub struct HistoryAnswer<T> {
    /// By the command's clock, the time before which every query has ended and is in the report.
    pub complete_until: Timestamp,
    /// What the agent added to the request's times, because its clock is ahead of the command's by
    /// that much. The report's own times are by the agent's clock.
    pub clock_ahead: SignedDuration,
    pub report: T,
}

/// The value of `app.kubernetes.io/name` on whydns's own idle pods, which exist to be probed from.
pub const PROBE_POD: &str = "whydns-probe";

/// A request to test the DNS Service and each of its backends.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ProbeRequest {
    /// The operator's user name, as the command states it.
    pub asked_by: String,
    /// The names outside the cluster that are to be tested too, with a comma between them.
    pub names: String,
    pub steady: Option<SteadyQueries>,
}

/// The queries to keep up after the paths have been tested.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct SteadyQueries {
    pub duration: Duration,
    pub each_second: u32,
}

impl SteadyQueries {
    pub const MAX_DURATION: Duration = Duration::from_secs(600);
    /// The most queries in a second from one node, and from all together.
    pub const MAX_RATE: u32 = 20;
    pub const MAX_RATE_IN_ALL: u32 = 2000;
    /// The most nodes that can keep them up at the same time.
    pub const MAX_NODES: usize = 400;
}

/// The most names of one probe.
pub const MAX_NAMES: usize = 8;

/// A request to look a name up as one pod would.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ResolveRequest {
    pub asked_by: String,
    pub namespace: String,
    pub pod: String,
    /// The UID that the pod's cgroup is named after.
    pub uid: String,
    pub host_network: bool,
    pub container_id: Option<String>,
    pub name: TypedName,
    /// The library to act as. By default it is the one that the pod's images have.
    pub libc: Option<Libc>,
}

/// The most inspections and trials in one request. They then fit into its URL.
pub const MAX_STEPS: usize = 96;

/// One node's part in one round of `diagnose`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ExperimentsRequest {
    pub asked_by: String,
    /// A number that all the rounds of one command share.
    pub run: u64,
    pub inspections: Vec<Inspection>,
    pub trials: Vec<Trial>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct ExperimentsAnswer {
    pub inspections: Vec<(Inspection, Reading<Inspected>)>,
    pub trials: Vec<(Trial, Reading<TrialReport>)>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct TraceRequest {
    pub selection: Selection,
    pub packets: bool,
    /// The session to resume, and how many of its bytes the reader has received.
    pub resume: Option<(String, u64)>,
}

/// The URL of `route`, with `parameters` as its query in the form of base64 JSON.
pub fn url(route: &str, parameters: &impl Serialize) -> String {
    format!(
        "{route}?{}",
        BASE64URL_NOPAD.encode(&serde_json::to_vec(parameters).unwrap_or_default())
    )
}

/// Reads the parameters that [`url`] wrote.
pub fn parameters<T: DeserializeOwned>(query: Option<&str>) -> Result<T> {
    let json = BASE64URL_NOPAD
        .decode(query.unwrap_or_default().as_bytes())
        .context("the query is not base64")?;
    serde_json::from_slice(&json).context("the query is not understood")
}
