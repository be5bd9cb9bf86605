//! What a command wants to know.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use whydns_core::{
    facts::ClientRef,
    history::ReportRequest,
    probe::{Libc, TypedName},
};

use super::{experiment::Place, request::Clients, risk::RiskSearch};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Question {
    pub topic: Topic,
    /// The time that it is about, and the namespace if it is about only one.
    pub window: ReportRequest,
    /// Whether AWS may be asked for its rules.
    pub may_ask_aws: bool,
    /// Whether Prometheus gives the counts, and says which nodes are worth asking.
    pub uses_prometheus: bool,
    /// Whether there are no agents, and only a copy of the pod to send queries from.
    #[serde(default)]
    pub is_unprivileged: bool,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    /// `diagnose`.
    Diagnosis(Inquiry),
    /// `status` and `paths`.
    Cluster,
    /// `report`, which also asks what changed.
    Report,
    /// `explain`.
    Pod(PodTarget),
    /// `resolve`.
    Lookup { target: PodTarget, name: TypedName, libc: Option<Libc> },
    /// `probe`, from the nodes that are named, or else from all.
    Probe { nodes: Vec<String>, names: Vec<TypedName>, tests_upstreams: bool, gate: Option<Gate> },
    /// `check`.
    Node(String),
    /// `names`, on the nodes that are named, or else on all.
    Names { nodes: Vec<String> },
    /// `audit`.
    Risks(RiskSearch),
}

/// How long `probe` keeps asking, and the budgets that it must stay within.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Gate {
    pub duration: Duration,
    pub max_lost_per_million: u32,
    pub max_p99: Option<Duration>,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Inquiry {
    /// The target's pods, with those that are not ready first. There are none for the whole cluster.
    pub pods: Vec<PodTarget>,
    pub name: Option<TypedName>,
    pub qtype: Option<u16>,
}

/// The pod that a question is about.
#[derive(Clone, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct PodTarget {
    pub namespace: String,
    pub pod: String,
    pub workload: Option<String>,
    /// It is `None` for a pod that no longer exists, so that only the agents know where it was.
    pub node: Option<String>,
    /// The UID that its cgroup is named after.
    pub uid: String,
    pub host_network: bool,
    /// The one container that was asked about, if one was.
    #[serde(default)]
    pub container_id: Option<String>,
}

impl Question {
    pub fn new(topic: Topic, window: ReportRequest) -> Self {
        Self { topic, window, may_ask_aws: false, uses_prometheus: false, is_unprivileged: false }
    }

    pub fn pod(&self) -> Option<&PodTarget> {
        match &self.topic {
            Topic::Pod(target) | Topic::Lookup { target, .. } => Some(target),
            _ => None,
        }
    }

    /// Whether agents send queries of their own for it.
    pub fn sends_queries(&self) -> bool {
        matches!(self.topic, Topic::Lookup { .. } | Topic::Probe { .. })
    }

    /// Whether it is about the present. The cluster's configuration says nothing about any other time.
    pub fn is_about_now(&self) -> bool {
        self.window.until.is_none()
    }
}

impl PodTarget {
    /// Its namespace and name, as people write them.
    pub fn label(&self) -> String {
        format!("{}/{}", self.namespace, self.pod)
    }

    /// The clients among which its agent counts it.
    pub fn clients(&self) -> Clients {
        if self.host_network {
            Clients::Host
        } else {
            Clients::Pod { namespace: self.namespace.clone(), pod: self.pod.clone() }
        }
    }

    pub fn place(&self) -> Option<Place> {
        Some(Place {
            uid: (!self.uid.is_empty() && self.host_network).then(|| self.uid.clone()),
            container_id: self.container_id.clone(),
            ..Place::pod(self.node.as_deref()?, &self.namespace, &self.pod)
        })
    }

    pub fn is(&self, client: &ClientRef) -> bool {
        client.namespace.as_deref() == Some(&self.namespace)
            && client.pod.as_deref() == Some(&self.pod)
    }
}
