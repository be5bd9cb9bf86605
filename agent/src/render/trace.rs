//! Records as aligned, coloured text.

use std::io::{self, Write};

use whydns_core::{
    diagnose::{Leg, Verdict},
    phrases::{count, listed},
    record::{Asked, Query},
    wire::printable,
};

use super::paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint};
use crate::protocol::stream::{Ready, Record, Summary};

const TITLES: [&str; 5] = ["CLIENT", "SERVER", "TYPE", "NAME", "LATENCY"];
/// A column widens to fit what it has shown, up to this.
const MAX_COLUMN: usize = 52;

pub struct Printer {
    paint: Paint,
    widths: [usize; 5],
    needs_header: bool,
}

impl Printer {
    pub fn new(paint: Paint) -> Self {
        Self { paint, widths: [15, 15, 5, 28, 7], needs_header: true }
    }

    pub fn write(&mut self, out: &mut impl Write, record: &Record) -> io::Result<()> {
        let paint = self.paint;
        match record {
            Record::Ready(ready) => self.ready(out, ready),
            Record::Query(query) => self.row(out, &query.asked, &result(query, paint)),
            Record::LateReply(late) => {
                let rcode = late.asked.rcode.as_deref().unwrap_or_default();
                self.row(out, &late.asked, &paint.with(DOUBT, &format!("late reply {rcode}")))
            }
            Record::Finding(finding) => paint.finding(out, finding),
            Record::Gap(gap) => {
                writeln!(out, "{}", paint.with(DOUBT, &format!("GAP {}", gap.message)))
            }
            Record::Summary(summary) => writeln!(out, "{}", paint.with(BOLD, &totals(summary))),
        }
    }

    fn ready(&self, out: &mut impl Write, ready: &Ready) -> io::Result<()> {
        if let Some(node) = &ready.node {
            let line = format!("Tracing DNS on {node}: {}", listed(&ready.interfaces));
            writeln!(out, "{}", self.paint.with(BOLD, &line))?;
        }
        for spot in &ready.blind_spots {
            writeln!(
                out,
                "{} {}",
                self.paint.with(DOUBT, "Blind spot:"),
                printable(&spot.message)
            )?;
        }
        Ok(())
    }

    fn row(&mut self, out: &mut impl Write, asked: &Asked, result: &str) -> io::Result<()> {
        let mut client = asked.client.label();
        if let Some(process) = &asked.client.process {
            client += &format!(" [{process}]");
        }
        if asked.leg != Leg::Client {
            client += &format!(" ({})", asked.leg);
        }
        let server = asked.server_label();
        let latency = asked.latency_us.map_or("-".into(), latency);
        let qtype = asked.qtype.as_deref();
        let name = asked.name.as_deref();
        let cells =
            [&client, &server, qtype.unwrap_or("-"), name.unwrap_or("-"), &latency].map(printable);
        for (width, cell) in self.widths.iter_mut().zip(&cells) {
            *width = cell.len().min(MAX_COLUMN).max(*width);
        }
        let [a, b, c, d, e] = self.widths;
        let line = |time: &str, [client, server, qtype, name, latency]: [&str; 5]| {
            format!("{time:12}  {client:a$}  {server:b$}  {qtype:c$}  {name:d$}  {latency:>e$}")
        };
        if std::mem::take(&mut self.needs_header) {
            writeln!(out, "{}", self.paint.with(DIM, &(line("TIME (UTC)", TITLES) + "  RESULT")))?;
        }
        let time = asked.time.strftime("%T%.3f").to_string();
        writeln!(out, "{}  {result}", line(&time, cells.each_ref().map(|cell| &**cell)))
    }
}

fn result(query: &Query, paint: Paint) -> String {
    let mut notes: Vec<String> = Vec::new();
    let head = match query.verdict {
        Verdict::Ok => paint.with(GOOD, query.asked.rcode.as_deref().unwrap_or("ok")),
        verdict => {
            notes.extend(query.direction.map(|direction| format!("({direction})")));
            notes.extend(query.asked.rcode.as_deref().map(Into::into));
            paint.with(if verdict.is_failure() { BAD } else { DOUBT }, &query.title())
        }
    };
    if let Some(last) = query.answers.iter().rfind(|answer| answer.rtype != "RRSIG") {
        notes.push(last.data.chars().take(MAX_COLUMN).collect());
        notes.extend((query.answers.len() > 1).then(|| format!("+{}", query.answers.len() - 1)));
    }
    notes.extend(query.truncated.then(|| "truncated".into()));
    notes.extend((query.asked.attempts > 1).then(|| count(query.asked.attempts, "attempt")));
    if notes.is_empty() { head } else { format!("{head} {}", paint.with(DIM, &notes.join(" "))) }
}

/// A time in microseconds, in the unit that suits it.
fn latency(microseconds: u64) -> String {
    match microseconds {
        ..10_000 => format!("{:.2}ms", microseconds as f64 / 1e3),
        10_000..1_000_000 => format!("{}ms", microseconds / 1000),
        _ => format!("{:.2}s", microseconds as f64 / 1e6),
    }
}

fn totals(summary: &Summary) -> String {
    let verdicts: Vec<_> =
        summary.verdicts.iter().map(|(verdict, count)| format!("{count} {verdict}")).collect();
    let mut line = count(summary.queries, "query");
    if !verdicts.is_empty() {
        line += &format!(": {}", verdicts.join(", "));
    }
    for (lost, noun) in [(summary.events_lost, "event"), (summary.records_lost, "record")] {
        if lost > 0 {
            line += &format!("; {} lost", count(lost, noun));
        }
    }
    line
}
