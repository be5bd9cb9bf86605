//! How much of the cluster an answer rests on.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Duration,
};

use jiff::Timestamp;
use serde::Serialize;
use whydns_core::{diagnose::BlindCode, phrases::listed};

use super::survey::{Silent, Survey};
use crate::render::paint::Paint;

/// A blind spot, and the nodes that have it.
#[derive(Serialize)]
pub struct Blind {
    code: BlindCode,
    message: String,
    nodes: Vec<String>,
}

#[derive(Serialize)]
pub struct Coverage {
    pub nodes_total: usize,
    pub nodes_reporting: usize,
    silent_nodes: Vec<Silent>,
    blind_spots: Vec<Blind>,
    /// Set if some agent's memory starts later than was asked.
    history_from: Option<Timestamp>,
}

impl Coverage {
    pub fn of(survey: &Survey, nodes_total: usize, since: Duration) -> Self {
        let mut blind = BTreeMap::new();
        for (node, reported) in &survey.reports {
            for spot in &reported.report.blind_spots {
                let new =
                    || Blind { code: spot.code, message: spot.message.clone(), nodes: Vec::new() };
                blind.entry(spot.code).or_insert_with(new).nodes.push(node.clone());
            }
        }
        let reports = survey.reports.values().map(|reported| &reported.report);
        let short = reports.filter(|report| {
            report.now.duration_since(report.covers_from).unsigned_abs() + Duration::from_secs(1)
                < since
        });
        Self {
            nodes_total,
            nodes_reporting: nodes_total.saturating_sub(survey.silent.len()),
            silent_nodes: survey.silent.clone(),
            blind_spots: blind.into_values().collect(),
            history_from: short.map(|report| report.covers_from).max(),
        }
    }

    pub fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for Silent { node, reason } in &self.silent_nodes {
            by_reason.entry(reason.replace(node, "that node")).or_default().push(node);
        }
        for (reason, nodes) in by_reason {
            paint.paragraph(out, "  silent:", &format!("{}: {reason}", listed(nodes)))?;
        }
        // Missing process names are no news to someone who asks whether DNS works.
        for Blind { message, nodes, .. } in
            self.blind_spots.iter().filter(|spot| spot.code != BlindCode::NoKprobes)
        {
            paint.paragraph(out, "  blind: ", &format!("{}: {message}", listed(nodes)))?;
        }
        match self.history_from {
            Some(from) => paint.paragraph(
                out,
                "  note:  ",
                &format!("history is complete only from {} UTC", from.strftime("%T")),
            ),
            None => Ok(()),
        }
    }
}
