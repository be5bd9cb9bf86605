//! The text of `audit`: the risks, with the worst first.

use std::io::{self, Write};

use whydns_core::phrases::{count, listed};
use whydns_diagnose::model::{Diagnosis, Level, Source};

use super::{
    diagnose::print_list,
    finding::print_rest,
    paint::{BAD, DIM, DOUBT, GOOD, Paint},
};

/// The most risks of one code that are listed.
const MAX_ALIKE: usize = 3;

pub fn print(out: &mut impl Write, paint: Paint, diagnosis: &Diagnosis) -> io::Result<()> {
    let Diagnosis { risks, checks, not_checked, .. } = diagnosis;
    let style_of = |level| match level {
        Level::High => BAD,
        Level::Medium => DOUBT,
        Level::Low => DIM,
    };
    let levels = risks
        .chunk_by(|a, b| a.level == b.level)
        .map(|alike| format!("{} {}", alike.len(), alike[0].level));
    let (style, verdict) = match risks.first() {
        Some(worst) => (
            style_of(worst.level),
            format!("{} to DNS: {}.", count(risks.len(), "risk"), listed(levels)),
        ),
        None if not_checked.is_empty() => (GOOD, "No risk to DNS was found.".into()),
        None => (DOUBT, "No risk to DNS was found, but not everything could be read.".into()),
    };
    paint.headline(out, style, &verdict, "")?;
    for alike in risks.chunk_by(|a, b| (a.level, a.code) == (b.level, b.code)) {
        for risk in alike.iter().take(paint.at_most(MAX_ALIKE)) {
            let place =
                risk.source.as_ref().map(|Source { file, line }| format!(" at {file}:{line}"));
            let title = format!(
                "{} {}{}",
                risk.level.to_string().to_uppercase(),
                risk.code,
                place.unwrap_or_default()
            );
            writeln!(out, "\n{}", paint.with(style_of(risk.level), &title))?;
            paint.paragraph(out, " ", &format!("{}.", risk.message))?;
            paint.paragraph(out, "  Fix:", &risk.fix)?;
        }
        print_rest(
            out,
            "  and",
            alike.len().saturating_sub(paint.at_most(MAX_ALIKE)),
            "more such risk",
        )?;
    }
    print_list(
        out,
        paint,
        "From the agents",
        &Vec::from_iter(checks.iter().map(|it| it.message.clone())),
    )?;
    print_list(out, paint, "Not checked", not_checked)
}
