//! Checks the DNS Service's endpoints. With none, DNS is down whether or not anyone is asking.

use anyhow::{Context, Result};
use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use kube::{Api, api::ListParams};
use whydns_core::facts::ServiceView;

use crate::{
    client::remote::{ApiServer, list_all},
    protocol::{answers::ServiceCheck, dns_service},
};

/// A missing permission costs only this check.
pub async fn check(cluster: &ApiServer) -> ServiceCheck {
    match read(cluster).await {
        Ok(ServiceView { namespace, name, backends, .. }) => {
            let ready_endpoints = backends.values().filter(|backend| backend.serving).count();
            ServiceCheck::Checked { namespace, name, ready_endpoints }
        }
        Err(error) => ServiceCheck::Unchecked { unchecked: format!("{error:#}") },
    }
}

async fn read(cluster: &ApiServer) -> Result<ServiceView> {
    let home = cluster.dns_home().await;
    let namespace = &home.namespace;
    let of_services = home.services();
    // A slice that was made by hand need not have its Service's labels.
    let of_slices = ListParams::default().labels("kubernetes.io/service-name");
    let services = Api::<Service>::namespaced(cluster.client.clone(), namespace);
    let slices = Api::<EndpointSlice>::namespaced(cluster.client.clone(), namespace);
    let listing_services = format!("list services in {namespace}");
    let listing_slices = format!("list endpointslices in {namespace}");
    let (services, slices) = tokio::try_join!(
        list_all(&listing_services, &services, of_services),
        list_all(&listing_slices, &slices, of_slices)
    )?;
    dns_service::view(services.iter(), slices.iter()).with_context(|| {
        format!("no DNS Service was found in {namespace}; the chart's dnsService names another")
    })
}
