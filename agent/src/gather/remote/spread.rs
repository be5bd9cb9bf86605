//! Traces several nodes at once, as one stream in time order, and follows pods to new nodes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    pin::pin,
    time::Duration,
};

use anyhow::Result;
use futures_util::{Stream, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};

use super::{ApiServer, list_with, trace::RemoteTrace};
use crate::{
    api::{
        TraceRequest,
        filter::Selection,
        stream::{Gap, GapReason, Record, Summary},
    },
    kubernetes::{is_on_host_network, view::pods::workload},
};

/// The most nodes that are traced at once.
pub const MAX_NODES: usize = 64;
/// How long a record waits for earlier ones from other nodes.
const HOLD: Duration = Duration::from_millis(400);
/// The most records that wait. Past that, the nodes' streams are not read, and their agents count
/// what they leave out.
const MAX_HELD: usize = 20_000;
/// How long a node is still traced after its last pod has gone, for the queries that have yet to end.
const LINGER: Duration = Duration::from_secs(15);
/// How often a node whose agent cannot be reached is tried again.
const RETRY: Duration = Duration::from_secs(2);

/// The pods that `selection` is about, as far as the API server can pick them out.
fn pods_of(cluster: &ApiServer, selection: &Selection) -> (Api<Pod>, watcher::Config) {
    let client = cluster.client.clone();
    let pods = selection
        .namespace
        .as_ref()
        .map_or(Api::all(client.clone()), |it| Api::namespaced(client, it));
    let config = watcher::Config {
        label_selector: selection.selector.clone(),
        field_selector: selection.pod.as_ref().map(|pod| format!("metadata.name={pod}")),
        ..watcher::Config::default()
    };
    (pods, config)
}

/// The node of a pod that is selected and can still send queries of its own.
fn node_of(pod: &Pod, selection: &Selection) -> Option<String> {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    let is_wanted = !matches!(phase, Some("Succeeded" | "Failed"))
        && !is_on_host_network(pod)
        && selection.workload.as_ref().is_none_or(|wanted| *wanted == workload(pod));
    if is_wanted { pod.spec.as_ref()?.node_name.clone() } else { None }
}

/// The nodes that have selected pods now.
pub async fn nodes_with(cluster: &ApiServer, selection: &Selection) -> Result<BTreeSet<String>> {
    let (pods, config) = pods_of(cluster, selection);
    let list = kube::api::ListParams {
        label_selector: config.label_selector,
        field_selector: config.field_selector,
        ..Default::default()
    };
    let act =
        format!("list pods in {}", selection.namespace.as_deref().unwrap_or("all namespaces"));
    let nodes = list_with(&act, &pods, list, |pod| node_of(&pod, selection)).await?;
    Ok(BTreeSet::from_iter(nodes))
}

/// The same nodes, again after each change.
fn follow_pods(
    cluster: &ApiServer,
    selection: &Selection,
) -> impl Stream<Item = BTreeSet<String>> + use<> {
    let (pods, config) = pods_of(cluster, selection);
    let selection = selection.clone();
    let mut placed = HashMap::new();
    let mut has_warned = false;
    watcher(pods, config).default_backoff().filter_map(move |event| {
        let mut is_complete = true;
        match event {
            Ok(watcher::Event::Init) => {
                placed.clear();
                is_complete = false;
            }
            Ok(watcher::Event::InitApply(pod)) => {
                placed.insert(pod.uid(), node_of(&pod, &selection));
                is_complete = false;
            }
            Ok(watcher::Event::Apply(pod)) => {
                _ = placed.insert(pod.uid(), node_of(&pod, &selection))
            }
            Ok(watcher::Event::Delete(pod)) => _ = placed.remove(&pod.uid()),
            Ok(watcher::Event::InitDone) => {}
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(
                        "pods that move to other nodes may be missed: cannot watch them: {error}"
                    );
                }
                is_complete = false;
            }
        }
        std::future::ready(is_complete.then(|| placed.values().flatten().cloned().collect()))
    })
}

/// A node that is being traced. Dropping this ends its trace.
struct Traced {
    _stop: oneshot::Sender<()>,
    /// Since when it has had no selected pod.
    emptied: Option<Instant>,
}

pub struct SpreadTrace<'a> {
    cluster: &'a ApiServer,
    request: TraceRequest,
    follows_pods: bool,
    nodes: BTreeMap<String, Traced>,
    /// Each node's trace, which ends with its last records.
    relays: FuturesUnordered<LocalBoxFuture<'a, Vec<Record>>>,
    sender: mpsc::Sender<Vec<Record>>,
    arrivals: mpsc::Receiver<Vec<Record>>,
    /// The records that wait, by their time and their number, each with when it came.
    held: BTreeMap<(Timestamp, u64), (Instant, Record)>,
    received: u64,
    total: Summary,
    /// The nodes that were left out because of the limit, and have been reported.
    left_out: BTreeSet<String>,
}

