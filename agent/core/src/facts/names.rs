//! Addresses with the names that the cluster has for them, as records and findings carry them.

use std::{fmt, net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Facts, PodId};
use crate::wire::packet::Endpoint;

/// A server that queries were sent to. It has names if it is, or was, a pod of the DNS Service.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct BackendRef {
    pub ip: IpAddr,
    pub port: u16,
    pub pod: Option<Arc<str>>,
    pub node: Option<Arc<str>>,
}

impl BackendRef {
    pub fn new(Endpoint { ip, port }: Endpoint, facts: &Facts) -> Self {
        let known = facts.cluster.known_backend(ip);
        Self {
            ip,
            port,
            pod: known.and_then(|backend| backend.pod.clone()),
            node: known.and_then(|backend| backend.node.clone()),
        }
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint { ip: self.ip, port: self.port }
    }

    /// The name of the node that it runs on, or a description of that machine.
    pub fn host(&self) -> String {
        match &self.node {
            Some(node) => node.to_string(),
            None => format!("the host of {}", self.ip),
        }
    }
}

impl fmt::Display for BackendRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address =
            if self.port == 53 { self.ip.to_string() } else { self.endpoint().to_string() };
        match &self.pod {
            Some(pod) => write!(f, "{pod} ({address})"),
            None => f.write_str(&address),
        }
    }
}

/// A client that sent queries, with those of its names that are known.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct ClientRef {
    pub ip: IpAddr,
    pub interface: Option<Arc<str>>,
    pub namespace: Option<Arc<str>>,
    pub pod: Option<Arc<str>>,
    pub workload: Option<Arc<str>>,
}

impl ClientRef {
    pub fn new(ip: IpAddr, pod: Option<PodId>, facts: &Facts) -> Self {
        let pod = pod.and_then(|pod| facts.pods.get(&pod));
        let identity = pod.map_or(facts.named_in_file.get(&ip), |pod| pod.identity.as_deref());
        Self {
            ip,
            interface: pod.map(|pod| pod.interface.clone()),
            namespace: identity.map(|identity| identity.namespace.clone()),
            pod: identity.map(|identity| identity.name.clone()),
            workload: identity.map(|it| it.workload.clone()).filter(|it| !it.is_empty()),
        }
    }
}

impl fmt::Display for ClientRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.namespace, &self.pod, &self.interface) {
            (Some(namespace), Some(pod), _) => write!(f, "{namespace}/{pod}"),
            // Every pod has these addresses, so they would not say which pod is meant.
            (_, _, Some(interface)) if self.ip.is_loopback() || self.ip.is_unspecified() => {
                write!(f, "the pod on {interface}")
            }
            _ => self.ip.fmt(f),
        }
    }
}
