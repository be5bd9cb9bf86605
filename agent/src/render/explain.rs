//! The text of `explain`.

use std::io::{self, Write};

use anstyle::Style;
use whydns_core::{
    health::Health,
    observe::rules::Kind,
    phrases::{count, title},
    versions::Word,
};
use whydns_diagnose::model::{
    CloudVerdict, Diagnosis, FailedLookup, HeldAnswer, PodDiagnosis, PodRoute, PolicyDenial,
};

use super::{
    check::print_items,
    finding,
    paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint},
    status::{print_coverage, traffic_seen},
};

/// The most names and the most paths that are shown. Those that failed most come first.
const MAX_SHOWN: usize = 8;
/// The most of a pod's last answers that are shown.
const MAX_ANSWERS: usize = 4;

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    let Some(PodDiagnosis { pod, node, policies, lookups, paths, samples, answers, aws }) =
        &diagnosis.pod
    else {
        return Ok(());
    };
    let lookups = lookups.as_deref().unwrap_or_default();
    let is_past = diagnosis.coverage.until.is_some();
    let had_a_fault = diagnosis.findings.iter().any(|it| it.is_fault());
    let (style, verdict) = match diagnosis.healthy {
        Health::Failing if is_past => (BAD, "DNS failed in that time"),
        Health::Healthy if is_past && lookups.is_empty() => (GOOD, "DNS was healthy in that time"),
        Health::Healthy if is_past => {
            let names = count(lookups.len(), "name");
            (DOUBT, &*format!("DNS answered in that time, but {names} did not resolve"))
        }
        Health::Healthy if answers.iter().any(|it| !it.stale.is_empty()) => {
            (DOUBT, "DNS works, but an old address is still in use")
        }
        Health::Healthy if had_a_fault => (DOUBT, "No fault is open, but DNS failed earlier"),
        Health::Healthy if !lookups.is_empty() => {
            let names = count(lookups.len(), "name");
            (DOUBT, &*format!("DNS answers now, but {names} did not resolve"))
        }
        Health::Failing => (BAD, "DNS is failing"),
        Health::Idle => (DOUBT, "No queries and no faults in that time"),
        Health::Healthy => (GOOD, "DNS is healthy now"),
        Health::Uncertain => (DOUBT, "No fault found, but not everything could be seen"),
    };
    let traffic =
        (diagnosis.traffic.queries > 0).then(|| traffic_seen(&diagnosis.traffic, "") + ".");
    paint.headline(
        out,
        style,
        &format!("{verdict} for {pod} on {node}."),
        &traffic.unwrap_or_default(),
    )?;
    if diagnosis.healthy == Health::Idle {
        let hint = "If a lookup failed in that time, no query for it left the pod. Look at the \
                    container's /etc/hosts and nsswitch.conf, its resolver library, and the application's cache. \
                    `whydns resolve POD NAME` makes a lookup now";
        paint.paragraph(out, "NEXT", hint)?;
    }
    print_coverage(out, paint, &diagnosis.coverage)?;

    if !diagnosis.checks.is_empty() {
        writeln!(out)?;
    }
    print_items(out, paint, &diagnosis.checks)?;
    for denial in policies {
        print_denial(out, paint, denial)?;
    }
    for missed in lookups.iter().take(paint.at_most(MAX_SHOWN)) {
        print_missed(out, paint, missed)?;
    }
    finding::print_rest(
        out,
        "\nand",
        lookups.len().saturating_sub(paint.at_most(MAX_SHOWN)),
        "other name",
    )?;

    print_answers(out, paint, answers)?;
    for route in paths.iter().take(paint.at_most(MAX_SHOWN)) {
        print_route(out, paint, route)?;
    }
    finding::print_rest(
        out,
        "\nand",
        paths.len().saturating_sub(paint.at_most(MAX_SHOWN)),
        "other path",
    )?;
    if let Some(last) = samples.last() {
        let time = paint.time(last.asked.time);
        let name = last.asked.name.as_deref().unwrap_or("a connection");
        let line = format!("Last failure: {time} {name} {}", super::trouble::fate(last));
        writeln!(out, "\n{}", paint.with(DIM, &line))?;
    }
    // The names above say all that a notice about them does, and more.
    let mut findings = diagnosis.findings.clone();
    findings.retain(|it| it.kind != Kind::LookupFailed || it.is_fault());
    finding::print_all(out, paint, &findings)?;
    print_cloud_verdicts(out, paint, aws.as_deref())
}

/// Prints what a pod was last told.
pub(super) fn print_answers(
    out: &mut impl Write,
    paint: Paint,
    answers: &[HeldAnswer],
) -> io::Result<()> {
    if !answers.is_empty() {
        writeln!(out, "\nLast answers")?;
    }
    let shown = paint.at_most(MAX_ANSWERS);
    for HeldAnswer { name, time, address, ttl, stale, message, .. } in answers.iter().take(shown) {
        let plain = format!("{name} was {address} at {} (TTL {ttl} s)", paint.time(*time));
        paint.paragraph(out, "  -", if stale.is_empty() { &plain } else { message })?;
    }
    finding::print_rest(out, "  and", answers.len().saturating_sub(shown), "other name")
}

