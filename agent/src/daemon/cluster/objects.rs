//! Takes the few facts that whydns needs out of Kubernetes objects.

use std::net::IpAddr;

use k8s_openapi::api::{
    core::v1::{Pod, Service},
    discovery::v1::EndpointSlice,
};
use kube::ResourceExt;
use whydns_core::facts::{Backend, PodIdentity, ServiceView};

/// Parses IP addresses, and skips any text that is not one, such as a headless Service's `None`.
fn addresses<'a>(texts: impl IntoIterator<Item = &'a String>) -> Vec<IpAddr> {
    texts.into_iter().filter_map(|text| text.parse().ok()).collect()
}

/// Returns the UID that a pod's cgroup is named after, and the pod's identity. A pod on the host's
/// network gives `None`.
pub fn identity(pod: &Pod) -> Option<(String, PodIdentity)> {
    let spec = pod.spec.as_ref()?;
    let uid = pod.uid()?;
    if spec.host_network == Some(true) {
        return None;
    }
    let reported =
        pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten()).map(|it| &it.ip);
    let identity = PodIdentity {
        uid: uid.clone(),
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
    // The API has only a mirror of a static pod, with a UID of its own. The static pod's UID is in
    // this annotation.
    let cgroup_uid = pod.annotations().get("kubernetes.io/config.mirror").cloned().unwrap_or(uid);
    Some((cgroup_uid, identity))
}

/// Returns the name of the workload that made the pod. It is worked out from the pod alone, without
/// fetching the pod's owners.
fn workload(pod: &Pod) -> String {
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

/// Chooses the DNS Service among `services`, and gathers its endpoints from `slices`.
pub fn dns_service<'a>(
    services: impl Iterator<Item = &'a Service>,
    slices: impl Iterator<Item = &'a EndpointSlice>,
) -> Option<ServiceView> {
    let ips = |service: &Service| {
        addresses(service.spec.iter().flat_map(|spec| spec.cluster_ips.iter().flatten()))
    };
    let dns_ports = |service: &'a Service| {
        service
            .spec
            .iter()
            .flat_map(|spec| spec.ports.iter().flatten())
            .filter(|port| port.port == 53)
    };
    // The node-local cache adds the Service `kube-dns-upstream` with the same label, so the one
    // that is called `kube-dns` is preferred.
    let candidates =
        services.filter(|service| !ips(service).is_empty() && dns_ports(service).next().is_some());
    let service =
        candidates.min_by_key(|service| (service.name_any() != "kube-dns", service.name_any()))?;

    let mut view = ServiceView {
        namespace: service.namespace()?,
        name: service.name_any(),
        addresses: ips(service),
        ..ServiceView::default()
    };
    for slice in
        slices.filter(|slice| slice.labels().get("kubernetes.io/service-name") == Some(&view.name))
    {
        for target in slice.ports.iter().flatten() {
            let target_name = target.name.as_deref().unwrap_or_default();
            if dns_ports(service)
                .any(|port| port.name.as_deref().unwrap_or_default() == target_name)
            {
                view.ports.extend(target.port.and_then(|port| u16::try_from(port).ok()));
            }
        }
        for endpoint in &slice.endpoints {
            let backend = Backend {
                pod: endpoint
                    .target_ref
                    .as_ref()
                    .and_then(|target| target.name.as_deref())
                    .map(Into::into),
                node: endpoint.node_name.as_deref().map(Into::into),
                // kube-proxy falls back on terminating endpoints that still serve.
                serving: endpoint
                    .conditions
                    .as_ref()
                    .is_none_or(|it| it.ready != Some(false) || it.serving == Some(true)),
            };
            for ip in addresses(&endpoint.addresses) {
                // An endpoint that moves between slices is in both for a moment.
                let known = view.backends.entry(ip).or_insert_with(|| backend.clone());
                known.serving |= backend.serving;
            }
        }
    }
    Some(view)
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

    #[test]
    fn the_service_is_kube_dns_with_only_its_dns_target_ports() {
        let ports = json!([{"name": "dns", "port": 53}, {"name": "metrics", "port": 9153}]);
        let service = |name, ip| {
            from_value(json!({"metadata": {"name": name, "namespace": "kube-system"}, "spec": {"clusterIPs": [ip], "ports": ports}})).unwrap()
        };
        let slice: EndpointSlice = from_value(json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "kube-dns"}}, "addressType": "IPv4",
            "ports": [{"name": "dns", "port": 5353}, {"name": "metrics", "port": 9153}],
            "endpoints": [{"addresses": ["10.0.0.5"], "conditions": {"ready": false}}, {"addresses": ["10.0.0.6"]}],
        }))
        .unwrap();
        let services: [Service; 2] =
            [service("coredns-upstream", "10.96.1.1"), service("kube-dns", "10.96.0.10")];
        let view = dns_service(services.iter(), [&slice].into_iter()).unwrap();
        assert_eq!((view.name.as_str(), &view.ports[..]), ("kube-dns", &[5353][..]));
        assert_eq!(
            view.backends.values().map(|backend| backend.serving).collect::<Vec<_>>(),
            [false, true]
        );
    }
}
