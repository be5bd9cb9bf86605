//! Draws `top`: findings first, then paths, workloads, latency and failing names.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style},
    text::{Line, Span, Text},
    widgets::{Block, Paragraph, Row, Table as Grid, Wrap},
};
use whydns_core::{
    counts::{Latencies, Sum},
    observe::rules::Severity,
    phrases::{count, listed},
    wire::printable,
};
use whydns_diagnose::model::Percentiles;

use super::model::{LATENCIES, Model, Ranking, TopCounts, WINDOW_SECONDS};
use crate::render::{table::shortened, trouble};

/// The columns that the latency bars need, with their frame.
const BARS_WIDTH: u16 = 24;

#[derive(Clone, Copy)]
struct Palette(bool);

impl Palette {
    fn of(self, colour: Color) -> Style {
        if self.0 { Style::new().fg(colour) } else { Style::new() }
    }
}

pub fn draw(frame: &mut Frame<'_>, model: &Model, coloured: bool) {
    let palette = Palette(coloured);
    let totals = model.totals();
    let area = frame.area();
    let lines = findings(model, palette);
    // Lines are wrapped between words, which takes about a twelfth more room than their width.
    let wrapped: usize = lines
        .iter()
        .map(|line| {
            (line.width() + line.width() / 12).div_ceil(usize::from(area.width.max(3) - 2)).max(1)
        })
        .sum();
    let height = (wrapped as u16 + 2).min(area.height.saturating_sub(13).max(3));
    let [title, top, middle, bottom] = Layout::vertical([
        Constraint::Length(1),
        Constraint::Length(height),
        Constraint::Fill(1),
        Constraint::Length(7),
    ])
    .areas(area);

    let node = model.ready.as_ref().and_then(|ready| ready.node.as_deref()).unwrap_or("...");
    let (queries, failed) = totals
        .paths
        .ranked()
        .iter()
        .fold((0, 0), |(all, bad), (_, it)| (all + it.queries, bad + it.failed));
    let heading = format!(
        "whydns on {}: {}, {failed} failed in the last {WINDOW_SECONDS} s (q quits)",
        printable(node),
        count(queries, "query")
    );
    frame.render_widget(Line::styled(heading, Style::new().bold()), title);
    frame.render_widget(
        Paragraph::new(lines)
            .wrap(Wrap { trim: true })
            .block(panel(&format!("Findings ({})", model.findings.len()))),
        top,
    );
    let [paths, workloads] = Layout::horizontal([Constraint::Fill(1); 2]).areas(middle);
    frame.render_widget(table("Paths", &totals.paths, paths, palette), paths);
    frame.render_widget(table("Workloads", &totals.workloads, workloads, palette), workloads);
    draw_latency_and_names(frame, &totals, bottom);
}

/// A long name takes its room from the latency bars, and wraps if that is not enough.
fn draw_latency_and_names(frame: &mut Frame<'_>, totals: &TopCounts, area: Rect) {
    let failing = totals.failing.ranked().into_iter().take(area.height.saturating_sub(2).into());
    let names = Text::from_iter(
        failing.map(|(name, tally)| format!("{:<5} {}", tally.failed, printable(name))),
    );
    let left = area.width.saturating_sub(names.width() as u16 + 2).min(area.width / 2);
    let left = if left < BARS_WIDTH { 0 } else { left };
    let [latency, rest] =
        Layout::horizontal([Constraint::Length(left), Constraint::Fill(1)]).areas(area);
    frame.render_widget(bars(totals, latency), latency);
    frame.render_widget(
        Paragraph::new(names).wrap(Wrap { trim: false }).block(panel("Failing names")),
        rest,
    );
}

fn panel(title: &str) -> Block<'static> {
    Block::bordered().title(format!(" {title} "))
}

