//! The text of `status`, and the headline that `paths` shares with it.

use std::io::{self, Write};

use jiff::SignedDuration;
use whydns_core::{
    health::Health,
    phrases::{count, listed},
};
use whydns_diagnose::model::{
    Coverage, Diagnosis, Finding, MissingAgents, SharedBlindSpot, TrafficSeen,
};

use super::{
    check::print_items,
    coverage::{missing_nodes, missing_times, spot_in_words},
    finding,
    paint::{BAD, DOUBT, GOOD, Paint},
    trouble,
};

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    print_headline(out, paint, diagnosis)?;
    if diagnosis.healthy == Health::Idle {
        paint.paragraph(
            out,
            "  next:  ",
            "`whydns probe` tests every path with queries of its own",
        )?;
    }
    print_causes(out, paint, diagnosis)?;
    for MissingAgents { cause, nodes, message, next_step } in &diagnosis.missing_agents {
        writeln!(
            out,
            "\n{}",
            paint.with(DOUBT, &format!("NO AGENT on {}: {cause}", listed(nodes)))
        )?;
        paint.paragraph(out, "  why: ", message)?;
        paint.paragraph(out, "  next:", next_step)?;
    }
    Ok(())
}

/// Prints the findings, with what the DNS pods' states and their configuration add.
pub(super) fn print_causes(
    out: &mut impl Write,
    paint: Paint,
    diagnosis: &Diagnosis,
) -> io::Result<()> {
    for pod in &diagnosis.dns_pods {
        if let Some(trouble) = &pod.trouble {
            paint.paragraph(out, "  DNS pod:", &format!("{} {trouble}", pod.name))?;
        }
    }
    finding::print_all(out, paint, &diagnosis.findings)?;
    if !diagnosis.checks.is_empty() {
        writeln!(out)?;
    }
    print_items(out, paint, &diagnosis.checks)?;
    print_not_checked(out, paint, diagnosis)
}

/// Says what could not be read, if that leaves the cause of a fault open.
fn print_not_checked(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    let is_in_doubt = diagnosis
        .findings
        .iter()
        .any(|it| it.is_open_fault() && it.caused_by.is_none() && it.root_cause.is_none());
    if is_in_doubt || paint.is_wide {
        for why in &diagnosis.not_checked {
            paint.paragraph(out, "  not checked:", why)?;
        }
    }
    Ok(())
}

