//! Reads what `check` wants to know of this node.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use dns_lookup::{LookupErrorKind, getaddrinfo};
use whydns_core::facts::cloud::Cloud;
use whydns_diagnose::model::{HostnameLookup, NodeAudit};

use super::{
    capture::{Capture, Control},
    node::{conntrack, counters, ethtool, resolv},
};

/// How long the lookup may take. It is just over the five seconds that glibc gives each nameserver.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(6);

pub async fn audit(control: &Control) -> Result<NodeAudit> {
    let hostname = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let hostname_lookup = look_up(hostname.clone()).await;
    let was_answered = !matches!(hostname_lookup, HostnameLookup::NoAnswer);
    let read = move |capture: &mut Capture| {
        capture.refresh();
        if let Some(history) = &mut capture.hub.history {
            history.add_hostname_lookup(was_answered, capture.engine.now());
        }
        (capture.engine.facts.clone(), capture.has_bridged_pods())
    };
    let (facts, has_bridged_pods) = control.ask(read).await?;
    let mut audit = NodeAudit {
        hostname,
        hostname_lookup,
        conntrack_drops: conntrack::counters().map(|[(_, full), (_, raced)]| (full, raced)),
        allowances: matches!(facts.node.environment.cloud, None | Some(Cloud::Aws)).then(Vec::new),
        ..NodeAudit::of(&facts, &resolv::read("/etc/resolv.conf"), has_bridged_pods)
    };
    for uplink in facts.uplinks.values() {
        let Ok(statistics) = ethtool::statistics(&uplink.name) else { continue };
        if let Some(allowances) = &mut audit.allowances {
            allowances.extend(
                counters::allowances(&statistics)
                    .into_iter()
                    .map(|(counter, value)| (uplink.name.clone(), counter, value)),
            );
        }
        audit.uplink_counters.insert(uplink.name.clone(), statistics.into_iter().collect());
    }
    Ok(audit)
}

/// Asks the node's own resolver for the node's own name. This is the only lookup that `check` makes.
async fn look_up(hostname: String) -> HostnameLookup {
    let lookup =
        tokio::task::spawn_blocking(move || match getaddrinfo(Some(&hostname), None, None) {
            Ok(entries) => {
                let addresses: BTreeSet<_> =
                    entries.flatten().map(|entry| entry.sockaddr.ip()).collect();
                HostnameLookup::Resolved(Vec::from_iter(addresses))
            }
            Err(error) if matches!(error.kind(), LookupErrorKind::Again) => {
                HostnameLookup::NoAnswer
            }
            Err(_) => HostnameLookup::NotFound,
        });
    tokio::time::timeout(LOOKUP_TIMEOUT, lookup).await.ok().and_then(Result::ok).unwrap_or_default()
}
