//! How much of the cluster, and of the time that was asked about, an answer rests on.

use jiff::Timestamp;
use serde::Serialize;
use whydns_core::{
    facts::environment::EnvironmentReport, history::HistoryGap,
    observe::rules::blind_spot::BlindSpot,
};

#[derive(Default, Serialize)]
pub struct Coverage {
    pub nodes_total: usize,
    pub nodes_reporting: usize,
    pub silent_nodes: Vec<SilentNode>,
    /// The nodes that can run no agent. Their silence leaves no doubt about the others.
    pub unsupported_nodes: Vec<SilentNode>,
    pub blind_spots: Vec<SharedBlindSpot>,
    /// What the agents have recognised of the cluster. Nodes that agree share an entry.
    pub environments: Vec<SharedEnvironment>,
    /// When the shortest memory of any agent begins, if that is later than was asked for.
    pub history_from: Option<Timestamp>,
    /// Every query that was sent before this has ended and is in the answer. It is `None` if no node
    /// was asked.
    pub complete_until: Option<Timestamp>,
    /// Whether the command waited in vain for that to reach the end of the time asked about.
    #[serde(skip)]
    pub gave_up_waiting: bool,
    /// When the time that was asked about ends, unless that is now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// The times within it of which a node has no history.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history_gaps: Vec<NodeGap>,
    /// What is wrong with each node's stored history.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history_notes: Vec<SilentNode>,
}

#[derive(Serialize)]
pub struct NodeGap {
    pub node: String,
    #[serde(flatten)]
    pub span: HistoryGap,
}

#[derive(Serialize)]
pub struct SharedEnvironment {
    #[serde(flatten)]
    pub environment: EnvironmentReport,
    pub nodes: Vec<String>,
}

/// A node that gave no report, or whose report has some flaw.
#[derive(Clone, Debug, Serialize)]
pub struct SilentNode {
    pub node: String,
    pub reason: String,
}

/// A blind spot as the first node described it, and all the nodes that have one with its code.
#[derive(Serialize)]
pub struct SharedBlindSpot {
    #[serde(flatten)]
    pub spot: BlindSpot,
    pub nodes: Vec<String>,
}
