//! Watches this node, its pods and the DNS Service, and nothing else.

use std::{collections::BTreeMap, fmt::Debug, pin::pin, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::StreamExt;
use k8s_openapi::api::{
    core::v1::{Node, Pod, Service},
    discovery::v1::EndpointSlice,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    core::PartialObjectMeta,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch::{Receiver, Sender, channel},
    time::Instant,
};
use whydns_core::facts::{PodIdentity, ServiceView};

use super::objects;
use crate::{
    daemon::options::CaptureOptions,
    protocol::{
        dns_service,
        kubernetes::{self, DNS_LABEL, DNS_NAMESPACE},
    },
};

/// The seconds after which a watch is renewed. This also bounds how long a dead connection can go
/// unnoticed.
const WATCH_SECONDS: u32 = 60;
/// How long the first lists may take before the API server is reported as not answering.
const FIRST_ANSWER: Duration = Duration::from_secs(5);
/// The shortest and the longest pause before a failed watch is tried again.
const RETRY: std::ops::Range<Duration> = Duration::from_millis(500)..Duration::from_secs(8);

/// Everything that the API server has said.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// Why the view may be out of date, if there is a reason.
    pub trouble: Option<String>,
    /// The node's pods, by the UID that each one's cgroup is named after.
    pub pods: HashMap<String, Arc<PodIdentity>>,
    /// The DNS Service, if one was found.
    pub service: Option<ServiceView>,
    /// The node's group, taken from its labels.
    pub group: Option<String>,
}

/// What one watch has delivered.
struct Store<T> {
    /// The objects by namespace and name, or `None` until the first list has come.
    objects: Option<BTreeMap<String, T>>,
    /// Why the watch is failing, if it is.
    trouble: Option<String>,
}

impl<T> Store<T> {
    fn values(&self) -> impl Iterator<Item = &T> {
        self.objects.iter().flat_map(BTreeMap::values)
    }
}

/// Watches the API server, and calls `publish` with the view after each change. The first call
/// comes when the view is complete, or when a watch has failed or is overdue.
pub async fn follow<F: Future>(
    client: Client,
    node: &str,
    options: &CaptureOptions,
    mut publish: impl FnMut(View) -> F,
) {
    let config = || watcher::Config::default().any_semantic().timeout(WATCH_SECONDS);
    let (namespace, of_services, of_slices) = match options.dns_service() {
        Some((namespace, name)) => (
            namespace,
            config().fields(&format!("metadata.name={name}")),
            config().labels(&format!("kubernetes.io/service-name={name}")),
        ),
        // EndpointSlices have their Service's labels.
        None => (DNS_NAMESPACE, config().labels(DNS_LABEL), config().labels(DNS_LABEL)),
    };
    let reduce_pod =
        |pod: Pod| objects::identity(&pod).map(|(uid, identity)| (uid, Arc::new(identity)));
    let mut pods = spawn(
        Api::all(client.clone()),
        config().fields(&format!("spec.nodeName={node}")),
        "list and watch pods",
        reduce_pod,
    );
    let reduce_node =
        |node: PartialObjectMeta<Node>| Some(node.metadata.labels.unwrap_or_default());
    let mut nodes = spawn(
        Api::all(client.clone()),
        config().fields(&format!("metadata.name={node}")),
        "list and watch nodes",
        reduce_node,
    );
    let mut services = spawn(
        Api::<Service>::namespaced(client.clone(), namespace),
        of_services,
        "list and watch services",
        Some,
    );
    let mut slices = spawn(
        Api::<EndpointSlice>::namespaced(client, namespace),
        of_slices,
        "list and watch endpointslices",
        Some,
    );

    let mut deadline = pin!(tokio::time::sleep(FIRST_ANSWER));
    let mut overdue = false;
    loop {
        tokio::select! {
            _ = pods.changed() => {}
            _ = nodes.changed() => {}
            _ = services.changed() => {}
            _ = slices.changed() => {}
            () = &mut deadline, if !overdue => overdue = true,
        }
        let view = {
            let pods = pods.borrow();
            let nodes = nodes.borrow();
            let services = services.borrow();
            let slices = slices.borrow();
            // With a partial view, pods would be judged without their dnsPolicy, or a Service
            // without its endpoints.
            let whole = pods.objects.is_some()
                && nodes.objects.is_some()
                && services.objects.is_some()
                && slices.objects.is_some();
            let mut trouble = [&pods.trouble, &nodes.trouble, &services.trouble, &slices.trouble]
                .into_iter()
                .flatten()
                .next()
                .cloned();
            if !whole && trouble.is_none() {
                if !overdue {
                    continue;
                }
                trouble = Some("the API server has not answered".into());
            }
            if whole && nodes.values().next().is_none() {
                trouble.get_or_insert(format!(
                    "the cluster has no node called {node}: check --node-name"
                ));
            }
            View {
                trouble,
                pods: pods.values().cloned().collect(),
                service: dns_service::view(services.values(), slices.values()).filter(|_| whole),
                group: nodes
                    .values()
                    .find_map(|labels| kubernetes::group_of(labels, options.group_by())),
            }
        };
        publish(view).await;
    }
}

