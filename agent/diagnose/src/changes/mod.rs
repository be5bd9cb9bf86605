//! Weighs changes as evidence. One is listed under a finding if it touches that finding's stage and came just before
//! it, and it is called the cause only if the finding ended when it was reverted.

mod merge;

use std::net::IpAddr;

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use whydns_core::{
    history::{ChangeKind, RECORDERS, RUN_UP, RecordedChange},
    observe::rules::{Confidence, Kind},
    time::earlier,
};

use self::merge::{Merged, SPREAD};
use super::reader::Reader;
use crate::model::{Clients, ClusterChange, Finding, Stage, Topic};

/// The code of a cause that only its revert has confirmed.
const REVERTED: &str = "reverted_change";
/// How long before a finding a change is listed with it.
const JUST_BEFORE: SignedDuration = SignedDuration::from_mins(15);
/// The most changes that are listed with one finding.
const MAX_LISTED: usize = 3;
/// How far two nodes' clocks may differ, as far as the order of a change and a failure goes.
const SKEW: SignedDuration = SignedDuration::from_secs(2);

pub fn attach(findings: &mut [Finding], reader: &Reader<'_>) {
    let is_worth_it =
        |it: &Finding| it.caused_by.is_none() && (it.is_fault() || it.last_answer.is_some());
    if !findings.iter().any(is_worth_it) || reader.question.sends_queries() {
        return;
    }
    let mut dns_nodes = Vec::from_iter(
        reader.dns_pods().unwrap_or_default().iter().filter_map(|it| it.spec.node_name.as_deref()),
    );
    dns_nodes.sort();
    dns_nodes.dedup();
    let has_agent = |name: &&str| {
        reader.evidence.nodes.iter().any(|it| it.node == *name && it.unsupported.is_none())
    };
    for node in dns_nodes.into_iter().take(RECORDERS).filter(has_agent) {
        let _ = reader.report(node, Clients::All);
    }
    let changes = visible(reader);
    for finding in findings.iter_mut().filter(|it| is_worth_it(it)) {
        let mut suspects = Vec::from_iter(
            changes
                .iter()
                .rev()
                .filter(|it| came_before(&it.record, finding) && touches(it, finding, reader)),
        );
        let confirmed =
            Vec::from_iter(suspects.extract_if(.., |it| ended_with_its_revert(it, finding)));
        finding.changes =
            confirmed.iter().chain(&suspects).take(MAX_LISTED).map(|it| it.in_words()).collect();
        // Of two changes that were reverted together, either could be the cause.
        if confirmed.len() == 1 {
            blame_the_first_change(finding);
        }
    }
}

/// All that changed in the question's time and in the half hour before, apart from routine.
pub fn during(findings: &[Finding], reader: &Reader<'_>) -> Vec<ClusterChange> {
    let from = earlier(reader.question.window.since, RUN_UP);
    let is_listed = |change: &ClusterChange| {
        findings
            .iter()
            .flat_map(|it| &it.changes)
            .any(|it| (it.time, &it.what) == (change.time, &change.what))
    };
    let dns_namespace = dns_namespace(reader);
    let is_routine = |Merged { record, .. }: &Merged| match record.kind.known() {
        // Many CNIs add a route to every node for each node that joins.
        Some(ChangeKind::Routes) => lines_of(record)
            .all(|line| line.starts_with(|it: char| it.is_ascii_digit() || it == 'f')),
        Some(ChangeKind::Rollout) => record.namespace.as_deref() != Some(dns_namespace),
        _ => false,
    };
    let each = visible(reader).into_iter().map(|it| (it.in_words(), is_routine(&it)));
    each.filter(|(change, is_routine)| is_listed(change) || (change.time >= from && !is_routine))
        .map(|(change, _)| change)
        .collect()
}

/// The changes that concern the question's namespace. Only `report` asks Kubernetes too.
fn visible(reader: &Reader<'_>) -> Vec<Merged> {
    let mut of_the_api = Vec::new();
    if reader.question.topic == Topic::Report {
        for reading in reader.changes().unwrap_or_default() {
            match reading {
                Ok(found) => of_the_api.extend_from_slice(found),
                Err(why) => reader.note_unread(why.to_string()),
            }
        }
    }
    let mut changes = merge::all(reader, of_the_api);
    if let Some(wanted) = reader.question.window.namespace.as_deref() {
        changes.retain(|it| {
            it.record
                .namespace
                .as_deref()
                .is_none_or(|its| its == wanted || its == dns_namespace(reader))
        });
    }
    changes
}

fn dns_namespace<'a>(reader: &Reader<'a>) -> &'a str {
    reader.evidence.dns_service.iter().flatten().next().map_or("kube-system", |it| &it.namespace)
}

