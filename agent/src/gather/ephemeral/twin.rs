//! `--unprivileged`: starts a twin of one pod, with no more rights than its namespace's `admin` has.

use std::pin::pin;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{Api, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use whydns_diagnose::model::{ClusterNode, kubernetes::Labels};

use super::{
    EphemeralOptions,
    anchor::Anchor,
    launch::{POD_START, await_pod, fate},
    manifests::Blueprint,
    payload::Payloads,
    remove, say,
    streams::Streams,
    targets::TargetNode,
};
use crate::{
    api,
    gather::remote::{ApiServer, list_with},
};

pub struct Twin {
    pub node: ClusterNode,
    streams: Mutex<Streams>,
}

impl Twin {
    /// Has it do one round of experiments.
    pub async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T> {
        ensure!(url.starts_with(api::EXPERIMENTS), "that takes an agent");
        let mut streams = self.streams.lock().await;
        streams.send_line(url).await?;
        Ok(serde_json::from_str(&streams.receive().await?)?)
    }
}

/// Starts the twin of `original`, does `work` with it, and removes it.
pub async fn with_twin<T, F: Future<Output = ()>>(
    cluster: &ApiServer,
    options: &EphemeralOptions,
    original: &Pod,
    next_signal: impl Fn() -> Result<F>,
    work: impl AsyncFnOnce(&Twin) -> Result<T>,
) -> Result<T> {
    let interrupted = pin!(next_signal()?);
    let blueprint = Blueprint::new(original.namespace().unwrap_or_default(), options, false)?;
    let labels = harmless_labels(cluster, original, &blueprint.namespace).await?;
    let Blueprint { namespace, name, image, .. } = &blueprint;
    say(&format!(
        "creating in {namespace} the Job {name}, with two unprivileged {image} pods beside {}",
        original.name_any()
    ));
    let anchor = Anchor::create(cluster, &blueprint).await?;
    let session = async {
        let twin = start(&anchor, &blueprint, options, original, labels).await;
        work(&twin.context("the pod to send queries from did not start")?).await
    };
    let outcome = tokio::select! {
        outcome = session => outcome,
        () = interrupted => Err(anyhow!("interrupted")),
    };
    remove(anchor, &blueprint, next_signal()?).await;
    outcome
}

/// The pod's labels, less one for each Service that would send traffic even to a pod that is not ready.
async fn harmless_labels(cluster: &ApiServer, pod: &Pod, namespace: &str) -> Result<Labels> {
    let services = Api::<Service>::namespaced(cluster.client.clone(), namespace);
    let selector_if_eager = |service: Service| {
        service.spec.filter(|it| it.publish_not_ready_addresses == Some(true))?.selector
    };
    let act = format!("list services in {namespace}");
    let mut labels = pod.labels().clone();
    for selector in list_with(&act, &services, ListParams::default(), selector_if_eager).await? {
        let selects = selector.iter().all(|(key, value)| labels.get(key) == Some(value));
        if let Some(key) = selector.keys().next().filter(|_| selects) {
            say(&format!(
                "the label {key} is left off, or a Service would send traffic there. A policy that selects by it will not apply"
            ));
            labels.remove(key);
        }
    }
    Ok(labels)
}

async fn start(
    anchor: &Anchor,
    blueprint: &Blueprint,
    options: &EphemeralOptions,
    original: &Pod,
    labels: Labels,
) -> Result<Twin> {
    let scout = anchor.adopt(blueprint.scout(original)?).await?;
    let name = anchor.adopt(blueprint.twin(original, labels, &scout)?).await?.name_any();
    let report = await_pod(anchor, &scout.name_any(), POD_START, last_words).await?;
    let (machine, usual_resolv_conf) = report.split_once('\n').unwrap_or_default();
    let node = original.spec.as_ref().and_then(|spec| spec.node_name.clone()).unwrap_or_default();
    let architecture = match machine {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        _ => anyhow::bail!("its image has no uname, or its node is neither x86-64 nor arm64"),
    };
    let mut targets = [TargetNode { architecture: architecture.into(), ..TargetNode::default() }];
    let payloads = Payloads::load(&options.binary, &mut targets)?;
    let parcels = payloads
        .0
        .get(architecture)
        .with_context(|| targets[0].obstacle.clone().unwrap_or_default())?;

    await_pod(anchor, &name, POD_START, fate).await?;
    let mut streams = Streams::attach(anchor, &name).await?;
    if let Err(error) = streams.deliver(parcels).await {
        return Err(streams.last_words().await.map_or(error, |it| anyhow!(it)));
    }
    streams.send_line(&serde_json::to_string(usual_resolv_conf)?).await?;
    Ok(Twin {
        node: ClusterNode { node, group: None, unsupported: None },
        streams: Mutex::new(streams),
    })
}

/// What a pod has written to its termination log, once it has ended well.
fn last_words(pod: &Pod) -> Option<Result<String>> {
    let container = pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten()).next();
    match container.and_then(|it| it.state.as_ref()?.terminated.as_ref()) {
        Some(end) if end.exit_code == 0 => Some(Ok(end.message.clone().unwrap_or_default())),
        _ => fate(pod)?.err().map(Err),
    }
}
