//! Gathers what the page of `report` shows about a cluster.

use std::time::Duration;

use anyhow::Result;
use whydns_core::{history::ReportRequest, phrases::count};

use super::{
    config::changes,
    fleet::{Fleet, paths, prometheus::PrometheusServer},
    remote::ApiServer,
};
use crate::protocol::{
    answers::{Coverage, PathMatrix},
    review::{PostMortem, step_for},
};

/// How long before the page's first moment a change is still listed.
const RUN_UP: Duration = Duration::from_secs(30 * 60);

pub async fn gather(
    cluster: &ApiServer,
    fleet: &impl Fleet,
    request: ReportRequest,
    prometheus: Option<&PrometheusServer>,
) -> Result<PostMortem> {
    let span = request.since..request.end();
    // The agents store one namespace's counts for ten minutes at a time.
    let finest = Duration::from_secs(if request.namespace.is_some() { 600 } else { 60 });
    let step = step_for(request.span(), finest);
    let scope = request
        .namespace
        .as_ref()
        .map(|it| format!(", for the namespace {it}"))
        .unwrap_or_default();
    let request = ReportRequest { step: Some(step), ..request };
    let (matrix, (changes, unchecked)) = tokio::join!(
        paths::gather(fleet, request, prometheus),
        changes::during(cluster, span.start - RUN_UP..span.end)
    );
    let PathMatrix { status, paths } = matrix?;
    let Coverage { nodes_reporting, nodes_total, .. } = status.coverage;
    let mut caveats = status.coverage.remarks(|time| time.strftime("%F %T").to_string());
    if prometheus.is_some() {
        caveats.push((
            "note",
            "the timeline has only the nodes that Prometheus showed trouble on".into(),
        ));
    }
    Ok(PostMortem {
        source: format!("the agents of {nodes_reporting} of {}{scope}", count(nodes_total, "node")),
        span,
        step,
        timeline: status.timeline,
        findings: status.findings,
        paths,
        changes: Some(changes),
        caveats: caveats.into_iter().map(|(label, text)| format!("{label}: {text}")).collect(),
        unchecked,
    })
}
