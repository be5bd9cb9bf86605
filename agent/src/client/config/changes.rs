//! Reads when the things that can break DNS last changed. Kubernetes keeps no log of that, so this
//! finds only objects that still exist, and only their latest change.

use std::{fmt::Debug, ops::Range};

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{ControllerRevision, ReplicaSet},
    core::v1::{ConfigMap, Node, Pod},
    discovery::v1::EndpointSlice,
    networking::v1::NetworkPolicy,
};
use kube::{
    Api, Resource,
    api::{ListParams, ObjectMeta},
    core::PartialObjectMeta,
};
use serde::de::DeserializeOwned;

use crate::{
    client::remote::{ApiServer, list_with},
    protocol::review::ClusterChange,
};

/// The changes within `span` in order, and what could not be read.
pub async fn during(
    cluster: &ApiServer,
    span: Range<Timestamp>,
) -> (Vec<ClusterChange>, Vec<String>) {
    let client = || cluster.client.clone();
    let all = ListParams::default;
    let home = cluster.dns_home().await;
    // If the DNS pods cannot be listed, that is reported below, and the usual name is tried.
    let dns_pods = super::list(cluster, &home.namespace, home.pods()).await.unwrap_or_default();
    let map = super::resolver::corefile_map(&dns_pods).unwrap_or("coredns");
    let corefile = all().fields(&format!("metadata.name={map}"));
    let results = tokio::join!(
        read::<ReplicaSet>(Api::all(client()), all(), rollout),
        read::<ControllerRevision>(Api::all(client()), all(), rollout),
        read::<Node>(Api::all(client()), all(), |it| created(it, "The node {} joined")),
        read::<NetworkPolicy>(Api::all(client()), all(), |it| written(
            it,
            "The NetworkPolicy {} was written"
        )),
        read::<Pod>(Api::namespaced(client(), &home.namespace), home.pods(), |it| created(
            it,
            "The DNS pod {} was created"
        )),
        read::<EndpointSlice>(Api::namespaced(client(), &home.namespace), home.slices(), |it| {
            written(it, "The DNS endpoints {} changed")
        }),
        read::<ConfigMap>(Api::namespaced(client(), &home.namespace), corefile, |it| written(
            it,
            "The Corefile {} was written"
        )),
    );
    let mut changes = Vec::new();
    let mut unchecked = Vec::new();
    for result in <[_; 7]>::from(results) {
        match result {
            Ok(found) => changes.extend(found.into_iter().filter(|it| span.contains(&it.time))),
            Err(error) => unchecked.push(super::unchecked("changes", &error).message),
        }
    }
    changes.sort();
    (changes, unchecked)
}

async fn read<K>(
    api: Api<PartialObjectMeta<K>>,
    selection: ListParams,
    describe: fn(&ObjectMeta) -> Option<ClusterChange>,
) -> Result<Vec<ClusterChange>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let act = format!("list {}", K::plural(&()));
    list_with(&act, &api, selection, |object| describe(&object.metadata)).await
}

fn full_name(object: &ObjectMeta, name: &str) -> String {
    object.namespace.as_ref().map_or(name.into(), |namespace| format!("{namespace}/{name}"))
}

/// A workload makes a ReplicaSet or a ControllerRevision when it begins to roll a new version out.
fn rollout(object: &ObjectMeta) -> Option<ClusterChange> {
    let owner = object.owner_references.as_ref()?.first()?;
    let what = format!("The {} {} began a rollout", owner.kind, full_name(object, &owner.name));
    Some(ClusterChange { time: object.creation_timestamp.as_ref()?.0, what })
}

/// In both of these, the object's name takes the place of `{}` in `words`.
fn created(object: &ObjectMeta, words: &str) -> Option<ClusterChange> {
    let what = words.replace("{}", &full_name(object, object.name.as_ref()?));
    Some(ClusterChange { time: object.creation_timestamp.as_ref()?.0, what })
}

fn written(object: &ObjectMeta, words: &str) -> Option<ClusterChange> {
    let first = created(object, words)?;
    let writes = object.managed_fields.iter().flatten().filter_map(|it| Some(it.time.as_ref()?.0));
    Some(ClusterChange { time: writes.fold(first.time, Timestamp::max), ..first })
}
