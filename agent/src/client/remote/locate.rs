//! Finds the pod that the operator has named.

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::ListParams};

use super::{ApiServer, ask};
use crate::protocol::pod_ref::{OwnerKind, PodChoice, PodRef};

impl ApiServer {
    /// The pod that `named` means, and the node that it runs on. `namespace` is the value of `-n`.
    /// Of a workload's pods, one on the node `near` is preferred.
    pub async fn locate(
        &self,
        named: &PodRef,
        namespace: Option<&str>,
        near: Option<&str>,
    ) -> Result<(Pod, String)> {
        let mut failure = anyhow!("the pod is named with another namespace than -n gives");
        for choice in &named.meanings {
            let its_own = choice.namespace.as_deref();
            if its_own.zip(namespace).is_some_and(|(its_own, given)| its_own != given) {
                continue;
            }
            let namespace = its_own.or(namespace).unwrap_or(self.client.default_namespace());
            match self.find(choice, namespace, near).await {
                Ok(pod) => {
                    let node = node_of(&pod).map(String::from).with_context(|| {
                        format!("{namespace}/{} is not on a node yet", pod.name_any())
                    })?;
                    return Ok((pod, node));
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn find(&self, choice: &PodChoice, namespace: &str, near: Option<&str>) -> Result<Pod> {
        let PodChoice { kind, name, .. } = choice;
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        if *kind == OwnerKind::Pod {
            let pod = ask(&format!("get pods in {namespace}"), pods.get_opt(name)).await?;
            return pod.with_context(|| format!("there is no pod {namespace}/{name}"));
        }
        let all =
            ask(&format!("list pods in {namespace}"), pods.list(&ListParams::default())).await?;
        let merit = |pod: &Pod| {
            let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
            let is_running = phase == Some("Running") && pod.metadata.deletion_timestamp.is_none();
            (near.is_some() && node_of(pod) == near, is_running, pod.creation_timestamp())
        };
        let best = all.into_iter().filter(|pod| choice.matches(pod)).max_by_key(merit);
        best.with_context(|| format!("there is no pod of a {kind} called {name} in {namespace}"))
    }
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}
