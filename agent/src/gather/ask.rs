//! Asks agents, many at once and within a deadline.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use futures_util::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use whydns_core::{
    counts::{Grouping, RowTable},
    history::{Arrivals, NamesReport, NodeReport, ReportRequest},
    phrases::count,
    probe::ProbeReport,
};
use whydns_diagnose::model::{
    AgentAnswer, ArrivalsKey, Clients, Gate, NodeAudit, PodTarget, Reading, Topic, Unread,
};

use super::{agents::Fleet, progress::show_progress, remote::SENDING_PATIENCE};
use crate::{
    api::{
        self, ExperimentsAnswer, ExperimentsRequest, HistoryAnswer, ProbeRequest, ResolveRequest,
        SteadyQueries,
    },
    gather::remote::Forbidden,
};

/// How many agents are asked at once, each by a connection to the API server. That is enough for
/// 5,000 nodes within the deadline, with a hundred of them hung.
const AT_ONCE: u64 = 400;
/// The file descriptors that are left for all else.
const OTHER_FILES: u64 = 150;

/// How long agents may take to answer.
#[derive(Clone, Copy)]
struct Timeouts {
    per_agent: Duration,
    in_all: Duration,
}

const PROMPT: Timeouts =
    Timeouts { per_agent: Duration::from_secs(4), in_all: Duration::from_secs(7) };
/// For agents that first wait for their evidence to be complete.
const WAITING: Timeouts = Timeouts {
    per_agent: PROMPT.per_agent.saturating_add(api::MAX_WAIT),
    in_all: PROMPT.in_all.saturating_add(api::MAX_WAIT),
};

/// For a post-mortem or an audit, whose answers are large and come from the disk.
const WITH_TIMELINES: Timeouts =
    Timeouts { per_agent: WAITING.per_agent, in_all: Duration::from_secs(60) };
const SENDING: Timeouts =
    Timeouts { per_agent: SENDING_PATIENCE, in_all: Duration::from_secs(180) };
const ARRIVALS_TIMEOUT: Duration = Duration::from_secs(2);
const ROUND_TIMEOUT: Duration = Duration::from_secs(15);
const AUDIT_TIMEOUT: Duration = Duration::from_secs(20);

/// Each node's answer, or why it gave none.
type Answers<T> = BTreeMap<String, Reading<T>>;

/// An answer between two readings of this machine's clock.
struct Timed<T> {
    answer: T,
    asked_at: Timestamp,
    answered_at: Timestamp,
}

pub async fn reports(
    fleet: &impl Fleet,
    nodes: Vec<String>,
    clients: &Clients,
    window: &ReportRequest,
) -> Result<Answers<AgentAnswer<NodeReport>>> {
    let request = match clients {
        Clients::All => window.clone(),
        Clients::Pod { namespace, pod } => ReportRequest {
            pod: Some((namespace.as_str().into(), pod.as_str().into())),
            ..window.clone()
        },
        Clients::Host => ReportRequest { host_network: true, ..window.clone() },
    };
    let made_at = |report: &NodeReport| report.now;
    let Some(step) = request.step else {
        return ask_history(fleet, nodes, api::REPORT, &request, made_at).await;
    };
    // Only the sum of the timelines is ever used, and they are most of a large cluster's answers. So they are added
    // up as they come, and the first node's report gets the sum.
    let mut sum = RowTable::new(Grouping::Time(step));
    let add = |answer: &mut HistoryAnswer<NodeReport>| {
        sum.extend(&std::mem::take(&mut answer.report.timeline))
    };
    let mut answers =
        ask_all(fleet, nodes, &api::url(api::REPORT, &request), WITH_TIMELINES, add).await?;
    if let Some(first) = answers.values_mut().flatten().next() {
        first.answer.report.timeline = sum.into_rows();
    }
    Ok(with_clocks(answers, made_at))
}

pub async fn names(
    fleet: &impl Fleet,
    nodes: Vec<String>,
    window: &ReportRequest,
) -> Result<Answers<AgentAnswer<NamesReport>>> {
    ask_history(fleet, nodes, api::NAMES, window, |report: &NamesReport| report.now).await
}

/// Has `nodes` send the queries that `topic` asks for. It fails if none of them could.
pub async fn experiments(
    fleet: &impl Fleet,
    nodes: Vec<String>,
    topic: &Topic,
    asked_by: String,
) -> Result<Answers<AgentAnswer<ProbeReport>>> {
    let mut timeouts = SENDING;
    let url = match topic.clone() {
        Topic::Lookup {
            target: PodTarget { namespace, pod, uid, host_network, container_id, .. },
            name,
            libc,
        } => api::url(
            api::RESOLVE,
            &ResolveRequest {
                asked_by,
                namespace,
                pod,
                uid,
                host_network,
                container_id,
                name,
                libc,
            },
        ),
        Topic::Probe { names, gate, .. } => {
            let steady = gate.map(|Gate { duration, .. }| {
                timeouts = Timeouts {
                    per_agent: SENDING.per_agent + duration,
                    in_all: SENDING.in_all + duration,
                };
                let share = SteadyQueries::MAX_RATE_IN_ALL / nodes.len().max(1) as u32;
                SteadyQueries { duration, each_second: share.min(SteadyQueries::MAX_RATE) }
            });
            let names = Vec::from_iter(names.into_iter().map(String::from)).join(",");
            api::url(api::PROBE, &ProbeRequest { asked_by, names, steady })
        }
        _ => bail!("only resolve and probe send queries"),
    };
    let answers = ask_all::<ProbeReport>(fleet, nodes, &url, timeouts, |_| {}).await?;
    if answers.values().all(Result::is_err)
        && let Some((node, Err(why))) = answers.first_key_value()
    {
        bail!("no query was sent from {node}: {why}");
    }
    Ok(map_answers(answers, |Timed { answer, asked_at, answered_at }| AgentAnswer {
        // The agent answers only when all its queries have ended.
        complete_until: answered_at,
        clock_ahead: SignedDuration::ZERO,
        clock_bounds: (
            answer.report.now.duration_since(answered_at),
            answer.report.covers_from.duration_since(asked_at),
        ),
        report: answer,
    }))
}

