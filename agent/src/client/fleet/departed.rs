//! Fills in from Prometheus the findings of nodes that have left the cluster with their history.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{from_value, json};
use whydns_core::{diagnose::FindingRecord, history::ReportRequest};

use super::{
    NodeGroups,
    prometheus::{self, PrometheusSeries, PrometheusServer},
};
use crate::protocol::answers::FleetFinding;

/// The faults that were causes on nodes which are not among the `present` ones, one for each kind and reason.
pub async fn findings(
    server: &PrometheusServer,
    request: &ReportRequest,
    present: &NodeGroups,
) -> Result<Vec<FleetFinding>> {
    let (firsts, lasts) = tokio::try_join!(
        prometheus::fault_times(server, request, "min"),
        prometheus::fault_times(server, request, "max")
    )?;
    let time = |series: &PrometheusSeries| {
        Timestamp::from_second(series.count().cast_signed()).unwrap_or_default()
    };
    let mut all = Vec::<FleetFinding>::new();
    for first in &firsts {
        let Some(node) = first.label("node").filter(|node| !present.contains_key(*node)) else {
            continue;
        };
        let last = lasts.iter().find(|last| last.has_the_labels_of(first)).unwrap_or(first);
        let record = record(first, time(first), time(last))?;
        match all.iter_mut().find(|known| known.record.title() == record.title()) {
            Some(known) => {
                known.record.since = known.record.since.min(record.since);
                known.record.time = known.record.time.max(record.time);
                known.nodes.push(node.into());
            }
            None => all.push(FleetFinding {
                record,
                nodes: vec![node.into()],
                group: None,
                shared: None,
                cause: None,
            }),
        }
    }
    for finding in &mut all {
        finding.record.message = format!(
            "Prometheus has this fault for {}, which has left the cluster. It keeps neither whom it hit nor the evidence",
            whydns_core::phrases::listed(&finding.nodes)
        );
    }
    Ok(all)
}

fn record(series: &PrometheusSeries, since: Timestamp, until: Timestamp) -> Result<FindingRecord> {
    let kind = series.label("kind").unwrap_or_default();
    let reason = series.label("reason").filter(|reason| !reason.is_empty());
    Ok(from_value(json!({
        "time": until, "id": format!("{kind}-{}", since.as_second()), "state": "resolved", "kind": kind, "reason": reason,
        "severity": "fault", "confidence": "observed", "since": since, "last_seen": null, "queries": 0, "clients": 0,
        "affected": [], "message": "", "next_step": format!("See {kind} in docs/findings.md"),
    }))?)
}
