//! The text of `names`.

use std::{
    io::{self, Write},
    sync::Arc,
};

use jiff::SignedDuration;
use whydns_core::{
    history::{AskedName, AskingWorkload, Dependant, LOWER_NDOTS, WorkloadCounts},
    observe::lookups::LookupOutcome,
    phrases::{count, percent},
};
use whydns_diagnose::model::{Diagnosis, NamesSummary};

use super::{
    coverage::by_reason,
    finding::print_rest,
    paint::{BOLD, Paint},
    table,
};

/// The most rows of each table.
const MAX_ROWS: usize = 10;

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    let Some(summary) = &diagnosis.names else { return Ok(()) };
    let NamesSummary { nodes_reporting, nodes_total, total, names, workloads, .. } = summary;
    let span = SignedDuration::from_secs(summary.seconds.cast_signed());
    let seen = format!(
        "{} for {} in {span:#}.",
        count(total.queries, "query"),
        count(total.lookups, "lookup")
    );
    paint.headline(
        out,
        BOLD,
        &seen,
        &format!("{nodes_reporting} of {} reported.", count(*nodes_total, "node")),
    )?;
    for line in by_reason(&summary.silent_nodes) {
        paint.paragraph(out, "  silent:", &line)?;
    }
    if let Some(dependants) = &summary.dependants {
        return print_dependants(out, paint, dependants);
    }
    if total.queries == 0 {
        return Ok(());
    }
    let shown = paint.at_most(MAX_ROWS);

    let rows =
        workloads.iter().take(shown).map(|AskingWorkload { namespace, workload, counts }| {
            let who = asker(namespace, workload);
            let [wasted, cacheable, saved] = shares(counts);
            [who, counts.queries.to_string(), counts.lookups.to_string(), wasted, cacheable, saved]
        });
    let ndots = format!("NDOTS:{LOWER_NDOTS}");
    let titles = ["WORKLOAD", "QUERIES", "LOOKUPS", "WASTED", "CACHEABLE", &ndots];
    table::print(out, paint, titles, 1, &Vec::from_iter(rows))?;
    print_rest(out, "and", workloads.len().saturating_sub(shown), "other workload")?;

    let rows = names.iter().take(shown).map(|AskedName { name, namespace, counts }| {
        let from = namespace.as_deref().unwrap_or("(the nodes)").into();
        [
            name.clone(),
            from,
            counts.queries.to_string(),
            counts.lookups.to_string(),
            counts.not_found.to_string(),
            counts.failed.to_string(),
        ]
    });
    table::print(
        out,
        paint,
        ["NAME", "FROM", "QUERIES", "LOOKUPS", "NOT FOUND", "FAILED"],
        2,
        &Vec::from_iter(rows),
    )?;
    print_rest(out, "and", names.len().saturating_sub(shown), "other name")?;

    let [wasted, cacheable, saved] = shares(total);
    writeln!(out)?;
    paint.paragraph(
        out,
        "waste:",
        &format!("{wasted} of the queries got NXDOMAIN under a search suffix"),
    )?;
    paint.paragraph(
        out,
        "cache:",
        &format!(
            "a cache on each node, such as NodeLocal DNSCache, would answer at least {cacheable}"
        ),
    )?;
    paint.paragraph(
        out,
        "ndots:",
        &format!("ndots:{LOWER_NDOTS} in the pods' dnsConfig would save {saved}"),
    )?;
    if summary.error > 0 {
        paint.paragraph(
            out,
            "note: ",
            &format!("a name's queries may be up to {} too few", summary.error),
        )?;
    }
    Ok(())
}

/// Prints a row for each workload and name, with what its pods were last told.
fn print_dependants(
    out: &mut impl Write,
    paint: Paint,
    dependants: &[Dependant],
) -> io::Result<()> {
    if dependants.is_empty() {
        return writeln!(out, "\nNo running pod is known to have asked for such a name.");
    }
    let groups = dependants.chunk_by(|a, b| {
        (&a.name, &a.namespace, &a.workload) == (&b.name, &b.namespace, &b.workload)
    });
    let rows = groups.map(|pods| {
        let Dependant { name, namespace, workload, time, outcome, address, .. } = &pods[0];
        let told = match address {
            Some(address) if *outcome == LookupOutcome::Resolved => address.to_string(),
            Some(address) => format!("{outcome} (was {address})"),
            None => outcome.to_string(),
        };
        [name.clone(), asker(namespace, workload), told, paint.time(*time), pods.len().to_string()]
    });
    table::print(
        out,
        paint,
        ["NAME", "WORKLOAD", "LAST TOLD", "AT", "PODS"],
        3,
        &Vec::from_iter(rows),
    )
}

fn asker(namespace: &Option<Arc<str>>, workload: &Option<Arc<str>>) -> String {
    let parts: Vec<_> = [namespace, workload].into_iter().flatten().map(|it| &**it).collect();
    if parts.is_empty() { "(the nodes)".into() } else { parts.join("/") }
}

/// The shares of the queries that were wasted, that could be cached, and that a lower ndots would save.
fn shares(counts: &WorkloadCounts) -> [String; 3] {
    let parts = [counts.wasted, counts.cacheable, counts.saved_by_ndots.max(0).cast_unsigned()];
    parts.map(|part| {
        if part == 0 { "0%".into() } else { percent(part as f64 / counts.queries.max(1) as f64) }
    })
}
