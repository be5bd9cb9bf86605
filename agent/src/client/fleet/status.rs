//! Gathers the answer of `status`: is it DNS, since when, who is hit, and why.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use hyper::Uri;
use whydns_core::{health::Health, history::ReportRequest};

use super::{
    Fleet,
    corroborate::{corroborate, include_backends},
    coverage,
    dns_pods::explain_outage,
    merge::{Merged, merge},
    prometheus,
    survey::Survey,
};
use crate::protocol::answers::{FleetFinding, SilentNode, Status};

/// Asks every node, or with `prometheus` only the nodes whose metrics show trouble.
pub async fn gather(
    fleet: &impl Fleet,
    since: Duration,
    prometheus: Option<&Uri>,
) -> Result<Status> {
    let (status, _) = gather_with_survey(fleet, since, prometheus).await?;
    Ok(status)
}

pub(super) async fn gather_with_survey(
    fleet: &impl Fleet,
    since: Duration,
    prometheus: Option<&Uri>,
) -> Result<(Status, Survey)> {
    let request = ReportRequest { since, pod: None };
    let mut wanted = Vec::from_iter(fleet.nodes().keys().cloned());
    let mut unscraped = Vec::new();
    if let Some(url) = prometheus {
        let (scraped, troubled) = tokio::try_join!(
            prometheus::scraped_nodes(url),
            prometheus::nodes_with_findings(url, since)
        )?;
        let scraped = BTreeSet::from_iter(scraped);
        let troubled = BTreeSet::from_iter(troubled);
        unscraped = wanted.extract_if(.., |node| !scraped.contains(node)).collect();
        wanted.retain(|node| troubled.contains(node));
    }
    let (mut survey, dns_pods) =
        tokio::try_join!(Survey::take(fleet, wanted, &request), fleet.dns_pods())?;
    for node in unscraped {
        survey.silent.push(SilentNode { node, reason: "Prometheus has no metrics from it".into() });
    }
    include_backends(fleet, &mut survey, &request).await?;

    let mut findings = merge(survey.findings(), fleet.nodes());
    corroborate(fleet, &survey, &mut findings).await;
    explain_outage(&dns_pods, &mut findings);
    let findings: Vec<_> = findings.iter().map(Merged::in_words).collect();

    let coverage = coverage::of(&survey, fleet.nodes().len(), since);
    let saw_everything = survey.saw_everything() && coverage.nodes_reporting > 0;
    let healthy = Health::judge(findings.iter().any(FleetFinding::is_open_fault), saw_everything);
    Ok((Status { healthy, coverage, findings, dns_pods }, survey))
}