/// Prints those of the cloud's verdicts that no finding has told already.
pub(super) fn print_cloud_verdicts(
    out: &mut impl Write,
    paint: Paint,
    verdicts: Option<&[CloudVerdict]>,
) -> io::Result<()> {
    let mut untold = verdicts.into_iter().flatten().filter(|verdict| !verdict.confirms_a_finding);
    untold.try_for_each(|verdict| print_cloud_verdict(out, paint, verdict))
}

pub(super) fn print_denial(
    out: &mut impl Write,
    paint: Paint,
    denial: &PolicyDenial,
) -> io::Result<()> {
    writeln!(out, "\n{}", paint.with(BAD, &format!("POLICY {}", denial.policies.join(", "))))?;
    paint.paragraph(out, "  why: ", &denial.message)?;
    let colon = if denial.rule.is_empty() { "" } else { ":" };
    paint.paragraph(out, "  next:", &format!("{}{colon}", denial.next_step))?;
    denial
        .rule
        .iter()
        .try_for_each(|line| writeln!(out, "        {}", paint.with(Style::new(), line)))
}

/// Prints a name that did not resolve, with why.
fn print_missed(out: &mut impl Write, paint: Paint, missed: &FailedLookup) -> io::Result<()> {
    let qtype = if missed.qtype == "A" { String::new() } else { format!(" {}", missed.qtype) };
    let heading = format!(
        "LOOKUP {}{qtype}: {}",
        missed.name,
        title(&missed.outcome, missed.cause.as_deref())
    );
    let since = if missed.has_since_resolved { ", and it has resolved since" } else { "" };
    let last = paint.time(missed.last_seen);
    let about = format!("({}, last at {last}{since})", count(missed.count, "time"));
    let style = if missed.has_since_resolved { DOUBT } else { BAD };
    writeln!(out)?;
    paint.headline(out, style, &heading, &about)?;
    paint.paragraph(out, "  why: ", &missed.message)?;
    // A finding below has the step for a query that failed.
    if missed.finding.is_none() {
        paint.paragraph(out, "  next:", &missed.next_step)?;
    }
    Ok(())
}

/// Prints where a route leads, and how many queries passed each of its hops.
fn print_route(out: &mut impl Write, paint: Paint, route: &PodRoute) -> io::Result<()> {
    let hops = &route.hops;
    let was_translated = hops.translated > 0;
    let mut title = route.nameserver.map_or("other servers".into(), |ip| ip.to_string());
    // Under socket load balancing the query is addressed to the DNS pod itself.
    if let Some(backend) = route.backend.as_ref().filter(|it| was_translated || it.pod.is_some()) {
        title = if was_translated { format!("{title} -> {backend}") } else { backend.to_string() };
        if let Some(node) = &backend.node {
            title += &format!(" on {node}");
        }
    }
    if let Some(cache) = route.via {
        title = format!("From the cache at {cache}, for all its clients: {title}");
    }
    match &route.transport {
        Some(Word::Known(transport)) => title += &format!(", {}", transport.name()),
        Some(Word::Unknown(word)) => title += &format!(", {word}"),
        None => {}
    }
    let took = route.percentiles.phrase().map(|phrase| format!(" ({phrase})")).unwrap_or_default();
    writeln!(out)?;
    paint.headline(out, BOLD, &title, took.trim())?;

    let mut counts = vec![("asked", Some(hops.asked))];
    counts.extend(was_translated.then_some(("translated", Some(hops.translated))));
    counts.extend([
        ("left", Some(hops.left)),
        ("arrived", hops.arrived),
        ("answered", hops.answered),
        ("returned", Some(hops.returned)),
    ]);
    let mut shown = Vec::new();
    let mut before = hops.asked;
    for (name, passed) in counts {
        let Some(passed) = passed else {
            shown.push(paint.with(DOUBT, &format!("{name} ?")));
            continue;
        };
        // The hop at which queries went missing is the one to look at.
        let style = match passed {
            _ if passed < before => BAD,
            0 => DIM,
            _ => GOOD,
        };
        shown.push(paint.with(style, &format!("{name} {passed}")));
        before = passed;
    }
    writeln!(out, "  {}", shown.join(" > "))?;
    Ok(())
}

fn print_cloud_verdict(
    out: &mut impl Write,
    paint: Paint,
    verdict: &CloudVerdict,
) -> io::Result<()> {
    let CloudVerdict { source, backend, transport, .. } = verdict;
    let (style, word) = match verdict.allowed {
        Some(true) => (GOOD, "AWS allows it"),
        Some(false) => (BAD, "AWS denies it"),
        None => (DOUBT, "AWS cannot tell"),
    };
    let title = format!("{word}: {} from {source} to {backend}", transport.name());
    writeln!(out, "\n{}", paint.with(style, &title))?;
    paint.paragraph(out, "  rule:", &verdict.message)?;
    for denial in &verdict.denials {
        writeln!(out, "  {}", paint.with(Style::new(), &denial.command))?;
    }
    Ok(())
}
