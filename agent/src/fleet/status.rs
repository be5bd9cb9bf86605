//! `status`: is it DNS, since when, who is hit, and why.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    Scope,
    corroborate::{backend_node, corroborate},
    dns_pods::{self, DnsPod},
    health,
    merge::{Merged, merge},
    prometheus,
    survey::{Fleet, Silent, Survey},
};
use crate::{
    diagnose::{BlindCode, State, count, listed},
    history::ReportRequest,
    report::text::{BAD, DOUBT, GOOD, Paint},
};

/// A blind spot, and the nodes that have it.
#[derive(Serialize)]
pub struct Blind {
    code: BlindCode,
    message: String,
    nodes: Vec<String>,
}

/// How much of the cluster an answer rests on.
#[derive(Serialize)]
pub struct Coverage {
    pub nodes_total: usize,
    pub nodes_reporting: usize,
    silent_nodes: Vec<Silent>,
    blind_spots: Vec<Blind>,
    /// Set if some agent's memory starts later than was asked.
    history_from: Option<Timestamp>,
}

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

/// Asks the nodes that `findings` blame for loss and that have not been asked yet.
pub async fn include_backends(
    fleet: &Fleet<'_>,
    survey: &mut Survey,
    request: &ReportRequest,
) -> Result<()> {
    let blamed = survey
        .reports
        .values()
        .flat_map(|reported| &reported.report.findings)
        .filter_map(backend_node);
    let asked = |node: &&str| {
        survey.reports.contains_key(*node)
            || survey.silent.iter().any(|silent| silent.node == *node)
    };
    let missing: BTreeSet<_> = blamed.filter(|node| !asked(node)).map(String::from).collect();
    let more = fleet.survey(Vec::from_iter(missing), request).await?;
    survey.reports.extend(more.reports);
    survey.silent.extend(more.silent);
    Ok(())
}

impl Status {
    pub async fn gather(fleet: &Fleet<'_>, since: Duration, scope: &Scope) -> Result<Self> {
        let (request, mut wanted, mut unscraped) = (
            ReportRequest { since, pod: None },
            Vec::from_iter(fleet.nodes.keys().cloned()),
            Vec::new(),
        );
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
            merged.finding.state == State::Resolved && merged.finding.kind.is_fault()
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

impl Coverage {
    pub fn of(survey: &Survey, nodes_total: usize, since: Duration) -> Self {
        let mut blind = BTreeMap::new();
        for (node, reported) in &survey.reports {
            for spot in &reported.report.blind_spots {
                let new =
                    || Blind { code: spot.code, message: spot.message.clone(), nodes: Vec::new() };
                blind.entry(spot.code).or_insert_with(new).nodes.push(node.clone());
            }
        }
        let reports = survey.reports.values().map(|reported| &reported.report);
        let short = reports.filter(|report| {
            report.now.duration_since(report.covers_from).unsigned_abs() + Duration::from_secs(1)
                < since
        });
        Self {
            nodes_total,
            nodes_reporting: nodes_total.saturating_sub(survey.silent.len()),
            silent_nodes: survey.silent.clone(),
            blind_spots: blind.into_values().collect(),
            history_from: short.map(|report| report.covers_from).max(),
        }
    }

    pub fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for Silent { node, reason } in &self.silent_nodes {
            by_reason.entry(reason.replace(node, "that node")).or_default().push(node);
        }
        for (reason, nodes) in by_reason {
            paint.paragraph(out, "  silent:", &format!("{}: {reason}", listed(nodes)))?;
        }
        // Missing process names are no news to someone who asks whether DNS works.
        for Blind { message, nodes, .. } in
            self.blind_spots.iter().filter(|spot| spot.code != BlindCode::NoKprobes)
        {
            paint.paragraph(out, "  blind: ", &format!("{}: {message}", listed(nodes)))?;
        }
        match self.history_from {
            Some(from) => paint.paragraph(
                out,
                "  note:  ",
                &format!("history is complete only from {} UTC", from.strftime("%T")),
            ),
            None => Ok(()),
        }
    }
}
