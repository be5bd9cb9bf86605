//! Whether the DNS pods would survive the loss of a node, a drain, a full node or a busy hour.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::json;
use whydns_core::phrases::quoted;

use super::{
    Audit,
    objects::{Node, Service, Workload, ZONE_LABEL, apply},
};
use crate::{
    causes::network_policy::Selector,
    model::{
        Level, Reading, Risk,
        container::Limits,
        kubernetes::{ApiObject, Labels, ObjectFilter, Pod, Scope},
    },
};

/// CoreDNS's own estimate of its memory, in MB: this much, and one more for each thousand pods and Services.
const BASE_MEGABYTES: f64 = 54.0;
/// Under this limit in cores, a burst of queries waits for the scheduler's next period.
const LEAST_CORES: f64 = 0.1;

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Budget {
    spec: BudgetSpec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct BudgetSpec {
    selector: Option<Selector>,
}

impl ApiObject for Budget {
    const RESOURCE: &str = "policy/v1/poddisruptionbudgets";
}

/// The labels that all of a workload's pods have, whatever their version.
fn lasting_labels(pod: &Pod) -> Labels {
    let mut labels = pod.metadata.labels.clone();
    labels.retain(|key, _| !key.ends_with("-hash"));
    labels
}

pub fn placement(audit: &mut Audit<'_>) -> Reading<()> {
    let nodes = audit.all::<Node>();
    let pods = audit.reader.dns_pods()?;
    let ready = Vec::from_iter(pods.iter().filter(|pod| pod.trouble().is_none()));
    let Some(pod) = ready.first() else {
        if pods.is_empty() {
            audit.reader.note_unread(
                "the DNS pods: none was found, as where the platform runs DNS itself".into(),
            );
        } else {
            audit.add(
                "no_dns_pod",
                Level::High,
                "No DNS pod is ready, so lookups fail now",
                "`whydns diagnose` finds out why",
            );
        }
        return Ok(());
    };
    let owner = pod.metadata.workload();
    if owner.kind == "DaemonSet" {
        return Ok(());
    }
    if ready.len() == 1 {
        let fix = format!(
            "`kubectl -n {} scale deployment {} --replicas 2`",
            quoted(&pod.metadata.namespace),
            quoted(&owner.name)
        );
        audit.add(
            "one_replica",
            Level::Medium,
            "Only one DNS pod is ready. Whenever it restarts or moves, every lookup fails",
            fix,
        );
        return Ok(());
    }
    let nodes = nodes?;
    let hosts = BTreeSet::from_iter(ready.iter().filter_map(|pod| pod.spec.node_name.as_ref()));
    let zones_of = |is_wanted: &dyn Fn(&Node) -> bool| {
        BTreeSet::from_iter(
            nodes
                .iter()
                .filter(|it| is_wanted(it))
                .filter_map(|it| it.metadata.labels.get(ZONE_LABEL)),
        )
    };
    let zones = zones_of(&|node| hosts.contains(&node.metadata.name));
    let (code, place, key) = match (hosts.first(), zones.first()) {
        (Some(node), _) if hosts.len() == 1 && nodes.len() > 1 => {
            ("one_node", format!("on the node {node}"), "kubernetes.io/hostname")
        }
        (_, Some(zone)) if zones.len() == 1 && zones_of(&|_| true).len() > 1 => {
            ("one_zone", format!("in the zone {zone}"), ZONE_LABEL)
        }
        _ => return Ok(()),
    };
    let spread = json!({
        "maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor",
        "labelSelector": {"matchLabels": lasting_labels(pod)}, "matchLabelKeys": ["pod-template-hash"],
    });
    let message = format!(
        "Every DNS pod is {place}. If that is lost, all lookups fail until they have moved"
    );
    let fix = audit.patch(&pod.metadata, json!({"topologySpreadConstraints": [spread]}));
    audit.add(code, Level::Medium, message, fix);
    Ok(())
}

pub fn disruption_budget(audit: &mut Audit<'_>) -> Reading<()> {
    let budgets = audit.reader.list::<Budget>(Scope::ClusterDns, ObjectFilter::All);
    let Some(pod) = audit
        .reader
        .dns_pods()?
        .iter()
        .find(|pod| pod.metadata.owner_references.iter().any(|it| it.kind == "ReplicaSet"))
    else {
        return Ok(());
    };
    if !budgets?
        .iter()
        .filter_map(|it| it.spec.selector.as_ref())
        .any(|it| it.matches(&pod.metadata.labels))
    {
        let budget = json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
            "metadata": {"name": pod.metadata.workload().name, "namespace": pod.metadata.namespace},
            "spec": {"maxUnavailable": 1, "selector": {"matchLabels": lasting_labels(pod)}},
        });
        let message = "The DNS pods have no disruption budget, so a drain or an autoscaler can evict them all at once";
        audit.add("no_disruption_budget", Level::Medium, message, apply(budget));
    }
    Ok(())
}

