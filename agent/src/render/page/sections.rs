//! What the post-mortem says, in order.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use whydns_core::phrases::{count, listed, listed_among, percent};
use whydns_diagnose::{
    model::{ClusterChange, Finding, TrafficSeen},
    victims,
};

use super::{Block, Item, Page};
use crate::{
    flags::zone::in_full,
    render::{
        finding::change_in_words,
        paths::{rows, text_of},
    },
};

/// The most rows in a table.
const MAX_ROWS: usize = 100;
/// The most incidents that are told in full.
const MAX_TOLD: usize = 20;

impl Page {
    /// The faults, in the order in which they began.
    pub(super) fn incidents(&self) -> Vec<&Finding> {
        let mut all = Vec::from_iter(
            self.diagnosis.findings.iter().filter(|it| it.is_fault() && it.caused_by.is_none()),
        );
        all.sort_by_key(|it| it.since);
        all
    }

    /// When an incident's last query failed. Its finding resolves only some time after that.
    pub(super) fn end_of(&self, incident: &Finding) -> Timestamp {
        if incident.is_open() { self.span.end } else { incident.last_seen.unwrap_or(incident.time) }
    }

    fn duration_of(&self, incident: &Finding) -> String {
        let seconds = SignedDuration::from_secs(
            self.end_of(incident).duration_since(incident.since).as_secs().max(1),
        );
        let more = if incident.is_open() {
            " so far"
        } else if incident.is_unfinished {
            " or more"
        } else {
            ""
        };
        format!("{seconds:#}{more}")
    }

    /// The changes that are shown, which are numbered from 1.
    pub(super) fn changes(&self) -> &[ClusterChange] {
        let all = self.diagnosis.changes.as_deref().unwrap_or_default();
        &all[all.len().saturating_sub(MAX_ROWS)..]
    }

    /// The title, and the class that colours it.
    pub(super) fn verdict(&self) -> (&'static str, String) {
        let subject = &self.subject;
        match (self.incidents().len(), &self.diagnosis.failing_lookups) {
            (incidents @ 1.., _) => {
                ("bad", format!("DNS had {}{subject}", count(incidents, "incident")))
            }
            _ if self.diagnosis.traffic.queries == 0 => {
                ("doubt", format!("No queries were seen{subject}"))
            }
            (_, Some(clause)) => ("doubt", format!("Cluster DNS works{subject}, but {clause}")),
            _ if self.caveats.is_empty() => ("good", format!("DNS was healthy{subject}")),
            _ => ("doubt", format!("No fault was found{subject}, but not everything was seen")),
        }
    }

    pub(super) fn blocks(&self) -> Vec<Block> {
        let incidents = self.incidents();
        let mut blocks = vec![Block::Paragraph(self.summary())];
        if !incidents.is_empty() {
            let titles = ["Incident", "Began", "Lasted", "What happened", "Who was hit"]
                .map(String::from)
                .into();
            let each = incidents.iter().take(MAX_ROWS).zip(1..).map(|(it, number)| {
                vec![
                    number.to_string(),
                    in_full(it.since),
                    self.duration_of(it),
                    it.summary(),
                    self.victims_of(it),
                ]
            });
            blocks.push(Block::Table {
                rows: [titles].into_iter().chain(each).collect(),
                figures: 5,
            });
        }
        blocks.extend([Block::Heading("Timeline".into()), Block::Charts]);
        blocks.extend(self.what_changed());
        if !incidents.is_empty() {
            blocks.push(Block::Heading("Incidents".into()));
        }
        blocks.extend(
            incidents.iter().take(MAX_TOLD).zip(1..).map(|(it, number)| self.incident(it, number)),
        );
        if incidents.len() > MAX_TOLD {
            blocks.push(Block::Aside(format!(
                "Those are the first {MAX_TOLD}. Ask about a shorter time for the others."
            )));
        }
        let lesser =
            self.diagnosis.findings.iter().filter(|it| !it.is_fault() && it.caused_by.is_none());
        blocks.extend(section(
            "Also seen",
            lesser.map(|it| {
                let names = if it.names.is_empty() {
                    String::new()
                } else {
                    format!(" ({})", it.names.join(", "))
                };
                format!("From {}: {}{names}", in_full(it.since), it.statement())
            }),
        ));
        blocks.extend(self.paths());
        blocks.extend(section(
            "What was not seen",
            self.caveats.iter().chain(&self.diagnosis.not_checked).cloned(),
        ));
        blocks.push(Block::Aside(format!(
            "Made by whydns {} from {}.",
            crate::VERSION,
            self.source
        )));
        blocks
    }

