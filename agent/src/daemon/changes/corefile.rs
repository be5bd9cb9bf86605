//! Follows the Corefile and its imports as this node's newest DNS pod has them.

use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;
use whydns_core::history::{ChangeKind, RecordedChange};
use whydns_diagnose::model::corefile::{Outline, outline};

use super::{AFTER_LAST_POD, Poller, noticed, record};
use crate::daemon::{
    capture::{Capture, Control},
    node::{coredns::CorednsFiles, namespaces::Namespace, pod},
};

pub async fn follow(control: Control) -> Result<()> {
    let mut poller = Poller::default();
    let mut processes = None;
    let mut latest: Option<Vec<String>> = None;
    let mut last_read = Instant::now();
    let mut earliest = Timestamp::now();
    loop {
        let began = Timestamp::now();
        let known = processes.take();
        if let Some((uid, inode)) = control.ask(newest_dns_pod).await?
            && let Some((found, Outline { lines, forwarded_zones })) =
                poller.run(move || read(&uid, inode, known)).await?
        {
            (processes, last_read) = (Some(found), Instant::now());
            if latest.as_ref() != Some(&lines) {
                let before = latest.replace(lines.clone());
                record(
                    &control,
                    Some(RecordedChange {
                        before,
                        after: lines,
                        ..noticed(ChangeKind::Corefile, earliest)
                    }),
                );
                control.tell(|capture| capture.engine.facts.node.forwarded_zones = forwarded_zones);
            }
        }
        latest.take_if(|_| last_read.elapsed() > AFTER_LAST_POD);
        earliest = began;
        poller.pause().await;
    }
}

/// Its UID, and the inode of its network namespace.
fn newest_dns_pod(capture: &mut Capture) -> Option<(String, u32)> {
    let facts = &capture.engine.facts;
    let (id, pod) = facts
        .pods
        .iter()
        .filter(|(_, pod)| pod.gone.is_none() && facts.is_dns_pod(pod))
        .max_by_key(|(id, _)| **id)?;
    Some((pod.uid.as_deref()?.into(), capture.pod_namespace(*id)?.inode))
}

/// Finding a pod's processes is slow, so those that are `known` are tried first.
fn read(uid: &str, inode: u32, known: Option<Namespace>) -> Option<(Namespace, Outline)> {
    let read_in = |processes: Namespace| {
        let files = CorednsFiles::find(&processes)?;
        Some((processes, outline(&files.corefile, &files)))
    };
    known
        .filter(|it| it.inode == inode)
        .and_then(read_in)
        .or_else(|| read_in(pod::own_processes(uid, None, inode)))
}