pub async fn round(
    fleet: &impl Fleet,
    node: &str,
    request: &ExperimentsRequest,
) -> Result<ExperimentsAnswer> {
    show_progress(&format!(
        "running {} on {node}",
        count(request.trials.len() + request.inspections.len(), "experiment")
    ));
    let answer =
        fleet.get(node, &api::url(api::EXPERIMENTS, request), Instant::now() + ROUND_TIMEOUT).await;
    show_progress("");
    answer
}

pub async fn arrivals(
    fleet: &impl Fleet,
    ArrivalsKey { node, claim }: &ArrivalsKey,
) -> Result<Arrivals> {
    fleet.get(node, &api::url(api::ARRIVALS, claim), Instant::now() + ARRIVALS_TIMEOUT).await
}

pub async fn audit(fleet: &impl Fleet, node: &str) -> Result<NodeAudit> {
    fleet.get(node, api::CHECK, Instant::now() + AUDIT_TIMEOUT).await
}

fn map_answers<T, U>(answers: Answers<T>, convert: impl Fn(T) -> U) -> Answers<U> {
    answers.into_iter().map(|(node, answer)| (node, answer.map(&convert))).collect()
}

/// Asks each of `nodes` about its history. If the request says to wait, the nodes whose evidence is
/// not yet complete are asked again, and answer once it is. Only they get the longer time limit, so a
/// hung agent delays nothing. `made_at` gives the time of a report by its node's clock.
async fn ask_history<T: DeserializeOwned>(
    fleet: &impl Fleet,
    nodes: Vec<String>,
    route: &str,
    request: &ReportRequest,
    made_at: fn(&T) -> Timestamp,
) -> Result<Answers<AgentAnswer<T>>> {
    let url = api::url(route, &ReportRequest { wait: false, ..request.clone() });
    let mut answers = ask_all::<HistoryAnswer<T>>(fleet, nodes, &url, PROMPT, |_| {}).await?;
    let behind = answers
        .iter()
        .filter(|(_, it)| it.as_ref().is_ok_and(|it| it.answer.complete_until < request.end()));
    let behind: Vec<_> = behind.map(|(node, _)| node.clone()).collect();
    if request.wait && !behind.is_empty() {
        show_progress("waiting for the latest queries to end (--no-wait skips this)");
        let waited = ask_all(fleet, behind, &api::url(route, request), WAITING, |_| {}).await;
        show_progress("");
        // A node that fails now keeps its first answer.
        answers.extend(waited?.into_iter().filter(|(_, answer)| answer.is_ok()));
    }
    Ok(with_clocks(answers, made_at))
}

fn with_clocks<T>(
    answers: Answers<Timed<HistoryAnswer<T>>>,
    made_at: fn(&T) -> Timestamp,
) -> Answers<AgentAnswer<T>> {
    map_answers(answers, |Timed { answer, asked_at, answered_at }| {
        let HistoryAnswer { complete_until, clock_ahead, report } = answer;
        let now = made_at(&report);
        AgentAnswer {
            report,
            complete_until,
            clock_ahead,
            clock_bounds: (now.duration_since(answered_at), now.duration_since(asked_at)),
        }
    })
}

/// Asks each of `nodes` the same question. `on_arrival` gets each answer before it is kept.
async fn ask_all<T: DeserializeOwned>(
    fleet: &impl Fleet,
    mut nodes: Vec<String>,
    url: &str,
    timeouts: Timeouts,
    mut on_arrival: impl FnMut(&mut T),
) -> Result<Answers<Timed<T>>> {
    let deadline = Instant::now() + timeouts.in_all;
    let total = nodes.len();
    // If time runs out, the next command leaves out other nodes.
    fastrand::shuffle(&mut nodes);
    // macOS allows only 256 files unless more are asked for.
    let files = rlimit::increase_nofile_limit(AT_ONCE + OTHER_FILES)?;
    let at_once = files.saturating_sub(OTHER_FILES).clamp(1, AT_ONCE) as usize;
    let ask = async |node: String| {
        let asked_at = Timestamp::now();
        let deadline = deadline.min(Instant::now() + timeouts.per_agent);
        let answer = fleet.get::<T>(&node, url, deadline).await;
        (node, answer.map(|answer| Timed { answer, asked_at, answered_at: Timestamp::now() }))
    };
    let mut results = stream::iter(nodes).map(ask).buffer_unordered(at_once);
    let mut answers = Answers::new();
    let shows_progress = total > 10;
    while let Some((node, mut answer)) = results.next().await {
        answer.iter_mut().for_each(|timed| on_arrival(&mut timed.answer));
        match answer {
            // A missing permission would be the same for every node.
            Err(error) if error.is::<Forbidden>() => return Err(error),
            answer => {
                answers.insert(node, answer.map_err(|error| Unread::new(format!("{error:#}"))))
            }
        };
        if shows_progress {
            show_progress(&format!("asked {} of {total} nodes", answers.len()));
        }
    }
    if shows_progress {
        show_progress("");
    }
    Ok(answers)
}
