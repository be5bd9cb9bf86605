//! `paths`: the failure matrix of client node group by DNS backend.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use serde::Serialize;
use whydns_core::{
    diagnose::Verdict,
    history::PathCount,
    record::BackendRef,
    wire::{packet::Transport, printable},
};

use super::{Scope, prometheus, status::Status, survey::Fleet};
use crate::render::paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint};

/// The group of nodes that have none.
const UNGROUPED: &str = "(ungrouped)";
/// The rows that text shows, besides those of DNS pods.
const MAX_OTHER_ROWS: usize = 12;

#[derive(Serialize)]
struct Cell {
    group: String,
    #[serde(flatten)]
    count: PathCount,
}

#[derive(Serialize)]
pub struct Paths {
    #[serde(flatten)]
    pub status: Status,
    paths: Vec<Cell>,
}

impl Paths {
    pub async fn gather(fleet: &Fleet<'_>, since: Duration, scope: &Scope) -> Result<Self> {
        let status = Status::gather(fleet, since, scope).await?;
        let counts: Vec<(String, PathCount)> = match &scope.prometheus {
            Some(url) => prometheus::path_counts(url, since)
                .await?
                .iter()
                .filter_map(|series| from_series(series, &status))
                .collect(),
            None => {
                let reports = status.survey.reports.iter();
                reports
                    .flat_map(|(node, it)| {
                        it.report.paths.iter().map(|count| (node.clone(), count.clone()))
                    })
                    .collect()
            }
        };
        let mut cells = BTreeMap::new();
        for (node, count) in counts {
            let group = fleet.nodes.get(&node).cloned().flatten().unwrap_or(UNGROUPED.into());
            let key =
                (count.backend.as_ref().map(BackendRef::endpoint), count.transport, group.clone());
            let empty =
                || Cell { group, count: PathCount { queries: 0, failed: 0, ..count.clone() } };
            let sum = &mut cells.entry(key).or_insert_with(empty).count;
            sum.queries += count.queries;
            sum.failed += count.failed;
        }
        Ok(Self { status, paths: cells.into_values().collect() })
    }

    pub fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        self.status.headline(out, paint)?;
        let groups: BTreeSet<_> = self.paths.iter().map(|cell| cell.group.as_str()).collect();
        let mut rows = BTreeMap::<_, Vec<&Cell>>::new();
        for cell in &self.paths {
            let backend = &cell.count.backend;
            let tcp = if cell.count.transport == Transport::Tcp { " tcp" } else { "" };
            let place = backend
                .as_ref()
                .and_then(|it| it.node.as_ref())
                .map(|node| format!(" on {node}"))
                .unwrap_or_default();
            let name = backend.as_ref().map_or("(got no further)".into(), ToString::to_string);
            rows.entry((place.is_empty(), printable(&format!("{name}{place}{tcp}")).into_owned()))
                .or_default()
                .push(cell);
        }
        if rows.is_empty() {
            return writeln!(out, "\nNo queries in that time.");
        }
        let mut rows: Vec<_> = rows.into_iter().collect();
        rows.sort_by_key(|((other, _), cells)| {
            (*other, std::cmp::Reverse(cells.iter().map(|it| it.count.failed).sum::<u64>()))
        });
        let hidden = rows.split_off(
            rows.len().min(rows.iter().filter(|((other, _), _)| !other).count() + MAX_OTHER_ROWS),
        );

        const CORNER: &str = "BACKEND \\ FAILED FROM";
        let first =
            rows.iter().map(|((_, name), _)| name.len()).max().unwrap_or(0).max(CORNER.len());
        let width = self
            .paths
            .iter()
            .map(|cell| text(&cell.count).len().max(cell.group.len()))
            .max()
            .unwrap_or(0);
        let titles: String = groups.iter().map(|group| format!("  {group:>width$}")).collect();
        writeln!(out, "\n{}", paint.with(BOLD, &format!("{CORNER:first$}{titles}")))?;
        for ((_, name), cells) in &rows {
            write!(out, "{name:first$}")?;
            for group in &groups {
                let (style, text) =
                    match cells.iter().find(|cell| cell.group == *group).map(|cell| &cell.count) {
                        None => (DIM, "-".into()),
                        Some(count) if count.failed == 0 => (GOOD, text(count)),
                        Some(count) => (
                            if count.failed * 20 < count.queries { DOUBT } else { BAD },
                            text(count),
                        ),
                    };
                write!(out, "  {}", paint.with(style, &format!("{text:>width$}")))?;
            }
            writeln!(out)?;
        }
        if !hidden.is_empty() {
            writeln!(out, "and {} other servers, which -o json lists", hidden.len())?;
        }
        Ok(())
    }
}

fn text(&PathCount { queries, failed, .. }: &PathCount) -> String {
    match (failed, failed * 100 / queries.max(1)) {
        (0, _) => format!("0/{queries}"),
        (_, 0) => format!("<1% {failed}/{queries}"),
        (_, share) => format!("{share}% {failed}/{queries}"),
    }
}

/// Metrics have a backend's address and no port, and its names come from the DNS pods.
fn from_series(
    series: &prometheus::PrometheusSeries,
    status: &Status,
) -> Option<(String, PathCount)> {
    let word = |label| series.label(label).map(serde_json::Value::from);
    let verdict: Verdict = serde_json::from_value(word("verdict")?).ok()?;
    let backend = series.label("backend").and_then(|address| {
        let pod = status.dns_pods.iter().find(|pod| pod.ip.as_deref() == Some(address));
        let node = pod.and_then(|pod| pod.node.as_deref()).map(Into::into);
        let pod = pod.map(|pod| pod.name.as_str().into());
        Some(BackendRef { ip: address.parse().ok()?, port: 53, pod, node })
    });
    let transport = serde_json::from_value(word("transport")?).ok()?;
    let queries = series.count();
    Some((
        series.label("node")?.into(),
        PathCount {
            backend,
            transport,
            queries,
            failed: if verdict.is_failure() { queries } else { 0 },
        },
    ))
}
