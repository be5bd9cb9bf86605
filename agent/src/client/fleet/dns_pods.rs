//! Explains DNS pods that are not ready. It needs only the API, because there may be no node left
//! to run an agent.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::{Api, ResourceExt};
use whydns_core::diagnose::{
    FindingRecord, Kind, ReportedFinding, causes::resolver_unavailable::Unavailability,
};

use super::merge::{DnsOutage, Merged};
use crate::{
    client::remote::{ApiServer, list_all},
    protocol::answers::{DnsPod, PodTrouble, ServiceCheck},
};

/// What kubectl calls a pod whose containers have ended without an error.
const COMPLETED: &str = "Completed";

/// The DNS pods, apart from those that are being deleted.
pub async fn list(cluster: &ApiServer) -> Result<Vec<DnsPod>> {
    let home = cluster.dns_home().await;
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), &home.namespace);
    let pods = list_all(&format!("list pods in {}", home.namespace), &pods, home.pods()).await?;
    Ok(pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()).map(describe).collect())
}

pub fn describe(pod: &Pod) -> DnsPod {
    let status = pod.status.clone().unwrap_or_default();
    let condition =
        |kind: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
    let ready = condition("Ready");
    let unscheduled = condition("PodScheduled").filter(|scheduled| scheduled.status == "False");
    let unready = status.container_statuses.iter().flatten().find(|container| !container.ready);
    let trouble = if ready.is_some_and(|ready| ready.status == "True") {
        None
    } else if status.phase.as_deref() == Some("Succeeded") {
        Some(PodTrouble::Phase(COMPLETED.into()))
    } else if let Some(reason) = &status.reason {
        // The kubelet has ended the pod, as it does when it evicts one.
        Some(PodTrouble::Phase(reason.clone()))
    } else if let Some(unscheduled) = unscheduled {
        Some(PodTrouble::Unschedulable(unscheduled.message.clone()))
    } else if let Some(container) = unready {
        Some(trouble_of(container))
    } else {
        Some(PodTrouble::Phase(status.phase.as_deref().unwrap_or("Pending").into()))
    };
    let changed = unscheduled.or(ready).and_then(|latest| latest.last_transition_time.as_ref());
    DnsPod {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
        node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
        ip: status.pod_ip.clone(),
        trouble,
        since: changed.map(|time| time.0),
    }
}

fn trouble_of(container: &ContainerStatus) -> PodTrouble {
    let state = container.state.clone().unwrap_or_default();
    let waiting_for = state.waiting.and_then(|waiting| waiting.reason);
    // A container that runs again, or waits for its image, is not held up by how it last ended.
    let is_backing_off = waiting_for.as_deref() == Some("CrashLoopBackOff");
    let last_end = container.last_state.clone().and_then(|last| last.terminated);
    match state.terminated.or(last_end.filter(|_| is_backing_off)) {
        Some(end) if end.exit_code != 0 => PodTrouble::Crashing {
            exit_code: end.exit_code,
            reason: end.reason,
            restarts: container.restart_count,
        },
        Some(_) => PodTrouble::Phase(COMPLETED.into()),
        None => PodTrouble::Unready(waiting_for),
    }
}

/// What has become of cluster DNS, if nothing is left to answer for it.
fn outage(service: &ServiceCheck, pods: &[DnsPod]) -> Option<DnsOutage> {
    let ready_pods = pods.iter().filter(|pod| pod.trouble.is_none()).count();
    // A pod that has ended for good says less than its successor does.
    let troubled = pods.iter().filter_map(|pod| Some((pod, pod.trouble.as_ref()?)));
    let example = troubled.min_by_key(|(_, trouble)| matches!(trouble, PodTrouble::Phase(_)));
    match (service, example.filter(|_| ready_pods == 0)) {
        (ServiceCheck::Checked { ready_endpoints: 1.., .. }, _) => None,
        (_, Some((pod, trouble))) => Some(DnsOutage::NoPodIsReady {
            pods: pods.len(),
            namespace: pod.namespace.clone(),
            example: pod.name.clone(),
            trouble: trouble.clone(),
        }),
        (ServiceCheck::Checked { namespace, name, .. }, None) => Some(DnsOutage::NoEndpoints {
            namespace: namespace.clone(),
            name: name.clone(),
            ready_pods,
        }),
        (ServiceCheck::Unchecked { .. }, None) => None,
    }
}

/// If cluster DNS is down, adds why to the agents' own finding, or else makes a finding of it.
pub(super) fn explain_outage(service: &ServiceCheck, pods: &[DnsPod], findings: &mut Vec<Merged>) {
    let Some(outage) = outage(service, pods) else { return };
    let reason = Unavailability::NoEndpoints;
    let is_about_it = |merged: &&mut Merged| {
        merged.lead.record.has_reason(reason) && merged.lead.record.is_open()
    };
    if let Some(merged) = findings.iter_mut().find(is_about_it) {
        merged.outage = Some(outage);
        return;
    }
    let now = Timestamp::now();
    let mut record = FindingRecord::without_queries(
        now,
        Kind::ResolverUnavailable,
        reason.into(),
        outage.words(),
    );
    let troubled = pods.iter().filter(|pod| pod.trouble.is_some());
    record.since = troubled.filter_map(|pod| pod.since).max().unwrap_or(now);
    findings.insert(
        0,
        Merged { outage: Some(outage), ..Merged::new(ReportedFinding::from_the_api(record)) },
    );
}
