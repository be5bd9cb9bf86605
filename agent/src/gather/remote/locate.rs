//! Finds the pod that the operator has named.

use std::fmt;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::ListParams};

use super::{ApiServer, ask, list_with};
use crate::flags::pod_ref::{OwnerKind, PodChoice, PodRef};

/// The error for a pod that does not exist, though it may have once.
#[derive(Debug)]
pub struct NoSuchPod {
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for NoSuchPod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "there is no pod {}/{}", self.namespace, self.name)
    }
}

impl std::error::Error for NoSuchPod {}

impl ApiServer {
    /// The pod that `named` means, and the node that it runs on. `namespace` is the value of `-n`.
    pub async fn locate(&self, named: &PodRef, namespace: Option<&str>) -> Result<(Pod, String)> {
        let (pod, _) = self.find_pod(named, namespace).await?;
        let node =
            pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).with_context(|| {
                format!(
                    "{}/{} is not on a node yet",
                    pod.namespace().unwrap_or_default(),
                    pod.name_any()
                )
            })?;
        Ok((pod, node))
    }

    /// That pod, and what kind of thing turned out to be named. A workload gives its newest running pod.
    pub async fn find_pod(
        &self,
        named: &PodRef,
        namespace: Option<&str>,
    ) -> Result<(Pod, OwnerKind)> {
        let (mut pods, kind) = self.find_pods(named, namespace).await?;
        Ok((pods.swap_remove(0), kind))
    }

    /// All the pods that are named, with the newest running one first. There is at least one.
    pub async fn find_pods(
        &self,
        named: &PodRef,
        namespace: Option<&str>,
    ) -> Result<(Vec<Pod>, OwnerKind)> {
        let mut failure = anyhow!("the pod is named with another namespace than -n gives");
        for choice in &named.meanings {
            let its_own = choice.namespace.as_deref();
            if its_own.zip(namespace).is_some_and(|(its_own, given)| its_own != given) {
                continue;
            }
            let namespace = its_own.or(namespace).unwrap_or(self.client.default_namespace());
            match self.find(choice, namespace).await {
                Ok(pods) => return Ok((pods, choice.kind)),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn find(&self, choice: &PodChoice, namespace: &str) -> Result<Vec<Pod>> {
        let PodChoice { kind, name, .. } = choice;
        let pods = Api::<Pod>::namespaced(self.client.clone(), namespace);
        if *kind == OwnerKind::Pod {
            let pod = ask(&format!("get pods in {namespace}"), pods.get_opt(name)).await?;
            return Ok(vec![
                pod.ok_or(NoSuchPod { namespace: namespace.into(), name: name.clone() })?,
            ]);
        }
        let act = format!("list pods in {namespace}");
        let if_chosen = |pod| Some(pod).filter(|pod| choice.matches(pod));
        let mut chosen = list_with(&act, &pods, ListParams::default(), if_chosen).await?;
        let merit = |pod: &Pod| {
            let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
            let is_running = phase == Some("Running") && pod.metadata.deletion_timestamp.is_none();
            (is_running, pod.creation_timestamp())
        };
        chosen.sort_by_key(|pod| std::cmp::Reverse(merit(pod)));
        anyhow::ensure!(
            !chosen.is_empty(),
            "there is no pod of a {kind} called {name} in {namespace}"
        );
        Ok(chosen)
    }
}
