//! What the agent and the commands both know about Kubernetes: where cluster DNS is found, how node
//! groups are labelled, and how to explain a failed request in an operator's words.

#![forbid(unsafe_code)]

pub mod dns_service;
pub mod view;

use std::collections::BTreeMap;

use hyper::header::{HeaderName, HeaderValue, USER_AGENT};
use k8s_openapi::api::core::v1::Pod;
use kube::{Error, client::UpgradeConnectionError};

/// The namespace that by convention has the DNS Service, its EndpointSlices and its pods.
pub const DNS_NAMESPACE: &str = "kube-system";
/// The label selector that by convention finds them there.
pub const DNS_LABEL: &str = "k8s-app in (kube-dns,coredns)";

/// The labels that name a node's group, for EKS, eksctl, Karpenter, GKE and AKS.
const GROUP_LABELS: [&str; 7] = [
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "karpenter.sh/nodepool",
    "karpenter.sh/provisioner-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "agentpool",
];

/// The name of a node's group. It is the value of the label `key` if one is given, or else of the
/// first of the usual labels that the node has.
pub fn group_of(labels: &BTreeMap<String, String>, key: Option<&str>) -> Option<String> {
    match key {
        Some(key) => labels.get(key).cloned(),
        None => GROUP_LABELS.iter().find_map(|key| labels.get(*key)).cloned(),
    }
}

/// Why a node with these labels can run no agent, if it cannot.
pub fn why_unsupported(labels: &BTreeMap<String, String>) -> Option<&'static str> {
    let has = |key: &str, value: &str| labels.get(key).is_some_and(|it| it == value);
    if has("eks.amazonaws.com/compute-type", "fargate") {
        Some("Fargate runs no DaemonSet")
    } else if has("type", "virtual-kubelet") {
        Some("a virtual kubelet has no kernel to watch")
    } else {
        has("kubernetes.io/os", "windows").then_some("whydns does not run on Windows")
    }
}

pub fn is_on_host_network(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true))
}

/// The HTTP status that the API server answered with, if it answered.
pub fn status(error: &Error) -> Option<u16> {
    match error {
        Error::Api(status) => Some(status.code),
        Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(code)) => {
            Some(code.as_u16())
        }
        _ => None,
    }
}

/// Explains to an operator why a request failed. `act` says what was attempted, such as "list
/// pods".
pub fn explain(error: &Error, act: &str) -> String {
    let mut cause: &dyn std::error::Error = error;
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    match (status(error), error) {
        (Some(401), _) => "the API server answers 401 Unauthorized: it can be reached, so this is not DNS, but it does not accept these \
             credentials. On EKS, check the access entry or aws-auth mapping of their IAM role"
            .into(),
        (Some(403), _) => format!("the API server answers 403 Forbidden: it can be reached, so this is not DNS, but RBAC gives no permission to {act}"),
        (Some(429), _) => format!("the API server answers 429 Too Many Requests: it is too busy to let this client {act}"),
        (Some(code), Error::Api(status)) => format!("the API server answers {code} to an attempt to {act}: {}", status.message),
        (Some(code), _) => format!("the API server answers {code} to an attempt to {act}"),
        (None, Error::Auth(_)) => format!("cannot get credentials for the API server: {cause}"),
        (None, _) if has_cause(error, "tunnel") => format!("cannot reach the API server through the proxy: {cause}"),
        (None, _) => format!("cannot reach the API server: {cause}"),
    }
}

/// Whether any error in the chain of `error` says `word`.
fn has_cause(error: &Error, word: &str) -> bool {
    let first: &dyn std::error::Error = error;
    std::iter::successors(Some(first), |it| it.source()).any(|it| it.to_string().contains(word))
}

/// The header by which the API server's audit log shows that a request is from whydns.
pub fn user_agent() -> (HeaderName, HeaderValue) {
    (USER_AGENT, HeaderValue::from_static(concat!("whydns/", env!("CARGO_PKG_VERSION"))))
}
