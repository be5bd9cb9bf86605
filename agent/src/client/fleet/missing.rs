//! Says why nodes have no running agent, from the DaemonSet's and its pods' own states and Events.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Event, Pod},
};
use kube::{Api, ResourceExt, api::ListParams};
use whydns_core::phrases::quoted;

use super::dns_pods;
use crate::{
    client::remote::{ApiServer, list_all, list_with},
    protocol::{
        answers::{Absence, MissingAgents, PodTrouble},
        api,
    },
};

/// What Kubernetes says about one release's agents.
struct Rollout {
    daemon_set: DaemonSet,
    pods: Vec<Pod>,
    warnings: Vec<Event>,
}

/// Groups `nodes` by why they have no running agent.
pub async fn explain(cluster: &ApiServer, nodes: Vec<String>) -> Vec<MissingAgents> {
    let (cause, message, next_step) = match read(cluster, &nodes).await {
        Ok(Some(rollout)) => return rollout.explain(nodes),
        Ok(None) => (
            Absence::NotInstalled,
            "no whydns DaemonSet was found".into(),
            "add --ephemeral to this command, or install the chart",
        ),
        Err(error) => (
            Absence::Unknown,
            format!("the agents' DaemonSet and Events could not be read: {error:#}"),
            "see `kubectl describe daemonsets --all-namespaces -l app.kubernetes.io/name=whydns`",
        ),
    };
    vec![MissingAgents { cause, nodes, message, next_step: next_step.into() }]
}

/// Of the agents' pods, it keeps only those for `nodes`.
async fn read(cluster: &ApiServer, nodes: &[String]) -> Result<Option<Rollout>> {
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
    let if_wanted =
        |pod| Some(pod).filter(|pod| destination(pod).is_some_and(|it| nodes.contains(it)));
    let (pods, warnings) = tokio::try_join!(
        list_with(&listing_pods, &pods, labelled, if_wanted),
        list_all(&listing_events, &events, only_warnings)
    )?;
    Ok(Some(Rollout { daemon_set, pods, warnings }))
}

impl Rollout {
    fn explain(&self, nodes: Vec<String>) -> Vec<MissingAgents> {
        let mut by_cause = BTreeMap::new();
        for node in nodes {
            let pod = self.pods.iter().find(|pod| destination(pod) == Some(&node));
            let (cause, message) =
                pod.map_or_else(|| self.why_no_pod(), |it| self.why_not_running(it));
            let next_step = self.remedy(cause, pod);
            let first = MissingAgents { cause, nodes: Vec::new(), message, next_step };
            by_cause.entry(cause).or_insert(first).nodes.push(node);
        }
        by_cause.into_values().collect()
    }

    /// The text of the latest warning about the object with `uid` that is also `wanted`.
    fn warning(&self, uid: Option<String>, wanted: impl Fn(&str) -> bool) -> Option<String> {
        let about_it = self.warnings.iter().filter(|event| event.involved_object.uid == uid);
        let texts = about_it.filter_map(|it| Some((&it.last_timestamp, it.message.as_ref()?)));
        texts.filter(|(_, text)| wanted(text)).max().map(|(_, text)| text.clone())
    }

    fn why_no_pod(&self) -> (Absence, String) {
        let status = self.daemon_set.status.as_ref();
        // The controller writes no status while it fails to create pods for a new DaemonSet.
        let lacks_none = status.is_some_and(|status| {
            status.observed_generation == self.daemon_set.metadata.generation
                && status.current_number_scheduled >= status.desired_number_scheduled
        });
        if lacks_none {
            return (Absence::NotSelected, "the DaemonSet does not select that node".into());
        }
        match self.warning(self.daemon_set.uid(), |_| true) {
            Some(text) if text.contains("PodSecurity") => (Absence::PodSecurity, text),
            Some(text) if text.contains("quota") => (Absence::Quota, text),
            Some(text) => (Absence::Refused, text),
            None => (Absence::Starting, "the DaemonSet has not made its pod yet".into()),
        }
    }

    fn why_not_running(&self, pod: &Pod) -> (Absence, String) {
        let trouble = dns_pods::describe(pod).trouble;
        let state = trouble.as_ref().map_or("is being replaced".into(), ToString::to_string);
        let state = format!("{} {state}", pod.name_any());
        match trouble {
            Some(PodTrouble::Unschedulable(_)) => (Absence::Scheduling, state),
            Some(PodTrouble::Crashing { .. }) => (Absence::Crashing, state),
            Some(PodTrouble::Unready(Some(reason))) if reason.contains("Image") => {
                // The other warnings only repeat the reason, without the registry's own words.
                let told = self.warning(pod.uid(), |text| text.contains("image \""));
                (Absence::ImagePull, told.unwrap_or(state))
            }
            _ => match self.warning(pod.uid(), |_| true) {
                Some(text) => (Absence::Unknown, format!("{state}: {text}")),
                None => (Absence::Starting, state),
            },
        }
    }

    fn remedy(&self, cause: Absence, pod: Option<&Pod>) -> String {
        let namespace = quoted(&self.daemon_set.namespace().unwrap_or_default());
        let daemon_set = format!("daemonset/{}", quoted(&self.daemon_set.name_any()));
        let pod = pod.map(|pod| format!("pod/{}", quoted(&pod.name_any())));
        let object = pod.as_ref().unwrap_or(&daemon_set);
        // The controller waits longer after each refusal, up to a quarter of an hour.
        let retry = format!("then run `kubectl -n {namespace} rollout restart {daemon_set}`");
        match cause {
            Absence::NotSelected => {
                "widen the chart's nodeSelector, affinity or tolerations".into()
            }
            Absence::PodSecurity => format!(
                "run `kubectl label --overwrite namespace {namespace} \
                 pod-security.kubernetes.io/enforce=privileged`, and {retry}"
            ),
            Absence::Quota => format!(
                "make room in the quota that `kubectl -n {namespace} describe resourcequota` shows, \
                 or fit the chart's resources and priorityClassName to it, and {retry}"
            ),
            Absence::Refused => {
                format!("have that rule admit privileged pods in {namespace}, and {retry}")
            }
            Absence::Scheduling => {
                "free what the node lacks, or set the chart's priorityClassName, \
                                    or for a port that is taken its metrics.port"
                    .into()
            }
            Absence::ImagePull => {
                "push the image where the nodes can pull it, and set the chart's \
                                   image.repository, image.tag and imagePullSecrets"
                    .into()
            }
            Absence::Crashing => format!("see `kubectl -n {namespace} logs --previous {object}`"),
            Absence::NotInstalled | Absence::Starting | Absence::Unknown => {
                format!("see `kubectl -n {namespace} describe {object}`")
            }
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
