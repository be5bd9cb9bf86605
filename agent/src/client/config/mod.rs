//! Reads the cluster's own configuration at question time, with the operator's credentials.
//!
//! An agent sees that a name was denied or a query dropped. Services, NetworkPolicies and the
//! Corefile say why. Each is a clue of its own: one that cannot be read is listed as unchecked, and
//! costs nothing else.

pub mod changes;
mod corefile;
mod policies;
mod ranges;
pub mod resolver;
mod services;
mod settings;

use std::fmt::Debug;

use anyhow::Result;
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod};
use kube::{Api, Resource, api::ListParams};
use serde::de::DeserializeOwned;

use super::{
    fleet::explain::PodInquiry,
    remote::{ApiServer, Forbidden, list_all},
};
use crate::protocol::audit::{Grade, Item};

/// Adds to `inquiry` what the configuration of `pod` and of the cluster explains.
pub async fn examine(cluster: &ApiServer, pod: &Pod, inquiry: &mut PodInquiry) {
    let resolv_conf = inquiry.resolv_conf.as_ref();
    let (ranges, names, denials, resolver) = tokio::join!(
        ranges::explain_blocks(cluster, &mut inquiry.findings),
        services::explain_names(cluster, pod, inquiry.lookups.as_deref_mut().unwrap_or_default()),
        policies::read(cluster, pod, resolv_conf),
        resolver::clues(cluster, resolv_conf),
    );
    let mut items = settings::describe(pod, resolv_conf);
    items.extend(names.err().map(|error| unchecked("services", &error)));
    items.extend(ranges.err().map(|error| unchecked("pod_ranges", &error)));
    match denials {
        Ok(denials) => {
            items.extend(denials.is_empty().then(|| {
                Item::new("network_policy", Grade::Ok, "none keeps this pod from its nameserver")
            }));
            inquiry.add_policy_denials(denials);
        }
        Err(error) => items.push(unchecked("network_policy", &error)),
    }
    items.extend(resolver);
    inquiry.configuration = items;
}

/// The item for a clue that could not be read.
fn unchecked(name: &str, error: &anyhow::Error) -> Item {
    // That error's own advice is to get the chart's roles, which do not cover every clue.
    let why = match error.downcast_ref() {
        Some(Forbidden(act)) => format!("you have no permission to {act}"),
        None => format!("{error:#}"),
    };
    Item::new(name, Grade::Skipped, format!("not checked: {why}"))
}

/// Lists the objects of one kind in `namespace`.
async fn list<K>(cluster: &ApiServer, namespace: &str, selection: ListParams) -> Result<Vec<K>>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + Debug
        + DeserializeOwned,
{
    let act = format!("list {} in {namespace}", K::plural(&()));
    let api = Api::<K>::namespaced(cluster.client.clone(), namespace);
    list_all(&act, &api, selection).await
}

/// Makes a Kubernetes object of its JSON.
#[cfg(test)]
fn object<K: DeserializeOwned>(json: serde_json::Value) -> K {
    serde_json::from_value(json).unwrap()
}
