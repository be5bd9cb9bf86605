//! `explain`: one pod's DNS path hop by hop, the cause, and the next step.

use std::{
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use serde::Serialize;
use whydns_core::{
    history::{Arrivals, Claim, PodPath, ReportRequest},
    phrases::count,
    record::{BackendRef, Query},
    wire::packet::Transport,
};

use super::{
    corroborate::{corroborate, cross_check, include_backends},
    coverage::Coverage,
    dns_pods, health,
    merge::{Merged, merge},
    survey::Fleet,
};
use crate::{
    client::aws::Verdict as CloudVerdict,
    render::paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint},
};

/// The paths that text shows, those that fail first.
const MAX_SHOWN: usize = 8;

/// How many of the pod's queries passed each hop. `None` where nobody saw.
#[derive(Serialize)]
struct Journey {
    asked: u64,
    translated: u64,
    left: u64,
    arrived: Option<u64>,
    answered: Option<u64>,
    returned: u64,
}

#[derive(Serialize)]
pub struct Route {
    nameserver: Option<std::net::IpAddr>,
    pub backend: Option<BackendRef>,
    pub transport: Transport,
    pub source: Option<std::net::IpAddr>,
    hops: Journey,
    pub failed: u64,
    /// What the backend's agent counted, and over which of the queries.
    witness: Option<Witness>,
}

#[derive(Serialize)]
struct Witness {
    claim: Claim,
    seen: Arrivals,
}

#[derive(Serialize)]
pub struct Explanation {
    pod: String,
    pub node: String,
    pub healthy: Option<bool>,
    #[serde(flatten)]
    coverage: Coverage,
    pub paths: Vec<Route>,
    pub findings: Vec<Merged>,
    pub samples: Vec<Query>,
    pub aws: Option<Vec<CloudVerdict>>,
}

impl Explanation {
    pub async fn gather(
        fleet: &Fleet<'_>,
        namespace: &str,
        name: &str,
        since: Duration,
    ) -> Result<Self> {
        let node = fleet.cluster.node_of(namespace, name).await?;
        let request = ReportRequest { since, pod: Some((namespace.into(), name.into())) };
        let mut survey = fleet.survey(vec![node.clone()], &request).await?;
        let coverage = Coverage::of(&survey, 1, since);
        let mut all_seen = survey.saw_everything();
        let mut findings = merge(&survey, &Default::default());
        include_backends(fleet, &mut survey, &ReportRequest { since, pod: None }).await?;
        corroborate(fleet, &survey, &mut findings).await;
        dns_pods::explain_outage(&dns_pods::list(fleet.cluster).await?, &mut findings);

        let mut paths = Vec::new();
        let mut samples = Vec::new();
        if let Some(report) = survey.reports.get(&node).map(|reported| &reported.report) {
            samples.clone_from(&report.samples);
            all_seen &= report.pod_paths.iter().any(|path| path.hops.asked > path.hops.unknown)
                || report.pod_paths.is_empty();
            for path in &report.pod_paths {
                let backend = path.backend.as_ref();
                let fits = |claim: &&Claim| {
                    backend.is_some_and(|it| it.ip == claim.backend)
                        && claim.transport == path.transport
                };
                let mut witness = None;
                if let (Some(claim), Some(server)) =
                    (report.claims.iter().find(fits), backend.and_then(|it| it.node.as_deref()))
                {
                    witness = cross_check(fleet, &survey, &node, server, claim)
                        .await
                        .map(|seen| Witness { claim: claim.clone(), seen });
                }
                paths.push(Route::new(path, witness));
            }
        }
        paths.sort_by_key(|path| std::cmp::Reverse((path.failed, path.hops.asked)));
        let healthy = health(findings.iter(), all_seen);
        Ok(Self {
            pod: format!("{namespace}/{name}"),
            node,
            healthy,
            coverage,
            paths,
            findings,
            samples,
            aws: None,
        })
    }