fn lines_of(record: &RecordedChange) -> impl Iterator<Item = &String> {
    record.before.iter().flatten().chain(&record.after)
}

fn came_before(change: &RecordedChange, finding: &Finding) -> bool {
    finding.since.duration_since(change.earliest) >= -SKEW
        && (-SPREAD..JUST_BEFORE).contains(&finding.since.duration_since(change.time))
}

fn ended_with_its_revert(change: &Merged, finding: &Finding) -> bool {
    let Some(((earliest, latest), last_failure)) = change.reverted.zip(finding.last_seen) else {
        return false;
    };
    let is_near = |first: Timestamp, second: Timestamp| first.duration_since(second) <= SPREAD;
    !finding.is_open()
        && is_near(finding.since, change.record.time)
        && finding.since < latest
        && is_near(earliest, last_failure)
        && is_near(last_failure, latest)
        // A finding that was over before the revert did not end because of it.
        && finding.time >= earliest
        && !finding.is_unfinished
}

fn blame_the_first_change(finding: &mut Finding) {
    let change = &mut finding.changes[0];
    change.is_cause = true;
    let fact = format!("{} just before, and it ended when that was reverted", change.what);
    if finding.evidence.contains(&fact) {
        return;
    }
    finding.message = format!("{}. {fact}", finding.statement());
    finding.evidence.push(fact);
    finding.candidates.clear();
    finding.root_cause.get_or_insert(REVERTED.into());
    finding.confidence = Confidence::Confirmed.into();
    finding.next_step =
        "Nothing is left to mend. Correct that change before it is made again".into();
}

fn touches(change: &Merged, finding: &Finding, reader: &Reader<'_>) -> bool {
    use Stage::*;
    let record = &change.record;
    let has_replies = [
        Kind::ErrorAnswer,
        Kind::LookupFailed,
        Kind::SlowResolver,
        Kind::StoppedResolving,
        Kind::WrongAnswer,
    ];
    let usual =
        if has_replies.iter().any(|kind| finding.kind == *kind) { Resolver } else { Network };
    let stage = finding.stage.as_ref().and_then(|it| it.known()).unwrap_or(usual);
    let is_on_the_way = matches!(stage, Proxy | Node | Service | Network);
    let backends = || finding.spread.iter().flat_map(|it| &it.backends);
    let is_on_its_path = |node: &String| {
        finding.nodes().contains(node) || backends().any(|it| it.node.as_deref() == Some(node))
    };
    let is_of_dns = record.namespace.as_deref() == Some(dns_namespace(reader));
    let mut victims =
        finding.affected.iter().filter(|it| it.namespace.as_deref() == record.namespace.as_deref());
    if change.is_of_a_node() && !change.nodes.iter().any(is_on_its_path) {
        return false;
    }
    match record.kind.known() {
        Some(ChangeKind::Corefile) => matches!(stage, Resolver | Upstream | Record),
        Some(ChangeKind::DnsPods) => {
            matches!(stage, Service | Resolver) && finding.last_answer.is_none()
        }
        Some(ChangeKind::Policy) => {
            (is_on_the_way || stage == Upstream) && (is_of_dns || victims.next().is_some())
        }
        Some(ChangeKind::ResolvConf) => {
            matches!(stage, Pod | SearchList | Upstream)
                || finding.root_cause.as_deref() == Some("node_resolver")
        }
        Some(ChangeKind::Firewall | ChangeKind::Sysctls) => is_on_the_way || stage == Upstream,
        Some(ChangeKind::Routes) => {
            let ends = backends()
                .map(|it| it.ip)
                .chain(finding.nameserver)
                .chain(finding.affected.iter().map(|it| it.ip));
            let ends = Vec::from_iter(ends);
            (is_on_the_way || stage == Upstream)
                && lines_of(record).any(|route| leads_to(route, &ends))
        }
        Some(ChangeKind::NodeJoined) => {
            (is_on_the_way || stage == Pod) && record.name.iter().any(is_on_its_path)
        }
        // A CNI, kube-proxy and a node's cache are DaemonSets beside cluster DNS.
        Some(ChangeKind::Rollout) if is_of_dns => {
            is_on_the_way && record.resource.as_deref() == Some("DaemonSet")
        }
        Some(ChangeKind::Rollout) => {
            matches!(stage, Pod | SearchList | Record)
                && victims.any(|it| it.workload.as_deref() == record.name.as_deref())
        }
        None => false,
    }
}

/// A route without a prefix is a default route.
fn leads_to(route: &str, ends: &[IpAddr]) -> bool {
    let prefix = route.split(' ').find_map(|word| word.parse::<IpNet>().ok());
    prefix.is_none_or(|prefix| ends.iter().any(|ip| prefix.contains(ip)))
}
