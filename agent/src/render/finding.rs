//! A finding as text, on its own or as part of the whole cluster's answer.

use std::io::{self, Write};

use whydns_core::{
    diagnose::{FindingRecord, Kind, Severity},
    phrases::{count, listed},
    versions::Word,
};

use super::paint::{BAD, DIM, DOUBT, GOOD, Paint};
use crate::protocol::answers::FleetFinding;

/// Prints one node's finding.
pub fn print(out: &mut impl Write, paint: Paint, record: &FindingRecord) -> io::Result<()> {
    print_with(out, paint, record, &[])
}

/// Prints a finding of the whole cluster after an empty line, with whom it hit and what they share.
pub fn print_merged(out: &mut impl Write, paint: Paint, finding: &FleetFinding) -> io::Result<()> {
    let record = &finding.record;
    let mut lines = Vec::new();
    if record.queries > 0 {
        let hit = format!(
            "{} from {} ({}) on {}",
            count(record.queries, "query"),
            count(record.clients, "client"),
            listed(&record.affected),
            listed(&finding.nodes)
        );
        lines.push(("  hit: ", hit));
    }
    lines.extend(finding.shared.clone().map(|shared| ("  clue:", shared)));
    writeln!(out)?;
    print_with(out, paint, record, &lines)
}

/// Prints a finding with some more labelled `lines` before its next step.
fn print_with(
    out: &mut impl Write,
    paint: Paint,
    record: &FindingRecord,
    lines: &[(&str, String)],
) -> io::Result<()> {
    let is_open = record.is_open();
    let (style, word) = match record.severity() {
        _ if !is_open => (GOOD, "RESOLVED"),
        Severity::Fault => (BAD, "FAULT"),
        Severity::Notice => (DOUBT, "NOTICE"),
        Severity::Advice if record.kind == Kind::BlindSpot => (DOUBT, "NOTE"),
        Severity::Advice => (DOUBT, "ADVICE"),
    };
    let since = record.since.strftime("%T");
    let until = record.time.strftime("%T");
    let span = if is_open { format!("since {since}") } else { format!("{since} to {until}") };
    let heading = paint.with(style, &format!("{word} {}", record.title()));
    let about = paint.with(DIM, &format!("({}, {span} UTC)", record.confidence));
    writeln!(out, "{heading} {about}")?;

    paint.paragraph(out, if is_open { "  seen:" } else { "  was: " }, &record.message)?;
    for (label, text) in lines {
        paint.paragraph(out, label, text)?;
    }
    paint.also(out, unknown_parts(record))?;
    // In a trace, the step was printed when the finding opened, and need not be printed again.
    if is_open || !lines.is_empty() {
        paint.paragraph(out, "  next:", &record.next_step)?;
    }
    Ok(())
}

/// What a newer agent has put into the record that no other line shows.
fn unknown_parts(record: &FindingRecord) -> impl Iterator<Item = String> {
    fn unknown<T>(name: &str, word: Option<&Word<T>>) -> Option<String> {
        let Word::Unknown(word) = word? else { return None };
        Some(format!("{name}={word}"))
    }
    let words = [
        unknown("state", Some(&record.state)),
        unknown("transport", record.transport.as_ref()),
        unknown("direction", record.direction.as_ref()),
        unknown("scope", record.scope.as_ref()),
    ];
    let of_backend = record.backend.iter().flat_map(|backend| backend.extra.pairs("backend."));
    words.into_iter().flatten().chain(record.extra.pairs("")).chain(of_backend)
}
