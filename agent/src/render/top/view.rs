//! Draws `top`: findings first, then paths, workloads, latency and failing names.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style},
    text::{Line, Span},
    widgets::{Block, Paragraph, Row, Table as Grid, Wrap},
};
use whydns_core::{phrases::count, wire::printable};

use super::model::{LATENCIES, Model, Ranking, TopCounts, WINDOW_SECONDS};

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
    let halves = |area| Layout::horizontal([Constraint::Fill(1); 2]).areas::<2>(area);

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
    let [paths, workloads] = halves(middle);
    let [latency, names] = halves(bottom);
    frame.render_widget(table("Paths", &totals.paths, palette), paths);
    frame.render_widget(table("Workloads", &totals.workloads, palette), workloads);
    frame.render_widget(bars(&totals, latency), latency);
    let failing = totals
        .failing
        .ranked()
        .into_iter()
        .map(|(name, tally)| Row::new([tally.failed.to_string(), printable(name).into()]));
    frame.render_widget(
        Grid::new(failing, [Constraint::Length(5), Constraint::Fill(1)])
            .block(panel("Failing names")),
        names,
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
        model.gap.iter().map(|(_, message)| labelled("gap".into(), Color::Yellow, message)),
    );
    for (at, finding) in model.findings.iter().enumerate() {
        let colour = if finding.is_fault() { Color::Red } else { Color::Yellow };
        lines.push(labelled(printable(&finding.title()).into(), colour, &finding.message));
        lines.extend((at == 0).then(|| labelled("next:".into(), Color::Cyan, &finding.next_step)));
    }
    let hiding = model
        .ready
        .iter()
        .flat_map(|ready| &ready.blind_spots)
        .filter(|spot| spot.hides_outcomes());
    lines.extend(hiding.map(|spot| labelled("blind".into(), Color::Yellow, &spot.message)));
    if lines.is_empty() {
        lines.push(Line::styled("None", palette.of(Color::Green)));
    }
    lines
}

fn table(title: &str, table: &Ranking, palette: Palette) -> Grid<'static> {
    let row = |name: &str, numbers: [String; 2]| {
        Row::new(
            [Line::raw(printable(name).into_owned())]
                .into_iter()
                .chain(numbers.map(|it| Line::raw(it).right_aligned())),
        )
    };
    let rows = table.ranked().into_iter().map(|(name, tally)| {
        let style = if tally.failed > 0 { palette.of(Color::Red) } else { Style::new() };
        row(name, [tally.queries, tally.failed].map(|count| count.to_string())).style(style)
    });
    let header = row("", ["asked", "failed"].map(String::from)).style(Style::new().dim());
    Grid::new(rows, [Constraint::Fill(1), Constraint::Length(6), Constraint::Length(6)])
        .header(header)
        .block(panel(title))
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
    Paragraph::new(Vec::from_iter(LATENCIES.into_iter().zip(totals.latencies).map(bar)))
        .block(panel("Latency"))
}
