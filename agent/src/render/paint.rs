//! Text that is safe in a terminal, wrapped, and perhaps coloured.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use whydns_core::{
    diagnose::{Finding, Kind},
    record::FindingState,
    wire::printable,
};

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBT: Style = AnsiColor::Yellow.on_default();
pub const DIM: Style = Style::new().dimmed();
pub const BOLD: Style = Style::new().bold();

const WRAP: usize = 100;

/// Styles text, or leaves it plain.
#[derive(Clone, Copy, Debug)]
pub struct Paint(pub bool);

impl Paint {
    /// Colour if standard output is a terminal, unless `NO_COLOR` or `CLICOLOR_FORCE` says otherwise.
    pub fn for_stdout() -> Self {
        Self(anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never)
    }

    /// `text`, made safe for a terminal, in `style`.
    pub fn with(self, style: Style, text: &str) -> String {
        let text = printable(text);
        if self.0 { format!("{style}{text}{style:#}") } else { text.into_owned() }
    }

    /// Writes `text` after `label`, wrapped under its own start.
    pub fn paragraph(self, out: &mut impl Write, label: &str, text: &str) -> io::Result<()> {
        write!(out, "{}", self.with(BOLD, label))?;
        Self::wrap(out, label.len(), text)
    }

    /// Writes one row of a checklist.
    pub fn item(
        self,
        out: &mut impl Write,
        style: Style,
        grade: &str,
        name: &str,
        text: &str,
    ) -> io::Result<()> {
        let name = format!("{:20}", printable(name));
        write!(out, "  {} {name}", self.with(style, grade))?;
        Self::wrap(out, 3 + grade.len() + name.len(), text)
    }

    fn wrap(out: &mut impl Write, indent: usize, text: &str) -> io::Result<()> {
        let mut column = indent;
        let mut in_command = false;
        let text = printable(text);
        // A command stays on one line, so that it can be copied.
        let words = text.split(|c| {
            in_command ^= c == '`';
            c == ' ' && !in_command
        });
        for word in words {
            if column > indent && column + 1 + word.len() > WRAP {
                write!(out, "\n{:1$}", "", indent)?;
                column = indent;
            }
            write!(out, " {word}")?;
            column += 1 + word.len();
        }
        writeln!(out)
    }

    pub fn finding(self, out: &mut impl Write, finding: &Finding) -> io::Result<()> {
        self.finding_with(out, finding, &[])
    }

    /// The same, with `more` labelled lines before the next step.
    pub fn finding_with(
        self,
        out: &mut impl Write,
        finding: &Finding,
        more: &[(&str, String)],
    ) -> io::Result<()> {
        let (style, word) = match (finding.state, finding.kind) {
            (FindingState::Resolved, _) => (GOOD, "RESOLVED"),
            (_, Kind::BlindSpot) => (DOUBT, "NOTE"),
            (_, Kind::SearchPath) => (DOUBT, "ADVICE"),
            _ => (BAD, "FAULT"),
        };
        let resolved = finding.state == FindingState::Resolved;
        let [since, time] = [finding.since, finding.time].map(|time| time.strftime("%T"));
        let span = if resolved { format!("{since} to {time}") } else { format!("since {since}") };
        let about = format!("({}, {span} UTC)", finding.confidence);
        writeln!(
            out,
            "{} {}",
            self.with(style, &format!("{word} {}", finding.title())),
            self.with(DIM, &about)
        )?;
        self.paragraph(out, if resolved { "  was: " } else { "  seen:" }, &finding.message)?;
        more.iter().try_for_each(|(label, text)| self.paragraph(out, label, text))?;
        // In a trace, the step was printed when the finding opened.
        if resolved && more.is_empty() {
            Ok(())
        } else {
            self.paragraph(out, "  next:", &finding.next_step)
        }
    }
}
