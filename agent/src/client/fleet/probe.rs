//! Gathers the answer of `probe`: it has the nodes test each path, and merges what they found.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Result, bail};
use jiff::{SignedDuration, Timestamp};
use whydns_core::{
    diagnose::Verdict,
    health::Health,
    history::{Latencies, PathCount, ReportRequest},
};

use super::{
    Fleet,
    corroborate::corroborate,
    coverage,
    dns_pods::explain_outage,
    link::{add_causes, link},
    merge::{Merged, merge},
    paths,
    survey::{Patience, Reported, Survey, Timed, ask_all},
    traffic,
};
use crate::{
    client::remote::SENDING_PATIENCE,
    protocol::{
        answers::{FleetFinding, PathMatrix, SilentNode, Status},
        api,
        probe::{PathTest, ProbeReport, ProbeRequest, WalkReport},
        probed::{FailedTests, ProbeMatrix, ProbeOrigin},
    },
};

const PATIENCE: Patience =
    Patience { per_agent: SENDING_PATIENCE, in_all: Duration::from_secs(180) };
/// How far back the backends' agents are asked about their own findings.
pub const LATELY: Duration = Duration::from_secs(60);

/// What some nodes found when they sent queries.
#[derive(Default)]
pub struct Sounding {
    /// Their diagnoses, in the form that history has.
    pub survey: Survey,
    /// Each test, with its node.
    pub tests: Vec<(String, PathTest)>,
    pub walk: Option<WalkReport>,
    pub notes: BTreeSet<String>,
}

impl Sounding {
    /// Sends `url` to each of `nodes`. It fails if none of them could send a query.
    pub async fn take(fleet: &impl Fleet, nodes: Vec<String>, url: &str) -> Result<Self> {
        let (answers, silent) = ask_all(fleet, nodes, url, PATIENCE).await?;
        if answers.is_empty() {
            let Some(SilentNode { node, reason }) = silent.first() else {
                bail!("the cluster has no node that can run an agent");
            };
            bail!("no query was sent from {node}: {reason}");
        }
        let mut this = Self::default();
        this.survey.silent = silent;
        for Timed { node, answer, asked_at, answered_at } in answers {
            let ProbeReport { report, walk, tests, notes } = answer;
            let ahead_at_least = report.now.duration_since(answered_at);
            let ahead_at_most = report.covers_from.duration_since(asked_at);
            this.tests.extend(tests.into_iter().map(|test| (node.clone(), test)));
            this.walk = walk;
            this.notes.extend(notes);
            // The agent answers only when all the probe's queries have ended.
            let reported = Reported {
                report,
                complete_until: answered_at,
                clock_ahead: SignedDuration::ZERO,
                ahead_at_least,
                ahead_at_most,
            };
            this.survey.reports.insert(node, reported);
        }
        Ok(this)
    }
}

