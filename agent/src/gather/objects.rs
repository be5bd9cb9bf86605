//! Reads objects and logs from the API server, and keeps only what the diagnosis needs of them.

use anyhow::{Context, Result};
use k8s_openapi::api::{
    core::v1::{ConfigMap, Pod, Service},
    discovery::v1::EndpointSlice,
};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, LogParams},
    core::PartialObjectMeta,
};
use serde_json::Value;
use whydns_core::facts::ServiceView;
use whydns_diagnose::model::{
    DnsServiceState, KubeletDns, LogKey, LogLine, ObjectName, ServiceDirectory,
    corefile::{self, Corefile, Review},
    kubernetes::{ObjectFilter, ObjectQuery, Scope, Trim},
};

use super::remote::{ApiServer, ask, for_each_raw, list_all, list_with};

/// The ConfigMap whose files the Corefiles of AKS and k3s import.
pub const CUSTOM_MAP: &str = "coredns-custom";

/// How many of a log's last seconds are read.
const LOG_SECONDS: i64 = 15 * 60;
/// The most lines that are read of a log.
const LOG_LINES: i64 = 200;
/// The most bytes that are read of a log.
const LOG_BYTES: i64 = 256 << 10;

/// The objects that `query` selects, each reduced by `trim`.
pub async fn read(
    cluster: &ApiServer,
    query: &ObjectQuery,
    Trim(trim): Trim,
) -> Result<Vec<Value>> {
    let (api_version, plural) = query.resource.rsplit_once('/').unwrap_or_default();
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    let resource = ApiResource {
        group: group.into(),
        version: version.into(),
        api_version: api_version.into(),
        kind: String::new(),
        plural: plural.into(),
    };
    let namespace = match &query.scope {
        Scope::Cluster => None,
        Scope::Namespace(namespace) => Some(namespace),
        Scope::ClusterDns => Some(&cluster.dns_home().await.namespace),
    };
    let client = cluster.client.clone();
    let (api, what) = match namespace {
        Some(namespace) => (
            Api::<DynamicObject>::namespaced_with(client, namespace, &resource),
            format!("{plural} in {namespace}"),
        ),
        None => (Api::all_with(client, &resource), plural.into()),
    };
    let reduce = |object| serde_json::to_string(&object).and_then(|whole| trim(&whole));
    let all = ListParams::default();
    let selection = match &query.filter {
        ObjectFilter::Get(name) => {
            let object = ask(&format!("get {what}"), api.get_opt(name)).await?;
            return Ok(Vec::from_iter(object.map(reduce).transpose()?));
        }
        ObjectFilter::All => all,
        ObjectFilter::Named(name) => all.fields(&format!("metadata.name={name}")),
        ObjectFilter::Node(node) => all.fields(&format!("spec.nodeName={node}")),
        ObjectFilter::Service(name) => all.labels(&format!("kubernetes.io/service-name={name}")),
        ObjectFilter::DnsPods => cluster.dns_home().await.pods(),
    };
    let mut objects = Ok(Vec::new());
    let take = |json: &str| match (trim(json), &mut objects) {
        (Ok(object), Ok(all)) => add_or_count(all, object),
        (Err(error), _) => objects = Err(error),
        (_, Err(_)) => {}
    };
    for_each_raw(&format!("list {what}"), &api, selection, take).await?;
    objects.with_context(|| format!("the {what} are not understood"))
}

/// Adds `object`, unless it is a replica of the last one. Only objects with a `spec` and a `status` can be that.
fn add_or_count(all: &mut Vec<Value>, object: Value) {
    let has_a_status = object.get("status").is_some();
    match all.last_mut().filter(|last| {
        has_a_status && ["metadata", "spec"].iter().all(|part| last[part] == object[part])
    }) {
        Some(last) => last["count"] = (last["count"].as_u64().unwrap_or(1) + 1).into(),
        None => all.push(object),
    }
}

