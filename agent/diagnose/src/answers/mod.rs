//! Puts the diagnosis together. The findings are the same for every topic, and each topic adds the
//! tables that go with them.

mod agents;
mod cluster;
mod configuration;
mod gate;
mod held;
mod investigation;
mod lookup;
mod names;
mod node;
#[cfg(test)]
mod node_tests;
mod pod;
mod probe;

use jiff::SignedDuration;
use whydns_core::health::Health;

use super::{changes, findings, outages, reader::Reader, survey::Survey};
use crate::model::{Diagnosis, Finding, Topic};

pub fn answer(reader: &Reader<'_>) -> Diagnosis {
    let question = reader.question;
    if let Topic::Diagnosis(inquiry) = &question.topic {
        return investigation::answer(inquiry, reader);
    }
    if let Topic::Risks(search) = &question.topic {
        return super::risks::find(search, reader);
    }
    let survey = Survey::take(reader);
    if let Topic::Names { nodes } = &question.topic {
        return Diagnosis { names: Some(names::add_up(nodes, reader)), ..Diagnosis::default() };
    }

    let mut diagnosis = Diagnosis {
        findings: findings::find(&survey, reader),
        coverage: cluster::coverage(&survey, question),
        ..Diagnosis::default()
    };
    match &question.topic {
        Topic::Cluster | Topic::Report => {
            cluster::add_traffic(&mut diagnosis, &survey, reader);
            cluster::add_cluster_dns(&mut diagnosis, reader);
            diagnosis.missing_agents = agents::missing(&survey, reader);
            if matches!(question.topic, Topic::Report) {
                let changes = changes::during(&diagnosis.findings, reader);
                // A capture file has no cluster that could have changed.
                diagnosis.changes = reader.evidence.dns_service.is_some().then_some(changes);
                diagnosis.cluster = reader.evidence.cluster.clone();
            }
            diagnosis.healthy = health(&diagnosis, survey.saw_everything())
                .given_queries(diagnosis.traffic.queries);
        }
        Topic::Pod(target) => {
            let saw_the_ends = pod::add(&mut diagnosis, target, &survey, reader);
            diagnosis.healthy = health(&diagnosis, survey.saw_everything() && saw_the_ends)
                .given_queries(diagnosis.traffic.queries);
        }
        Topic::Lookup { target, name, .. } => {
            pod::add(&mut diagnosis, target, &survey, reader);
            diagnosis.lookup = lookup::conclude(name, &diagnosis, &survey, reader);
            let has_failed = diagnosis.lookup.as_ref().is_some_and(|lookup| lookup.cause.is_some());
            diagnosis.healthy = Health::judge(has_failed, diagnosis.lookup.is_some());
        }
        Topic::Probe { tests_upstreams, gate, .. } => {
            probe::add(&mut diagnosis, *gate, &survey, reader);
            let has_a_fault = diagnosis.findings.iter().any(Finding::is_open_fault);
            if *tests_upstreams && diagnosis.traffic.queries > 0 && !has_a_fault {
                diagnosis.findings.splice(..0, investigation::dead_upstreams(reader));
            }
            cluster::add_cluster_dns(&mut diagnosis, reader);
            // A probe's own sockets know how its queries ended, so no blind spot leaves that in doubt.
            let gate = diagnosis.probe.as_ref().and_then(|it| it.gate.as_ref());
            let has_failed = diagnosis.traffic.failed > 0
                || gate.is_some_and(|it| !it.breaches.is_empty())
                || diagnosis.findings.iter().any(Finding::is_open_fault);
            diagnosis.healthy = Health::judge(has_failed, survey.silent.is_empty())
                .given_queries(diagnosis.traffic.queries);
        }
        Topic::Node(name) => {
            diagnosis.audit = reader.audit(name).ok().cloned();
            if let Some((audit, view)) = diagnosis.audit.as_ref().zip(survey.asked.first()) {
                diagnosis.checks = node::checks(audit, view.report, &diagnosis.findings);
            }
            diagnosis.healthy =
                health(&diagnosis, survey.saw_everything() && !survey.asked.is_empty());
        }
        Topic::Names { .. } | Topic::Diagnosis(_) | Topic::Risks(_) => {}
    }
    diagnosis.failing_lookups = outages::headline(&diagnosis.findings);
    diagnosis.not_checked = reader.not_checked();
    diagnosis
}

/// A shorter gap, as of an agent's restart, leaves no doubt: a fault takes longer than that to show.
const HARMLESS_GAP: SignedDuration = SignedDuration::from_secs(15);

/// What the findings come to. For a time that has ended, a fault counts even if it has resolved, and
/// health needs all of that time to have been watched.
fn health(Diagnosis { findings, coverage, .. }: &Diagnosis, saw_everything: bool) -> Health {
    if coverage.until.is_none() {
        return Health::judge(findings.iter().any(Finding::is_open_fault), saw_everything);
    }
    let is_whole = coverage.history_from.is_none()
        && coverage
            .history_gaps
            .iter()
            .all(|gap| gap.span.until.duration_since(gap.span.from) < HARMLESS_GAP);
    Health::judge(findings.iter().any(Finding::is_fault), saw_everything && is_whole)
}
