//! Says in words what an answer could not see.

use std::collections::BTreeMap;

use jiff::Timestamp;
use whydns_core::{observe::rules::blind_spot::BlindCode, phrases::listed};
use whydns_diagnose::model::{Coverage, NodeGap, SharedBlindSpot, SilentNode};

/// A label and a sentence for each node that is missing from the answer.
pub fn missing_nodes(coverage: &Coverage) -> Vec<(&'static str, String)> {
    let silent = by_reason(&coverage.silent_nodes).into_iter().map(|text| ("silent", text));
    silent
        .chain(by_reason(&coverage.unsupported_nodes).into_iter().map(|text| ("unseen", text)))
        .collect()
}

/// The same for each time that is missing. `when` writes a time.
pub fn missing_times(
    coverage: &Coverage,
    when: impl Fn(Timestamp) -> String,
) -> Vec<(&'static str, String)> {
    let mut all = Vec::from_iter(
        coverage
            .history_from
            .map(|from| ("note", format!("history is complete only from {}", when(from)))),
    );
    if coverage.gave_up_waiting
        && let Some(time) = coverage.complete_until
    {
        let text = format!("some queries sent since {} had not ended yet", when(time));
        all.push(("note", text));
    }
    let mut gaps = Vec::from_iter(&coverage.history_gaps);
    gaps.sort_by_key(|it| it.span.from.duration_since(it.span.until));
    for NodeGap { node, span } in gaps.iter().take(MAX_GAPS) {
        all.push((
            "gap",
            format!("{node} has no history from {} to {}", when(span.from), when(span.until)),
        ));
    }
    if gaps.len() > MAX_GAPS {
        all.push((
            "gap",
            format!("and {} shorter ones, which status -o json lists", gaps.len() - MAX_GAPS),
        ));
    }
    all.extend(by_reason(&coverage.history_notes).into_iter().map(|text| ("note", text)));
    all
}

/// All of those, with the blind spots.
pub fn remarks(
    coverage: &Coverage,
    when: impl Fn(Timestamp) -> String,
) -> Vec<(&'static str, String)> {
    let spots = coverage.blind_spots.iter().filter_map(spot_in_words).map(|text| ("unseen", text));
    missing_nodes(coverage).into_iter().chain(spots).chain(missing_times(coverage, when)).collect()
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

/// The most gaps that are put into words.
const MAX_GAPS: usize = 4;

/// Missing process names are no news to someone who asks whether DNS works, so they give `None`.
pub fn spot_in_words(shared: &SharedBlindSpot) -> Option<String> {
    (shared.spot.code != BlindCode::NoKprobes)
        .then(|| format!("{}: {}", listed(&shared.nodes), shared.spot.message))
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
