//! The text of `paths`: a table with a row for each backend and a column for each node group.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
};
use whydns_core::counts::Sum;

use anstyle::Style;
use whydns_core::{
    counts::Latencies,
    probe::ServerRole,
    versions::Word,
    wire::{packet::Transport, printable},
};
use whydns_diagnose::model::{Diagnosis, MatrixCell, Percentiles};

use super::{
    finding::print_rest,
    paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint},
    status::print_headline,
    table::shortened,
};

/// The most rows that are shown for servers other than DNS pods.
const MAX_OTHER_ROWS: usize = 12;
const CORNER: &str = "BACKEND \\ FAILED FROM";
/// The width of the two percentiles' columns.
const TIMING: usize = 20;

pub(super) struct MatrixRow<'a> {
    pub title: String,
    is_dns_pod: bool,
    pub is_removed: bool,
    pub cells: Vec<&'a MatrixCell>,
}

impl MatrixRow<'_> {
    pub fn percentiles(&self) -> [String; 2] {
        let mut latencies = Latencies::default();
        self.cells.iter().for_each(|cell| latencies.merge(&cell.latencies));
        Percentiles::of(&latencies).each().unwrap_or(["-", "-"].map(String::from))
    }
}

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    print_headline(out, paint, diagnosis)?;
    print_matrix(out, paint, &diagnosis.paths)
}

pub(super) fn print_matrix(
    out: &mut impl Write,
    paint: Paint,
    all: &[MatrixCell],
) -> io::Result<()> {
    let (removed, mut rows): (Vec<_>, Vec<_>) =
        rows(all).into_iter().partition(|row| row.is_removed);
    if all.is_empty() {
        return writeln!(out, "\nNo queries in that time.");
    }
    let dns_pods = rows.iter().filter(|row| row.is_dns_pod).count();
    let hidden = (rows.len() - dns_pods).saturating_sub(paint.at_most(MAX_OTHER_ROWS));
    rows.truncate(rows.len() - hidden);
    let shown = removed.len().min(paint.at_most(MAX_OTHER_ROWS));

    let groups = Vec::from_iter(BTreeSet::from_iter(all.iter().map(|cell| cell.group.as_str())));
    let needed_by = |cell: &MatrixCell| text_of(cell).len().max(printable(&cell.group).len());
    let width = all.iter().map(needed_by).max().unwrap_or(0);
    let is_timed = all.iter().any(|cell| !cell.latencies.is_empty());
    let room = paint.room() - if is_timed { TIMING } else { 0 };
    let longest =
        rows.iter().chain(&removed).map(|row| row.title.len()).fold(CORNER.len(), usize::max);
    let title_width = longest.min(room.saturating_sub((width + 2) * groups.len()).max(room / 2));
    // The groups that do not fit beside each other go into further tables.
    for groups in groups.chunks(((room - title_width) / (width + 2)).max(1)) {
        let layout = MatrixLayout { paint, groups, title_width, width, is_timed };
        layout.print(out, CORNER, &rows)?;
        layout.print(out, "SINCE REMOVED", &removed[..shown])?;
    }
    print_rest(out, "and", hidden + removed.len() - shown, "other server")
}

struct MatrixLayout<'a> {
    paint: Paint,
    groups: &'a [&'a str],
    title_width: usize,
    /// The width of each group's column.
    width: usize,
    is_timed: bool,
}

impl MatrixLayout<'_> {
    fn print(&self, out: &mut impl Write, corner: &str, rows: &[MatrixRow<'_>]) -> io::Result<()> {
        let Self { paint, groups, title_width, width, is_timed } = *self;
        if rows.is_empty() {
            return Ok(());
        }
        let timing = |[p50, p99]: [String; 2]| {
            if is_timed { format!("  {p50:>8}  {p99:>8}") } else { String::new() }
        };
        let titles: String = groups.iter().map(|group| format!("  {group:>width$}")).collect();
        let titles = titles + &timing(["P50", "P99"].map(String::from));
        let corner = shortened(corner, title_width);
        writeln!(out, "\n{}", paint.with(BOLD, &format!("{corner:title_width$}{titles}")))?;
        for row in rows {
            // A title is never cut, since two DNS pods differ only in the middle of theirs.
            if row.title.len() > title_width {
                writeln!(out, "{}", row.title)?;
            }
            write!(
                out,
                "{:title_width$}",
                if row.title.len() > title_width { "" } else { &row.title }
            )?;
            for group in groups {
                let cell = row.cells.iter().find(|cell| cell.group == *group).copied();
                let text = cell.map_or("-".into(), text_of);
                write!(
                    out,
                    "  {}",
                    paint.with(cell.map_or(DIM, style_of), &format!("{text:>width$}"))
                )?;
            }
            writeln!(out, "{}", timing(row.percentiles()))?;
        }
        Ok(())
    }
}

/// The rows of the DNS pods and then those of other servers, each with the most failures first.
pub(super) fn rows(cells: &[MatrixCell]) -> Vec<MatrixRow<'_>> {
    let mut by_title = BTreeMap::new();
    for cell in cells {
        let MatrixCell { backend, transport, .. } = cell;
        let node = backend.as_ref().and_then(|backend| backend.node.as_ref());
        let mut title = backend.as_ref().map_or("(got no further)".into(), ToString::to_string);
        if let Some(node) = node {
            title += &format!(" on {node}");
        }
        match cell.role.as_ref().and_then(Word::known) {
            Some(ServerRole::Service) => title += " (the Service)",
            Some(ServerRole::Nameserver) => title += " (in resolv.conf)",
            Some(ServerRole::Backend) | None => {}
        }
        if let Some(transport) = transport
            && *transport != Transport::Udp
        {
            title += &format!(" {transport}");
        }
        let title = printable(&title).into_owned();
        let empty = MatrixRow {
            title: title.clone(),
            is_dns_pod: node.is_some(),
            is_removed: cell.is_removed,
            cells: Vec::new(),
        };
        by_title.entry(title).or_insert(empty).cells.push(cell);
    }
    let mut rows: Vec<_> = by_title.into_values().collect();
    let failed = |row: &MatrixRow<'_>| row.cells.iter().map(|cell| cell.failed).sum::<u64>();
    rows.sort_by_key(|row| (!row.is_dns_pod, Reverse(failed(row))));
    rows
}

pub(super) fn text_of(&MatrixCell { queries, failed, .. }: &MatrixCell) -> String {
    match (failed, failed * 100 / queries.max(1)) {
        (0, _) => format!("{queries} ok"),
        (_, 0) => format!("<1% of {queries}"),
        (_, percent) => format!("{percent}% of {queries}"),
    }
}

/// A cell is green without failures, yellow if under one query in twenty failed, and otherwise red.
fn style_of(cell: &MatrixCell) -> Style {
    match cell.failed {
        0 => GOOD,
        failed if failed * 20 < cell.queries => DOUBT,
        _ => BAD,
    }
}
