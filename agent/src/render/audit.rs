//! The text of `check`.

use std::io::{self, Write};

use whydns_core::{health::Health, versions::Word};

use super::{
    finding,
    paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint},
};
use crate::protocol::audit::{Audit, Grade, Item};

pub fn print(out: &mut impl Write, paint: Paint, audit: &Audit) -> io::Result<()> {
    let node = audit.node.as_deref().unwrap_or("this node");
    writeln!(out, "{}", paint.with(BOLD, &format!("DNS on {node}")))?;
    print_items(out, paint, &audit.checks)?;
    for spot in &audit.blind_spots {
        let text = match spot.remedy() {
            Some(remedy) => format!("{}. {remedy}", spot.message),
            None => spot.message.clone(),
        };
        paint.item(out, DOUBT, "blind", &spot.code.to_string(), &text)?;
    }
    let mut findings: Vec<_> = audit.findings.iter().collect();
    findings.sort_by_key(|record| (record.severity(), record.caused_by.is_some()));
    for record in findings {
        writeln!(out)?;
        finding::print(out, paint, record)?;
    }
    let (style, verdict) = match audit.healthy {
        Health::Healthy | Health::Idle => (GOOD, "No fault found."),
        Health::Failing => (BAD, "A fault was found."),
        Health::Uncertain => (DOUBT, "No fault found, but a blind spot could hide one."),
    };
    writeln!(out, "\n{}", paint.with(style, verdict))
}

/// Prints a checklist.
pub(super) fn print_items(out: &mut impl Write, paint: Paint, items: &[Item]) -> io::Result<()> {
    for Item { name, status, message } in items {
        let (style, grade) = match status {
            Word::Known(Grade::Ok) => (GOOD, "ok"),
            Word::Known(Grade::Note) => (DOUBT, "note"),
            Word::Known(Grade::Fault) => (BAD, "FAULT"),
            Word::Known(Grade::Skipped) => (DIM, "n/a"),
            Word::Unknown(grade) => (DOUBT, &**grade),
        };
        paint.item(out, style, grade, name, message)?;
    }
    Ok(())
}
