//! The text of `resolve`: the lookup's steps, what each backend says, and last of all the cause.

use std::io::{self, Write};

use whydns_core::{diagnose::Kind, phrases::listed, record::Query, wire::printable};

use super::{
    audit::print_items,
    explain::{print_cloud_verdicts, print_denial},
    finding,
    paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint},
    status::print_blind_spots,
    table::{narrow, shortened},
    trace::{RESULT_ROOM, latency, result},
};
use crate::protocol::probed::{BackendAnswer, Resolution};

/// The cells of a row before its result: the server, the type, the name and the latency.
type Cells = [String; 4];

pub fn print(out: &mut impl Write, paint: Paint, resolution: &Resolution) -> io::Result<()> {
    let Resolution { pod, node, name, libc, conclusion, .. } = resolution;
    let addresses = listed(&resolution.addresses);
    let (style, verdict) = match (resolution.resolved, &conclusion.cause) {
        (true, None) => (GOOD, format!("{name} resolves to {addresses}")),
        (true, Some(_)) => (DOUBT, format!("{name} resolved to {addresses}, but not all is well")),
        (false, _) => (BAD, format!("{name} does not resolve")),
    };
    let how = format!("Looked up as {libc} would, in {}.", latency(resolution.duration_us));
    paint.headline(out, style, &format!("{verdict} for {pod} on {node}."), &how)?;
    print_blind_spots(out, paint, &resolution.blind_spots)?;
    for note in &resolution.notes {
        paint.paragraph(out, "  note:  ", note)?;
    }
    writeln!(out)?;
    print_items(out, paint, &resolution.configuration)?;

    let steps = resolution
        .tried
        .iter()
        .map(|query| (cells(query.asked.server_label(), query), result(query, paint)));
    print_table(out, paint, ["THE LOOKUP ASKED", "NAME"], steps.collect())?;
    let backends = resolution.backends.iter().map(|answer| backend_row(answer, paint));
    print_table(out, paint, ["EACH BACKEND, DIRECTLY", "LAST NAME TRIED"], backends.collect())?;

    for denial in &resolution.policies {
        print_denial(out, paint, denial)?;
    }
    print_cloud_verdicts(out, paint, resolution.aws.as_deref())?;
    // The conclusion says all that a finding about the lookup does, and more.
    let mut findings = resolution.findings.clone();
    findings.retain(|it| it.record.kind != Kind::LookupFailed);
    finding::print_all(out, paint, &findings)?;
    match (&conclusion.cause, &conclusion.next_step) {
        _ if conclusion.is_a_finding => Ok(()),
        (Some(cause), Some(next_step)) => {
            writeln!(out, "\n{}", paint.with(BAD, &format!("CAUSE {cause}")))?;
            paint.paragraph(out, "  why: ", &conclusion.message)?;
            paint.paragraph(out, "  next:", next_step)
        }
        _ => writeln!(out, "\n{}.", paint.with(BOLD, &conclusion.message)),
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
    let mut names = [server_width, name_width];
    narrow(&mut names, paint.room().saturating_sub(type_width + latency_width + RESULT_ROOM));
    let [server_width, name_width] = names;
    let aligned = |[server, qtype, name, took]: &Cells| {
        let server = shortened(server, server_width);
        let name = shortened(name, name_width);
        format!(
            "{server:server_width$}  {qtype:type_width$}  {name:name_width$}  {took:>latency_width$}"
        )
    };
    writeln!(out, "\n{}", paint.with(BOLD, &format!("{}  RESULT", aligned(&titles))))?;
    rows.iter().try_for_each(|(row, result)| writeln!(out, "{}  {result}", aligned(row)))
}