fn findings(model: &Model, palette: Palette) -> Vec<Line<'static>> {
    let text = |text: &str| Span::raw(printable(text).into_owned());
    let labelled = |label: String, colour, rest: &str| {
        Line::from(vec![Span::styled(label + " ", palette.of(colour).bold()), text(rest)])
    };
    let mut lines = Vec::from_iter(
        model.gap.iter().map(|(_, message)| labelled("Missed:".into(), Color::Yellow, message)),
    );
    let is_open = |id: &String| model.findings.iter().any(|finding| finding.id == *id);
    let causes = model.findings.iter().filter(|it| !it.caused_by.as_ref().is_some_and(is_open));
    for (at, cause) in causes.enumerate() {
        let colour = if cause.is_fault() { Color::Red } else { Color::Yellow };
        let severity = cause.severity().to_string().to_uppercase();
        lines.push(labelled(
            format!("{severity} {}:", printable(&trouble::heading(cause))),
            colour,
            &cause.message,
        ));
        let symptoms = model.findings.iter().filter(|it| it.caused_by.as_ref() == Some(&cause.id));
        let mut titles: Vec<_> = symptoms.map(trouble::clause).collect();
        titles.dedup();
        lines.extend(
            (!titles.is_empty()).then(|| labelled("Leads to:".into(), colour, &listed(&titles))),
        );
        let has_step = at == 0 && cause.severity() != Severity::Notice;
        lines.extend(has_step.then(|| labelled("Next:".into(), Color::Cyan, &cause.next_step)));
    }
    let hiding = model
        .ready
        .iter()
        .flat_map(|ready| &ready.blind_spots)
        .filter(|spot| spot.hides_outcomes());
    lines.extend(hiding.map(|spot| labelled("Blind spot:".into(), Color::Yellow, &spot.message)));
    if lines.is_empty() {
        lines.push(Line::styled("None", palette.of(Color::Green)));
    }
    lines
}

/// A table of counts. It also has each row's percentiles, if the names leave room for them in `area`.
fn table(title: &str, table: &Ranking, area: Rect, palette: Palette) -> Grid<'static> {
    const WIDTHS: [u16; 4] = [6, 6, 8, 8];
    let room_beside = |widths: &[u16]| {
        usize::from(area.width.saturating_sub(2 + widths.iter().map(|it| it + 1).sum::<u16>()))
    };
    let is_timed = table.ranked().iter().all(|(name, _)| name.len() <= room_beside(&WIDTHS));
    let widths = if is_timed { &WIDTHS[..] } else { &WIDTHS[..2] };
    let row = |name: &str, numbers: [String; 4]| {
        let numbers =
            numbers.into_iter().take(widths.len()).map(|it| Line::raw(it).right_aligned());
        let name = shortened(&printable(name), room_beside(widths));
        Row::new([Line::raw(name)].into_iter().chain(numbers))
    };
    let rows = table.ranked().into_iter().map(|(name, tally)| {
        let style = if tally.failed > 0 { palette.of(Color::Red) } else { Style::new() };
        let [p50, p99] =
            Percentiles::of(&tally.latencies).each().unwrap_or(["-", "-"].map(String::from));
        row(name, [tally.queries.to_string(), tally.failed.to_string(), p50, p99]).style(style)
    });
    let header =
        row("", ["asked", "failed", "p50", "p99"].map(String::from)).style(Style::new().dim());
    let widths =
        [Constraint::Fill(1)].into_iter().chain(widths.iter().copied().map(Constraint::Length));
    Grid::new(rows, widths).header(header).block(panel(title))
}

fn bars(totals: &TopCounts, area: Rect) -> Paragraph<'static> {
    let most = totals.latencies.into_iter().max().unwrap_or(0).max(1);
    let room = u64::from(area.width.saturating_sub(18));
    let bar = |((_, label), count): ((u64, &str), u64)| {
        Line::raw(format!(
            "{label:>6} {count:>7} {}",
            "█".repeat((count * room).div_ceil(most) as usize)
        ))
    };
    let mut latencies = Latencies::default();
    totals.paths.ranked().iter().for_each(|(_, tally)| latencies.merge(&tally.latencies));
    let percentiles = Percentiles::of(&latencies).phrase();
    let title = percentiles.map_or("Latency".into(), |phrase| format!("Latency: {phrase}"));
    Paragraph::new(Vec::from_iter(LATENCIES.into_iter().zip(totals.latencies).map(bar)))
        .block(panel(&title))
}
