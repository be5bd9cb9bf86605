//! `whydns trace --node`.

use anyhow::{Result, ensure};
use kube::ResourceExt;
use tokio::sync::mpsc;
use whydns_core::phrases::quoted;

use super::{agents::to_follow, trace::TraceCommand};
use crate::{
    client::remote::{ApiServer, trace::RemoteTrace},
    protocol::{
        api::TraceRequest, filter::Selection, kubernetes::is_on_host_network, stream::Record,
        subscriber::RecordWriter,
    },
};

pub async fn trace(trace: &TraceCommand) -> Result<()> {
    let interrupted = super::interruption()?;
    let cluster = trace.agents.connect().await?;
    let (node, selection) = tokio::select! {
        aimed = aim(&cluster, trace) => aimed?,
        () = interrupted.clone() => return Ok(()),
    };
    let needs = to_follow(&node);
    let request = TraceRequest { selection, packets: trace.pcap.is_some(), resume: None };
    let start = RemoteTrace::start(&cluster, node, request);
    trace.agents.during(&cluster, needs, follow(trace, start, interrupted)).await
}

/// The node to ask, and the selection with the pod's own name in place of what was typed.
async fn aim(cluster: &ApiServer, trace: &TraceCommand) -> Result<(String, Selection)> {
    let selection = trace.selection.clone();
    let typed = selection.pod.as_deref().unwrap_or_default();
    // On a given node, a plain name needs no lookup, and may be that of a pod which is yet to start.
    if let Some(node) = trace.node.clone().filter(|_| !typed.contains('/')) {
        return Ok((node, selection));
    }
    let named = typed.parse().map_err(anyhow::Error::msg)?;
    let (pod, node) =
        cluster.locate(&named, selection.namespace.as_deref(), trace.node.as_deref()).await?;
    let namespace = pod.namespace().unwrap_or_default();
    let name = pod.name_any();
    ensure!(
        trace.node.as_ref().is_none_or(|given| *given == node),
        "{namespace}/{name} is on {node}: drop --node"
    );
    ensure!(
        !is_on_host_network(&pod),
        "{namespace}/{name} uses hostNetwork, so its queries are its node's own: use `whydns trace --node {}`",
        quoted(&node)
    );
    Ok((node, Selection { namespace: Some(namespace), pod: Some(name), ..selection }))
}

async fn follow(
    trace: &TraceCommand,
    start: impl Future<Output = Result<RemoteTrace<'_>>>,
    interrupted: impl Future<Output = ()> + Clone,
) -> Result<()> {
    let mut remote = tokio::select! {
        remote = start => remote?,
        () = interrupted.clone() => return Ok(()),
    };

    // The queue is short, so that a reader that stalls holds up the agent's stream. The agent then
    // counts the records that it leaves out.
    let (batches, mut queue) = mpsc::channel::<Vec<Record>>(4);
    let mut output = trace.output()?;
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
        let _ = batches.send(remote.finish()).await;
        drop(batches);
        printer.await?
    })
    .await?;
    pcapng.finish()
}