    pub fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        let (style, verdict) = match self.healthy {
            Some(false) => (BAD, "DNS is failing"),
            Some(true) if self.paths.is_empty() => (DOUBT, "No queries and no faults in that time"),
            Some(true) => (GOOD, "DNS is healthy now"),
            None => (DOUBT, "No fault found, but not everything could be seen"),
        };
        writeln!(
            out,
            "{}",
            paint.with(style, &format!("{verdict} for {} on {}.", self.pod, self.node))
        )?;
        self.coverage.print(out, paint)?;
        self.paths.iter().take(MAX_SHOWN).try_for_each(|path| path.print(out, paint))?;
        if self.paths.len() > MAX_SHOWN {
            writeln!(
                out,
                "\nand {}, which -o json lists",
                count(self.paths.len() - MAX_SHOWN, "other path")
            )?;
        }
        if let Some(last) = self.samples.last() {
            let asked = &last.asked;
            let title = last.title();
            let name = asked.name.as_deref().unwrap_or("a connection");
            writeln!(
                out,
                "\n{}",
                paint.with(
                    DIM,
                    &format!("Last failure: {} {name} {title}", asked.time.strftime("%T"))
                )
            )?;
        }
        self.findings.iter().try_for_each(|merged| merged.print(out, paint))?;
        self.aws
            .iter()
            .flatten()
            .filter(|verdict| !verdict.confirms)
            .try_for_each(|verdict| verdict.print(out, paint))
    }
}

impl Route {
    fn new(path: &PodPath, witness: Option<Witness>) -> Self {
        let hops = path.hops;
        // A reply proves both far hops. For the rest there is the backend's agent, if it is sure.
        let beyond = |count: fn(&Arrivals) -> u64| match &witness {
            _ if hops.came_back == hops.left => Some(hops.came_back),
            _ if path.source.is_none() && path.backend.is_some() => None,
            Some(Witness { claim, seen }) if seen.complete && seen.exact => {
                match count(seen).saturating_sub(claim.sent - claim.lost) {
                    0 => Some(hops.came_back),
                    more if more >= claim.lost => Some(hops.left),
                    _ => None,
                }
            }
            _ => None,
        };
        let arrived = beyond(|seen| seen.arrived);
        let answered = beyond(|seen| seen.answered);
        let journey = Journey {
            asked: hops.asked,
            translated: hops.translated,
            left: hops.left,
            arrived,
            answered,
            returned: hops.returned,
        };
        let PodPath { nameserver, backend, transport, source, .. } = path.clone();
        Self { nameserver, backend, transport, source, hops: journey, failed: hops.failed, witness }
    }

    fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        let Journey { asked, translated, left, arrived, answered, returned } = self.hops;
        let mut title = self.nameserver.map_or("other servers".into(), |ip| ip.to_string());
        if let Some(backend) = self.backend.as_ref().filter(|_| translated > 0) {
            title += &format!(
                " -> {backend}{}",
                backend.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default()
            );
        }
        writeln!(out, "\n{}", paint.with(BOLD, &format!("{title}, {}", self.transport.name())))?;
        let mut before = asked;
        let mut hop = |(name, passed): (&str, Option<u64>)| match passed {
            Some(passed) => {
                let style = if passed < std::mem::replace(&mut before, passed) {
                    BAD
                } else if passed == 0 {
                    DIM
                } else {
                    GOOD
                };
                paint.with(style, &format!("{name} {passed}"))
            }
            None => paint.with(DOUBT, &format!("{name} ?")),
        };
        let hops = [
            ("asked", Some(asked)),
            ("translated", Some(translated)),
            ("left", Some(left)),
            ("arrived", arrived),
            ("answered", answered),
            ("returned", Some(returned)),
        ];
        let shown = hops.into_iter().filter(|&(name, _)| name != "translated" || translated > 0);
        writeln!(out, "  {}", shown.map(&mut hop).collect::<Vec<_>>().join(" > "))
    }
}
