//! A finding as text, on its own or as part of the whole cluster's answer.

use std::io::{self, Write};

use jiff::{SignedDuration, Timestamp};
use whydns_core::{
    observe::rules::{Kind, Severity},
    phrases::{count, listed},
    versions::Word,
};
use whydns_diagnose::model::{ClusterChange, Finding, WeighedCause};

use super::{
    paint::{BAD, DIM, DOUBT, GOOD, Paint},
    trouble,
};

/// The most symptoms that are printed under one cause.
const MAX_SYMPTOMS: usize = 4;
/// The most notices that are printed in one answer.
const MAX_NOTICES: usize = 5;
/// The most lines of a change.
const MAX_DIFF: usize = 8;

/// Prints one node's finding. A symptom is brief, because its cause has the next step.
pub fn print(out: &mut impl Write, paint: Paint, finding: &Finding) -> io::Result<()> {
    match finding.caused_by {
        Some(_) if finding.is_open() => print_briefly(out, paint, "SYMPTOM", finding),
        Some(_) => writeln!(
            out,
            "{}",
            paint.with(GOOD, &format!("RESOLVED {} (a symptom)", trouble::heading(finding)))
        ),
        None => print_with(out, paint, finding, &trouble::heading(finding), &[]),
    }
}

/// Prints the whole cluster's findings: each open fault with its symptoms, and then briefly the rest.
pub fn print_all(out: &mut impl Write, paint: Paint, findings: &[Finding]) -> io::Result<()> {
    let causes = findings.iter().filter(|finding| finding.caused_by.is_none());
    let (notices, others): (Vec<_>, Vec<_>) =
        causes.partition(|finding| finding.severity() == Severity::Notice);
    let (in_full, folded): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|it| paint.is_wide || it.is_open_fault() || it.is_unfinished);
    for cause in in_full {
        print_merged(out, paint, cause)?;
        let symptoms: Vec<_> =
            findings.iter().filter(|it| it.caused_by.as_ref() == Some(&cause.id)).collect();
        for symptom in symptoms.iter().take(paint.at_most(MAX_SYMPTOMS)) {
            print_briefly(out, paint, "  Leads to: ", symptom)?;
        }
        print_rest(
            out,
            "  and",
            symptoms.len().saturating_sub(paint.at_most(MAX_SYMPTOMS)),
            "more symptom",
        )?;
    }
    if !notices.is_empty() || !folded.is_empty() {
        writeln!(out)?;
    }
    folded.into_iter().try_for_each(|finding| print_folded(out, paint, finding, findings))?;
    for notice in notices.iter().take(paint.at_most(MAX_NOTICES)) {
        print_briefly(out, paint, "NOTICE", notice)?;
    }
    print_rest(out, "and", notices.len().saturating_sub(paint.at_most(MAX_NOTICES)), "more notice")
}

/// Prints a finding that is over, or a piece of advice, in one sentence.
fn print_folded(
    out: &mut impl Write,
    paint: Paint,
    finding: &Finding,
    all: &[Finding],
) -> io::Result<()> {
    if finding.is_open() {
        return paint.paragraph(out, "ADVICE", &format!("{}. -o wide has more", finding.summary()));
    }
    let (since, until) = (paint.time(finding.since), paint.time(finding.time));
    let text = format!(
        "From {since} to {until}, {}{}. -o wide has more",
        trouble::clause(finding),
        for_whom(finding, all)
    );
    paint.paragraph(out, "RESOLVED", &text)
}

/// The workloads that a finding has hit or else its nodes, as words to follow a clause.
pub(super) fn for_whom(finding: &Finding, all: &[Finding]) -> String {
    let victims = whydns_diagnose::victims(finding, all);
    match finding.nodes() {
        _ if !victims.is_empty() => format!(", which hits {}", listed(victims)),
        [] => String::new(),
        nodes => format!(", on {}", listed(nodes)),
    }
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
    finding: &Finding,
) -> io::Result<()> {
    let ended = if finding.is_open() {
        String::new()
    } else {
        format!(" (until {})", paint.time(finding.time))
    };
    let code = if paint.is_wide || finding.kind.known().is_none() {
        format!("{}: ", finding.title())
    } else {
        String::new()
    };
    let names = if finding.names.is_empty() {
        String::new()
    } else {
        format!(" ({})", listed(&finding.names))
    };
    paint.paragraph(out, label, &format!("{code}{}{names}{ended}", finding.message))?;
    print_changes(out, paint, "  Changed:  ", finding)?;
    print_unknown_words(out, paint, finding)
}

/// Prints each change that came just before a finding, with its difference.
pub(super) fn print_changes(
    out: &mut impl Write,
    paint: Paint,
    label: &str,
    finding: &Finding,
) -> io::Result<()> {
    for change in &finding.changes {
        paint.paragraph(out, label, &change_in_words(change, finding, |time| paint.time(time)))?;
        let shown = paint.at_most(MAX_DIFF);
        for line in change.diff.iter().take(shown) {
            let style = match line.chars().next() {
                Some('+') => GOOD,
                Some('-') => BAD,
                _ => DIM,
            };
            writeln!(out, "      {}", paint.with(style, line))?;
        }
        print_rest(out, "      and", change.diff.len().saturating_sub(shown), "more line")?;
    }
    Ok(())
}

