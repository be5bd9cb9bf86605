//! A finding as text, on its own or as part of the whole cluster's answer.

use std::io::{self, Write};

use whydns_core::{
    diagnose::{FindingRecord, Kind, Severity},
    phrases::{count, listed},
    versions::Word,
};

use super::paint::{BAD, DOUBT, GOOD, Paint};
use crate::protocol::answers::FleetFinding;

/// The most symptoms that are printed under one cause, and the most notices in one answer.
const MAX_SYMPTOMS: usize = 4;
const MAX_NOTICES: usize = 5;

/// Prints one node's finding. A symptom is brief, because its cause has the next step.
pub fn print(out: &mut impl Write, paint: Paint, record: &FindingRecord) -> io::Result<()> {
    match record.caused_by {
        Some(_) if record.is_open() => print_briefly(out, paint, "SYMPTOM", record),
        Some(_) => writeln!(
            out,
            "{}",
            paint.with(GOOD, &format!("RESOLVED {} (a symptom)", record.title()))
        ),
        None => print_with(out, paint, record, &[]),
    }
}

/// Prints the whole cluster's findings: each cause with its symptoms, and then briefly the notices.
pub fn print_all(out: &mut impl Write, paint: Paint, findings: &[FleetFinding]) -> io::Result<()> {
    let causes = findings.iter().filter(|finding| finding.record.caused_by.is_none());
    let (notices, others): (Vec<_>, Vec<_>) =
        causes.partition(|finding| finding.record.severity() == Severity::Notice);
    for cause in others {
        print_merged(out, paint, cause)?;
        let records = findings.iter().map(|finding| &finding.record);
        let symptoms: Vec<_> =
            records.filter(|it| it.caused_by.as_ref() == Some(&cause.record.id)).collect();
        for symptom in symptoms.iter().take(paint.at_most(MAX_SYMPTOMS)) {
            print_briefly(out, paint, "  so:  ", symptom)?;
        }
        print_rest(
            out,
            "  and",
            symptoms.len().saturating_sub(paint.at_most(MAX_SYMPTOMS)),
            "more symptom",
        )?;
    }
    if !notices.is_empty() {
        writeln!(out)?;
    }
    for notice in notices.iter().take(paint.at_most(MAX_NOTICES)) {
        print_briefly(out, paint, "NOTICE", &notice.record)?;
    }
    print_rest(out, "and", notices.len().saturating_sub(paint.at_most(MAX_NOTICES)), "more notice")
}

pub(super) fn print_rest(
    out: &mut impl Write,
    opening: &str,
    rest: usize,
    noun: &str,
) -> io::Result<()> {
    if rest == 0 {
        Ok(())
    } else {
        writeln!(out, "{opening} {}, which -o wide lists", count(rest, noun))
    }
}

/// Prints a finding as one paragraph, without its next step.
fn print_briefly(
    out: &mut impl Write,
    paint: Paint,
    label: &str,
    record: &FindingRecord,
) -> io::Result<()> {
    let ended = if record.is_open() {
        String::new()
    } else {
        format!(" (until {} UTC)", paint.time(record.time))
    };
    let names = if record.names.is_empty() {
        String::new()
    } else {
        format!(" ({})", listed(&record.names))
    };
    paint.paragraph(
        out,
        label,
        &format!("{}{ended}: {}{names}", record.title(), record.message),
    )?;
    print_unknown_words(out, paint, record)
}

/// Prints a finding of the whole cluster after an empty line, with whom it hit and what they share.
fn print_merged(out: &mut impl Write, paint: Paint, finding: &FleetFinding) -> io::Result<()> {
    let record = &finding.record;
    let mut lines = Vec::new();
    if record.queries > 0 {
        let hit = format!(
            "{} from {} ({}) on {}",
            count(record.queries, "query"),
            count(record.clients, "client"),
            paint.listed(&record.affected),
            paint.listed(&finding.nodes)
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
        _ if record.is_unfinished => (DOUBT, "UNFINISHED"),
        _ if !is_open => (GOOD, "RESOLVED"),
        Severity::Fault => (BAD, "FAULT"),
        Severity::Notice => (DOUBT, "NOTICE"),
        Severity::Advice if record.kind == Kind::BlindSpot => (DOUBT, "NOTE"),
        Severity::Advice => (DOUBT, "ADVICE"),
    };
    let since = paint.time(record.since);
    let until = paint.time(record.time);
    let span = if is_open { format!("since {since}") } else { format!("{since} to {until}") };
    let end = if record.is_unfinished { ", when its agent stopped" } else { "" };
    let about = format!("({}, {span} UTC{end})", record.confidence);
    paint.headline(out, style, &format!("{word} {}", record.title()), &about)?;

    paint.paragraph(out, if is_open { "  seen:" } else { "  was: " }, &record.message)?;
    if !record.names.is_empty() {
        paint.paragraph(out, "  name:", &record.names.join(", "))?;
    }
    for (label, text) in lines {
        paint.paragraph(out, label, text)?;
    }
    print_unknown_words(out, paint, record)?;
    // In a trace, the step was printed when the finding opened, and need not be printed again.
    if is_open || !lines.is_empty() {
        paint.paragraph(out, "  next:", &record.next_step)?;
    }
    Ok(())
}

/// Prints the values that only a newer agent knows, in the fields that no other line shows.
fn print_unknown_words(
    out: &mut impl Write,
    paint: Paint,
    record: &FindingRecord,
) -> io::Result<()> {
    fn unknown<T>(name: &str, word: Option<&Word<T>>) -> Option<String> {
        let Word::Unknown(word) = word? else { return None };
        Some(format!("{name}={word}"))
    }
    let words = [
        unknown("state", Some(&record.state)),
        unknown("severity", Some(&record.severity)),
        unknown("leg", record.leg.as_ref()),
        unknown("transport", record.transport.as_ref()),
        unknown("direction", record.direction.as_ref()),
        unknown("scope", record.scope.as_ref()),
    ];
    let words: Vec<_> = words.into_iter().flatten().collect();
    if words.is_empty() { Ok(()) } else { paint.paragraph(out, "  also:", &words.join(" ")) }
}
