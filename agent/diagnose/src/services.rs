//! What the API server says about a Service, and so which addresses its name must have.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use whydns_core::{
    phrases::{count, quoted},
    wire::packet::Endpoint,
};

use super::reader::Reader;
use crate::model::{
    ServiceName,
    kubernetes::{ApiObject, ObjectFilter, Scope},
};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Times,
    pub spec: ServiceSpec,
}

impl Service {
    pub fn is_headless(&self) -> bool {
        self.spec.cluster_ip.as_deref() == Some("None")
    }
}

impl ApiObject for Service {
    const RESOURCE: &str = "v1/services";
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<String>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    pub external_name: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct EndpointSlice {
    metadata: Times,
    /// The API server sends `null` for a slice that has none.
    pub endpoints: Option<Vec<SliceEndpoint>>,
    ports: Option<Vec<SlicePort>>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct SlicePort {
    port: Option<u16>,
}

impl ApiObject for EndpointSlice {
    const RESOURCE: &str = "discovery.k8s.io/v1/endpointslices";
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct SliceEndpoint {
    addresses: Vec<String>,
    hostname: Option<String>,
    conditions: Conditions,
}

impl SliceEndpoint {
    /// An endpoint that states no readiness counts as ready.
    pub fn is_ready(&self) -> bool {
        self.conditions.ready != Some(false)
    }

    /// CoreDNS names an endpoint of any Service by its hostname, or else by its address with dashes.
    pub fn is_meant_by(&self, meant: &ServiceName) -> bool {
        let by_address =
            |host: &str| self.addresses.iter().any(|ip| ip.replace(['.', ':'], "-") == host);
        meant.host.as_deref().is_none_or(|host| {
            self.hostname.as_deref().map_or_else(|| by_address(host), |own| own == host)
        })
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Conditions {
    ready: Option<bool>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Times {
    pub creation_timestamp: Option<Timestamp>,
    annotations: Annotations,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Annotations {
    /// When a pod or a Service last changed a slice.
    #[serde(rename = "endpoints.kubernetes.io/last-change-trigger-time")]
    changed_at: Option<Timestamp>,
}

/// The Service that was meant, if it exists, with the endpoints that the name stands for.
pub fn service_of(
    meant: &ServiceName,
    reader: &Reader<'_>,
) -> Option<(Service, Vec<SliceEndpoint>)> {
    if !meant.exists() {
        return None;
    }
    let scope = || Scope::Namespace(meant.namespace.clone());
    let service = reader.list::<Service>(scope(), ObjectFilter::Named(meant.service.clone()));
    let slices =
        reader.list::<EndpointSlice>(scope(), ObjectFilter::Service(meant.service.clone()));
    let endpoints = slices.ok()?.into_iter().flat_map(|slice| slice.endpoints).flatten();
    Some((service.ok()?.pop()?, endpoints.filter(|it| it.is_meant_by(meant)).collect()))
}

/// The address of the `kubernetes` Service, and one of the API servers behind it.
pub fn api_server(reader: &Reader<'_>) -> Option<(Endpoint, Endpoint)> {
    let scope = || Scope::Namespace("default".into());
    let service = reader.list::<Service>(scope(), ObjectFilter::Named("kubernetes".into()));
    let slice = reader
        .list::<EndpointSlice>(scope(), ObjectFilter::Service("kubernetes".into()))
        .ok()?
        .pop()?;
    let server = Endpoint {
        ip: slice.endpoints?.first()?.addresses.first()?.parse().ok()?,
        port: slice.ports?.first()?.port?,
    };
    Some((Endpoint { ip: service.ok()?.pop()?.spec.cluster_ip?.parse().ok()?, port: 443 }, server))
}

/// The addresses that the name must have, if it is that of an ordinary Service.
pub fn cluster_ips(meant: &ServiceName, reader: &Reader<'_>) -> Option<Vec<IpAddr>> {
    let addresses: Vec<_> = service_of(meant, reader)?
        .0
        .spec
        .cluster_ips
        .iter()
        .filter_map(|it| it.parse().ok())
        .collect();
    (meant.host.is_none() && !addresses.is_empty()).then_some(addresses)
}

/// The addresses that the name must have, and since when it has had them. That cannot be told of an alias.
pub fn addresses(
    meant: &ServiceName,
    reader: &Reader<'_>,
) -> Option<(Vec<IpAddr>, Option<Timestamp>)> {
    let (service, endpoints) =
        service_of(meant, reader).filter(|(it, _)| it.spec.external_name.is_none())?;
    let created = service.metadata.creation_timestamp;
    if let Some(addresses) = cluster_ips(meant, reader) {
        return Some((addresses, created));
    }
    let slices = reader.list(
        Scope::Namespace(meant.namespace.clone()),
        ObjectFilter::Service(meant.service.clone()),
    );
    let ready = endpoints.iter().filter(|it| it.is_ready());
    let addresses = ready.flat_map(|it| &it.addresses).filter_map(|it| it.parse().ok());
    Some((addresses.collect(), last_change(&slices.ok()?).max(created)))
}

pub fn last_change(slices: &[EndpointSlice]) -> Option<Timestamp> {
    slices
        .iter()
        .filter_map(|it| it.metadata.annotations.changed_at.or(it.metadata.creation_timestamp))
        .max()
}

/// Whether the API server has an address for the name. That cannot be told of an alias.
pub fn has_a_record(meant: &ServiceName, reader: &Reader<'_>) -> Option<bool> {
    if !meant.exists() {
        return Some(false);
    }
    let (service, endpoints) = service_of(meant, reader)?;
    let has_one = (!service.is_headless() && meant.host.is_none())
        || endpoints.iter().any(SliceEndpoint::is_ready);
    service.spec.external_name.is_none().then_some(has_one)
}

/// Why nothing answers at the Service's address, if it has no ready endpoint.
pub fn lack_of_endpoints(meant: &ServiceName, reader: &Reader<'_>) -> Option<String> {
    cluster_ips(meant, reader)?;
    let (_, endpoints) = service_of(meant, reader)?;
    let ServiceName { namespace, service, .. } = meant;
    let lack = if endpoints.is_empty() {
        "selects no running pod".into()
    } else {
        format!("has {}, but none that is ready", count(endpoints.len(), "pod"))
    };
    let is_dead = !endpoints.iter().any(SliceEndpoint::is_ready);
    is_dead.then(|| format!("The Service {namespace}/{service} {lack}, so connections to it fail: see `kubectl -n {} describe service {}`", quoted(namespace), quoted(service)))
}
