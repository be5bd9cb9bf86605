//! What the agents' counts say about the room that cluster DNS has left.

use std::collections::BTreeMap;

use whydns_core::{
    counts::{Grouping, Row, RowTable},
    facts::cloud::Cloud,
    observe::rules::Kind,
    phrases::{count, listed, percent, quoted},
};

use super::Audit;
use crate::model::{Check, Clients, Grade, Level, Reading, kubernetes::Pod};

/// The outside names that CoreDNS's maintainers measured one pod to serve in a second. It serves five times as
/// many of the cluster's own, so this errs on the safe side.
const QUERIES_PER_CORE: f64 = 6700.0;
/// The packets in a second that the resolver of a VPC takes from one interface, and about what Azure's does.
const CLOUD_LIMIT: f64 = 1024.0;

pub fn of_the_peak(audit: &mut Audit<'_>) -> Reading<()> {
    let reader = audit.reader;
    let Some(step) = reader.question.window.step.filter(|_| audit.search.has_agents != Ok(false))
    else {
        return Ok(());
    };
    audit.search.has_agents.clone()?;
    let nodes = Vec::from_iter(
        reader.evidence.nodes.iter().filter(|it| it.unsupported.is_none()).map(|it| &*it.node),
    );
    let reports = Vec::from_iter(
        nodes
            .iter()
            .filter_map(|node| Some((*node, &reader.report(node, Clients::All).ok()?.report))),
    );
    if reports.len() < nodes.len() {
        reader.note_unread(format!(
            "the load from {}, whose agents did not answer",
            count(nodes.len() - reports.len(), "node")
        ));
    }
    let paths = || reports.iter().flat_map(|(_, report)| &report.paths);
    let to_dns_pods = paths().filter(|row| row.backend.as_ref().is_some_and(|it| it.pod.is_some()));
    let share = Row::total(to_dns_pods).counts.asked as f64
        / Row::total(paths()).counts.asked.max(1) as f64;
    let timeline =
        RowTable::of(Grouping::Time(step), reports.iter().flat_map(|(_, report)| &report.timeline))
            .into_rows();
    let peak = timeline.iter().map(|row| row.counts.asked).max().unwrap_or(0) as f64 * share
        / step.as_secs_f64();

    let mut by_node = BTreeMap::<_, Vec<&Pod>>::new();
    for pod in reader.dns_pods()?.iter().filter(|pod| pod.trouble().is_none()) {
        by_node.entry(&pod.spec.node_name).or_default().push(pod);
    }
    let Some(fullest) = by_node.values().max_by_key(|pods| pods.len()) else { return Ok(()) };
    let total = by_node.values().map(Vec::len).sum::<usize>();
    let cores = fullest[0]
        .spec
        .containers
        .first()
        .and_then(|it| it.resources.limits.cpu)
        .map_or(1.0, |it| it.0.clamp(0.001, 1.0));
    let (left, each) = (total - fullest.len(), QUERIES_PER_CORE * cores);
    let rest = match left {
        0 => "All its pods are on one node".into(),
        _ => format!(
            "Without its fullest node it has {}, enough for about {:.0}",
            count(left, "pod"),
            left as f64 * each
        ),
    };
    let room = format!(
        "In its busiest {} of the last day, cluster DNS got {peak:.0} queries a second. {rest}",
        count(step.as_secs() / 60, "minute"),
    );
    if left > 0 && peak > left as f64 * each {
        let pod = &fullest[0].metadata;
        let needed = (peak / each).ceil() as usize;
        // With few nodes, the fullest one gets its share of the new pods too.
        let other_nodes = nodes.len().max(by_node.len()) - 1;
        let wanted = needed + needed.div_ceil(other_nodes).max(fullest.len());
        let fix = format!(
            "Raise their CPU limit, or `kubectl -n {} scale deployment {} --replicas {wanted}`",
            quoted(&pod.namespace),
            quoted(&pod.workload().name)
        );
        audit.add("no_headroom", Level::Medium, format!("{room}, so lookups would time out"), fix);
    } else {
        audit.checks.push(Check::new("headroom", Grade::Note, room));
    }

    if !reports.iter().any(|(_, report)| {
        [Cloud::Aws, Cloud::Azure].iter().any(|it| report.environment.cloud == Some(it.to_string()))
    }) {
        return Ok(());
    }
    let workloads =
        nodes.iter().filter_map(|node| reader.names(node).ok()).flat_map(|it| &it.report.workloads);
    let (outside, all) = workloads.fold((0.0, 0.0), |(outside, all), it| {
        (outside + it.counts.outside as f64, all + it.counts.queries as f64)
    });
    let upstream = peak * outside / f64::max(all, 1.0) * fullest.len() as f64 / total as f64;
    let nearness = format!(
        "At that peak, with nothing cached, one node would send the cloud's resolver {upstream:.0} queries a second. That is {} of its limit",
        percent(upstream / CLOUD_LIMIT)
    );
    let over = reports.iter().filter(|(_, report)| {
        report.observations.iter().any(|it| it.signal.kind() == Kind::AllowanceExceeded)
    });
    let over = Vec::from_iter(over.map(|(node, _)| node));
    let fix = "Spread the DNS pods over more nodes, cache on each node, or lower `ndots`; `whydns names` shows what each would save";
    if !over.is_empty() {
        audit.add(
            "cloud_limit",
            Level::Medium,
            format!(
                "{} went over the cloud's limit on packets in the last day, and lost queries",
                listed(over)
            ),
            fix,
        );
    } else if upstream > CLOUD_LIMIT / 2.0 {
        audit.add("cloud_limit", Level::Low, nearness, fix);
    } else {
        audit.checks.push(Check::new("cloud_limit", Grade::Note, nearness));
    }
    Ok(())
}
