//! Connects the agent to Kubernetes, and posts Events for its findings.
//!
//! Nothing here can hold capture up. Capture starts without the API server, and keeps its last view
//! while the server is away.

#![forbid(unsafe_code)]

pub mod events;

use anyhow::{Context, Result};
use kube::{Client, Config};

use super::options::CaptureOptions;

/// Makes a client with the pod's own credentials, or else the kubeconfig's. The client does not
/// connect yet.
pub async fn client(options: &CaptureOptions) -> Result<Client> {
    let inferred = Config::infer().await.ok();
    let mut config = inferred.context("there is neither a service account nor a kubeconfig")?;
    if let Some(url) = options.api_server() {
        config.cluster_url = url.clone();
    }
    config.connect_timeout = Some(std::time::Duration::from_secs(4));
    // In a quiet cluster a watch gets not even a bookmark, so this must outlast the longest watch.
    config.read_timeout = Some(std::time::Duration::from_secs(300));
    config.reset_reader_on_write = true;
    config.headers.push(crate::kubernetes::user_agent());
    // The watches have their own back-off.
    config.default_retry = false;
    Ok(Client::try_from(config)?)
}
