//! Makes text safe for a terminal, wraps it, and colours it if colour is wanted.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use whydns_core::wire::printable;

pub const BAD: Style = AnsiColor::Red.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBT: Style = AnsiColor::Yellow.on_default();
pub const DIM: Style = Style::new().dimmed();
pub const BOLD: Style = Style::new().bold();

/// The column at which paragraphs are wrapped.
const WRAP: usize = 100;

/// Styles text, or leaves it plain.
#[derive(Clone, Copy, Debug)]
pub struct Paint {
    pub is_coloured: bool,
}

impl Paint {
    /// Uses colour if standard output is a terminal, unless `NO_COLOR` or `CLICOLOR_FORCE` decides.
    pub fn for_stdout() -> Self {
        let choice = anstream::AutoStream::choice(&io::stdout());
        Self { is_coloured: choice != anstream::ColorChoice::Never }
    }

    /// Returns `text` in `style`, with anything that could control a terminal escaped.
    pub fn with(self, style: Style, text: &str) -> String {
        let text = printable(text);
        if self.is_coloured { format!("{style}{text}{style:#}") } else { text.into_owned() }
    }

    /// Writes `text` after `label`, and indents its further lines to where it began.
    pub fn paragraph(self, out: &mut impl Write, label: &str, text: &str) -> io::Result<()> {
        write!(out, "{}", self.with(BOLD, label))?;
        wrap(out, label.len(), text)
    }

    /// Writes a paragraph of the fields that only a newer agent knows, if there are any.
    pub fn also(self, out: &mut impl Write, pairs: impl Iterator<Item = String>) -> io::Result<()> {
        let pairs: Vec<_> = pairs.collect();
        if pairs.is_empty() { Ok(()) } else { self.paragraph(out, "  also:", &pairs.join(" ")) }
    }

    /// Writes one row of a checklist, with its grade in `style`.
    pub fn item(
        self,
        out: &mut impl Write,
        style: Style,
        grade: &str,
        name: &str,
        text: &str,
    ) -> io::Result<()> {
        let grade = format!("{grade:5}");
        let name = format!("{:20}", printable(name));
        write!(out, "  {} {name}", self.with(style, &grade))?;
        wrap(out, 3 + grade.len() + name.len(), text)
    }
}

/// Writes `text` on a line that already has `indent` columns, and wraps it with that indent.
fn wrap(out: &mut impl Write, indent: usize, text: &str) -> io::Result<()> {
    let mut column = indent;
    let mut in_command = false;
    let text = printable(text);
    // A command in backticks counts as one word, so that it stays on one line and can be copied.
    let words = text.split(|c| {
        in_command ^= c == '`';
        c == ' ' && !in_command
    });
    for word in words {
        if column > indent && column + 1 + word.len() > WRAP {
            write!(out, "\n{:indent$}", "")?;
            column = indent;
        }
        write!(out, " {word}")?;
        column += 1 + word.len();
    }
    writeln!(out)
}
