//! All that has been read for one question. It is plain data, so it can be saved and weighed elsewhere.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use whydns_core::{
    history::{Arrivals, NamesReport, NodeReport, RecordedChange},
    probe::ProbeReport,
};

use super::{
    audit::NodeAudit,
    aws::{CloudPath, Crossing, Vpc},
    cluster::{AbsentAgents, DnsServiceState, ScrapedMetrics},
    corefile::{Corefile, Review},
    experiment::{Inspected, Inspection, Trial, TrialReport},
    kubernetes::ObjectQuery,
    log::LogLine,
    readings::{Reading, Readings, Unread},
    request::{ArrivalsKey, Clients, LogKey, ObjectName, ReportKey},
    risk::KubeletDns,
    service_name::ServiceName,
};

/// A reading that is absent has not been tried. One that failed says why.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Evidence {
    /// What the kubeconfig calls the cluster.
    pub cluster: Option<String>,
    /// The cluster's nodes, in the order of their names.
    pub nodes: Vec<ClusterNode>,
    pub reports: Readings<ReportKey, AgentAnswer<NodeReport>>,
    /// These three are by node.
    pub names: Readings<String, AgentAnswer<NamesReport>>,
    pub audits: Readings<String, NodeAudit>,
    pub experiments: Readings<String, AgentAnswer<ProbeReport>>,
    pub trials: Readings<Trial, TrialReport>,
    pub inspections: Readings<Inspection, Inspected>,
    pub arrivals: Readings<ArrivalsKey, Arrivals>,
    /// Of each object, only the fields that its type in the diagnosis declares are kept.
    pub objects: Readings<ObjectQuery, Vec<Value>>,
    pub dns_service: Option<Reading<DnsServiceState>>,
    /// The Corefile in each ConfigMap, if that has one.
    pub corefiles: Readings<ObjectName, Option<Corefile>>,
    pub reviews: Readings<ObjectName, Option<Review>>,
    /// These two are by node.
    pub kubelets: Readings<String, KubeletDns>,
    pub vpcs: Readings<String, Vpc>,

    pub logs: Readings<LogKey, Vec<LogLine>>,
    pub service_names: Readings<ObjectName, Option<ServiceName>>,
    pub cloud_paths: Readings<Crossing, CloudPath>,
    pub missing_agents: Option<Reading<Vec<AbsentAgents>>>,
    pub metrics: Option<Reading<ScrapedMetrics>>,
    /// There is one reading for each kind of object.
    pub changes: Option<Vec<Reading<Vec<RecordedChange>>>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ClusterNode {
    pub node: String,
    pub group: Option<String>,
    /// Why it can run no agent, if it cannot.
    pub unsupported: Option<Unread>,
}

/// An agent's answer, and what the exchange showed of its node's clock.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct AgentAnswer<T> {
    pub report: T,
    /// By the command's clock, the time before which every query has ended and is in the report.
    pub complete_until: Timestamp,
    /// What the agent added to the request's times. The report's own times are by the agent's clock.
    pub clock_ahead: SignedDuration,
    /// The least and the most by which the node's clock can be ahead of the command's.
    pub clock_bounds: (SignedDuration, SignedDuration),
}

impl Evidence {
    /// The evidence of one report that was made on this machine.
    pub fn of_node(node: &str, report: NodeReport) -> Self {
        let answer = AgentAnswer {
            complete_until: report.now,
            report,
            clock_ahead: SignedDuration::ZERO,
            clock_bounds: Default::default(),
        };
        let key = ReportKey { node: node.into(), clients: Clients::All, waits_anyway: false };
        Self {
            nodes: vec![ClusterNode { node: node.into(), group: None, unsupported: None }],
            reports: Readings([(key, Ok(answer))].into()),
            ..Self::default()
        }
    }
}