/// Prints whether it is DNS, and how much of the cluster that answer rests on.
pub(super) fn print_headline(
    out: &mut impl Write,
    paint: Paint,
    diagnosis: &Diagnosis,
) -> io::Result<()> {
    let faults = || diagnosis.findings.iter().filter(|it| it.is_fault() && it.caused_by.is_none());
    let open = faults().filter(|it| it.is_open()).count();
    let until = diagnosis.coverage.until.map(|until| paint.time(until));
    let others = |total: usize| {
        if total > 1 { format!(" (and {})", count(total - 1, "more fault")) } else { String::new() }
    };
    let what = |it: &Finding| trouble::clause(it) + &finding::for_whom(it, &diagnosis.findings);
    let first_open = faults().find(|it| it.is_open());
    let since =
        first_open.map(|it| format!(", since {}", paint.time(it.since))).unwrap_or_default();
    let (style, verdict) = match diagnosis.healthy {
        Health::Failing if let Some(first) = faults().next().filter(|_| until.is_some()) => (
            BAD,
            format!(
                "It was DNS, from {}: {}{}.",
                paint.time(first.since),
                what(first),
                others(faults().count())
            ),
        ),
        Health::Healthy if let Some(until) = until => {
            (GOOD, format!("DNS was healthy in the time until {until}."))
        }
        Health::Failing if let Some(clause) = &diagnosis.failing_lookups => {
            (BAD, format!("It is DNS: {clause}{since}."))
        }
        Health::Healthy if let Some(clause) = &diagnosis.failing_lookups => {
            (DOUBT, format!("Cluster DNS works, but {clause}."))
        }
        Health::Failing => (
            BAD,
            format!(
                "It is DNS: {}{since}{}.",
                first_open.map_or("lookups fail".into(), what),
                others(open)
            ),
        ),
        Health::Healthy if faults().count() > open => {
            (GOOD, "DNS is healthy now, but it was not earlier.".into())
        }
        Health::Healthy => (GOOD, "DNS is healthy.".into()),
        Health::Idle => (DOUBT, "No fault found, but nothing shows that DNS works.".into()),
        Health::Uncertain => (DOUBT, "No fault found, but not everything could be seen.".into()),
    };
    let Coverage { nodes_reporting, nodes_total, .. } = diagnosis.coverage;
    let reported = format!("{nodes_reporting} of {} reported", count(nodes_total, "node"));
    // A fault has its own counts, which the whole window's would only blur.
    if nodes_reporting == 0 || (diagnosis.healthy == Health::Failing && !paint.is_wide) {
        paint.headline(out, style, &verdict, &format!("{reported}."))?;
    } else {
        let senders = format!(" from {}", count(diagnosis.traffic.nodes, "node"));
        paint.headline(
            out,
            style,
            &verdict,
            &format!("{reported}: {}.", traffic_seen(&diagnosis.traffic, &senders)),
        )?;
    }
    if let Some(place) = &diagnosis.prometheus {
        let text = format!(
            "the counts are from Prometheus at {place}, and only nodes with trouble were asked"
        );
        paint.paragraph(out, "  note:  ", &text)?;
    }
    print_coverage(out, paint, &diagnosis.coverage)?;
    match &diagnosis.dns_service {
        None | Some(Ok(_)) => Ok(()),
        Some(Err(unchecked)) => paint.paragraph(
            out,
            "  note:  ",
            &format!("the DNS Service's endpoints were not checked: {unchecked}"),
        ),
    }
}

/// Says what was seen, as in "412 queries from 2 nodes in 15m, p50 0.42 ms, p99 3.1 ms".
pub(super) fn traffic_seen(traffic: &TrafficSeen, senders: &str) -> String {
    let span = SignedDuration::from_secs(traffic.seconds.cast_signed());
    if traffic.queries == 0 {
        return format!("no queries in {span:#}");
    }
    let mut parts = vec![format!("{}{senders} in {span:#}", count(traffic.queries, "query"))];
    parts.extend((traffic.failed > 0).then(|| format!("{} failed", traffic.failed)));
    parts.extend(traffic.percentiles.phrase());
    parts.join(", ")
}

/// Prints a line for each way in which an answer is less than complete.
pub(super) fn print_coverage(
    out: &mut impl Write,
    paint: Paint,
    coverage: &Coverage,
) -> io::Result<()> {
    print_remarks(out, paint, missing_nodes(coverage))?;
    print_blind_spots(out, paint, &coverage.blind_spots)?;
    if paint.is_wide {
        for shared in &coverage.environments {
            let text = format!("{}: {}", listed(&shared.nodes), shared.environment.phrase());
            paint.paragraph(out, "  nodes: ", &text)?;
            for limit in &shared.environment.unseen {
                paint.paragraph(out, "  limit: ", limit)?;
            }
        }
    }
    print_remarks(out, paint, missing_times(coverage, |time| paint.time(time)))
}

pub(super) fn print_blind_spots(
    out: &mut impl Write,
    paint: Paint,
    spots: &[SharedBlindSpot],
) -> io::Result<()> {
    for shared in spots {
        if let Some(text) = spot_in_words(shared) {
            paint.paragraph(out, "  unseen:", &text)?;
        }
    }
    Ok(())
}

fn print_remarks(
    out: &mut impl Write,
    paint: Paint,
    remarks: Vec<(&str, String)>,
) -> io::Result<()> {
    remarks.iter().try_for_each(|(label, text)| {
        paint.paragraph(out, &format!("  {:7}", format!("{label}:")), text)
    })
}
