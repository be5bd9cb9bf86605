//! The page of `report`. It has no script and loads nothing, and maud escapes all the text in it.

mod charts;

use super::coverage::remarks;
use std::{collections::BTreeSet, ops::Range, time::Duration};

use jiff::{SignedDuration, Timestamp};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use whydns_core::{
    model::{ClusterChange, Coverage, Diagnosis, Finding, Question},
    phrases::{count, listed, listed_among},
    wire::printable,
};

use self::charts::Charts;
use super::paths::{MatrixRow, rows, text_of};

/// How long before a fault a change is shown with it, and the most changes that are.
const JUST_BEFORE: SignedDuration = SignedDuration::from_mins(15);
const MAX_SUSPECTS: usize = 5;
/// The most rows in a table.
const MAX_ROWS: usize = 100;

/// All that the page shows.
pub struct Page {
    /// What it was made from, in words.
    source: String,
    span: Range<Timestamp>,
    /// The length of the timeline's steps.
    step: Duration,
    diagnosis: Diagnosis,
    /// What could not be seen, in words. If there is any, the lack of a fault proves nothing.
    caveats: Vec<String>,
}

impl Page {
    fn new(
        source: String,
        question: &Question,
        diagnosis: Diagnosis,
        caveats: Vec<String>,
    ) -> Self {
        let window = &question.window;
        Self {
            source,
            span: window.since..window.end(),
            step: window.step.unwrap_or(window.timeline_step()),
            diagnosis,
            caveats,
        }
    }

    pub fn of_cluster(question: &Question, diagnosis: Diagnosis) -> Self {
        let Coverage { nodes_reporting, nodes_total, .. } = diagnosis.coverage;
        let mut source =
            format!("the agents of {nodes_reporting} of {}", count(nodes_total, "node"));
        if let Some(namespace) = &question.window.namespace {
            source += &format!(", for the namespace {namespace}");
        }
        let mut caveats = remarks(&diagnosis.coverage, |time| time.strftime("%F %T").to_string());
        if question.uses_prometheus {
            caveats.push((
                "note",
                "the timeline has only the nodes that Prometheus showed trouble on".into(),
            ));
        }
        let caveats = caveats.into_iter().map(|(label, text)| format!("{label}: {text}"));
        Self::new(source, question, diagnosis, caveats.collect())
    }

    /// A capture file has no nodes, and no cluster whose configuration could have been read.
    pub fn of_capture(
        file: String,
        question: &Question,
        mut diagnosis: Diagnosis,
        caveats: Vec<String>,
    ) -> Self {
        diagnosis.not_checked.clear();
        for cell in &mut diagnosis.paths {
            cell.group = "all clients".into();
        }
        Self::new(file, question, diagnosis, caveats)
    }
}

pub fn html(page: &Page) -> String {
    let causes = || page.diagnosis.findings.iter().filter(|it| it.caused_by.is_none());
    let faults = causes().filter(|it| it.is_fault()).count();
    let queries: u64 = page.diagnosis.paths.iter().map(|cell| cell.queries).sum();
    let failed: u64 = page.diagnosis.paths.iter().map(|cell| cell.failed).sum();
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
            @if page.diagnosis.findings.is_empty() { p { "There were none." } }
            @for cause in causes() { (finding(cause, page)) }

            h2 { "Paths" }
            (matrix(page))

            @if let Some(changes) = &page.diagnosis.changes {
                h2 { "What changed" }
                p.faint { "Kubernetes keeps only the latest change of objects that still exist, and nothing of a cloud's rules." }
                @if changes.is_empty() && page.diagnosis.not_checked.is_empty() { p { "Nothing that it records changed in that time, or in the half hour before." } }
                @if !page.diagnosis.not_checked.is_empty() { p { "Some kinds of object could not be read, so changes may be missing." } }
                table { @for change in &changes[changes.len().saturating_sub(MAX_ROWS)..] {
                    tr { td { (time(change.time)) } td { (printable(&change.what)) } }
                } }
                @if changes.len() > MAX_ROWS { p { "Those are the last " (MAX_ROWS) " of " (changes.len()) "." } }
            }
            @if !page.caveats.is_empty() || !page.diagnosis.not_checked.is_empty() {
                h2 { "What was not seen" }
                ul { @for caveat in page.caveats.iter().chain(&page.diagnosis.not_checked) { li { (printable(caveat)) } } }
            }
        }
    } };
    document.into_string()
}

fn time(time: Timestamp) -> Markup {
    html! { time datetime=(time.strftime("%FT%TZ")) { (time.strftime("%F %T")) } }
}

fn span(cause: &Finding) -> Markup {
    html! {
        (time(cause.since))
        @if cause.is_open() {
            ", and still open"
        } @else {
            " to " (time(cause.time))
            @if cause.is_unfinished { ", when its agent stopped" }
        }
    }
}

fn finding(cause: &Finding, page: &Page) -> Markup {
    let symptoms =
        page.diagnosis.findings.iter().filter(|it| it.caused_by.as_ref() == Some(&cause.id));
    let is_just_before = |change: &&ClusterChange| {
        cause.is_fault()
            && (SignedDuration::ZERO..JUST_BEFORE)
                .contains(&cause.since.duration_since(change.time))
    };
    let suspects =
        page.diagnosis.changes.iter().flatten().rev().filter(is_just_before).take(MAX_SUSPECTS);
    let clients = listed_among(&cause.affected, cause.clients.max(cause.affected.len()));
    let place = if cause.nodes().is_empty() {
        String::new()
    } else {
        format!(" on {}", listed(cause.nodes()))
    };
    html! { article.fault[cause.is_fault()] {
        h3 { (printable(&cause.title())) " " span.faint { "(" (cause.severity()) ", " (printable(&cause.confidence.to_string())) ")" } }
        dl {
            dt { "When" } dd { (span(cause)) }
            dt { "Evidence" } dd { (printable(&cause.message)) }
            @if !cause.names.is_empty() { dt { "Names" } dd { (printable(&cause.names.join(", "))) } }
            @if cause.queries > 0 {
                dt { "Hit" } dd { (count(cause.queries, "query")) " from " (printable(&(clients + &place))) }
            }
            @if let Some(shared) = cause.spread.as_ref().and_then(|spread| spread.shared.as_ref()) { dt { "Clue" } dd { (printable(shared)) } }
            @for other in cause.other_candidates() { dt { "Could be" } dd { (printable(&other.message)) } }
            @for other in &cause.ruled_out { dt { "Ruled out" } dd { (printable(&other.message)) } }
            @for symptom in symptoms {
                dt { "Symptom" } dd { (printable(&format!("{}: {}", symptom.title(), symptom.message))) }
            }
            @for change in suspects {
                @let before = SignedDuration::from_secs(cause.since.duration_since(change.time).as_secs());
                dt { (format!("{before:#}")) " before" } dd { (printable(&change.what)) }
            }
            dt { "Next step" } dd { (printable(&cause.next_step)) }
        }
    } }
}

fn matrix(page: &Page) -> Markup {
    let groups: BTreeSet<_> = page.diagnosis.paths.iter().map(|cell| &cell.group).collect();
    let rows = rows(&page.diagnosis.paths);
    let row = |row: &MatrixRow<'_>| {
        html! { tr {
            td { (row.title) @if row.is_removed { span.faint { " (since removed)" } } }
            @for group in &groups {
                @match row.cells.iter().find(|cell| cell.group == **group) {
                    Some(cell) => td.figure.bad[cell.failed > 0] { (text_of(cell)) },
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
