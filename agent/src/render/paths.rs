//! The text of `paths`: a table with a row for each backend and a column for each node group.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
};

use anstyle::Style;
use whydns_core::{
    history::{Latencies, PathCount},
    versions::Word,
    wire::{packet::Transport, printable},
};

use super::{
    paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint},
    status::print_headline,
};
use crate::protocol::{
    answers::{MatrixCell, PathMatrix, Percentiles},
    probe::ServerRole,
};

/// The most rows that are shown for servers other than DNS pods.
const MAX_OTHER_ROWS: usize = 12;
const CORNER: &str = "BACKEND \\ FAILED FROM";

struct MatrixRow<'a> {
    title: String,
    is_dns_pod: bool,
    cells: Vec<&'a MatrixCell>,
}

pub fn print(out: &mut impl Write, paint: Paint, matrix: &PathMatrix) -> io::Result<()> {
    print_headline(out, paint, &matrix.status)?;
    print_matrix(out, paint, &matrix.paths)
}

pub(super) fn print_matrix(
    out: &mut impl Write,
    paint: Paint,
    all: &[MatrixCell],
) -> io::Result<()> {
    let mut rows = rows(all);
    if rows.is_empty() {
        return writeln!(out, "\nNo queries in that time.");
    }
    let dns_pods = rows.iter().filter(|row| row.is_dns_pod).count();
    let hidden = rows.len().saturating_sub(dns_pods + MAX_OTHER_ROWS);
    rows.truncate(rows.len() - hidden);

    let groups: BTreeSet<_> = all.iter().map(|cell| cell.group.as_str()).collect();
    let title_width = rows.iter().map(|row| row.title.len()).fold(CORNER.len(), usize::max);
    let needed_by = |cell: &MatrixCell| text_of(&cell.count).len().max(cell.group.len());
    let width = all.iter().map(needed_by).max().unwrap_or(0);

    let titles: String = groups.iter().map(|group| format!("  {group:>width$}")).collect();
    let is_timed = all.iter().any(|cell| !cell.latencies.is_empty());
    let timing = |[p50, p99]: [String; 2]| {
        if is_timed { format!("  {p50:>8}  {p99:>8}") } else { String::new() }
    };
    let titles = titles + &timing(["P50", "P99"].map(String::from));
    writeln!(out, "\n{}", paint.with(BOLD, &format!("{CORNER:title_width$}{titles}")))?;
    for MatrixRow { title, cells, .. } in &rows {
        write!(out, "{title:title_width$}")?;
        for group in &groups {
            let count = cells.iter().find(|cell| cell.group == *group).map(|cell| &cell.count);
            let text = count.map_or("-".into(), text_of);
            write!(
                out,
                "  {}",
                paint.with(count.map_or(DIM, style_of), &format!("{text:>width$}"))
            )?;
        }
        let mut latencies = Latencies::default();
        cells.iter().for_each(|cell| latencies.merge(&cell.latencies));
        let percentiles = Percentiles::of(&latencies).each();
        writeln!(out, "{}", timing(percentiles.unwrap_or(["-", "-"].map(String::from))))?;
    }
    if hidden > 0 {
        writeln!(out, "and {hidden} other servers, which -o json lists")?;
    }
    Ok(())
}

/// The rows of the DNS pods and then those of other servers, each with the most failures first.
fn rows(cells: &[MatrixCell]) -> Vec<MatrixRow<'_>> {
    let mut by_title = BTreeMap::new();
    for cell in cells {
        let PathCount { backend, transport, .. } = &cell.count;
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
        if *transport != Transport::Udp {
            title += &format!(" {transport}");
        }
        let title = printable(&title).into_owned();
        let empty =
            MatrixRow { title: title.clone(), is_dns_pod: node.is_some(), cells: Vec::new() };
        by_title.entry(title).or_insert(empty).cells.push(cell);
    }
    let mut rows: Vec<_> = by_title.into_values().collect();
    let failed = |row: &MatrixRow<'_>| row.cells.iter().map(|cell| cell.count.failed).sum::<u64>();
    rows.sort_by_key(|row| (!row.is_dns_pod, Reverse(failed(row))));
    rows
}

fn text_of(&PathCount { queries, failed, .. }: &PathCount) -> String {
    match (failed, failed * 100 / queries.max(1)) {
        (0, _) => format!("0/{queries}"),
        (_, 0) => format!("<1% {failed}/{queries}"),
        (_, percent) => format!("{percent}% {failed}/{queries}"),
    }
}

/// A cell is green without failures, yellow if under one query in twenty failed, and otherwise red.
fn style_of(count: &PathCount) -> Style {
    match count.failed {
        0 => GOOD,
        failed if failed * 20 < count.queries => DOUBT,
        _ => BAD,
    }
}
