//! `whydns trace --node`.

use anyhow::{Result, ensure};
use tokio::sync::mpsc;
use whydns_core::phrases::quoted;

use super::trace::TraceCommand;
use crate::{
    client::remote::{ApiServer, trace::RemoteTrace},
    protocol::{
        api::TraceRequest, kubernetes::is_on_host_network, stream::Record, subscriber::RecordWriter,
    },
};

pub async fn trace(trace: &TraceCommand) -> Result<()> {
    let interrupted = super::interruption()?;
    let cluster = ApiServer::new(&trace.cluster).await?;
    let start = async {
        let mut selection = trace.selection.clone();
        let node = match (&trace.node, &selection.pod) {
            (Some(node), _) => node.clone(),
            (None, pod) => {
                let namespace = selection
                    .namespace
                    .get_or_insert_with(|| cluster.client.default_namespace().into());
                let name = pod.as_deref().unwrap_or_default();
                let (pod, node) = cluster.locate(namespace, name).await?;
                ensure!(
                    !is_on_host_network(&pod),
                    "{namespace}/{name} uses hostNetwork, so its queries are its node's own: use `whydns trace --node {}`",
                    quoted(&node)
                );
                node
            }
        };
        RemoteTrace::start(
            &cluster,
            node,
            TraceRequest { selection, packets: trace.pcap.is_some(), resume: None },
        )
        .await
    };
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
