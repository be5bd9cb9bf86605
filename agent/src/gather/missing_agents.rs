//! Reads the state of the agents' DaemonSet, of its pods and of their Events, for nodes that lack an agent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Event, Pod},
};
use kube::{Api, ResourceExt, api::ListParams};
use serde_json::{from_value, to_value};
use whydns_diagnose::model::{Absence, AbsentAgents, ObjectName, kubernetes::PodTrouble};

use crate::{
    api,
    gather::remote::{ApiServer, list_all, list_with},
};

/// What Kubernetes says about one release's agents.
struct Rollout {
    daemon_set: DaemonSet,
    pods: Vec<Pod>,
    warnings: Vec<Event>,
}

/// Groups `nodes` by the state in which their agents are stuck.
pub async fn read(cluster: &ApiServer, nodes: Vec<String>) -> Result<Vec<AbsentAgents>> {
    if nodes.is_empty() {
        return Ok(Vec::new());
    }
    match read_rollout(cluster, &nodes).await? {
        Some(rollout) => rollout.group(nodes),
        None => Ok(vec![AbsentAgents {
            cause: Absence::NotInstalled,
            nodes,
            daemon_set: None,
            pod: None,
            quote: None,
        }]),
    }
}

/// Of the agents' pods, it keeps only those for `nodes`.
async fn read_rollout(cluster: &ApiServer, nodes: &[String]) -> Result<Option<Rollout>> {
    let client = || cluster.client.clone();
    let daemon_sets = match &cluster.agent_namespace {
        Some(namespace) => Api::<DaemonSet>::namespaced(client(), namespace),
        None => Api::all(client()),
    };
    let labelled = ListParams::default().labels(api::LABEL);
    let Some(daemon_set) = list_all("list daemonsets", &daemon_sets, labelled.clone()).await?.pop()
    else {
        return Ok(None);
    };
    let namespace = daemon_set.namespace().unwrap_or_default();
    let pods = Api::<Pod>::namespaced(client(), &namespace);
    let events = Api::<Event>::namespaced(client(), &namespace);
    let only_warnings = ListParams::default().fields("type=Warning");
    let listing_pods = format!("list pods in {namespace}");
    let listing_events = format!("list events in {namespace}");
    let nodes = BTreeSet::from_iter(nodes);
    let if_wanted = |pod: Pod| nodes.contains(destination(&pod)?).then_some(pod);
    let (pods, warnings) = tokio::try_join!(
        list_with(&listing_pods, &pods, labelled, if_wanted),
        list_all(&listing_events, &events, only_warnings)
    )?;
    Ok(Some(Rollout { daemon_set, pods, warnings }))
}

impl Rollout {
    fn group(&self, nodes: Vec<String>) -> Result<Vec<AbsentAgents>> {
        let daemon_set = ObjectName {
            namespace: self.daemon_set.namespace().unwrap_or_default(),
            name: self.daemon_set.name_any(),
        };
        let pods: BTreeMap<_, _> =
            self.pods.iter().filter_map(|pod| Some((destination(pod)?, pod))).collect();
        let mut groups = BTreeMap::new();
        for node in nodes {
            let whole = pods.get(&node);
            let pod: Option<whydns_diagnose::model::kubernetes::Pod> =
                from_value(to_value(whole)?)?;
            let (cause, quote) = match whole.zip(pod.as_ref()) {
                Some((whole, pod)) => self.state_of_pod(whole.uid(), pod.trouble()),
                None => self.state_without_pod(),
            };
            let first = AbsentAgents {
                cause,
                nodes: Vec::new(),
                daemon_set: Some(daemon_set.clone()),
                pod,
                quote,
            };
            groups.entry(cause).or_insert(first).nodes.push(node);
        }
        Ok(groups.into_values().collect())
    }

    /// The text of the latest warning about the object with `uid` that is also `wanted`.
    fn warning(&self, uid: Option<String>, wanted: impl Fn(&str) -> bool) -> Option<String> {
        let about_it = self.warnings.iter().filter(|event| event.involved_object.uid == uid);
        let texts = about_it.filter_map(|it| Some((&it.last_timestamp, it.message.as_ref()?)));
        texts.filter(|(_, text)| wanted(text)).max().map(|(_, text)| text.clone())
    }

    fn state_without_pod(&self) -> (Absence, Option<String>) {
        let status = self.daemon_set.status.as_ref();
        // The controller writes no status while it fails to create pods for a new DaemonSet.
        let lacks_none = status.is_some_and(|status| {
            status.observed_generation == self.daemon_set.metadata.generation
                && status.current_number_scheduled >= status.desired_number_scheduled
        });
        if lacks_none {
            return (Absence::NotSelected, None);
        }
        let warning = self.warning(self.daemon_set.uid(), |_| true);
        // The Event's reason is FailedCreate for every refusal, and only its text names the admission plugin.
        let absence = match &warning {
            Some(text) if text.contains("PodSecurity") => Absence::PodSecurity,
            Some(text) if text.contains("quota") => Absence::Quota,
            Some(_) => Absence::Refused,
            None => Absence::Starting,
        };
        (absence, warning)
    }

    fn state_of_pod(
        &self,
        uid: Option<String>,
        trouble: Option<PodTrouble>,
    ) -> (Absence, Option<String>) {
        match trouble {
            Some(PodTrouble::Unschedulable(_)) => (Absence::Scheduling, None),
            Some(PodTrouble::Crashing { .. }) => (Absence::Crashing, None),
            // The other warnings only repeat the reason, without the registry's own words.
            Some(PodTrouble::Unready(Some(reason))) if reason.contains("Image") => {
                (Absence::ImagePull, self.warning(uid, |text| text.contains("image \"")))
            }
            _ => match self.warning(uid, |_| true) {
                Some(text) => (Absence::Unknown, Some(text)),
                None => (Absence::Starting, None),
            },
        }
    }
}

/// The node that a DaemonSet's pod is for. Until the pod is scheduled, only its affinity names that.
fn destination(pod: &Pod) -> Option<&String> {
    let spec = pod.spec.as_ref()?;
    spec.node_name.as_ref().or_else(|| {
        let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let required = affinity.required_during_scheduling_ignored_during_execution.as_ref()?;
        let field = required.node_selector_terms.first()?.match_fields.as_ref()?.first()?;
        field.values.as_ref()?.first()
    })
}
