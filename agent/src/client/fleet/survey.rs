//! Asks many agents for their reports at once, within a deadline.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;
use whydns_core::{
    diagnose::{BlindSpot, ReportedFinding},
    history::{NodeReport, ReportRequest},
};

use super::Fleet;
use crate::{
    client::remote::Forbidden,
    protocol::{answers::SilentNode, api},
};

/// How many agents are asked at once. Each takes a connection to the API server and a file
/// descriptor, of which macOS allows 256 by default.
const AT_ONCE: usize = 100;
const DEADLINE: Duration = Duration::from_secs(7);

/// One node's report, and what the exchange showed of that node's clock.
pub struct Reported {
    pub report: NodeReport,
    /// The least and the most by which the node's clock can be ahead of this machine's.
    pub ahead_at_least: SignedDuration,
    pub ahead_at_most: SignedDuration,
}

/// The nodes that have been asked, divided into those that reported and those that did not.
#[derive(Default)]
pub struct Survey {
    pub reports: BTreeMap<String, Reported>,
    pub silent: Vec<SilentNode>,
}

impl Survey {
    pub async fn take(
        fleet: &impl Fleet,
        nodes: Vec<String>,
        request: &ReportRequest,
    ) -> Result<Self> {
        let url = &api::url(api::REPORT, request);
        let deadline = Instant::now() + DEADLINE;
        let total = nodes.len();
        let ask = async |node: String| {
            let asked_at = Timestamp::now();
            let report = fleet.get::<NodeReport>(&node, url, deadline).await;
            let reported = report.map(|report| Reported {
                ahead_at_least: report.now.duration_since(Timestamp::now()),
                ahead_at_most: report.now.duration_since(asked_at),
                report,
            });
            (node, reported)
        };
        let mut answers = stream::iter(nodes).map(ask).buffer_unordered(AT_ONCE);
        let mut survey = Self::default();
        let shows_progress = total > 10 && io::stderr().is_terminal();
        while let Some((node, answer)) = answers.next().await {
            match answer {
                Ok(reported) => _ = survey.reports.insert(node, reported),
                // A missing permission would be the same for every node, so it ends the survey.
                Err(error) if error.is::<Forbidden>() => return Err(error),
                Err(error) => survey.silent.push(SilentNode { node, reason: format!("{error:#}") }),
            }
            if shows_progress {
                eprint!("asked {} of {total} nodes\r", survey.reports.len() + survey.silent.len());
            }
        }
        if shows_progress {
            eprint!("\x1b[K");
        }
        survey.silent.sort_by(|a, b| a.node.cmp(&b.node));
        Ok(survey)
    }

    pub fn has_asked(&self, node: &str) -> bool {
        self.reports.contains_key(node) || self.silent.iter().any(|silent| silent.node == node)
    }

    pub fn report_of(&self, node: &str) -> Option<&NodeReport> {
        self.reports.get(node).map(|reported| &reported.report)
    }

    /// The longest time that any report covers.
    pub fn span(&self) -> Option<Duration> {
        let reports = self.reports.values().map(|reported| &reported.report);
        reports.map(|report| report.now.duration_since(report.covers_from).unsigned_abs()).max()
    }

    /// Every node's findings.
    pub fn findings(&self) -> impl Iterator<Item = &ReportedFinding> {
        self.reports.values().flat_map(|reported| &reported.report.findings)
    }

    /// Whether every node that was asked has answered, and could see how its queries ended.
    pub fn saw_everything(&self) -> bool {
        let mut spots = self.reports.values().flat_map(|reported| &reported.report.blind_spots);
        self.silent.is_empty() && !spots.any(BlindSpot::hides_outcomes)
    }
}