/// Starts a task that watches `api`, and that tries again after each failure. `reduce` picks what
/// is kept of each object, and `action` describes the watch in error messages.
fn spawn<K, T>(
    api: Api<K>,
    config: watcher::Config,
    action: &'static str,
    reduce: fn(K) -> Option<T>,
) -> Receiver<Store<T>>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    T: Send + Sync + 'static,
{
    let (store, receiver) = channel(Store { objects: None, trouble: None });
    tokio::spawn(async move {
        let mut pause = RETRY.start;
        while !store.is_closed() {
            // A watcher that resumes says nothing until something changes. So each retry makes a
            // new watcher, whose first list proves that contact is back.
            let started = Instant::now();
            let mut trouble = watch(api.clone(), config.clone(), action, reduce, &store).await;
            if started.elapsed() > RETRY.end && store.borrow().trouble.is_none() {
                pause = RETRY.start;
            } else if pause == RETRY.end {
                trouble.get_or_insert(format!("every attempt to {action} is cut short"));
            }
            if trouble.is_some() {
                store.send_modify(|store| store.trouble = trouble);
            }
            // The pause is jittered, so that a cluster's agents do not all come back at once.
            let jitter = f64::from(jiff::Timestamp::now().subsec_nanosecond() % 1000) / 2000.0;
            tokio::time::sleep(pause.mul_f64(0.75 + jitter)).await;
            pause = (pause * 2).min(RETRY.end);
        }
    });
    receiver
}

/// Keeps `store` current until the watch fails. Returns the reason, unless the failure is routine.
async fn watch<K, T>(
    api: Api<K>,
    config: watcher::Config,
    action: &str,
    reduce: fn(K) -> Option<T>,
    store: &Sender<Store<T>>,
) -> Option<String>
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let key =
        |object: &K| format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any());
    let mut events = pin!(watcher::watcher(api, config));
    let mut listed = BTreeMap::new();
    loop {
        let (name, value) = match events.next().await? {
            Ok(Event::Init) => continue,
            Ok(Event::InitApply(object)) => {
                let name = key(&object);
                listed.extend(reduce(object).map(|value| (name, value)));
                continue;
            }
            Ok(Event::InitDone) => {
                store.send_replace(Store {
                    objects: Some(std::mem::take(&mut listed)),
                    trouble: None,
                });
                continue;
            }
            Ok(Event::Apply(object)) => (key(&object), reduce(object)),
            Ok(Event::Delete(object)) => (key(&object), None),
            Err(
                watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error),
            ) => {
                return Some(kubernetes::explain(&error, action));
            }
            Err(watcher::Error::WatchError(status)) if status.code != 410 => {
                return Some(kubernetes::explain(&kube::Error::Api(status), action));
            }
            // An expired version or a cut connection is routine. If something worse is behind it,
            // the next list will fail and say so.
            Err(_) => return None,
        };
        store.send_modify(|store| {
            let objects = store.objects.get_or_insert_default();
            match value {
                Some(value) => objects.insert(name, value),
                None => objects.remove(&name),
            };
        });
    }
}
