//! Takes the few facts that whydns needs out of a Kubernetes pod.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use whydns_core::facts::PodIdentity;

use crate::kubernetes::{dns_service::addresses, is_on_host_network};

/// Returns the UID that a pod's cgroup is named after, and the pod's identity. A pod on the host's
/// network gives `None`.
pub fn identity(pod: &Pod) -> Option<(String, PodIdentity)> {
    let spec = pod.spec.as_ref()?;
    let uid = pod.uid()?;
    if is_on_host_network(pod) {
        return None;
    }
    let reported =
        pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten()).map(|it| &it.ip);
    let identity = PodIdentity {
        uid,
        namespace: pod.namespace()?.into(),
        name: pod.name_any().into(),
        workload: workload(pod).into(),
        labels: pod.labels().clone(),
        addresses: addresses(reported),
        cluster_first: !matches!(spec.dns_policy.as_deref(), Some("Default" | "None")),
        chosen: addresses(
            spec.dns_config.iter().flat_map(|config| config.nameservers.iter().flatten()),
        ),
    };
    Some((cgroup_uid(pod)?, identity))
}

/// Returns the UID that a pod's cgroup is named after. The API has only a mirror of a static pod, with
/// a UID of its own, and gives the static pod's in an annotation.
pub fn cgroup_uid(pod: &Pod) -> Option<String> {
    pod.annotations().get("kubernetes.io/config.mirror").cloned().or(pod.uid())
}

/// Returns the name of the workload that made the pod. It is worked out from the pod alone, without
/// fetching the pod's owners.
pub fn workload(pod: &Pod) -> String {
    let name = pod.name_any();
    let Some(owner) = pod.owner_references().iter().find(|owner| owner.controller == Some(true))
    else {
        return name;
    };
    let stem = match (owner.kind.as_str(), owner.name.rsplit_once('-')) {
        ("ReplicaSet", Some((stem, hash)))
            if pod.labels().get("pod-template-hash").is_some_and(|it| it == hash) =>
        {
            stem
        }
        // The name of a CronJob's job ends in the minute at which it was due.
        ("Job", Some((stem, minute)))
            if minute.len() >= 8 && minute.bytes().all(|byte| byte.is_ascii_digit()) =>
        {
            stem
        }
        ("Node", _) => name.strip_suffix(&format!("-{}", owner.name)).unwrap_or(&name),
        _ => &owner.name,
    };
    stem.to_owned()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_workload_is_what_a_person_would_call_it() {
        for (kind, owner, expected) in [
            ("ReplicaSet", "api-7d9", "api"),
            ("ReplicaSet", "bare-set", "bare-set"),
            ("Job", "backup-29871234", "backup"),
            ("Job", "migrate-2", "migrate-2"),
            ("Node", "node-a", "etcd"),
            ("StatefulSet", "db", "db"),
        ] {
            let owners = json!([{"apiVersion": "v1", "kind": kind, "name": owner, "uid": "1", "controller": true}]);
            let metadata = json!({"name": "etcd-node-a", "labels": {"pod-template-hash": "7d9"}, "ownerReferences": owners});
            assert_eq!(workload(&from_value(json!({"metadata": metadata})).unwrap()), expected);
        }
    }
}