impl<'a> SpreadTrace<'a> {
    /// Connects to `nodes`. It fails if there are some and none of them can be traced, and also if
    /// one that was named cannot. With `follows_pods`, nodes come and go with the selected pods.
    pub async fn start(
        cluster: &'a ApiServer,
        nodes: BTreeSet<String>,
        request: TraceRequest,
        follows_pods: bool,
    ) -> Result<Self> {
        let connect = async |node: String| {
            (node.clone(), RemoteTrace::start(cluster, node, request.clone()).await)
        };
        let mut started = futures_util::future::join_all(nodes.into_iter().map(connect)).await;
        let has_any = started.iter().any(|(_, trace)| trace.is_ok());
        if let Some(at) = started.iter().position(|(_, trace)| trace.is_err())
            && !(has_any && follows_pods)
        {
            started.swap_remove(at).1?;
        }
        let (sender, arrivals) = mpsc::channel(4);
        let mut this = Self {
            cluster,
            request,
            follows_pods,
            nodes: BTreeMap::new(),
            relays: FuturesUnordered::new(),
            sender,
            arrivals,
            held: BTreeMap::new(),
            received: 0,
            total: Summary::default(),
            left_out: BTreeSet::new(),
        };
        started.into_iter().for_each(|(node, trace)| this.add_node(node, trace.ok()));
        Ok(this)
    }

    fn add_node(&mut self, node: String, mut trace: Option<RemoteTrace<'a>>) {
        let (stop, stopped) = oneshot::channel();
        self.nodes.insert(node.clone(), Traced { _stop: stop, emptied: None });
        let cluster = self.cluster;
        let request = self.request.clone();
        let out = self.sender.clone();
        self.relays.push(Box::pin(async move {
            let relay = async {
                let mut has_told = false;
                while trace.is_none() {
                    match RemoteTrace::start(cluster, node.clone(), request.clone()).await {
                        Ok(started) => trace = Some(started),
                        Err(error) => {
                            if !std::mem::replace(&mut has_told, true) {
                                _ = out.send(vec![untraced(&node, &format!("{error:#}"))]).await;
                            }
                            tokio::time::sleep(RETRY).await;
                        }
                    }
                }
                if let Some(trace) = &mut trace {
                    trace.run(&out).await;
                }
            };
            tokio::select! {
                () = relay => {}
                _ = stopped => {}
            }
            trace.map(RemoteTrace::finish).unwrap_or_default()
        }));
    }

    /// Starts tracing those of the `wanted` nodes that are new, and notes which others have emptied.
    fn aim_at(&mut self, wanted: BTreeSet<String>) {
        for (node, traced) in &mut self.nodes {
            traced.emptied =
                if wanted.contains(node) { None } else { traced.emptied.or(Some(Instant::now())) };
        }
        for node in wanted {
            if self.nodes.contains_key(&node) {
                continue;
            }
            if self.nodes.len() < MAX_NODES {
                self.add_node(node, None);
            } else if self.left_out.insert(node.clone()) {
                self.hold(vec![untraced(
                    &node,
                    &format!("{MAX_NODES} nodes are the most that can be traced at once"),
                )]);
            }
        }
    }

    /// Sends batches of records to `out` until that closes.
    pub async fn run(&mut self, out: &mpsc::Sender<Vec<Record>>) {
        let mut moves = pin!(follow_pods(self.cluster, &self.request.selection));
        let mut tick = tokio::time::interval(HOLD / 8);
        let mut is_due = false;
        loop {
            tokio::select! {
                Some(batch) = self.arrivals.recv(), if self.held.len() < MAX_HELD => {
                    self.hold(batch);
                    is_due |= self.nodes.len() == 1;
                }
                Some(last) = self.relays.next() => self.hold(last),
                Some(wanted) = moves.next(), if self.follows_pods => self.aim_at(wanted),
                _ = tick.tick() => {
                    self.nodes.retain(|_, it| it.emptied.is_none_or(|since| since.elapsed() < LINGER));
                    is_due = !self.held.is_empty();
                }
                room = out.reserve(), if is_due => {
                    let Ok(room) = room else { return };
                    room.send(self.release());
                    is_due = false;
                }
            }
        }
    }

    fn hold(&mut self, batch: Vec<Record>) {
        let now = Instant::now();
        // A record that has no query's time stays behind the one that came before it.
        let mut time = self.held.last_key_value().map_or(Timestamp::MIN, |((time, _), _)| *time);
        for record in batch {
            match &record {
                Record::Summary(summary) => {
                    self.total.add(summary.clone());
                    continue;
                }
                // One node's records are left in the order in which they come.
                _ if self.nodes.len() <= 1 => {}
                Record::Query(query) => time = query.asked.time,
                Record::Lookup(lookup) => time = lookup.time,
                Record::Finding(finding) => time = finding.time.max(time),
                Record::Ready(_) => time = Timestamp::MIN,
                _ => {}
            }
            self.received += 1;
            self.held.insert((time, self.received), (now, record));
        }
    }

    /// Takes out the records that have waited long enough, with all that are earlier than those.
    fn release(&mut self) -> Vec<Record> {
        let is_due = |came: &Instant| self.nodes.len() <= 1 || came.elapsed() >= HOLD;
        let due = self.held.values().rposition(|(came, _)| is_due(came)).map_or(0, |last| last + 1);
        (0..due).filter_map(|_| self.held.pop_first()).map(|(_, (_, record))| record).collect()
    }

    /// The records that end the trace, of which the last has the totals of all the nodes.
    pub async fn finish(mut self) -> Vec<Record> {
        while let Ok(batch) = self.arrivals.try_recv() {
            self.hold(batch);
        }
        self.nodes.clear();
        while let Some(last) = self.relays.next().await {
            while let Ok(batch) = self.arrivals.try_recv() {
                self.hold(batch);
            }
            self.hold(last);
        }
        let mut records = self.release();
        records.push(Record::Summary(self.total));
        records
    }
}

fn untraced(node: &str, why: &str) -> Record {
    Record::Gap(Gap::new(GapReason::Untraced, None, format!("no records from {node}: {why}")))
}
