//! The text of `check`.

use std::io::{self, Write};

use super::paint::{BAD, BOLD, DIM, DOUBT, GOOD, Paint};
use crate::protocol::audit::{Audit, Grade, Item};

impl Audit {
    pub fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        writeln!(
            out,
            "{}",
            paint.with(BOLD, &format!("DNS on {}", self.node.as_deref().unwrap_or("this node")))
        )?;
        for Item { name, status, message } in &self.checks {
            let (style, word) = match status {
                Grade::Ok => (GOOD, "ok   "),
                Grade::Note => (DOUBT, "note "),
                Grade::Fault => (BAD, "FAULT"),
                Grade::Skipped => (DIM, "n/a  "),
            };
            paint.item(out, style, word, name, message)?;
        }
        for spot in &self.blind_spots {
            paint.item(
                out,
                DOUBT,
                "blind",
                spot.code.into(),
                &format!("{}. {}", spot.message, spot.code.remedy()),
            )?;
        }
        for finding in &self.findings {
            writeln!(out)?;
            paint.finding(out, finding)?;
        }
        let (style, verdict) = match self.healthy {
            Some(true) => (GOOD, "No fault found."),
            Some(false) => (BAD, "A fault was found."),
            None => (DOUBT, "No fault found, but a blind spot could hide one."),
        };
        writeln!(out, "\n{}", paint.with(style, verdict))
    }
}
