//! Makes one list of the changes that the agents have recorded and that Kubernetes remembers.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use similar::{Algorithm, ChangeTag, capture_diff_slices};
use whydns_core::{
    history::{ChangeKind, RecordedChange},
    phrases::listed,
};

use crate::{
    model::{Clients, ClusterChange},
    reader::Reader,
};

/// How far apart two nodes can see one change. A kubelet takes up to a minute to hand a ConfigMap on.
pub const SPREAD: SignedDuration = SignedDuration::from_secs(120);
/// How many of the latest changes a new one is compared with, to find its twin or what it reverts.
const MAX_COMPARED: usize = 256;

/// One change, however many nodes have seen it.
pub struct Merged {
    /// Its `before` and `after` have only the lines that differ.
    pub record: RecordedChange,
    pub nodes: Vec<String>,
    diff: Vec<String>,
    /// Whether a DNS pod had it when its agent first saw that pod.
    is_first_sight: bool,
    /// The earliest and the latest time at which it was undone.
    pub reverted: Option<(Timestamp, Timestamp)>,
    is_a_revert: bool,
}

/// The changes in the order of their times. `of_the_api` only fills in what no agent has recorded.
pub fn all(reader: &Reader<'_>, of_the_api: Vec<RecordedChange>) -> Vec<Merged> {
    let whole = reader.evidence.reports.0.iter().filter(|(key, _)| key.clients == Clients::All);
    let by_node = BTreeMap::from_iter(
        whole.filter_map(|(key, it)| Some((&key.node, &it.as_ref().ok()?.report.changes))),
    );
    let mut records = Vec::from_iter(
        by_node.into_iter().flat_map(|(node, changes)| changes.iter().map(move |it| (node, it))),
    );
    records.sort_by_key(|(_, record)| record.time);

    let mut changes = Vec::<Merged>::new();
    let mut corefile = None;
    for (node, record) in records {
        let mut new = Merged::new(record.clone(), vec![node.clone()]);
        if record.kind == ChangeKind::Corefile {
            let known = corefile.replace(&record.after);
            let Some(before) = record.before.as_ref().or(known) else { continue };
            let Some(differing) = record
                .clone()
                .between(before, &record.after)
                .or_else(|| (*before != record.after).then(|| record.clone()))
            else {
                continue;
            };
            new = Merged {
                diff: in_context(before, &record.after),
                is_first_sight: record.before.is_none(),
                record: differing,
                ..new
            };
        }
        if !changes.iter_mut().rev().take(MAX_COMPARED).any(|known| known.absorb(&new)) {
            changes.push(new);
        }
    }
    for at in 0..changes.len() {
        let (earlier, [later, ..]) = changes.split_at_mut(at) else { break };
        if let Some(undone) =
            earlier.iter_mut().rev().take(MAX_COMPARED).find(|it| it.is_undone_by(later))
        {
            undone.reverted = Some((later.record.earliest, later.record.time));
            later.is_a_revert = true;
        }
    }
    let is_recorded = |written: &RecordedChange| {
        changes.iter().map(|it| &it.record).any(|it| {
            it.kind == written.kind
                && it.time.duration_since(written.time).abs() < SPREAD
                && (it.name.is_none() || it.name == written.name)
        })
    };
    let unrecorded = Vec::from_iter(of_the_api.into_iter().filter(|it| !is_recorded(it)));
    changes.extend(unrecorded.into_iter().map(|record| Merged::new(record, Vec::new())));
    changes.sort_by_key(|it| it.record.time);
    changes
}

/// The lines that differ, each under the lines that open its block and its plugin.
fn in_context(before: &[String], after: &[String]) -> Vec<String> {
    let depth = |line: &str| line.len() - line.trim_start().len();
    let mut diff = Vec::new();
    let mut unshown = Vec::<String>::new();
    for change in capture_diff_slices(Algorithm::Myers, before, after)
        .iter()
        .flat_map(|it| it.iter_changes(before, after))
    {
        let line = change.value();
        unshown.retain(|outer| depth(outer) < depth(&line));
        if change.tag() == ChangeTag::Equal {
            unshown.push(line);
        } else {
            diff.extend(unshown.drain(..).map(|outer| format!("  {outer}")));
            diff.push(format!("{} {line}", change.tag()));
        }
    }
    diff
}

