//! `whydns trace` of one node or of several, from a laptop.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use kube::ResourceExt;
use tokio::sync::mpsc;
use whydns_core::phrases::quoted;

use super::{agents::needs, trace::TraceCommand};
use crate::{
    api::{TraceRequest, filter::Selection, stream::Record, subscriber::RecordWriter},
    flags::pod_ref::OwnerKind,
    gather::{
        ephemeral::{AgentsWanted, Purpose},
        remote::{
            ApiServer,
            spread::{MAX_NODES, SpreadTrace, nodes_with},
        },
    },
    kubernetes::{is_on_host_network, view::pods::workload},
};

pub async fn trace(trace: &TraceCommand) -> Result<()> {
    let interrupted = super::interruption()?;
    let cluster = trace.agents.connect().await?;
    let (nodes, selection) = tokio::select! {
        aimed = aim(&cluster, trace) => aimed?,
        () = interrupted.clone() => return Ok(()),
    };
    let needs = AgentsWanted { runs_until_stopped: true, ..needs(Purpose::Watch, nodes.clone()) };
    let has_many = nodes.len() > 1;
    let request = TraceRequest { selection, packets: trace.pcap.is_some(), resume: None };
    let start = SpreadTrace::start(&cluster, nodes, request, trace.node.is_empty());
    trace.agents.during(&cluster, needs, follow(trace, start, has_many, interrupted)).await
}

/// The nodes to begin with, and the selection as agents take it.
async fn aim(cluster: &ApiServer, trace: &TraceCommand) -> Result<(BTreeSet<String>, Selection)> {
    let mut selection = trace.selection.clone();
    let mut nodes = BTreeSet::from_iter(trace.node.iter().cloned());
    // On given nodes, a plain name needs no lookup, and may be that of a pod which is yet to start.
    if let Some(typed) = selection.pod.take_if(|typed| nodes.is_empty() || typed.contains('/')) {
        let named = typed.parse().map_err(anyhow::Error::msg)?;
        let (pod, kind) = cluster.find_pod(&named, selection.namespace.as_deref()).await?;
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
        ensure!(
            !is_on_host_network(&pod),
            "{}/{} uses hostNetwork, so its queries are its node's own: use `whydns trace --node {}`",
            pod.namespace().unwrap_or_default(),
            pod.name_any(),
            quoted(node.unwrap_or("NAME"))
        );
        selection.namespace = pod.namespace();
        selection.pod = (kind == OwnerKind::Pod).then(|| pod.name_any());
        selection.workload = (kind != OwnerKind::Pod).then(|| workload(&pod));
    }
    if nodes.is_empty() {
        if !trace.all_namespaces {
            selection.namespace.get_or_insert_with(|| cluster.client.default_namespace().into());
        }
        nodes = nodes_with(cluster, &selection).await?;
        let place = selection.namespace.as_deref().unwrap_or("the cluster");
        ensure!(
            !nodes.is_empty(),
            "no such pod is running in {place}, apart from any with hostNetwork"
        );
    }
    ensure!(
        nodes.len() <= MAX_NODES,
        "that is {} nodes, and at most {MAX_NODES} can be traced at once: narrow it with -n, -l or --node",
        nodes.len()
    );
    Ok((nodes, selection))
}

async fn follow(
    trace: &TraceCommand,
    start: impl Future<Output = Result<SpreadTrace<'_>>>,
    has_many_nodes: bool,
    interrupted: impl Future<Output = ()> + Clone,
) -> Result<()> {
    let mut remote = tokio::select! {
        remote = start => remote?,
        () = interrupted.clone() => return Ok(()),
    };

    // The queue is short, so that a reader that stalls holds up the agents' streams. The agents then
    // count the records that they leave out.
    let (batches, mut queue) = mpsc::channel::<Vec<Record>>(4);
    let mut output = trace.output()?;
    if has_many_nodes {
        output.show_nodes();
    }
    let pcapng = output.pcapng();
    let printer = tokio::task::spawn_blocking(move || {
        while !output.has_failed()
            && let Some(batch) = queue.blocking_recv()
        {
            batch.into_iter().for_each(|record| output.write(record));
            output.flush();
        }
        drop(queue);
        output.close()
    });
    tokio::select! {
        () = remote.run(&batches) => {}
        () = interrupted.clone() => {}
        () = trace.time_is_up() => {}
        () = super::stdout_closed() => {}
    }
    super::unless_stalled(interrupted, async move {
        let _ = batches.send(remote.finish().await).await;
        drop(batches);
        printer.await?
    })
    .await?;
    pcapng.finish()
}