pub fn priority(audit: &mut Audit<'_>) -> Reading<()> {
    if let Some(Pod { metadata, .. }) =
        audit.reader.dns_pods()?.iter().find(|pod| pod.spec.priority_class_name.is_none())
    {
        let message = "The DNS pods have no priority class, so a full cluster leaves them pending and a node under pressure evicts them";
        let fix = audit.patch(metadata, json!({"priorityClassName": "system-cluster-critical"}));
        audit.risks.push(
            Risk::new("no_priority_class", Level::Low, message, fix).at(metadata.source.as_ref()),
        );
    }
    Ok(())
}

pub fn limits(audit: &mut Audit<'_>) -> Reading<()> {
    let pods = audit
        .all::<Workload>()
        .unwrap_or_default()
        .iter()
        .map(|it| it.count.unwrap_or(1))
        .sum::<usize>();
    let objects = pods + audit.all::<Service>().unwrap_or_default().len();
    let needed = (BASE_MEGABYTES + objects as f64 / 1000.0) * 1e6;
    let Some(pod) =
        audit.reader.dns_pods()?.iter().max_by_key(|pod| pod.metadata.creation_timestamp)
    else {
        return Ok(());
    };
    let Some(container) = pod.spec.containers.first() else { return Ok(()) };
    let Limits { cpu, memory } = container.resources.limits;
    let mebibytes = |bytes: f64| (bytes / f64::from(1 << 20)).ceil();
    let was_killed =
        audit.reader.dns_pods()?.iter().flat_map(|pod| &pod.status.container_statuses).any(|it| {
            it.last_state
                .terminated
                .as_ref()
                .is_some_and(|end| end.reason.as_deref() == Some("OOMKilled"))
        });
    let mut flaws = Vec::new();
    if let Some(limit) =
        memory.map(|it| it.0).filter(|limit| *limit > 0.0 && (*limit < needed || was_killed))
    {
        let sign = if was_killed {
            "and one has already been killed for that".into()
        } else {
            format!(
                "and need about {} MiB for this many pods and Services. They will be killed, all at about the same time",
                mebibytes(needed)
            )
        };
        let message = format!("The DNS pods may use {} MiB of memory, {sign}", mebibytes(limit));
        flaws.push((
            message,
            json!({"memory": format!("{}Mi", mebibytes(2.0 * needed.max(limit)))}),
        ));
    }
    if let Some(limit) = cpu.map(|it| it.0).filter(|limit| *limit > 0.0 && *limit < LEAST_CORES) {
        let message = format!(
            "The DNS pods may use {:.0}m of CPU, so a burst of queries is throttled and waits up to 100 ms at a time",
            limit * 1000.0
        );
        flaws.push((message, json!({"cpu": "1"})));
    }
    for (message, limits) in flaws {
        let fix = audit.patch(
            &pod.metadata,
            json!({"containers": [{"name": container.name, "resources": {"limits": limits}}]}),
        );
        audit.risks.push(
            Risk::new("tight_limit", Level::Medium, message, fix).at(pod.metadata.source.as_ref()),
        );
    }
    Ok(())
}
