//! What `probe` says besides the findings: its matrix, and the tests that failed.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use whydns_core::{
    counts::{Counts, Latencies, Row},
    observe::Verdict,
    phrases::significant,
    probe::{PathTest, SentQuery},
    wire::packet::Transport,
};

use super::cluster::{self, NodeRow};
use crate::{
    model::{AgentAnswer, Diagnosis, FailedTests, Gate, ProbeDiagnosis, ProbeOrigin},
    reader::Reader,
    survey::{NodeView, Survey},
};

pub fn add(
    diagnosis: &mut Diagnosis,
    gate: Option<Gate>,
    survey: &Survey<'_>,
    reader: &Reader<'_>,
) {
    let mut rows = Vec::new();
    let mut failures = BTreeMap::new();
    let mut origins = BTreeSet::new();
    let mut notes = BTreeSet::new();
    let mut steady = Vec::new();
    for &NodeView { node, .. } in &survey.asked {
        let Ok(AgentAnswer { report, .. }) = reader.experiment(node) else { continue };
        notes.extend(report.notes.iter().cloned());
        steady.push((node, report.steady.as_ref()));
        for test in &report.tests {
            rows.push(NodeRow { node, role: Some(test.role.clone()), row: row_of(test) });
            origins.insert(ProbeOrigin { node: node.into(), pod: test.from.clone() });
            for SentQuery { record, .. } in test.failures() {
                let denial = if record.verdict == Verdict::Ok {
                    record.asked.rcode.as_deref()
                } else {
                    None
                };
                let result = denial.map_or_else(|| record.title(), String::from);
                let key = (&test.name, test.server.endpoint(), result.clone());
                let failed = failures.entry(key).or_insert_with(|| FailedTests {
                    name: test.name.clone(),
                    server: test.server.clone(),
                    result,
                    denied: denial.is_some(),
                    nodes: Vec::new(),
                });
                if failed.nodes.last().is_none_or(|last| last != node) {
                    failed.nodes.push(node.to_owned());
                }
            }
        }
    }
    diagnosis.traffic = cluster::totals(&rows, survey.span().unwrap_or_default());
    // TCP hides loss by sending again.
    let over_udp = rows
        .iter()
        .filter(|it| it.row.transport == Some(Transport::Udp.into()))
        .map(|it| it.row.counts.asked);
    let gate = gate.map(|gate| super::gate::judge(gate, &steady));
    let sent = over_udp.chain(gate.as_ref().map(|it| it.queries)).sum::<u64>();
    let undetected_loss = significant(1.0 - 0.05_f64.powf(1.0 / sent.max(1) as f64), 2);
    diagnosis.paths = cluster::matrix(rows, reader);
    diagnosis.probe = Some(ProbeDiagnosis {
        failures: failures.into_values().collect(),
        origins: Vec::from_iter(origins),
        undetected_loss,
        notes: Vec::from_iter(notes),
        gate,
    });
}

/// A test counts as failed if its socket did not get the answer that was expected, a denial included.
fn row_of(test: &PathTest) -> Row {
    let mut latencies = Latencies::default();
    for time in test.tries.iter().filter_map(|it| it.record.asked.latency_us) {
        latencies.add(Duration::from_micros(time));
    }
    let counts = Counts {
        asked: test.tries.len() as u64,
        failed: test.failures().count() as u64,
        ..Counts::default()
    };
    Row {
        backend: Some(test.server.clone()),
        transport: Some(test.transport.clone()),
        counts,
        latencies,
        ..Row::default()
    }
}
