//! What `status`, `paths` and `report` say besides the findings.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use foldhash::HashMap;
use whydns_core::{
    counts::{Grouping, Row, RowTable, Sum},
    facts::BackendRef,
    observe::rules::Kind,
    probe::ServerRole,
    versions::Word,
};

use super::configuration;
use crate::{
    model::{
        Coverage, Diagnosis, DnsPod, MatrixCell, NodeGap, Percentiles, Question, SharedBlindSpot,
        SharedEnvironment, SilentNode, TrafficSeen,
    },
    reader::Reader,
    survey::{NodeView, Survey},
};

/// The group of the nodes that have none.
const UNGROUPED: &str = "(ungrouped)";

/// How much of the cluster, and of the time that was asked for, the survey covers.
pub fn coverage(survey: &Survey<'_>, question: &Question) -> Coverage {
    let window = &question.window;
    let mut blind_spots = BTreeMap::new();
    let mut environments = BTreeMap::<_, Vec<_>>::new();
    let mut coverage = Coverage {
        nodes_total: survey.nodes_total + survey.unsupported.len(),
        nodes_reporting: survey.nodes_total.saturating_sub(survey.silent.len()),
        silent_nodes: survey.silent.clone(),
        unsupported_nodes: survey.unsupported.clone(),
        complete_until: survey.asked.iter().map(|view| view.complete_until).min(),
        until: window.until,
        ..Coverage::default()
    };
    for &NodeView { node, report, clock_ahead, .. } in &survey.asked {
        for spot in &report.blind_spots {
            let shared = blind_spots
                .entry(&spot.code)
                .or_insert_with(|| SharedBlindSpot { spot: spot.clone(), nodes: Vec::new() });
            shared.nodes.push(node.into());
        }
        environments.entry(&report.environment).or_default().push(node.into());
        // An experiment asks nothing of the past, so no history can be too short for it.
        if !question.sends_queries()
            && !window.clone().shifted(clock_ahead).is_covered_from(report.covers_from)
        {
            coverage.history_from = coverage.history_from.max(Some(report.covers_from));
        }
        coverage
            .history_gaps
            .extend(report.gaps.iter().map(|&span| NodeGap { node: node.into(), span }));
        coverage.history_notes.extend(
            report
                .history_notes
                .iter()
                .map(|note| SilentNode { node: node.into(), reason: note.clone() }),
        );
    }
    coverage.gave_up_waiting =
        window.wait && coverage.complete_until.is_some_and(|time| time < window.end());
    coverage.blind_spots = blind_spots.into_values().collect();
    coverage.environments = environments
        .into_iter()
        .map(|(it, nodes)| SharedEnvironment { environment: it.clone(), nodes })
        .collect();
    coverage
}

/// One node's row, with what its server is to the client if a probe has said so.
pub struct NodeRow<'a> {
    pub node: &'a str,
    pub role: Option<Word<ServerRole>>,
    pub row: Row,
}

/// Adds the totals, the matrix of paths and the timeline.
pub fn add_traffic(diagnosis: &mut Diagnosis, survey: &Survey<'_>, reader: &Reader<'_>) {
    let window = &reader.question.window;
    let dns_pods = reader.dns_pods().unwrap_or_default();
    let mut rows = Vec::new();
    let mut span = window.span();
    if reader.question.uses_prometheus
        && let Ok(metrics) = reader.metrics()
    {
        diagnosis.prometheus = Some(metrics.place.clone());
        for (node, row) in &metrics.rows {
            // Metrics have only a backend's address, so its names come from the DNS pods.
            let mut row = row.clone();
            if let Some(backend) = &mut row.backend
                && let Some(pod) = dns_pods.iter().find(|pod| pod.addresses().contains(&backend.ip))
            {
                backend.pod = Some(pod.metadata.name.as_str().into());
                backend.node = pod.spec.node_name.as_deref().map(Into::into);
            }
            rows.push(NodeRow { node, role: None, row });
        }
    } else {
        span = survey.span().unwrap_or(span);
        for view in &survey.asked {
            rows.extend(view.report.paths.iter().map(|row| NodeRow {
                node: view.node,
                role: None,
                row: row.clone(),
            }));
        }
    }
    diagnosis.traffic = totals(&rows, span);
    diagnosis.paths = matrix(rows, reader);

    // If the DNS pods were not found, the absence of one proves nothing.
    if !dns_pods.is_empty() && reader.dns_service().is_ok() {
        for cell in &mut diagnosis.paths {
            let name = cell.backend.as_ref().and_then(|backend| backend.pod.as_deref());
            cell.is_removed =
                name.is_some_and(|name| dns_pods.iter().all(|pod| pod.metadata.name != name));
        }
    }
    if let Some(step) = window.step {
        diagnosis.timeline = RowTable::of(
            Grouping::Time(step),
            survey.asked.iter().flat_map(|view| &view.report.timeline),
        )
        .into_rows();
    }
}