/// Reviews the Corefile in a ConfigMap, if that has one, with what AKS and k3s import into it.
pub async fn review(
    cluster: &ApiServer,
    ObjectName { namespace, name }: &ObjectName,
) -> Result<Option<Review>> {
    let maps = Api::<ConfigMap>::namespaced(cluster.client.clone(), namespace);
    let get = async |name| {
        Ok::<_, anyhow::Error>(
            ask(&format!("get configmaps in {namespace}"), maps.get_opt(name))
                .await?
                .unwrap_or_default(),
        )
    };
    let (own, custom) = tokio::try_join!(get(name), get(CUSTOM_MAP))?;
    let writes = own
        .managed_fields()
        .iter()
        .filter(|it| it.fields_v1.as_ref().is_some_and(|fields| fields.0.get("f:data").is_some()));
    let changed_at = writes.filter_map(|it| Some(it.time.as_ref()?.0)).max();
    let text = own.data.as_ref().and_then(|data| data.get("Corefile"));
    Ok(text.map(|text| Review {
        changed_at,
        ..corefile::review(text, &custom.data.unwrap_or_default())
    }))
}

pub async fn kubelet(cluster: &ApiServer, node: &str) -> Result<KubeletDns> {
    let request =
        hyper::Request::get(format!("/api/v1/nodes/{node}/proxy/configz")).body(Vec::new())?;
    let mut answer: Value =
        ask("get nodes/proxy, for the kubelets' settings", cluster.client.request(request)).await?;
    serde_json::from_value(answer["kubeletconfig"].take())
        .context("a kubelet's settings are not understood")
}

pub async fn dns_service(cluster: &ApiServer) -> Result<DnsServiceState> {
    let home = cluster.dns_home().await;
    let namespace = &home.namespace;
    // A slice that was made by hand need not have its Service's labels.
    let of_slices = ListParams::default().labels("kubernetes.io/service-name");
    let services = Api::<Service>::namespaced(cluster.client.clone(), namespace);
    let slices = Api::<EndpointSlice>::namespaced(cluster.client.clone(), namespace);
    let listing_services = format!("list services in {namespace}");
    let listing_slices = format!("list endpointslices in {namespace}");
    let (services, slices) = tokio::try_join!(
        list_all(&listing_services, &services, home.services()),
        list_all(&listing_slices, &slices, of_slices)
    )?;
    let view = crate::kubernetes::dns_service::view(services.iter(), slices.iter());
    let ServiceView { namespace, name, backends, addresses, .. } = view.with_context(|| {
        format!("no DNS Service was found in {namespace}; the chart's dnsService names another")
    })?;
    let ready_endpoints = backends.values().filter(|backend| backend.serving).count();
    Ok(DnsServiceState { namespace, name, ready_endpoints, addresses })
}

/// The Corefile in a ConfigMap, if that has one.
pub async fn corefile(
    cluster: &ApiServer,
    ObjectName { namespace, name }: &ObjectName,
) -> Result<Option<Corefile>> {
    let maps = Api::<ConfigMap>::namespaced(cluster.client.clone(), namespace);
    let map = ask(&format!("get the ConfigMap {namespace}/{name}"), maps.get(name)).await?;
    Ok(map.data.unwrap_or_default().get("Corefile").map(|text| Corefile::parse(text)))
}

/// Reads the end of a container's log. For one that waits to be started again, the kubelet gives that of
/// its last run.
pub async fn log(
    cluster: &ApiServer,
    LogKey { namespace, pod, container }: &LogKey,
) -> Result<Vec<LogLine>> {
    let selection = LogParams {
        container: Some(container.clone()),
        since_seconds: Some(LOG_SECONDS),
        tail_lines: Some(LOG_LINES),
        limit_bytes: Some(LOG_BYTES),
        ..LogParams::default()
    };
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), namespace);
    let text =
        ask(&format!("read the logs of pods in {namespace}"), pods.logs(pod, &selection)).await?;
    Ok(LogLine::pick(&text))
}

/// The Services of every namespace, or `only` of one.
pub async fn service_directory(
    cluster: &ApiServer,
    only: Option<&str>,
) -> Result<ServiceDirectory> {
    let client = cluster.client.clone();
    let api: Api<PartialObjectMeta<Service>> = match only {
        Some(namespace) => Api::namespaced(client, namespace),
        None => Api::all(client),
    };
    let act = format!("list services in {}", only.unwrap_or("all namespaces"));
    let entry = |it: PartialObjectMeta<Service>| Some((it.namespace()?, it.name_any()));
    let all = list_with(&act, &api, ListParams::default(), entry).await?;
    Ok(ServiceDirectory::from_iter(all))
}
