//! `status`: is it DNS, since when, who is hit, and why.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use serde::Serialize;
use whydns_core::{history::ReportRequest, phrases::count, record::FindingState};

use super::{
    Scope,
    corroborate::{corroborate, include_backends},
    coverage::Coverage,
    dns_pods::{self, DnsPod},
    health,
    merge::{Merged, merge},
    prometheus,
    survey::{Fleet, Silent, Survey},
};
use crate::render::paint::{BAD, DOUBT, GOOD, Paint};

#[derive(Serialize)]
pub struct Status {
    pub healthy: Option<bool>,
    #[serde(flatten)]
    pub coverage: Coverage,
    pub findings: Vec<Merged>,
    pub dns_pods: Vec<DnsPod>,
    #[serde(skip)]
    pub survey: Survey,
}

impl Status {
    pub async fn gather(fleet: &Fleet<'_>, since: Duration, scope: &Scope) -> Result<Self> {
        let request = ReportRequest { since, pod: None };
        let mut wanted = Vec::from_iter(fleet.nodes.keys().cloned());
        let mut unscraped = Vec::new();
        if let Some(url) = &scope.prometheus {
            let (scraped, troubled) = tokio::try_join!(
                prometheus::scraped_nodes(url),
                prometheus::nodes_with_findings(url, since)
            )?;
            let (scraped, troubled): (BTreeSet<_>, BTreeSet<_>) =
                (scraped.into_iter().collect(), troubled.into_iter().collect());
            unscraped = wanted.extract_if(.., |node| !scraped.contains(node)).collect();
            wanted.retain(|node| troubled.contains(node));
        }
        let (mut survey, dns_pods) =
            tokio::try_join!(fleet.survey(wanted, &request), dns_pods::list(fleet.cluster))?;
        survey.silent.extend(
            unscraped
                .into_iter()
                .map(|node| Silent { node, reason: "Prometheus has no metrics from it".into() }),
        );
        include_backends(fleet, &mut survey, &request).await?;

        let mut findings = merge(&survey, &fleet.nodes);
        corroborate(fleet, &survey, &mut findings).await;
        dns_pods::explain_outage(&dns_pods, &mut findings);
        let coverage = Coverage::of(&survey, fleet.nodes.len(), since);
        let healthy =
            health(findings.iter(), survey.saw_everything() && coverage.nodes_reporting > 0);
        Ok(Self { healthy, coverage, findings, dns_pods, survey })
    }

    pub fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        self.headline(out, paint)?;
        for pod in &self.dns_pods {
            pod.trouble.iter().try_for_each(|trouble| {
                paint.paragraph(out, "  DNS pod:", &format!("{} {trouble}", pod.name))
            })?;
        }
        self.findings.iter().try_for_each(|merged| merged.print(out, paint))
    }

    pub fn headline(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        let open = self.findings.iter().filter(|merged| merged.is_open_fault()).count();
        let over = self.findings.iter().any(|merged| {
            merged.finding.state == FindingState::Resolved && merged.finding.kind.is_fault()
        });
        let (style, verdict) = match self.healthy {
            Some(false) => (BAD, format!("It is DNS: {}.", count(open, "fault"))),
            Some(true) if over => (GOOD, "DNS is healthy now, but it was not earlier.".into()),
            Some(true) => (GOOD, "DNS is healthy.".into()),
            None => (DOUBT, "No fault found, but not everything could be seen.".into()),
        };
        let Coverage { nodes_reporting, nodes_total, .. } = self.coverage;
        writeln!(
            out,
            "{} {nodes_reporting} of {} reported.",
            paint.with(style, &verdict),
            count(nodes_total, "node")
        )?;
        self.coverage.print(out, paint)
    }
}
