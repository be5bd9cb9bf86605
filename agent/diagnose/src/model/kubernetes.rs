//! Kubernetes objects, as far as the diagnosis reads them.
//!
//! A type that implements [`ApiObject`] declares the fields that it needs, and only those are kept of
//! an object. So a pod's environment and annotations never enter the evidence. The types that several
//! causes read are here, and a cause that reads another kind declares that in its own file.

use std::{cmp::Ordering, collections::BTreeMap, fmt, net::IpAddr};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use whydns_core::phrases::count;

use super::{
    container::{CorednsVersion, Resources},
    risk::Source,
};

pub type Labels = BTreeMap<String, String>;

/// A kind of object. Two types of one kind must not be read with the same scope and filter, or they
/// would share one reading.
pub trait ApiObject: DeserializeOwned + Serialize {
    /// The API version and the plural, such as `networking.k8s.io/v1/networkpolicies`.
    const RESOURCE: &str;

    /// Leaves out what tells it from its replicas. Neighbours in a list that then differ only in their `status`
    /// are kept as one, with their number as `count`.
    fn generalised(self) -> Self {
        self
    }
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ObjectQuery {
    pub resource: String,
    pub scope: Scope,
    pub filter: ObjectFilter,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Cluster,
    Namespace(String),
    /// The namespace that cluster DNS is in.
    ClusterDns,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ObjectFilter {
    All,
    /// The object of this name, which takes the permission to `get`.
    Get(String),
    /// The object of this name, which takes the permission to `list`.
    Named(String),
    /// The pods on this node.
    Node(String),
    /// The EndpointSlices of this Service.
    Service(String),
    /// The pods of cluster DNS.
    DnsPods,
}

/// A function that reduces an object, given as JSON, to the fields that its [`ApiObject`] declares.
#[derive(Clone, Copy, Debug)]
pub struct Trim(pub fn(&str) -> serde_json::Result<Value>);

impl Trim {
    pub fn to<T: ApiObject>() -> Self {
        Self(|object| serde_json::to_value(serde_json::from_str::<T>(object)?.generalised()))
    }
}

/// All compare as equal, because the query that goes with one already says which it is.
impl Ord for Trim {
    fn cmp(&self, _: &Self) -> Ordering {
        Ordering::Equal
    }
}

impl PartialOrd for Trim {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Trim {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Trim {}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub labels: Labels,
    pub creation_timestamp: Option<Timestamp>,
    pub deletion_timestamp: Option<Timestamp>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub owner_references: Vec<Owner>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

impl Metadata {
    /// The workload that a pod with this metadata belongs to, which may be the pod itself.
    pub fn workload(&self) -> Owner {
        let hash = self.labels.get("pod-template-hash").map(|hash| format!("-{hash}"));
        match self.owner_references.first() {
            Some(owner)
                if let Some(name) = hash.and_then(|hash| owner.name.strip_suffix(&hash)) =>
            {
                Owner { kind: "Deployment".into(), name: name.into() }
            }
            Some(owner) => owner.clone(),
            None => Owner { kind: "Pod".into(), name: self.name.clone() },
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
}

impl ApiObject for Pod {
    const RESOURCE: &str = "v1/pods";
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub host_network: bool,
    pub dns_policy: Option<String>,
    pub dns_config: Option<PodDnsConfig>,
    pub hostname: Option<String>,
    pub subdomain: Option<String>,
    pub priority_class_name: Option<String>,
    pub service_account_name: Option<String>,

    pub containers: Vec<Container>,
    pub volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct PodDnsConfig {
    pub nameservers: Vec<String>,
    pub searches: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Container {
    pub name: String,
    pub image: CorednsVersion,
    pub resources: Resources,

    pub ports: Vec<ContainerPort>,
    #[serde(rename = "readinessProbe")]
    pub readiness_probe: Option<Probe>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Probe {
    pub http_get: Option<HttpGet>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct HttpGet {
    /// A number, or the name of one of the container's ports.
    pub port: Value,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: Option<String>,
    pub container_port: i32,
    pub protocol: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub config_map: Option<Reference>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Reference {
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Option<String>,
    pub reason: Option<String>,
    #[serde(rename = "hostIP")]
    pub host_ip: Option<IpAddr>,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<PodIp>,
    pub conditions: Vec<PodCondition>,
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PodIp {
    pub ip: IpAddr,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodCondition {
    pub r#type: String,
    pub status: String,
    pub message: Option<String>,
    pub last_transition_time: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    pub ready: bool,
    pub restart_count: u32,
    pub state: ContainerState,
    pub last_state: ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ContainerState {
    pub waiting: Option<Waiting>,
    pub terminated: Option<Terminated>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Waiting {
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Terminated {
    pub exit_code: i32,
    pub reason: Option<String>,
    pub finished_at: Option<Timestamp>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Node {
    pub spec: NodeSpec,
}

impl ApiObject for Node {
    const RESOURCE: &str = "v1/nodes";
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<IpNet>,
}

/// Why a pod is not ready. It is displayed as a phrase such as "is Pending".
#[derive(Clone, Debug)]
pub enum PodTrouble {
    /// It has no node, for the reason that the scheduler gives.
    Unschedulable(Option<String>),
    /// A container has ended with an error, and is not running again.
    Crashing { exit_code: i32, reason: Option<String>, restarts: u32 },
    /// A container is not ready. It has the reason that the container is waiting, if it is.
    Unready(Option<String>),
    /// Nothing is known but the pod's phase, or the reason for that phase.
    Phase(String),
}

/// What kubectl calls a pod whose containers have ended without an error.
const COMPLETED: &str = "Completed";

impl Pod {
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.status.pod_ips.iter().map(|it| it.ip).collect()
    }

    /// The TCP ports that its containers declare or are probed on.
    pub fn tcp_ports(&self) -> impl Iterator<Item = u16> {
        self.spec.containers.iter().flat_map(|container| {
            let declared = container
                .ports
                .iter()
                .filter(|it| it.protocol.as_deref().is_none_or(|it| it == "TCP"));
            let probed = container
                .readiness_probe
                .iter()
                .filter_map(|it| it.http_get.as_ref()?.port.as_i64());
            probed
                .chain(declared.map(|it| it.container_port.into()))
                .filter_map(|port| port.try_into().ok())
        })
    }

    pub fn dns_policy(&self) -> &str {
        self.spec.dns_policy.as_deref().unwrap_or("ClusterFirst")
    }

    /// Why it is given its node's resolver in place of cluster DNS, and the policy that mends that.
    pub fn why_not_cluster_dns(&self) -> Option<(&'static str, &'static str)> {
        match (self.dns_policy(), self.spec.host_network) {
            ("ClusterFirst", true) => Some(("has hostNetwork", "ClusterFirstWithHostNet")),
            ("Default", true) => Some(("has dnsPolicy Default", "ClusterFirstWithHostNet")),
            ("Default", false) => Some(("has dnsPolicy Default", "ClusterFirst")),
            _ => None,
        }
    }

    fn condition(&self, kind: &str) -> Option<&PodCondition> {
        self.status.conditions.iter().find(|condition| condition.r#type == kind)
    }

    fn unscheduled(&self) -> Option<&PodCondition> {
        self.condition("PodScheduled").filter(|scheduled| scheduled.status == "False")
    }

    /// When it last became ready or unready.
    pub fn changed_at(&self) -> Option<Timestamp> {
        self.unscheduled().or(self.condition("Ready"))?.last_transition_time
    }

    pub fn trouble(&self) -> Option<PodTrouble> {
        let status = &self.status;
        if self.condition("Ready").is_some_and(|ready| ready.status == "True") {
            return None;
        }
        Some(if status.phase.as_deref() == Some("Succeeded") {
            PodTrouble::Phase(COMPLETED.into())
        } else if let Some(reason) = &status.reason {
            // The kubelet has ended the pod, as it does when it evicts one.
            PodTrouble::Phase(reason.clone())
        } else if let Some(unscheduled) = self.unscheduled() {
            PodTrouble::Unschedulable(unscheduled.message.clone())
        } else if let Some(container) = status.container_statuses.iter().find(|it| !it.ready) {
            container.trouble()
        } else {
            PodTrouble::Phase(status.phase.as_deref().unwrap_or("Pending").into())
        })
    }
}

impl ContainerStatus {
    fn trouble(&self) -> PodTrouble {
        let waiting_for = self.state.waiting.as_ref().and_then(|waiting| waiting.reason.clone());
        // A container that runs again, or waits for its image, is not held up by how it last ended.
        let is_backing_off = waiting_for.as_deref() == Some("CrashLoopBackOff");
        match if is_backing_off { &self.last_state.terminated } else { &self.state.terminated } {
            Some(end) if end.exit_code != 0 => PodTrouble::Crashing {
                exit_code: end.exit_code,
                reason: end.reason.clone(),
                restarts: self.restart_count,
            },
            Some(_) => PodTrouble::Phase(COMPLETED.into()),
            None => PodTrouble::Unready(waiting_for),
        }
    }
}

impl fmt::Display for PodTrouble {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unschedulable(why) => {
                write!(f, "is Pending: {}", why.as_deref().unwrap_or("it cannot be scheduled"))
            }
            Self::Crashing { exit_code, reason, restarts } => write!(
                f,
                "is crashing: it ended with status {exit_code} ({}), and has restarted {}",
                reason.as_deref().unwrap_or("Error"),
                count(*restarts, "time")
            ),
            Self::Unready(why) => write!(
                f,
                "is not ready ({})",
                why.as_deref().unwrap_or("its readiness probe fails")
            ),
            Self::Phase(phase) => write!(f, "is {phase}"),
        }
    }
}