pub(super) fn change_in_words(
    change: &ClusterChange,
    finding: &Finding,
    when: impl Fn(Timestamp) -> String,
) -> String {
    let lead = match finding.since.duration_since(change.time).as_secs() {
        ..1 => "just".into(),
        seconds => format!("{:#}", SignedDuration::from_secs(seconds)),
    };
    let reverted = change.reverted.map(|time| format!(". That was reverted at {}", when(time)));
    format!("{} {lead} before the first failure{}", change.what, reverted.unwrap_or_default())
}

/// Prints a finding of the whole cluster after an empty line, with whom it hit and what they share.
fn print_merged(out: &mut impl Write, paint: Paint, finding: &Finding) -> io::Result<()> {
    let mut lines = Vec::new();
    if finding.queries > 0 {
        let hit = format!(
            "{} from {} ({}) on {}",
            count(finding.queries, "query"),
            count(finding.clients, "client"),
            paint.listed(&finding.affected),
            paint.listed(finding.nodes())
        );
        lines.push(("  Affected: ", hit));
    }
    if let Some(shared) = finding.spread.as_ref().and_then(|spread| spread.shared.clone()) {
        lines.push(("  In common:", shared));
    }
    lines.extend(under_one_label("  Could be: ", finding.other_candidates()));
    lines.extend(under_one_label("  Ruled out:", finding.ruled_out.iter()));
    writeln!(out)?;
    let code = if paint.is_wide {
        format!(" [{}, {}]", finding.title(), finding.confidence)
    } else {
        String::new()
    };
    print_with(out, paint, finding, &(trouble::heading(finding) + &code), &lines)
}

/// A line for each cause. Only the first has the `label`, which is as wide as "  Ruled out:".
fn under_one_label<'a>(
    label: &'static str,
    causes: impl Iterator<Item = &'a WeighedCause>,
) -> Vec<(&'static str, String)> {
    let labels = std::iter::once(label).chain(std::iter::repeat("            "));
    labels.zip(causes.map(|it| it.message.clone())).collect()
}

/// Prints a finding with some more labelled `lines` before its next step.
fn print_with(
    out: &mut impl Write,
    paint: Paint,
    finding: &Finding,
    heading: &str,
    lines: &[(&str, String)],
) -> io::Result<()> {
    let is_open = finding.is_open();
    let (style, word) = match finding.severity() {
        _ if finding.is_unfinished => (DOUBT, "UNFINISHED"),
        _ if !is_open => (GOOD, "RESOLVED"),
        Severity::Fault => (BAD, "FAULT"),
        Severity::Notice => (DOUBT, "NOTICE"),
        Severity::Advice if finding.kind == Kind::BlindSpot => (DOUBT, "NOTE"),
        Severity::Advice => (DOUBT, "ADVICE"),
    };
    let since = paint.time(finding.since);
    let until = paint.time(finding.time);
    let span = if is_open { format!("since {since}") } else { format!("{since} to {until}") };
    let end = if finding.is_unfinished { ", when its agent stopped" } else { "" };
    let about = format!("({span}{end})");
    paint.headline(out, style, &format!("{word} {heading}"), &about)?;

    paint.paragraph(out, "  Evidence: ", &finding.message)?;
    if !finding.names.is_empty() {
        paint.paragraph(out, "  Names:    ", &finding.names.join(", "))?;
    }
    for (label, text) in lines {
        paint.paragraph(out, label, text)?;
    }
    print_changes(out, paint, "  Changed:  ", finding)?;
    print_unknown_words(out, paint, finding)?;
    // In a trace, the step was printed when the finding opened, and need not be printed again.
    if is_open || !lines.is_empty() {
        paint.paragraph(
            out,
            if finding.root_cause.is_some() { "  Fix:      " } else { "  Next:     " },
            &finding.next_step,
        )?;
    }
    Ok(())
}

/// Prints the values that only a newer agent knows, in the fields that no other line shows.
fn print_unknown_words(out: &mut impl Write, paint: Paint, finding: &Finding) -> io::Result<()> {
    fn unknown<T>(name: &str, word: Option<&Word<T>>) -> Option<String> {
        let Word::Unknown(word) = word? else { return None };
        Some(format!("{name}={word}"))
    }
    let words = [
        unknown("state", Some(&finding.state)),
        unknown("severity", Some(&finding.severity)),
        unknown("leg", finding.leg.as_ref()),
        unknown("transport", finding.transport.as_ref()),
        unknown("direction", finding.direction.as_ref()),
        unknown("scope", finding.scope.as_ref()),
    ];
    let words: Vec<_> = words.into_iter().flatten().collect();
    if words.is_empty() { Ok(()) } else { paint.paragraph(out, "  Also:     ", &words.join(" ")) }
}
