//! The text of `resolve`: the lookup's steps, what each backend says, and last of all the cause.

use std::io::{self, Write};

use whydns_core::{observe::rules::Kind, phrases::listed, record::Query, wire::printable};
use whydns_diagnose::model::{BackendAnswer, Diagnosis, LookupDiagnosis, PodDiagnosis};

use super::{
    check::print_items,
    explain::{print_cloud_verdicts, print_denial},
    finding,
    paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint},
    status::print_blind_spots,
    trace::{fits, latency, print_result, result},
};

/// The cells of a row before its result: the server, the type, the name and the latency.
type Cells = [String; 4];

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    let Some((PodDiagnosis { pod, node, policies, aws, .. }, lookup)) =
        diagnosis.pod.as_ref().zip(diagnosis.lookup.as_ref())
    else {
        return Ok(());
    };
    let LookupDiagnosis { name, libc, .. } = lookup;
    let addresses = listed(&lookup.addresses);
    let (style, verdict) = match (lookup.resolved, &lookup.cause) {
        (true, None) => (GOOD, format!("{name} resolves to {addresses}")),
        (true, Some(_)) => (DOUBT, format!("{name} resolved to {addresses}, but not all is well")),
        (false, _) => (BAD, format!("{name} does not resolve")),
    };
    let how = format!("Looked up as {libc} would, in {}.", latency(lookup.duration_us));
    paint.headline(out, style, &format!("{verdict} for {pod} on {node}."), &how)?;
    print_blind_spots(out, paint, &diagnosis.coverage.blind_spots)?;
    for note in &lookup.notes {
        paint.paragraph(out, "  note:  ", note)?;
    }
    writeln!(out)?;
    print_items(out, paint, &diagnosis.checks)?;

    let steps = lookup
        .tried
        .iter()
        .map(|query| (cells(query.asked.server_label(), query), result(query, paint)));
    print_table(out, paint, ["THE LOOKUP ASKED", "NAME"], steps.collect())?;
    let backends = lookup.backends.iter().map(|answer| backend_row(answer, paint));
    print_table(out, paint, ["EACH BACKEND, DIRECTLY", "LAST NAME TRIED"], backends.collect())?;

    for denial in policies {
        print_denial(out, paint, denial)?;
    }
    print_cloud_verdicts(out, paint, aws.as_deref())?;
    // The conclusion says all that a finding about the lookup does, and more.
    let mut findings = diagnosis.findings.clone();
    findings.retain(|it| it.kind != Kind::LookupFailed);
    finding::print_all(out, paint, &findings)?;
    match (&lookup.cause, &lookup.next_step) {
        _ if findings.iter().any(|it| Some(&it.id) == lookup.finding.as_ref()) => Ok(()),
        (Some(cause), Some(next_step)) => {
            writeln!(out, "\n{}", paint.with(BAD, &format!("CAUSE {cause}")))?;
            paint.paragraph(out, "  why: ", &lookup.message)?;
            paint.paragraph(out, "  next:", next_step)
        }
        _ => writeln!(out, "\n{}.", paint.with(BOLD, &lookup.message)),
    }
}

fn cells(server: String, Query { asked, .. }: &Query) -> Cells {
    let qtype = asked.qtype.as_deref().unwrap_or("-");
    let name = asked.name.as_deref().unwrap_or("-");
    let took = asked.latency_us.map_or("-".into(), latency);
    [&server, qtype, name, &took].map(|cell| printable(cell).into_owned())
}

fn backend_row(answer: &BackendAnswer, paint: Paint) -> (Cells, String) {
    let BackendAnswer { backend, transport, queries, failed, query, .. } = answer;
    let place = backend.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    let mut result = result(query, paint);
    if *queries > 1 && *failed > 0 {
        result += &paint.with(DIM, &format!(" ({failed} of {queries})"));
    }
    (cells(format!("{backend}{place} {transport}"), query), result)
}

/// Prints a table if it fits the terminal uncut, and otherwise two lines for each query.
fn print_table(
    out: &mut impl Write,
    paint: Paint,
    [server_title, name_title]: [&str; 2],
    rows: Vec<(Cells, String)>,
) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let titles = [server_title, "TYPE", name_title, "LATENCY"].map(String::from);
    let width =
        |at: usize| rows.iter().map(|(row, _)| row[at].len()).fold(titles[at].len(), usize::max);
    let [server_width, type_width, name_width, latency_width] = std::array::from_fn(width);
    let aligned = |[server, qtype, name, took]: &Cells| {
        format!(
            "{server:server_width$}  {qtype:type_width$}  {name:name_width$}  {took:>latency_width$}"
        )
    };
    if rows.iter().all(|(row, result)| fits(paint, &aligned(row), result)) {
        writeln!(out, "\n{}", paint.with(BOLD, &format!("{}  RESULT", aligned(&titles))))?;
        return rows.iter().try_for_each(|(row, it)| writeln!(out, "{}  {it}", aligned(row)));
    }
    writeln!(out, "\n{}", paint.with(BOLD, server_title))?;
    for ([server, qtype, name, took], result) in &rows {
        print_result(out, paint, 4, &format!("  {qtype} {name}"), result)?;
        paint.paragraph(out, "   ", &format!("{server}, {took}"))?;
    }
    Ok(())
}
