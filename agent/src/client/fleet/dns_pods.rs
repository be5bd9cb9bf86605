//! Explains DNS pods that are not ready. It needs only the API, because there may be no node left
//! to run an agent.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::{Api, ResourceExt, api::ListParams};
use whydns_core::diagnose::{FindingRecord, Kind, causes::resolver_unavailable::Unavailability};

use super::merge::{Merged, Outage};
use crate::{
    client::remote::{ApiServer, ask},
    protocol::{
        answers::{DnsPod, PodTrouble},
        kubernetes::{DNS_LABEL, DNS_NAMESPACE},
    },
};

/// The DNS pods, apart from those that are being deleted.
pub async fn list(cluster: &ApiServer) -> Result<Vec<DnsPod>> {
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), DNS_NAMESPACE);
    let labelled = ListParams::default().labels(DNS_LABEL);
    let pods = ask(&format!("list pods in {DNS_NAMESPACE}"), pods.list(&labelled)).await?;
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
    } else if let Some(unscheduled) = unscheduled {
        Some(PodTrouble::Unschedulable(unscheduled.message.clone()))
    } else if let Some(container) = unready {
        Some(trouble_of(container))
    } else {
        let phase = status.reason.as_deref().or(status.phase.as_deref());
        Some(PodTrouble::Phase(phase.unwrap_or("Pending").into()))
    };
    let changed = unscheduled.or(ready).and_then(|latest| latest.last_transition_time.as_ref());
    DnsPod {
        name: pod.name_any(),
        node: pod.spec.as_ref().and_then(|spec| spec.node_name.clone()),
        ip: status.pod_ip.clone(),
        trouble,
        since: changed.map(|time| time.0),
    }
}

fn trouble_of(container: &ContainerStatus) -> PodTrouble {
    let states = || [&container.state, &container.last_state].into_iter().flatten();
    match states().find_map(|state| state.terminated.as_ref()) {
        Some(end) => PodTrouble::Crashing {
            exit_code: end.exit_code,
            reason: end.reason.clone(),
            restarts: container.restart_count,
        },
        None => {
            PodTrouble::Unready(states().find_map(|state| state.waiting.as_ref()?.reason.clone()))
        }
    }
}

/// If no DNS pod is ready, adds that to the agents' own finding, or else makes a finding of it.
pub(super) fn explain_outage(pods: &[DnsPod], findings: &mut Vec<Merged>) {
    let Some(DnsPod { name, trouble: Some(trouble), .. }) = pods.first() else { return };
    if pods.iter().any(|pod| pod.trouble.is_none()) {
        return;
    }
    let outage = Outage { pods: pods.len(), example: name.clone(), trouble: trouble.clone() };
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
    record.since = pods.iter().filter_map(|pod| pod.since).max().unwrap_or(now);
    findings.insert(0, Merged { outage: Some(outage), ..Merged::new(record.into()) });
}
