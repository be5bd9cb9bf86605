//! What the Kubernetes API and Prometheus say about the cluster as a whole.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::Display;
use whydns_core::{counts::Row, observe::Observation};

use super::request::ObjectName;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct DnsServiceState {
    pub namespace: String,
    pub name: String,
    pub ready_endpoints: usize,
    pub addresses: Vec<IpAddr>,
}

impl From<&whydns_core::facts::DnsService> for DnsServiceState {
    fn from(service: &whydns_core::facts::DnsService) -> Self {
        Self {
            namespace: service.namespace.clone(),
            name: service.name.clone(),
            ready_endpoints: service.backends.values().filter(|backend| backend.serving).count(),
            addresses: service.addresses.clone(),
        }
    }
}

/// Some nodes that have no running agent, all for one reason.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct AbsentAgents {
    pub cause: Absence,
    pub nodes: Vec<String>,
    pub daemon_set: Option<ObjectName>,
    /// The agent's pod for the first of the nodes, if there is one.
    pub pod: Option<super::kubernetes::Pod>,
    /// The warning Event that says most.
    pub quote: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Display, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Absence {
    NotInstalled,
    NotSelected,
    PodSecurity,
    Quota,
    /// Something else in the API server refuses the pods, such as a webhook.
    Refused,
    Scheduling,
    ImagePull,
    Crashing,
    Starting,
    Unknown,
}

/// What Prometheus has of the agents' metrics for the question's time.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct ScrapedMetrics {
    /// Where that Prometheus is.
    pub place: String,
    /// The nodes whose agents are being scraped.
    pub scraped: Vec<String>,
    /// The nodes that have had a finding or a failure.
    pub troubled: Vec<String>,
    /// Each node's counts by backend. They have no latencies, because the buckets are too wide.
    pub rows: Vec<(String, Row)>,
    /// The faults of nodes that have left the cluster, and taken their history with them.
    pub departed: Vec<Observation>,
}
