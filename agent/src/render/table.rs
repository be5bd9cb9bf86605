//! Prints a table of text that fits the terminal.

use std::io::{self, Write};

use whydns_core::wire::printable;

use super::paint::{BOLD, Paint};

/// The narrowest that a column of names is made.
pub const NARROWEST: usize = 12;

/// Cuts the middle out of `text`, so that it has at most `width` characters.
/// Both ends stay, because they tell pods and names apart.
pub fn shortened(text: &str, width: usize) -> String {
    if text.len() <= width {
        return text.into();
    }
    let tail = width.saturating_sub(1) / 2;
    let head_end = text.floor_char_boundary(width.saturating_sub(1) - tail);
    let tail_start = text.ceil_char_boundary(text.len() - tail);
    format!("{}~{}", &text[..head_end], &text[tail_start..])
}

/// Narrows the widest of `widths` in turn, until they add up to `room` or none can be narrower.
pub fn narrow(widths: &mut [usize], room: usize) {
    while widths.iter().sum::<usize>() > room
        && let Some(widest) = widths.iter_mut().max().filter(|width| **width > NARROWEST)
    {
        *widest -= 1;
    }
}

/// Prints `rows` under `titles`. The first `names` columns are text, and the others are figures.
pub fn print<const N: usize>(
    out: &mut impl Write,
    paint: Paint,
    titles: [&str; N],
    names: usize,
    rows: &[[String; N]],
) -> io::Result<()> {
    let width_of = |at: usize| {
        rows.iter().map(|row| printable(&row[at]).len()).fold(titles[at].len(), usize::max)
    };
    let mut widths: [usize; N] = std::array::from_fn(width_of);
    let figures: usize = widths[names..].iter().sum();
    narrow(&mut widths[..names], paint.room().saturating_sub(figures + 2 * (N - 1)));
    let line = |cells: [&str; N]| {
        let cell = |at: usize| {
            let width = widths[at];
            let text = shortened(&printable(cells[at]), width);
            if at < names { format!("{text:width$}") } else { format!("{text:>width$}") }
        };
        Vec::from_iter((0..N).map(cell)).join("  ")
    };
    writeln!(out, "\n{}", paint.with(BOLD, &line(titles)))?;
    rows.iter().try_for_each(|row| writeln!(out, "{}", line(row.each_ref().map(String::as_str))))
}
