//! The text of `probe`: the matrix of `paths`, and then why its failed cells failed.

use std::io::{self, Write};

use whydns_core::{
    health::Health,
    phrases::{count, listed, percent},
};
use whydns_diagnose::model::{Coverage, Diagnosis, FailedTests, Finding};

use super::{
    finding,
    paint::{BAD, DOUBT, GOOD, Paint},
    paths::print_matrix,
    status::{print_causes, print_coverage},
};

/// The most failed tests that are listed.
const MAX_FAILURES: usize = 8;

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    let Some(probed) = &diagnosis.probe else { return Ok(()) };
    let (style, verdict) = match diagnosis.healthy {
        Health::Healthy => (GOOD, "Every path works."),
        _ if probed.gate.as_ref().is_some_and(|it| !it.breaches.is_empty()) => {
            (BAD, "DNS is over its budget.")
        }
        Health::Failing if diagnosis.traffic.failed == 0 => {
            (BAD, "Every path to cluster DNS works, but there is a fault.")
        }
        Health::Failing => (BAD, "Not every path works."),
        Health::Uncertain => (DOUBT, "No path failed, but not every node was tested."),
        Health::Idle => (DOUBT, "There was no path to test."),
    };
    let Coverage { nodes_reporting, nodes_total, .. } = diagnosis.coverage;
    let (more, more_failed) = probed.gate.as_ref().map_or((0, 0), |it| (it.queries, it.failed));
    let sent = count(diagnosis.traffic.queries + more, "query");
    let totals = format!(
        "{nodes_reporting} of {} sent {sent}, and {} failed.",
        count(nodes_total, "node"),
        diagnosis.traffic.failed + more_failed
    );
    paint.headline(out, style, verdict, &totals)?;
    print_coverage(out, paint, &diagnosis.coverage)?;
    if let Some(gate) = &probed.gate {
        let times = gate.percentiles.phrase().map(|it| format!(", {it}")).unwrap_or_default();
        let steady = format!("{}, {} failed{times}", count(gate.queries, "query"), gate.failed);
        paint.paragraph(out, "  steady:", &steady)?;
        gate.breaches.iter().try_for_each(|breach| paint.paragraph(out, "  over:  ", breach))?;
    }
    let podless = probed.origins.iter().filter(|origin| origin.pod.is_none());
    let podless: Vec<_> = podless.map(|origin| &origin.node).collect();
    if !podless.is_empty() {
        let note = format!(
            "{}: with no pod to probe from, the node's own network was used, so a pod's way and its \
             resolv.conf were not tested. --ephemeral and the chart's probe.enabled each add such a pod",
            listed(podless)
        );
        paint.paragraph(out, "  note:  ", &note)?;
    }
    if diagnosis.healthy == Health::Healthy {
        let remedy = if probed.gate.is_some() {
            "A longer --duration misses less"
        } else {
            "--duration sends more"
        };
        let note = format!(
            "so few queries can miss a loss of up to {}. {remedy}",
            percent(probed.undetected_loss)
        );
        paint.paragraph(out, "  note:  ", &note)?;
    }
    for note in &probed.notes {
        paint.paragraph(out, "  note:  ", note)?;
    }
    print_matrix(out, paint, &diagnosis.paths)?;

    // A fault explains queries that got no answer, but never one whose name was denied.
    let has_a_fault = diagnosis.findings.iter().any(Finding::is_open_fault);
    let unexplained: Vec<_> =
        probed.failures.iter().filter(|it| it.denied || !has_a_fault).collect();
    if !unexplained.is_empty() {
        writeln!(out)?;
    }
    for FailedTests { name, server, result, nodes, .. } in
        unexplained.iter().take(paint.at_most(MAX_FAILURES))
    {
        paint.paragraph(
            out,
            "FAILED",
            &format!("{name} at {server}: {result}, from {}", listed(nodes)),
        )?;
    }
    finding::print_rest(
        out,
        "and",
        unexplained.len().saturating_sub(paint.at_most(MAX_FAILURES)),
        "more failure",
    )?;
    print_causes(out, paint, diagnosis)
}