/// The totals of `rows`, which cover the time `span`.
pub fn totals(rows: &[NodeRow<'_>], span: Duration) -> TrafficSeen {
    let total = Row::total(rows.iter().map(|it| &it.row));
    let senders: BTreeSet<_> =
        rows.iter().filter(|it| it.row.counts.asked > 0).map(|it| it.node).collect();
    TrafficSeen {
        queries: total.counts.asked,
        failed: total.counts.failed,
        lookups: total.counts.lookups,
        failed_lookups: total.counts.failed_lookups,
        nodes: senders.len(),
        seconds: span.as_secs_f64().round() as u64,
        percentiles: Percentiles::of(&total.latencies),
    }
}

/// Adds up the nodes' rows for each node group and backend.
pub fn matrix(rows: Vec<NodeRow<'_>>, reader: &Reader<'_>) -> Vec<MatrixCell> {
    let groups: HashMap<_, _> = reader
        .evidence
        .nodes
        .iter()
        .filter_map(|it| Some((it.node.as_str(), it.group.as_deref()?)))
        .collect();
    let mut sums = BTreeMap::<_, Row>::new();
    for NodeRow { node, role, row } in rows {
        let group = groups.get(node).copied().unwrap_or(UNGROUPED);
        let key =
            (row.backend.as_ref().map(BackendRef::endpoint), row.transport.clone(), role, group);
        let sum = sums
            .entry(key)
            .or_insert_with(|| Row { backend: row.backend.clone(), ..Row::default() });
        sum.counts.merge(&row.counts);
        sum.latencies.merge(&row.latencies);
    }
    let cells = sums.into_iter().map(|((_, transport, role, group), row)| MatrixCell {
        group: group.into(),
        role,
        backend: row.backend,
        transport,
        queries: row.counts.asked,
        failed: row.counts.failed,
        percentiles: Percentiles::of(&row.latencies),
        latencies: row.latencies,
        is_removed: false,
    });
    cells.collect()
}

/// Adds the state of the DNS Service and of its pods, and their configuration if a finding may be about it.
pub fn add_cluster_dns(diagnosis: &mut Diagnosis, reader: &Reader<'_>) {
    diagnosis.dns_service = Some(reader.dns_service().cloned());
    for pod in reader.dns_pods().unwrap_or_default() {
        diagnosis.dns_pods.push(DnsPod {
            name: pod.metadata.name.clone(),
            node: pod.spec.node_name.clone(),
            ip: pod.addresses().first().copied(),
            trouble: pod.trouble().map(|trouble| trouble.to_string()),
        });
    }
    let kinds = [
        Kind::ErrorAnswer,
        Kind::LookupFailed,
        Kind::ResolverUnavailable,
        Kind::SlowResolver,
        Kind::WrongAnswer,
    ];
    if diagnosis
        .findings
        .iter()
        .any(|it| it.is_open_fault() && kinds.iter().any(|kind| it.kind == *kind))
    {
        diagnosis.checks = configuration::of_cluster_dns(None, &diagnosis.findings, reader);
    }
}