/// Has the `named` nodes probe, or every node if none is named.
pub async fn gather(
    fleet: &impl Fleet,
    named: &BTreeSet<String>,
    request: &ProbeRequest,
) -> Result<ProbeMatrix> {
    let (nodes, unsupported) = if named.is_empty() {
        (Vec::from_iter(fleet.nodes().keys().cloned()), fleet.unsupported())
    } else {
        (Vec::from_iter(named.iter().cloned()), &[][..])
    };
    let total = nodes.len();
    let url = api::url(api::PROBE, request);
    let (sounding, dns_pods, dns_service) =
        tokio::join!(Sounding::take(fleet, nodes, &url), fleet.dns_pods(), fleet.dns_service());
    let Sounding { mut survey, tests, notes, .. } = sounding?;
    let dns_pods = dns_pods?;
    // A probe asks nothing of the past, so no history can be too short for it.
    let no_history = ReportRequest { since: Timestamp::MAX, ..ReportRequest::default() };
    let coverage = coverage::of(&survey, total, unsupported, &no_history);
    let counts = tests.iter().map(|(node, test)| (node.clone(), count_of(test))).collect();
    let traffic = traffic::summarise(&counts, survey.span().unwrap_or_default());

    let mut findings = merge(survey.findings(), fleet.nodes());
    let witnesses = hear_witnesses(fleet, &mut survey).await?;
    corroborate(fleet, &survey, &mut findings).await;
    if survey.needs_dns_service() {
        explain_outage(&dns_service, &dns_pods, &mut findings);
    }
    link(&mut findings);
    let theirs = survey.reports.iter().filter(|(node, _)| witnesses.contains(*node));
    add_causes(&mut findings, theirs.flat_map(|(_, reported)| &reported.report.findings));
    let findings: Vec<_> = findings.iter().map(Merged::in_words).collect();

    // A probe's own sockets know how its queries ended, so no blind spot leaves that in doubt.
    let has_failed = traffic.failed > 0 || findings.iter().any(FleetFinding::is_open_fault);
    let healthy = Health::judge(has_failed, coverage.silent_nodes.is_empty());
    let status = Status {
        prometheus: None,
        healthy: healthy.given_queries(traffic.queries),
        coverage,
        traffic,
        findings,
        dns_service,
        dns_pods,
        configuration: Vec::new(),
        missing_agents: Vec::new(),
        timeline: Vec::new(),
    };
    let by_role =
        tests.iter().map(|(node, it)| (node.clone(), Some(it.role.clone()), count_of(it)));
    let origins =
        tests.iter().map(|(node, it)| ProbeOrigin { node: node.clone(), pod: it.from.clone() });
    Ok(ProbeMatrix {
        matrix: PathMatrix { status, paths: paths::cells(fleet.nodes(), by_role) },
        failures: failures(&tests),
        origins: Vec::from_iter(BTreeSet::from_iter(origins)),
        notes: Vec::from_iter(notes),
    })
}

/// Asks the nodes of the backends that the survey blames what they saw lately, and returns their names.
/// To those nodes a probe's queries were ordinary ones, so their usual findings replace their probes'.
async fn hear_witnesses(fleet: &impl Fleet, survey: &mut Survey) -> Result<BTreeSet<String>> {
    let blamed = survey.findings().filter_map(|it| it.record.backend.as_ref()?.node.as_deref());
    let blamed: BTreeSet<_> = blamed.map(String::from).collect();
    let request = ReportRequest::last(LATELY, Timestamp::now());
    let heard = Survey::take(fleet, Vec::from_iter(blamed), &request).await?.reports;
    let witnesses = heard.keys().cloned().collect();
    for (node, theirs) in heard {
        match survey.reports.get_mut(&node) {
            Some(probed) => probed.report.findings = theirs.report.findings,
            None => _ = survey.reports.insert(node, theirs),
        }
    }
    Ok(witnesses)
}

fn count_of(test: &PathTest) -> PathCount {
    let mut latencies = Latencies::default();
    let times = test.tries.iter().filter_map(|it| it.record.asked.latency_us);
    times.for_each(|time| latencies.add(Duration::from_micros(time)));
    PathCount {
        backend: Some(test.server.clone()),
        transport: test.transport.clone(),
        queries: test.tries.len() as u64,
        failed: test.failures().count() as u64,
        latencies,
    }
}

fn failures(tests: &[(String, PathTest)]) -> Vec<FailedTests> {
    let mut all = BTreeMap::new();
    for (node, test) in tests {
        for failure in test.failures() {
            let record = &failure.record;
            let denial = record.asked.rcode.as_deref().filter(|_| record.verdict == Verdict::Ok);
            let result = denial.map_or_else(|| record.title(), String::from);
            let key = (&test.name, test.server.endpoint(), result.clone());
            let failed = all.entry(key).or_insert_with(|| FailedTests {
                name: test.name.clone(),
                server: test.server.clone(),
                result,
                denied: denial.is_some(),
                nodes: Vec::new(),
            });
            failed.nodes.push(node.clone());
            failed.nodes.sort();
            failed.nodes.dedup();
        }
    }
    all.into_values().collect()
}
