//! The page of `report`. It has no script and loads nothing, and maud escapes all the text in it.

mod charts;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use whydns_core::{
    diagnose::FindingRecord,
    phrases::{count, listed, listed_among},
    wire::printable,
};

use self::charts::Charts;
use super::paths::{MatrixRow, rows, text_of};
use crate::protocol::{
    answers::FleetFinding,
    review::{ClusterChange, PostMortem},
};

/// How long before a fault a change is shown with it, and the most changes that are.
const JUST_BEFORE: SignedDuration = SignedDuration::from_mins(15);
const MAX_SUSPECTS: usize = 5;
/// The most rows in a table.
const MAX_ROWS: usize = 100;

pub fn html(page: &PostMortem) -> String {
    let causes = || page.findings.iter().filter(|it| it.record.caused_by.is_none());
    let faults = causes().filter(|it| it.record.is_fault()).count();
    let queries: u64 = page.paths.iter().map(|cell| cell.count.queries).sum();
    let failed: u64 = page.paths.iter().map(|cell| cell.count.failed).sum();
    let (class, verdict) = match faults {
        1.. => ("bad", format!("DNS had {}", count(faults, "fault"))),
        0 if queries == 0 => ("doubt", "No queries were seen".into()),
        0 if page.caveats.is_empty() => ("good", "DNS was healthy".into()),
        0 => ("doubt", "No fault was found, but not everything was seen".into()),
    };
    let charts = Charts::new(page);
    let step = SignedDuration::try_from(page.step).unwrap_or_default();
    let document = html! { (DOCTYPE) html lang="en" {
        head {
            meta charset="utf-8";
            meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
            meta name="viewport" content="width=device-width, initial-scale=1";
            title { "whydns: " (verdict) ", " (page.span.start.strftime("%F")) }
            style { (PreEscaped(include_str!("style.css"))) }
        }
        body {
            h1 class=(class) { (verdict) }
            p { "From " (time(page.span.start)) " to " (time(page.span.end)) " UTC, " (failed) " of " (count(queries, "query")) " failed." }
            p.faint { "Made by whydns " (crate::VERSION) " from " (printable(&page.source)) "." }

            h2 { "Timeline" }
            figure { (charts.queries()) figcaption {
                "Queries in each " (format!("{step:#}")) ", with the failures in red. Shading marks an open fault, and a dashed line a change."
            } }
            figure { (charts.latency()) figcaption { "The time that replies took: the 99th percentile in blue, and the median in grey." } }

            h2 { "Findings" }
            @if page.findings.is_empty() { p { "There were none." } }
            @for cause in causes() { (finding(cause, page)) }

            h2 { "Paths" }
            (matrix(page))

            @if let Some(changes) = &page.changes {
                h2 { "What changed" }
                p.faint { "Kubernetes keeps only the latest change of objects that still exist, and nothing of a cloud's rules." }
                @if changes.is_empty() && page.unchecked.is_empty() { p { "Nothing that it records changed in that time, or in the half hour before." } }
                @if !page.unchecked.is_empty() { p { "Some kinds of object could not be read, so changes may be missing." } }
                table { @for change in &changes[changes.len().saturating_sub(MAX_ROWS)..] {
                    tr { td { (time(change.time)) } td { (printable(&change.what)) } }
                } }
                @if changes.len() > MAX_ROWS { p { "Those are the last " (MAX_ROWS) " of " (changes.len()) "." } }
            }
            @if !page.caveats.is_empty() || !page.unchecked.is_empty() {
                h2 { "What was not seen" }
                ul { @for caveat in page.caveats.iter().chain(&page.unchecked) { li { (printable(caveat)) } } }
            }
        }
    } };
    document.into_string()
}

fn time(time: Timestamp) -> Markup {
    html! { time datetime=(time.strftime("%FT%TZ")) { (time.strftime("%F %T")) } }
}

fn span(record: &FindingRecord) -> Markup {
    html! {
        (time(record.since))
        @if record.is_open() {
            ", and still open"
        } @else {
            " to " (time(record.time))
            @if record.is_unfinished { ", when its agent stopped" }
        }
    }
}

fn finding(cause: &FleetFinding, page: &PostMortem) -> Markup {
    let record = &cause.record;
    let symptoms = page
        .findings
        .iter()
        .map(|it| &it.record)
        .filter(|it| it.caused_by.as_ref() == Some(&record.id));
    let is_just_before = |change: &&ClusterChange| {
        record.is_fault()
            && (SignedDuration::ZERO..JUST_BEFORE)
                .contains(&record.since.duration_since(change.time))
    };
    let suspects = page.changes.iter().flatten().rev().filter(is_just_before).take(MAX_SUSPECTS);
    let clients = listed_among(&record.affected, record.clients.max(record.affected.len()));
    let place = if cause.nodes.is_empty() {
        String::new()
    } else {
        format!(" on {}", listed(&cause.nodes))
    };
    html! { article.fault[record.is_fault()] {
        h3 { (printable(&record.title())) " " span.faint { "(" (record.severity()) ", " (printable(&record.confidence.to_string())) ")" } }
        dl {
            dt { "When" } dd { (span(record)) }
            dt { "Evidence" } dd { (printable(&record.message)) }
            @if !record.names.is_empty() { dt { "Names" } dd { (printable(&record.names.join(", "))) } }
            @if record.queries > 0 {
                dt { "Hit" } dd { (count(record.queries, "query")) " from " (printable(&(clients + &place))) }
            }
            @if let Some(shared) = &cause.shared { dt { "Clue" } dd { (printable(shared)) } }
            @for symptom in symptoms {
                dt { "Symptom" } dd { (printable(&format!("{}: {}", symptom.title(), symptom.message))) }
            }
            @for change in suspects {
                @let before = SignedDuration::from_secs(record.since.duration_since(change.time).as_secs());
                dt { (format!("{before:#}")) " before" } dd { (printable(&change.what)) }
            }
            dt { "Next step" } dd { (printable(&record.next_step)) }
        }
    } }
}

fn matrix(page: &PostMortem) -> Markup {
    let groups: BTreeSet<_> = page.paths.iter().map(|cell| &cell.group).collect();
    let rows = rows(&page.paths);
    let row = |row: &MatrixRow<'_>| {
        html! { tr {
            td { (row.title) @if row.is_removed { span.faint { " (since removed)" } } }
            @for group in &groups {
                @match row.cells.iter().find(|cell| cell.group == **group) {
                    Some(cell) => td.figure.bad[cell.count.failed > 0] { (text_of(&cell.count)) },
                    None => td.figure { "-" },
                }
            }
            @for percentile in row.percentiles() { td.figure { (percentile) } }
        } }
    };
    html! {
        div.wide { table {
            tr {
                th { "Server, and the queries that failed from" }
                @for group in &groups { th.figure { (printable(group)) } }
                th.figure { "p50" } th.figure { "p99" }
            }
            @for shown in rows.iter().take(MAX_ROWS) { (row(shown)) }
        } }
        @if rows.len() > MAX_ROWS { p { "There are " (count(rows.len() - MAX_ROWS, "more path")) "." } }
    }
}
