//! The text of `diagnose`: what is broken, the evidence, and the fix.

use std::io::{self, Write};

use whydns_core::{health::Health, observe::rules::Severity, phrases::count};
use whydns_diagnose::model::{Diagnosis, Experiment, Finding, UNKNOWN_CAUSE};

use super::{
    explain::print_answers,
    finding::{print_changes, print_rest},
    paint::{BAD, DOUBT, GOOD, Paint},
    status::print_coverage,
};

/// The most findings that are printed in full.
const MAX_FINDINGS: usize = 4;

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    let Some(investigation) = &diagnosis.investigation else { return Ok(()) };
    let style = match diagnosis.healthy {
        Health::Healthy => GOOD,
        Health::Failing => BAD,
        Health::Uncertain | Health::Idle => DOUBT,
    };
    paint.headline(out, style, &format!("{}.", investigation.summary), "")?;
    if diagnosis.healthy != Health::Failing {
        print_list(out, paint, "Evidence", &investigation.evidence)?;
    }

    let is_shown = |it: &&Finding| {
        it.caused_by.is_none()
            && it.severity() != Severity::Advice
            && (it.is_open() || diagnosis.coverage.until.is_some())
    };
    let mut findings: Vec<_> = diagnosis.findings.iter().filter(is_shown).collect();
    findings.sort_by_key(|it| it.severity());
    for (at, finding) in findings.iter().take(paint.at_most(MAX_FINDINGS)).enumerate() {
        if at > 0 || diagnosis.healthy != Health::Failing {
            writeln!(out)?;
            paint.paragraph(
                out,
                if finding.is_fault() { "Also:" } else { "Note:" },
                &format!("{}.", finding.statement()),
            )?;
        }
        print_details(out, paint, finding)?;
    }
    print_rest(
        out,
        "\nand",
        findings.len().saturating_sub(paint.at_most(MAX_FINDINGS)),
        "more finding",
    )?;

    print_answers(out, paint, &investigation.answers)?;

    if paint.is_wide {
        print_list(
            out,
            paint,
            "Experiments",
            &Vec::from_iter(investigation.experiments.iter().map(in_words)),
        )?;
        print_coverage(out, paint, &diagnosis.coverage)?;
    } else if !diagnosis.coverage.silent_nodes.is_empty() {
        writeln!(out)?;
        print_coverage(out, paint, &diagnosis.coverage)?;
    }
    print_list(out, paint, "Not checked", &diagnosis.not_checked)?;
    if let Some(handover) = &investigation.handover {
        writeln!(out, "\nFor the cluster's operator")?;
        paint.paragraph(out, " ", handover)?;
    }
    Ok(())
}

fn print_details(out: &mut impl Write, paint: Paint, finding: &Finding) -> io::Result<()> {
    let statement = finding.statement();
    let mut evidence: Vec<_> =
        finding.evidence.iter().filter(|fact| !statement.contains(*fact)).cloned().collect();
    if finding.last_seen.is_some() {
        evidence.push(format!(
            "whydns has seen this since {}, in {}",
            paint.time(finding.since),
            count(finding.queries, "query")
        ));
    }
    print_list(out, paint, "Evidence", &evidence)?;
    if !finding.changes.is_empty() {
        writeln!(out, "\nWhat changed")?;
    }
    print_changes(out, paint, "  -", finding)?;
    print_list(
        out,
        paint,
        "Ruled out",
        &Vec::from_iter(finding.ruled_out.iter().map(|it| it.message.clone())),
    )?;
    let candidates = finding.candidates.iter().filter(|it| it.cause != UNKNOWN_CAUSE);
    print_list(out, paint, "Could be", &Vec::from_iter(candidates.map(|it| it.message.clone())))?;
    writeln!(out)?;
    let step = &finding.next_step;
    let end = if step.ends_with(['?', '.']) { "" } else { "." };
    match finding.root_cause {
        Some(_) => paint.paragraph(out, "Fix:", &format!("{step}{end}")),
        None => paint.paragraph(out, "Next:", &format!("The cause is not confirmed. {step}{end}")),
    }
}

pub fn print_list(
    out: &mut impl Write,
    paint: Paint,
    title: &str,
    items: &[String],
) -> io::Result<()> {
    if !items.is_empty() {
        writeln!(out, "\n{title}")?;
    }
    items.iter().try_for_each(|item| paint.paragraph(out, "  -", item))
}

fn in_words(
    Experiment { from, server, name, qtype, transport, result, queries, .. }: &Experiment,
) -> String {
    format!(
        "{from} asked {server} for {name} {qtype} ({}, {}): {result}",
        count(*queries, "query"),
        transport.name()
    )
}
