//! The text of `check`.

use std::io::{self, Write};

use whydns_core::{health::Health, phrases::count};
use whydns_diagnose::model::{Check, Diagnosis, Grade, SharedBlindSpot};

use super::{
    coverage::by_reason,
    finding,
    paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint},
};

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    let node =
        diagnosis.audit.as_ref().and_then(|audit| audit.node.as_deref()).unwrap_or("this node");
    writeln!(out, "{}", paint.with(BOLD, &format!("DNS on {node}")))?;
    print_items(out, paint, &diagnosis.checks)?;
    for SharedBlindSpot { spot, .. } in &diagnosis.coverage.blind_spots {
        let text = match whydns_diagnose::remedy(spot) {
            Some(remedy) => format!("{}. {remedy}", spot.message),
            None => spot.message.clone(),
        };
        paint.item(out, DOUBT, "note", &spot.code.to_string(), &text)?;
    }
    for text in by_reason(&diagnosis.coverage.silent_nodes) {
        paint.paragraph(out, "  silent:", &text)?;
    }
    finding::print_all(out, paint, &diagnosis.findings)?;
    let (style, verdict) = match diagnosis.healthy {
        Health::Healthy | Health::Idle => (GOOD, "No fault found."),
        Health::Failing => (BAD, "A fault was found."),
        Health::Uncertain => (DOUBT, "No fault found, but a blind spot could hide one."),
    };
    writeln!(out, "\n{}", paint.with(style, verdict))
}

/// Prints a checklist. The checks that passed share a line, unless all is to be shown.
pub(super) fn print_items(out: &mut impl Write, paint: Paint, items: &[Check]) -> io::Result<()> {
    let (passed, others): (Vec<_>, Vec<_>) =
        items.iter().partition(|it| it.status == Grade::Ok && !paint.is_wide);
    if !passed.is_empty() {
        let names = Vec::from_iter(passed.iter().map(|it| it.name.replace('_', " ")));
        paint.item(out, GOOD, "ok", &count(passed.len(), "check"), &names.join(", "))?;
    }
    for Check { name, status, message } in others {
        let (style, grade) = match status {
            Grade::Ok => (GOOD, "ok"),
            Grade::Note => (DOUBT, "note"),
            Grade::Fault => (BAD, "FAULT"),
            Grade::Skipped => (DIM, "n/a"),
        };
        paint.item(out, style, grade, name, message)?;
    }
    Ok(())
}
