//! The post-mortem of `report`. It is made once as a list of blocks, which are written as HTML or as Markdown.

mod charts;
mod html;
mod markdown;
mod sections;

use std::{ops::Range, time::Duration};

use jiff::Timestamp;
use whydns_core::phrases::count;
use whydns_diagnose::model::{Coverage, Diagnosis, Question};

use super::coverage::remarks;

/// A part of the page. Its text is not escaped yet.
enum Block {
    Heading(String),
    Paragraph(String),
    /// A paragraph that says how to read the rest.
    Aside(String),
    List(Vec<String>),
    /// The first row has the titles. The columns from `figures` on hold numbers.
    Table {
        rows: Vec<Vec<String>>,
        figures: usize,
    },
    Incident {
        title: String,
        items: Vec<Item>,
    },
    Charts,
}

struct Item {
    label: &'static str,
    text: String,
    diff: Vec<String>,
}

/// Splits `text` into prose and the commands between backticks, which come second, fourth and so on.
fn prose_and_code(text: &str) -> Vec<&str> {
    if text.matches('`').count().is_multiple_of(2) && !text.contains("``") {
        text.split('`').collect()
    } else {
        vec![text]
    }
}

/// All that the page shows.
pub struct Page {
    /// What it was made from, in words.
    source: String,
    /// The cluster and the namespace that it is about, as a phrase such as " in prod".
    subject: String,
    span: Range<Timestamp>,
    /// The length of the timeline's steps.
    step: Duration,
    diagnosis: Diagnosis,
    /// What could not be seen, in words. If there is any, the lack of a fault proves nothing.
    caveats: Vec<String>,
}

impl Page {
    fn new(
        source: String,
        question: &Question,
        diagnosis: Diagnosis,
        caveats: Vec<String>,
    ) -> Self {
        let window = &question.window;
        let namespace = window.namespace.as_ref().map(|it| format!(" for the namespace {it}"));
        let cluster = diagnosis.cluster.as_ref().map(|it| format!(" in {it}"));
        Self {
            source,
            subject: namespace.into_iter().chain(cluster).collect(),
            span: window.since..window.end(),
            step: window.step.unwrap_or(window.timeline_step()),
            diagnosis,
            caveats,
        }
    }

    pub fn of_cluster(question: &Question, diagnosis: Diagnosis) -> Self {
        let Coverage { nodes_reporting, nodes_total, .. } = diagnosis.coverage;
        let source = format!("the agents of {nodes_reporting} of {}", count(nodes_total, "node"));
        let mut caveats = remarks(&diagnosis.coverage, crate::flags::zone::in_full);
        if question.uses_prometheus {
            caveats.push((
                "note",
                "the timeline has only the nodes that Prometheus showed trouble on".into(),
            ));
        }
        let caveats = caveats.into_iter().map(|(label, text)| format!("{label}: {text}"));
        Self::new(source, question, diagnosis, caveats.collect())
    }

    /// A capture file has no nodes, and no cluster whose configuration could have been read.
    pub fn of_capture(
        file: String,
        question: &Question,
        mut diagnosis: Diagnosis,
        caveats: Vec<String>,
    ) -> Self {
        diagnosis.not_checked.clear();
        for cell in &mut diagnosis.paths {
            cell.group = "all clients".into();
        }
        Self::new(file, question, diagnosis, caveats)
    }
}
