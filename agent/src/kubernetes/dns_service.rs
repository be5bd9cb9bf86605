//! Reads the DNS Service out of Kubernetes objects. An agent watches it, and a command checks it.

use std::net::IpAddr;

use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::ResourceExt;
use whydns_core::facts::{Backend, ServiceView};

/// Parses IP addresses, and skips any text that is not one, such as a headless Service's `None`.
pub fn addresses<'a>(texts: impl IntoIterator<Item = &'a String>) -> Vec<IpAddr> {
    texts.into_iter().filter_map(|text| text.parse().ok()).collect()
}

/// Chooses the DNS Service among `services`, and gathers its endpoints from `slices`.
pub fn view<'a>(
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
    let mut candidates: Vec<_> = services
        .filter(|service| !ips(service).is_empty() && dns_ports(service).next().is_some())
        .collect();
    candidates.sort_by_key(|service| (service.name_any() != "kube-dns", service.name_any()));
    let (&service, others) = candidates.split_first()?;
    let selector = |service: &'a Service| service.spec.as_ref()?.selector.as_ref();
    let aliases = others.iter().filter(|other| selector(other) == selector(service));

    let mut view = ServiceView {
        namespace: service.namespace()?,
        name: service.name_any(),
        addresses: ips(service),
        aliases: aliases.flat_map(|other| ips(other)).collect(),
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
                terminating: endpoint
                    .conditions
                    .as_ref()
                    .is_some_and(|it| it.terminating == Some(true)),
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
        let view = view(services.iter(), [&slice].into_iter()).unwrap();
        assert_eq!((view.name.as_str(), &view.ports[..]), ("kube-dns", &[5353][..]));
        assert_eq!(view.aliases, [IpAddr::from([10, 96, 1, 1])]);
        assert_eq!(
            view.backends.values().map(|backend| backend.serving).collect::<Vec<_>>(),
            [false, true]
        );
    }
}