impl Merged {
    fn new(record: RecordedChange, nodes: Vec<String>) -> Self {
        let removed = record.before.iter().flatten().map(|line| format!("- {line}"));
        let diff = removed.chain(record.after.iter().map(|line| format!("+ {line}"))).collect();
        Self { record, nodes, diff, is_first_sight: false, reverted: None, is_a_revert: false }
    }

    fn has_the_subject_of(&self, other: &Self) -> bool {
        let [ours, theirs] =
            [&self.record, &other.record].map(|it| (&it.kind, &it.namespace, &it.name));
        ours == theirs
    }

    /// Takes in another node's sight of the same change, or the next step of the same rollout of DNS pods.
    fn absorb(&mut self, new: &Self) -> bool {
        let is_another_node = new.nodes.iter().all(|node| !self.nodes.contains(node));
        let is_the_same = self.has_the_subject_of(new)
            && new.record.time.duration_since(self.record.time) < SPREAD
            && (self.record.kind == ChangeKind::DnsPods
                || (is_another_node && self.diff == new.diff));
        if is_the_same {
            self.nodes.extend(new.nodes.iter().filter(|_| is_another_node).cloned());
            self.diff.extend(Vec::from_iter(
                new.diff.iter().filter(|line| !self.diff.contains(line)).cloned(),
            ));
        }
        is_the_same
    }

    fn is_undone_by(&self, later: &Self) -> bool {
        let sorted = |lines: &[String]| {
            let mut lines = lines.to_vec();
            lines.sort();
            lines
        };
        let sides = |it: &RecordedChange| Some([sorted(it.before.as_ref()?), sorted(&it.after)]);
        let Some(([removed, added], theirs)) = sides(&self.record).zip(sides(&later.record)) else {
            return false;
        };
        let is_in_the_same_place =
            !self.is_of_a_node() || later.nodes.iter().any(|node| self.nodes.contains(node));
        self.reverted.is_none()
            && !self.is_a_revert
            && self.record.kind != ChangeKind::DnsPods
            && self.has_the_subject_of(later)
            && is_in_the_same_place
            && theirs == [added, removed]
    }

    /// Whether it is a setting that each node has for itself.
    pub fn is_of_a_node(&self) -> bool {
        use ChangeKind::*;
        matches!(self.record.kind.known(), Some(ResolvConf | Routes | Firewall | Sysctls))
    }

    pub fn in_words(&self) -> ClusterChange {
        let &RecordedChange { time, earliest, .. } = &self.record;
        let back = if self.is_a_revert { " back" } else { "" };
        let object = Vec::from_iter(
            [&self.record.namespace, &self.record.name].into_iter().flatten().map(String::as_str),
        )
        .join("/");
        let resource = self.record.resource.as_deref().unwrap_or("object");
        let nodes = listed(&self.nodes);
        let what = match self.record.kind.known() {
            Some(ChangeKind::NodeJoined) => format!("The node {object} joined"),
            Some(ChangeKind::Rollout) => format!("The {resource} {object} began a rollout"),
            _ if self.nodes.is_empty() => format!("The {resource} {object} was written"),
            Some(ChangeKind::Corefile) if self.is_first_sight => {
                format!("A DNS pod started with the Corefile changed{back}")
            }
            Some(ChangeKind::Corefile) => format!("The Corefile changed{back}"),
            Some(ChangeKind::DnsPods) => "The DNS pods that serve changed".into(),
            Some(ChangeKind::Policy)
                if self.record.after.is_empty()
                    && self.diff.iter().any(|it| it.starts_with("- podSelector")) =>
            {
                format!("The {resource} {object} was deleted")
            }
            Some(ChangeKind::Policy) => format!("The {resource} {object} was written"),
            Some(ChangeKind::ResolvConf) => format!("The resolv.conf of {nodes} changed{back}"),
            Some(ChangeKind::Routes) => format!("The routes of {nodes} changed{back}"),
            Some(ChangeKind::Firewall) => format!("The firewall of {nodes} changed{back}"),
            Some(ChangeKind::Sysctls) => format!("The sysctls of {nodes} changed{back}"),
            None => format!("A setting ({}) changed on {nodes}", self.record.kind),
        };
        ClusterChange {
            time,
            earliest,
            kind: self.record.kind.clone(),
            what,
            nodes: self.nodes.clone(),
            diff: self.diff.clone(),
            reverted: self.reverted.map(|(_, time)| time),
            is_cause: false,
        }
    }
}
