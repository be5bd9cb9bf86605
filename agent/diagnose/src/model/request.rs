//! One thing that the diagnosis wants to have read or tried.

use serde::{Deserialize, Serialize};
use whydns_core::history::Claim;

use super::{
    aws::Crossing,
    experiment::{Inspection, Trial},
    kubernetes::{ObjectQuery, Trim},
    question::Topic,
};

/// Each is answered in the field of [`Evidence`](super::Evidence) that has the same name.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Request {
    Report(ReportKey),
    /// This node's counts of names.
    Names(String),
    /// This node's audit.
    Audit(String),
    /// This node is to send the queries of a lookup or a probe, and capture them.
    Experiment(String, Topic),
    Trial(Trial),
    Inspection(Inspection),
    Arrivals(ArrivalsKey),
    Objects(ObjectQuery, Trim),
    DnsService,
    Corefile(ObjectName),
    /// A review of the Corefile in this ConfigMap.
    Review(ObjectName),
    /// The DNS settings of this node's kubelet.
    Kubelet(String),
    /// The VPC that this node is in.
    Vpc(String),

    Log(LogKey),
    /// The Service that this name was meant for, by a pod in this namespace.
    ServiceName(ObjectName),
    CloudPath(Crossing),
    MissingAgents,
    Metrics,
    Changes,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ReportKey {
    pub node: String,
    pub clients: Clients,
    /// Whether the agent is to wait for its open queries, although the question does not.
    #[serde(default)]
    pub waits_anyway: bool,
}

/// Whose queries a report is about.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Clients {
    /// All of the node's, or all in the question's namespace.
    All,
    Pod {
        namespace: String,
        pod: String,
    },
    /// The node itself, with its `hostNetwork` pods and its cache.
    Host,
}

/// A claim about lost queries, and the node whose agent is to say whether they arrived.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ArrivalsKey {
    pub node: String,
    pub claim: Claim,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ObjectName {
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct LogKey {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}
