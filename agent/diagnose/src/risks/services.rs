//! Whether the names that Services and StatefulSets promise have a record.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use serde_json::json;
use whydns_core::phrases::quoted;

use super::{
    Audit,
    objects::{Named, Service, apply},
};
use crate::{
    causes::network_policy::Selector,
    model::{Level, Reading, Risk, kubernetes::ApiObject},
};

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct StatefulSet {
    metadata: Named,
    spec: StatefulSetSpec,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct StatefulSetSpec {
    service_name: String,
    selector: Selector,
}

impl ApiObject for StatefulSet {
    const RESOURCE: &str = "apps/v1/statefulsets";
}

pub fn aliases(audit: &mut Audit<'_>) -> Reading<()> {
    let services = audit.all::<Service>()?;
    let reviews = audit.reviews().unwrap_or_default();
    let domain = reviews.first().and_then(|it| it.domain.as_deref()).unwrap_or("cluster.local");
    let known = BTreeMap::from_iter(
        services.iter().map(|it| ((&*it.metadata.name, &*it.metadata.namespace), &it.spec)),
    );
    for Service { metadata: Named { name, namespace, source }, spec } in &services {
        let Some(alias) = spec.external_name.as_deref().map(|it| it.trim_end_matches('.')) else {
            continue;
        };
        let in_cluster = alias
            .strip_suffix(&format!(".svc.{domain}"))
            .map(|front| Vec::from_iter(front.split('.')));
        let short = alias.trim_end_matches(".svc");
        let (service, home) = short.split_once('.').unwrap_or((short, namespace));
        let (flaw, fix) = if alias.parse::<IpAddr>().is_ok() {
            (
                "is an address, and an alias can only lead to a name",
                "Make it a headless Service with an EndpointSlice for that address".into(),
            )
        } else if let Some([.., service, home]) = in_cluster.as_deref() {
            if audit.search.is_of_files || known.contains_key(&(service, home)) {
                continue;
            }
            (
                "is no Service of this cluster",
                format!(
                    "Correct it, or remove it with `kubectl -n {} delete service {}`",
                    quoted(namespace),
                    quoted(name)
                ),
            )
        } else if known.get(&(service, home)).is_some_and(|it| it.external_name.is_none())
            || short != alias
        {
            let patch = json!({"spec": {"externalName": format!("{service}.{home}.svc.{domain}")}})
                .to_string();
            (
                "is not a full name, and no search list applies to it",
                format!(
                    "`kubectl -n {} patch service {} -p {}`",
                    quoted(namespace),
                    quoted(name),
                    quoted(&patch)
                ),
            )
        } else {
            continue;
        };
        let message = format!(
            "The Service {namespace}/{name} does not resolve: its externalName {alias} {flaw}"
        );
        audit
            .risks
            .push(Risk::new("dead_external_name", Level::Medium, message, fix).at(source.as_ref()));
    }
    Ok(())
}

pub fn stateful_sets(audit: &mut Audit<'_>) -> Reading<()> {
    let (sets, services) = (audit.all::<StatefulSet>(), audit.all::<Service>());
    let (sets, services) = (sets?, services?);
    let specs = BTreeMap::from_iter(
        services.iter().map(|it| ((&it.metadata.namespace, &it.metadata.name), &it.spec)),
    );
    for StatefulSet { metadata: Named { name, namespace, source }, spec } in
        sets.iter().filter(|it| !it.spec.service_name.is_empty())
    {
        let service = &spec.service_name;
        let (flaw, fix) = match specs.get(&(namespace, service)) {
            Some(it) if it.cluster_ip.as_deref() != Some("None") => (
                "is not headless, so its name gives one address and not those of the pods",
                "Create the Service again with `clusterIP: None`".into(),
            ),
            None if !audit.search.is_of_files => (
                "does not exist, so its pods have no names",
                apply(json!({
                    "apiVersion": "v1", "kind": "Service", "metadata": {"name": service, "namespace": namespace},
                    "spec": {"clusterIP": "None", "selector": spec.selector.match_labels},
                })),
            ),
            _ => continue,
        };
        let message = format!(
            "The StatefulSet {namespace}/{name} has the serviceName {service}, which {flaw}"
        );
        audit
            .risks
            .push(Risk::new("stateful_set_service", Level::Low, message, fix).at(source.as_ref()));
    }
    Ok(())
}
