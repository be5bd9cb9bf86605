//! Gathers the answer of `status`: is it DNS, since when, who is hit, and why.

use std::collections::BTreeSet;

use anyhow::Result;
use whydns_core::history::ReportRequest;

use super::{
    Fleet,
    corroborate::{corroborate, include_backends},
    coverage, departed,
    dns_pods::explain_outage,
    link::link,
    merge::{Merged, merge},
    prometheus::{self, PrometheusServer},
    slowness,
    survey::Survey,
    traffic::{self, NodeCounts},
};
use crate::protocol::answers::{SilentNode, Status};

/// Asks every node, or with `prometheus` only the nodes whose metrics show trouble.
pub async fn gather(
    fleet: &impl Fleet,
    request: ReportRequest,
    prometheus: Option<&PrometheusServer>,
) -> Result<Status> {
    let (status, _) = gather_with_counts(fleet, request, prometheus).await?;
    Ok(status)
}

pub(super) async fn gather_with_counts(
    fleet: &impl Fleet,
    request: ReportRequest,
    prometheus: Option<&PrometheusServer>,
) -> Result<(Status, NodeCounts)> {
    let asked_span = request.span();
    let mut wanted = Vec::from_iter(fleet.nodes().keys().cloned());
    let mut unscraped = Vec::new();
    if let Some(server) = prometheus {
        let (scraped, troubled) = tokio::try_join!(
            prometheus::scraped_nodes(server),
            prometheus::nodes_with_findings(server, &request)
        )?;
        let scraped = BTreeSet::from_iter(scraped);
        let troubled = BTreeSet::from_iter(troubled);
        unscraped = wanted.extract_if(.., |node| !scraped.contains(node)).collect();
        wanted.retain(|node| troubled.contains(node));
    }
    let (survey, dns_pods, dns_service, missing_agents) = tokio::join!(
        Survey::take(fleet, wanted, &request),
        fleet.dns_pods(),
        fleet.dns_service(),
        fleet.missing_agents()
    );
    let mut survey = survey?;
    let dns_pods = dns_pods?;
    for node in unscraped {
        survey.silent.push(SilentNode { node, reason: "Prometheus has no metrics from it".into() });
    }
    include_backends(fleet, &mut survey, &request).await?;

    let mut findings = merge(survey.findings(), fleet.nodes());
    corroborate(fleet, &survey, &mut findings).await;
    slowness::locate(&survey, &mut findings);
    // How the DNS pods are now says nothing about a time that has ended.
    if request.until.is_none() && survey.needs_dns_service() {
        explain_outage(&dns_service, &dns_pods, &mut findings);
    }
    link(&mut findings);
    let mut findings: Vec<_> = findings.iter().map(Merged::in_words).collect();
    if let Some(server) = prometheus {
        findings.extend(departed::findings(server, &request, fleet.nodes()).await?);
    }

    let (counts, span) = match prometheus {
        Some(server) => (traffic::from_prometheus(server, &request, &dns_pods).await?, asked_span),
        None => (traffic::from_agents(&survey), survey.span().unwrap_or(asked_span)),
    };
    let traffic = traffic::summarise(&counts, span);
    let coverage = coverage::of(&survey, fleet.nodes().len(), fleet.unsupported(), &request);
    let saw_everything = survey.saw_everything() && coverage.nodes_reporting > 0;
    let healthy = coverage.judge(&findings, saw_everything).given_queries(traffic.queries);
    let configuration = Vec::new();
    let status = Status {
        healthy,
        coverage,
        traffic,
        findings,
        dns_service,
        dns_pods,
        configuration,
        missing_agents,
        prometheus: prometheus.map(|server| server.place.clone()),
        timeline: survey.timeline(request.step),
    };
    Ok((status, counts))
}
