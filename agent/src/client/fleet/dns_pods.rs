//! Explains DNS pods that are not ready, from the API alone: there may be no node to run an agent.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt, api::ListParams};
use serde::Serialize;
use whydns_core::{
    diagnose::{Finding, Kind},
    record::FindingState,
};

use super::merge::Merged;
use crate::{
    client::remote::{ApiServer, ask},
    protocol::kubernetes::{DNS_LABEL, DNS_NAMESPACE},
};

#[derive(Clone, Debug, Serialize)]
pub struct DnsPod {
    pub name: String,
    pub node: Option<String>,
    pub ip: Option<String>,
    /// Why it is not ready.
    pub trouble: Option<String>,
    #[serde(skip)]
    since: Option<Timestamp>,
}

pub async fn list(cluster: &ApiServer) -> Result<Vec<DnsPod>> {
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), DNS_NAMESPACE);
    let labelled = ListParams::default().labels(DNS_LABEL);
    let pods = ask(&format!("list pods in {DNS_NAMESPACE}"), pods.list(&labelled)).await?;
    Ok(pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).map(describe).collect())
}

fn describe(pod: &Pod) -> DnsPod {
    let status = pod.status.clone().unwrap_or_default();
    let condition =
        |kind: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
    let unscheduled = condition("PodScheduled").filter(|it| it.status == "False");
    let container = status.container_statuses.iter().flatten().find(|container| !container.ready);
    let trouble = match (unscheduled, container) {
        _ if condition("Ready").is_some_and(|it| it.status == "True") => None,
        (Some(condition), _) => Some(format!(
            "is Pending: {}",
            condition.message.as_deref().unwrap_or("it cannot be scheduled")
        )),
        (_, Some(container)) => {
            let states = || [&container.state, &container.last_state].into_iter().flatten();
            let waiting = states().find_map(|state| state.waiting.as_ref()?.reason.as_deref());
            Some(match states().find_map(|state| state.terminated.as_ref()) {
                Some(end) => {
                    let why = end.reason.as_deref().unwrap_or("Error");
                    format!(
                        "is crashing: it ended with status {} ({why}), and has restarted {} times",
                        end.exit_code, container.restart_count
                    )
                }
                None => {
                    format!("is not ready ({})", waiting.unwrap_or("its readiness probe fails"))
                }
            })
        }
        _ => Some(format!(
            "is {}",
            status.reason.as_ref().or(status.phase.as_ref()).map_or("Pending", String::as_str)
        )),
    };
    let since = unscheduled
        .or(condition("Ready"))
        .and_then(|condition| condition.last_transition_time.as_ref())
        .map(|time| time.0);
    DnsPod {
        name: pod.name_any(),
        node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
        ip: status.pod_ip.clone(),
        trouble,
        since,
    }
}

/// If no DNS pod is ready, says so and why: in the agents' own finding, if they have one.
pub fn explain_outage(pods: &[DnsPod], findings: &mut Vec<Merged>) {
    let Some((DnsPod { name, .. }, trouble)) =
        pods.first().and_then(|pod| Some((pod, pod.trouble.as_ref()?)))
    else {
        return;
    };
    if pods.iter().any(|pod| pod.trouble.is_none()) {
        return;
    }
    let name = whydns_core::phrases::quoted(name);
    let message = format!("None of the {} DNS pods is ready. {name} {trouble}", pods.len());
    let next_step = if trouble.starts_with("is Pending") {
        "DNS is the victim here, not the cause: give these pods a node. If nodes never join, run `whydns check` on one".into()
    } else {
        format!(
            "Read `kubectl -n {DNS_NAMESPACE} logs {name} --previous` and `kubectl -n {DNS_NAMESPACE} describe pod {name}`"
        )
    };
    let known = findings.iter_mut().find(|it| {
        it.finding.reason.as_deref() == Some("no_endpoints")
            && it.finding.state == FindingState::Open
    });
    if let Some(Merged { finding, .. }) = known {
        finding.message = message;
        finding.next_step = next_step;
    } else {
        let finding = Finding::bare(
            Timestamp::now(),
            Kind::ResolverUnavailable,
            Some("no_endpoints"),
            message,
            next_step,
        );
        let since = pods.iter().filter_map(|pod| pod.since).max().unwrap_or(finding.since);
        findings.insert(0, Merged::new(Finding { since, ..finding }.identified()));
    }
}