    fn summary(&self) -> String {
        let TrafficSeen { queries, failed, lookups, failed_lookups, .. } = self.diagnosis.traffic;
        let mut text = format!("From {} to {}, ", in_full(self.span.start), in_full(self.span.end));
        if lookups > 0 {
            text += &format!(
                "{failed_lookups} of {} ({}) and ",
                count(lookups, "lookup"),
                percent(failed_lookups as f64 / lookups as f64)
            );
        }
        text += &format!("{failed} of {} failed.", count(queries, "query"));
        let incidents = self.incidents();
        if let Some(worst) = incidents.iter().max_by_key(|it| it.queries) {
            let which = if incidents.len() > 1 { "worst incident" } else { "incident" };
            text += &format!(
                " The {which} began at {}, lasted {} and hit {}.",
                in_full(worst.since),
                self.duration_of(worst),
                self.victims_of(worst)
            );
            text.extend(worst.changes.iter().filter(|it| it.is_cause).map(|it| {
                format!(" {} just before it, and it ended when that was reverted.", it.what)
            }));
        }
        text
    }

    fn victims_of(&self, incident: &Finding) -> String {
        let workloads = victims(incident, &self.diagnosis.findings);
        match (workloads.is_empty(), incident.affected.is_empty()) {
            (false, _) => listed(workloads),
            (true, false) => {
                listed_among(&incident.affected, incident.clients.max(incident.affected.len()))
            }
            (true, true) => "no known client".into(),
        }
    }

    fn incident(&self, cause: &Finding, number: usize) -> Block {
        let item = |label, text| Item { label, text, diff: Vec::new() };
        let mut items = vec![item("Evidence", cause.message.clone())];
        if !cause.names.is_empty() {
            items.push(item("Names", cause.names.join(", ")));
        }
        if cause.queries > 0 {
            let place = if cause.nodes().is_empty() {
                String::new()
            } else {
                format!(" on {}", listed(cause.nodes()))
            };
            let clients = listed_among(&cause.affected, cause.clients.max(cause.affected.len()));
            items.push(item(
                "Affected",
                format!("{} from {clients}{place}", count(cause.queries, "query")),
            ));
        }
        items.extend(
            cause.spread.iter().flat_map(|it| it.shared.clone()).map(|text| item("Pattern", text)),
        );
        items.extend(cause.changes.iter().map(|it| Item {
            label: "Change",
            text: change_in_words(it, cause, in_full),
            diff: it.diff.clone(),
        }));
        items.extend(cause.other_candidates().map(|it| item("Could be", it.message.clone())));
        items.extend(cause.ruled_out.iter().map(|it| item("Ruled out", it.message.clone())));
        let symptoms =
            self.diagnosis.findings.iter().filter(|it| it.caused_by.as_ref() == Some(&cause.id));
        items.extend(symptoms.map(|it| item("Effect", it.summary())));
        items.push(item("Next step", cause.next_step.clone()));
        Block::Incident {
            title: format!(
                "Incident {number}: {}, for {}",
                in_full(cause.since),
                self.duration_of(cause)
            ),
            items,
        }
    }

    fn what_changed(&self) -> Vec<Block> {
        let Some(all) = &self.diagnosis.changes else { return Vec::new() };
        if all.is_empty() {
            return vec![Block::Aside("whydns knows of no change in that time, or in the half hour before. It does not see a cloud's rules change.".into())];
        }
        let titles = ["Change", "When", "What"].map(String::from).into();
        let each = self
            .changes()
            .iter()
            .zip(1..)
            .map(|(it, number)| vec![format!("C{number}"), in_full(it.time), it.what.clone()]);
        let mut blocks =
            vec![Block::Table { rows: [titles].into_iter().chain(each).collect(), figures: 3 }];
        if all.len() > MAX_ROWS {
            blocks.push(Block::Aside(format!("Those are the last {MAX_ROWS} of {}.", all.len())));
        }
        blocks
    }

    fn paths(&self) -> Vec<Block> {
        let groups = BTreeSet::from_iter(self.diagnosis.paths.iter().map(|cell| &cell.group));
        let all = rows(&self.diagnosis.paths);
        let titles = ["Server".into()]
            .into_iter()
            .chain(groups.iter().map(|it| format!("From {it}")))
            .chain(["p50".into(), "p99".into()]);
        let each = all.iter().take(MAX_ROWS).map(|row| {
            let title = if row.is_removed {
                format!("{} (since removed)", row.title)
            } else {
                row.title.clone()
            };
            let cells = groups.iter().map(|group| {
                row.cells.iter().find(|it| it.group == **group).map_or("-".into(), |it| text_of(it))
            });
            [title].into_iter().chain(cells).chain(row.percentiles()).collect()
        });
        let mut blocks = vec![
            Block::Heading("Failed queries by path".into()),
            Block::Table { rows: [titles.collect()].into_iter().chain(each).collect(), figures: 1 },
        ];
        if all.len() > MAX_ROWS {
            blocks.push(Block::Aside(format!(
                "There are {}.",
                count(all.len() - MAX_ROWS, "more path")
            )));
        }
        blocks
    }
}

fn section(title: &str, items: impl Iterator<Item = String>) -> Vec<Block> {
    let items = Vec::from_iter(items.take(MAX_ROWS));
    if items.is_empty() {
        Vec::new()
    } else {
        vec![Block::Heading(title.into()), Block::List(items)]
    }
}
