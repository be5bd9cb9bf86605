//! How much of the cluster, and of the time that was asked about, an answer rests on.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;
use whydns_core::{
    diagnose::{BlindCode, BlindSpot},
    facts::environment::EnvironmentReport,
    health::Health,
    history::Unwatched,
    phrases::listed,
};

use super::answers::FleetFinding;

#[derive(Serialize)]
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

/// A shorter gap, as of an agent's restart, leaves no doubt: a fault takes longer than that to show.
const HARMLESS_GAP: SignedDuration = SignedDuration::from_secs(15);
/// The most gaps that are put into words.
const MAX_GAPS: usize = 4;

#[derive(Serialize)]
pub struct NodeGap {
    pub node: String,
    #[serde(flatten)]
    pub span: Unwatched,
}

impl Coverage {
    /// What `findings` come to. For a time that has ended, a fault counts even if it has resolved, and
    /// health needs all of that time to have been watched.
    pub fn judge(&self, findings: &[FleetFinding], saw_everything: bool) -> Health {
        if self.until.is_none() {
            return Health::judge(findings.iter().any(FleetFinding::is_open_fault), saw_everything);
        }
        let is_harmless = |it: &NodeGap| it.span.until.duration_since(it.span.from) < HARMLESS_GAP;
        let is_whole = self.history_from.is_none() && self.history_gaps.iter().all(is_harmless);
        Health::judge(findings.iter().any(|it| it.record.is_fault()), saw_everything && is_whole)
    }

    /// A label and a sentence for each node that is missing from the answer.
    pub fn missing_nodes(&self) -> Vec<(&'static str, String)> {
        let silent = by_reason(&self.silent_nodes).into_iter().map(|text| ("silent", text));
        silent
            .chain(by_reason(&self.unsupported_nodes).into_iter().map(|text| ("unseen", text)))
            .collect()
    }

    /// The same for each time that is missing. `when` writes a time.
    pub fn missing_times(&self, when: impl Fn(Timestamp) -> String) -> Vec<(&'static str, String)> {
        let mut all = Vec::from_iter(
            self.history_from
                .map(|from| ("note", format!("history is complete only from {} UTC", when(from)))),
        );
        if self.gave_up_waiting
            && let Some(time) = self.complete_until
        {
            let text = format!("some queries sent since {} UTC had not ended yet", when(time));
            all.push(("note", text));
        }
        let mut gaps = Vec::from_iter(&self.history_gaps);
        gaps.sort_by_key(|it| it.span.from.duration_since(it.span.until));
        for NodeGap { node, span } in gaps.iter().take(MAX_GAPS) {
            all.push((
                "gap",
                format!(
                    "{node} has no history from {} to {} UTC",
                    when(span.from),
                    when(span.until)
                ),
            ));
        }
        if gaps.len() > MAX_GAPS {
            all.push((
                "gap",
                format!("and {} shorter ones, which status -o json lists", gaps.len() - MAX_GAPS),
            ));
        }
        all.extend(by_reason(&self.history_notes).into_iter().map(|text| ("note", text)));
        all
    }

    /// All of those, with the blind spots.
    pub fn remarks(&self, when: impl Fn(Timestamp) -> String) -> Vec<(&'static str, String)> {
        let spots = self
            .blind_spots
            .iter()
            .filter_map(SharedBlindSpot::in_words)
            .map(|text| ("blind", text));
        self.missing_nodes().into_iter().chain(spots).chain(self.missing_times(when)).collect()
    }
}

/// A line for each reason with the nodes that share it, even if that reason names the node.
pub fn by_reason(nodes: &[SilentNode]) -> Vec<String> {
    let mut by_reason = BTreeMap::new();
    for SilentNode { node, reason } in nodes {
        let general = reason.replace(node, "that node");
        by_reason.entry(general).or_insert((reason, Vec::new())).1.push(node);
    }
    // A name such as "server" can be a part of any sentence, so a lone node keeps its reason as it is.
    let line = |(general, (own, nodes)): (String, (&String, Vec<&String>))| {
        format!("{}: {}", listed(&nodes), if nodes.len() == 1 { own } else { &general })
    };
    by_reason.into_iter().map(line).collect()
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

impl SharedBlindSpot {
    /// Missing process names are no news to someone who asks whether DNS works, so they give `None`.
    pub fn in_words(&self) -> Option<String> {
        (self.spot.code != BlindCode::NoKprobes)
            .then(|| format!("{}: {}", listed(&self.nodes), self.spot.message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_name_is_replaced_only_to_join_it_with_others() {
        let silent =
            |node: &str, reason: &str| SilentNode { node: node.into(), reason: reason.into() };
        let nodes = [
            silent("n1", "n1 is down"),
            silent("n2", "n2 is down"),
            silent("server", "the API server refuses"),
        ];
        assert_eq!(
            by_reason(&nodes),
            ["n1 and n2: that node is down", "server: the API server refuses"]
        );
    }
}
