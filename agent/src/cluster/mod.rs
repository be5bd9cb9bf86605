//! The agent's side of Kubernetes: a view of its own node, and Events for its findings.
//!
//! Nothing here can hold capture up: it starts without the API server, and keeps its last view
//! while that is away.

#![forbid(unsafe_code)]

pub mod events;
mod objects;
pub mod trouble;
mod watch;

use anyhow::{Context, Result};
use kube::{Client, Config};
pub use objects::group_of;
pub use watch::{View, follow};

use crate::options::CaptureOptions;

/// Where the DNS Service, its EndpointSlices and its pods are by convention.
pub const DNS_NAMESPACE: &str = "kube-system";
pub const DNS_LABEL: &str = "k8s-app in (kube-dns,coredns)";

/// A client with the pod's own credentials, or else the kubeconfig's. It connects to nothing yet.
pub async fn client(options: &CaptureOptions) -> Result<Client> {
    let inferred = Config::infer().await.ok();
    let mut config = inferred.context("there is neither a service account nor a kubeconfig")?;
    if let Some(url) = options.api_server() {
        config.cluster_url = url.clone();
    }
    config.connect_timeout = Some(std::time::Duration::from_secs(4));
    // The watches have their own back-off.
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}
