//! Asks many agents for their reports at once, within a deadline.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use whydns_core::{
    diagnose::{BlindSpot, ReportedFinding},
    history::{NodeReport, ReportRequest, TimeSlice, Timeline},
};

use super::Fleet;
use crate::{
    client::remote::Forbidden,
    protocol::{
        answers::SilentNode,
        api::{self, HistoryAnswer},
    },
};

/// How many agents are asked at once, each by a connection to the API server. That is enough for
/// 5,000 nodes within the deadline, with a hundred of them hung.
const AT_ONCE: u64 = 400;
/// The file descriptors that are left for all else.
const OTHER_FILES: u64 = 150;

/// How long agents may take to answer.
#[derive(Clone, Copy)]
pub struct Patience {
    pub per_agent: Duration,
    pub in_all: Duration,
}

const PROMPT: Patience =
    Patience { per_agent: Duration::from_secs(4), in_all: Duration::from_secs(7) };
/// For agents that first wait for their evidence to be complete.
const WAITING: Patience = Patience {
    per_agent: PROMPT.per_agent.saturating_add(api::MAX_WAIT),
    in_all: PROMPT.in_all.saturating_add(api::MAX_WAIT),
};

/// One node's report, and what the exchange showed of that node's clock.
pub struct Reported {
    pub report: NodeReport,
    /// These two are as in [`HistoryAnswer`].
    pub complete_until: Timestamp,
    pub clock_ahead: SignedDuration,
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

/// One node's answer, between two readings of this machine's clock.
pub struct Timed<T> {
    pub node: String,
    pub answer: T,
    pub asked_at: Timestamp,
    pub answered_at: Timestamp,
}

/// Asks each of `nodes` the same question, and returns the answers and the nodes that gave none.
pub async fn ask_all<T: DeserializeOwned>(
    fleet: &impl Fleet,
    mut nodes: Vec<String>,
    url: &str,
    patience: Patience,
) -> Result<(Vec<Timed<T>>, Vec<SilentNode>)> {
    let deadline = Instant::now() + patience.in_all;
    let total = nodes.len();
    // If time runs out, the next command leaves out other nodes.
    fastrand::shuffle(&mut nodes);
    // macOS allows only 256 files unless more are asked for.
    let files = rlimit::increase_nofile_limit(AT_ONCE + OTHER_FILES)?;
    let at_once = files.saturating_sub(OTHER_FILES).clamp(1, AT_ONCE) as usize;
    let ask = async |node: String| {
        let asked_at = Timestamp::now();
        let deadline = deadline.min(Instant::now() + patience.per_agent);
        let answer = fleet.get::<T>(&node, url, deadline).await;
        Timed { node, answer, asked_at, answered_at: Timestamp::now() }
    };
    let mut results = stream::iter(nodes).map(ask).buffer_unordered(at_once);
    let mut answers = Vec::new();
    let mut silent = Vec::new();
    let shows_progress = total > 10;
    while let Some(Timed { node, answer, asked_at, answered_at }) = results.next().await {
        match answer {
            Ok(answer) => answers.push(Timed { node, answer, asked_at, answered_at }),
            // A missing permission would be the same for every node, so it ends the survey.
            Err(error) if error.is::<Forbidden>() => return Err(error),
            Err(error) => silent.push(SilentNode { node, reason: format!("{error:#}") }),
        }
        if shows_progress {
            show_progress(&format!("asked {} of {total} nodes", answers.len() + silent.len()));
        }
    }
    if shows_progress {
        show_progress("");
    }
    silent.sort_by(|a, b| a.node.cmp(&b.node));
    Ok((answers, silent))
}

/// Asks each of `nodes` about its history. If the request says to wait, the nodes whose evidence is
/// not yet complete are asked again, and answer once it is. Only they get the longer time limit, so a
/// hung agent delays nothing.
pub async fn ask_history<T: DeserializeOwned>(
    fleet: &impl Fleet,
    nodes: Vec<String>,
    route: &str,
    request: &ReportRequest,
) -> Result<(Vec<Timed<HistoryAnswer<T>>>, Vec<SilentNode>)> {
    let url = api::url(route, &ReportRequest { wait: false, ..request.clone() });
    let (answers, silent) = ask_all::<HistoryAnswer<T>>(fleet, nodes, &url, PROMPT).await?;
    let mut answers: BTreeMap<_, _> = answers.into_iter().map(|it| (it.node.clone(), it)).collect();
    let behind = answers.values().filter(|it| it.answer.complete_until < request.end());
    let behind: Vec<_> = behind.map(|it| it.node.clone()).collect();
    if request.wait && !behind.is_empty() {
        show_progress("waiting for the latest queries to end (--no-wait skips this)");
        // A node that fails now keeps its first answer.
        let waited = ask_all(fleet, behind, &api::url(route, request), WAITING).await;
        show_progress("");
        answers.extend(waited?.0.into_iter().map(|it| (it.node.clone(), it)));
    }
    Ok((answers.into_values().collect(), silent))
}

/// Replaces the line of progress, if standard error is a terminal.
fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\x1b[K{text}\r");
    }
}

impl Survey {
    pub async fn take(
        fleet: &impl Fleet,
        nodes: Vec<String>,
        request: &ReportRequest,
    ) -> Result<Self> {
        let (answers, silent) =
            ask_history::<NodeReport>(fleet, nodes, api::REPORT, request).await?;
        let reports = answers.into_iter().map(|Timed { node, answer, asked_at, answered_at }| {
            let HistoryAnswer { complete_until, clock_ahead, report } = answer;
            let ahead_at_least = report.now.duration_since(answered_at);
            let ahead_at_most = report.now.duration_since(asked_at);
            (node, Reported { report, complete_until, clock_ahead, ahead_at_least, ahead_at_most })
        });
        Ok(Self { reports: reports.collect(), silent })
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
        let span = |it: &NodeReport| it.covers_until.duration_since(it.covers_from);
        reports.map(|report| span(report).try_into().unwrap_or_default()).max()
    }

    /// The nodes' timelines, added up.
    pub fn timeline(&self, step: Option<Duration>) -> Vec<TimeSlice> {
        let mut timeline = Timeline::new(step);
        let slices = self.reports.values().flat_map(|reported| &reported.report.timeline);
        slices.for_each(|slice| timeline.add_slice(slice));
        timeline.into_vec()
    }

    /// Every node's findings.
    pub fn findings(&self) -> impl Iterator<Item = &ReportedFinding> {
        self.reports.values().flat_map(|reported| &reported.report.findings)
    }

    /// Whether the DNS Service matters, as it does unless every node is known to do without it.
    pub fn needs_dns_service(&self) -> bool {
        self.reports.is_empty()
            || self.reports.values().any(|it| it.report.environment.needs_dns_service)
    }

    /// Whether every node that was asked has answered, and could see how its queries ended.
    pub fn saw_everything(&self) -> bool {
        let mut spots = self.reports.values().flat_map(|reported| &reported.report.blind_spots);
        self.silent.is_empty() && !spots.any(BlindSpot::hides_outcomes)
    }
}
