//! The kinds of object that several checks list across the whole cluster, with as few fields as will do.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use whydns_core::phrases::quoted;

use super::Audit;
use crate::model::{
    Reading, Source,
    kubernetes::{ApiObject, Metadata, ObjectFilter, Owner, Pod, PodDnsConfig, PodIp, Scope},
};

/// The pods of one workload.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Workload {
    pub metadata: Metadata,
    spec: WorkloadSpec,
    status: WorkloadStatus,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<usize>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadSpec {
    host_network: bool,
    dns_policy: Option<String>,
    dns_config: Option<PodDnsConfig>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct WorkloadStatus {
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
}

impl ApiObject for Workload {
    const RESOURCE: &str = "v1/pods";

    fn generalised(self) -> Self {
        let owner = self.metadata.workload();
        let Metadata { namespace, mut labels, source, .. } = self.metadata;
        labels.retain(|key, _| !key.ends_with("-hash") && key != "pod-template-generation");
        let metadata = Metadata {
            name: owner.name.clone(),
            namespace,
            labels,
            source,
            owner_references: vec![owner],
            ..Metadata::default()
        };
        Self { metadata, ..self }
    }
}

impl Workload {
    pub fn into_pod(self) -> Pod {
        let mut pod = Pod { metadata: self.metadata, ..Pod::default() };
        WorkloadSpec {
            host_network: pod.spec.host_network,
            dns_policy: pod.spec.dns_policy,
            dns_config: pod.spec.dns_config,
        } = self.spec;
        pod.status.pod_ips = self.status.pod_ips;
        pod
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Named {
    pub name: String,
    pub namespace: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Named,
    pub spec: ServiceSpec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    pub cluster_ip: Option<String>,
    pub external_name: Option<String>,
}

impl ApiObject for Service {
    const RESOURCE: &str = "v1/services";
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    status: NodeStatus,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct NodeStatus {
    addresses: Vec<NodeAddress>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct NodeAddress {
    address: String,
}

pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

impl ApiObject for Node {
    const RESOURCE: &str = "v1/nodes";

    fn generalised(mut self) -> Self {
        let tells_a_group = |key: &str| {
            key.contains("pool") || key.contains("nodegroup") || key.ends_with("compute-type")
        };
        self.metadata.labels.retain(|key, _| key == ZONE_LABEL || tells_a_group(key));
        self
    }
}

impl Node {
    pub fn address(&self) -> Option<IpAddr> {
        self.status.addresses.iter().find_map(|it| it.address.parse().ok())
    }
}

impl Audit<'_> {
    pub(super) fn all<T: ApiObject>(&self) -> Reading<Vec<T>> {
        self.reader.list(Scope::Cluster, ObjectFilter::All)
    }

    /// The newest node of each node group in each zone, and then the oldest.
    pub(super) fn typical_nodes(&self, most: usize) -> Reading<Vec<Node>> {
        let mut nodes = self.all::<Node>()?;
        nodes.sort_by(|a, b| {
            (&a.metadata.labels, b.metadata.creation_timestamp)
                .cmp(&(&b.metadata.labels, a.metadata.creation_timestamp))
        });
        let is_edge = |at: usize, next: Option<usize>| {
            next.and_then(|it| nodes.get(it))
                .is_none_or(|it| it.metadata.labels != nodes[at].metadata.labels)
        };
        let ranks = Vec::from_iter(
            (0..nodes.len())
                .map(|at| (!is_edge(at, at.checked_sub(1)), !is_edge(at, Some(at + 1)))),
        );
        let mut ranked = Vec::from_iter(ranks.into_iter().zip(nodes));
        ranked.sort_by_key(|(rank, _)| *rank);
        Ok(ranked.into_iter().take(most).map(|(_, node)| node).collect())
    }

    /// How to give the pods of a workload these fields of a pod's spec.
    pub(super) fn patch(&self, pod: &Metadata, fields: Value) -> String {
        let Owner { kind, name } = pod.workload();
        if self.search.is_of_files || !["Deployment", "DaemonSet", "StatefulSet"].contains(&&*kind)
        {
            return format!("Give the pod's spec `{fields}`");
        }
        let patch = json!({"spec": {"template": {"spec": fields}}}).to_string();
        format!(
            "`kubectl -n {} patch {} {} -p {}`",
            quoted(&pod.namespace),
            kind.to_lowercase(),
            quoted(&name),
            quoted(&patch)
        )
    }
}

/// The command that creates an object, in backticks.
pub fn apply(object: Value) -> String {
    format!("`echo {} | kubectl apply -f -`", quoted(&object.to_string()))
}

/// Such as "Deployment shop/api".
pub fn workload_of(pod: &Metadata) -> String {
    let Owner { kind, name } = pod.workload();
    format!("{kind} {}/{name}", pod.namespace)
}
