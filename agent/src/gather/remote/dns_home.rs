//! Finds where cluster DNS lives, which every command needs to know.

use k8s_openapi::api::core::v1::Service;
use kube::{Api, api::ListParams};

use super::{ApiServer, list_all};
use crate::kubernetes::{DNS_LABEL, DNS_NAMESPACE};

/// The namespace and the name of OpenShift's DNS Service.
const OPENSHIFT: (&str, &str) = ("openshift-dns", "dns-default");

/// The place of the DNS Service and of its pods.
pub struct DnsHome {
    pub namespace: String,
    /// The Service's name, unless it is found by the usual label.
    pub name: Option<String>,
    pod_labels: String,
}

impl DnsHome {
    fn usual() -> Self {
        Self { namespace: DNS_NAMESPACE.into(), name: None, pod_labels: DNS_LABEL.into() }
    }

    fn named((namespace, name): (&str, &str)) -> Self {
        Self { namespace: namespace.into(), name: Some(name.into()), ..Self::usual() }
    }

    pub fn services(&self) -> ListParams {
        match &self.name {
            Some(name) => ListParams::default().fields(&format!("metadata.name={name}")),
            None => ListParams::default().labels(DNS_LABEL),
        }
    }

    pub fn slices(&self) -> ListParams {
        match &self.name {
            Some(name) => {
                ListParams::default().labels(&format!("kubernetes.io/service-name={name}"))
            }
            None => ListParams::default().labels(DNS_LABEL),
        }
    }

    pub fn pods(&self) -> ListParams {
        ListParams::default().labels(&self.pod_labels)
    }

    /// The Services that are there. It gives `None` if they cannot be listed.
    async fn list(&self, cluster: &ApiServer) -> Option<Vec<Service>> {
        let api = Api::<Service>::namespaced(cluster.client.clone(), &self.namespace);
        list_all("list services", &api, self.services()).await.ok()
    }

    /// The same place with its pods found as its Service finds them, if it has that Service.
    async fn confirmed(&self, cluster: &ApiServer) -> Option<Self> {
        let selector = self.list(cluster).await?.pop()?.spec?.selector?;
        let pairs: Vec<_> = selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
        Some(Self {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            pod_labels: pairs.join(","),
        })
    }
}

impl ApiServer {
    /// The place that the agents were told of, or else the first usual one that has a Service. Whoever
    /// then reads from there explains a missing permission.
    pub async fn dns_home(&self) -> &DnsHome {
        let find = async || {
            if let Some((namespace, name)) = self.named_dns_service.get() {
                let named = DnsHome::named((namespace, name));
                return named.confirmed(self).await.unwrap_or(named);
            }
            let usual = DnsHome::usual();
            if usual.list(self).await.is_none_or(|services| !services.is_empty()) {
                return usual;
            }
            DnsHome::named(OPENSHIFT).confirmed(self).await.unwrap_or(usual)
        };
        self.dns_home.get_or_init(find).await
    }
}
