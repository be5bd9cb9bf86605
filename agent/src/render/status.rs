//! The text of `status`, and the headline that `paths` shares with it.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use whydns_core::{
    diagnose::BlindCode,
    health::Health,
    phrases::{count, listed},
};

use super::{
    finding,
    paint::{BAD, DOUBT, GOOD, Paint},
};
use crate::protocol::answers::{Coverage, SharedBlindSpot, SilentNode, Status};

pub fn print(out: &mut impl Write, paint: Paint, status: &Status) -> io::Result<()> {
    print_headline(out, paint, status)?;
    for pod in &status.dns_pods {
        if let Some(trouble) = &pod.trouble {
            paint.paragraph(out, "  DNS pod:", &format!("{} {trouble}", pod.name))?;
        }
    }
    status.findings.iter().try_for_each(|merged| finding::print_merged(out, paint, merged))
}

/// Prints whether it is DNS, and how much of the cluster that answer rests on.
pub(super) fn print_headline(
    out: &mut impl Write,
    paint: Paint,
    status: &Status,
) -> io::Result<()> {
    let faults = || status.findings.iter().filter(|finding| finding.record.is_fault());
    let open = faults().filter(|finding| finding.record.is_open()).count();
    let (style, verdict) = match status.healthy {
        Health::Failing => (BAD, format!("It is DNS: {}.", count(open, "fault"))),
        Health::Healthy if faults().count() > open => {
            (GOOD, "DNS is healthy now, but it was not earlier.".into())
        }
        Health::Healthy => (GOOD, "DNS is healthy.".into()),
        Health::Uncertain => (DOUBT, "No fault found, but not everything could be seen.".into()),
    };
    let verdict = paint.with(style, &verdict);
    let Coverage { nodes_reporting, nodes_total, .. } = status.coverage;
    writeln!(out, "{verdict} {nodes_reporting} of {} reported.", count(nodes_total, "node"))?;
    print_coverage(out, paint, &status.coverage)
}

/// Prints a line for each way in which an answer is less than complete.
pub(super) fn print_coverage(
    out: &mut impl Write,
    paint: Paint,
    coverage: &Coverage,
) -> io::Result<()> {
    // Nodes that are silent for the same reason share a line, even if that reason names the node.
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for SilentNode { node, reason } in &coverage.silent_nodes {
        by_reason.entry(reason.replace(node, "that node")).or_default().push(node);
    }
    for (reason, nodes) in by_reason {
        paint.paragraph(out, "  silent:", &format!("{}: {reason}", listed(nodes)))?;
    }
    for SharedBlindSpot { spot, nodes } in &coverage.blind_spots {
        // Missing process names are no news to someone who asks whether DNS works.
        if spot.code != BlindCode::NoKprobes {
            paint.paragraph(out, "  blind: ", &format!("{}: {}", listed(nodes), spot.message))?;
            paint.also(out, spot.extra.pairs(""))?;
        }
    }
    if let Some(from) = coverage.history_from {
        let note = format!("history is complete only from {} UTC", from.strftime("%T"));
        paint.paragraph(out, "  note:  ", &note)?;
    }
    let mut by_fields = BTreeMap::<_, Vec<_>>::new();
    for (node, fields) in &coverage.unknown_fields {
        by_fields.entry(listed(fields.0.keys())).or_default().push(node);
    }
    for (fields, nodes) in by_fields {
        let note = format!(
            "{}: the agent reports more than this version knows ({fields}), which -o json has \
             under unknown_fields",
            listed(nodes)
        );
        paint.paragraph(out, "  newer: ", &note)?;
    }
    Ok(())
}
