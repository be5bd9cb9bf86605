//! Merges the nodes' findings into one for each cause, and says what its victims share.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
};

use serde::{Serialize, Serializer};
use whydns_core::{
    diagnose::{Finding, Kind},
    phrases::{count, listed},
    record::{FindingState, MAX_AFFECTED},
};

use super::survey::Survey;
use crate::render::paint::Paint;

/// Why queries that left their node were not answered, once the backend's agent has been asked.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    PathBlocked,
    ReturnPathBlocked,
    DroppedOnBackendNode,
    SilentResolver,
}

#[derive(Clone, Debug)]
pub struct Merged {
    /// The hardest-hit node's finding, with the figures of all.
    pub finding: Finding,
    /// The hardest hit first.
    pub nodes: Vec<String>,
    /// The node group that all of them are in, if the cluster has others.
    pub group: Option<String>,
    /// What the victims have in common, in words.
    pub shared: Option<String>,
    pub cause: Option<Cause>,
}

impl Serialize for Merged {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Ok(serde_json::Value::Object(mut fields)) = serde_json::to_value(&self.finding) else {
            return serializer.serialize_none();
        };
        fields.remove("node");
        let more = serde_json::json!({"type": "finding", "nodes": self.nodes, "group": self.group, "shared": self.shared, "cause": self.cause});
        fields.extend(more.as_object().cloned().unwrap_or_default());
        fields.serialize(serializer)
    }
}

impl Merged {
    pub fn new(finding: Finding) -> Self {
        let nodes = finding.node.iter().map(ToString::to_string).collect();
        Self { finding, nodes, group: None, shared: None, cause: None }
    }

    pub fn is_open_fault(&self) -> bool {
        self.finding.state == FindingState::Open && self.finding.kind.is_fault()
    }

    /// Takes in another finding of the same cause, which has hit no harder.
    pub fn absorb(&mut self, other: &Finding) {
        let own = &mut self.finding;
        own.since = own.since.min(other.since);
        own.time = own.time.max(other.time);
        own.queries = own.queries.saturating_add(other.queries);
        let new: Vec<_> = other
            .affected
            .iter()
            .filter(|client| !own.affected.contains(client))
            .cloned()
            .collect();
        let in_both = other.affected.len() - new.len();
        own.clients = own.clients.saturating_add(other.clients.saturating_sub(in_both));
        own.affected.extend(new);
        let node =
            other.node.iter().map(ToString::to_string).filter(|node| !self.nodes.contains(node));
        self.nodes.extend(node.collect::<Vec<_>>());
    }

    fn find_what_is_shared(&mut self, groups: &BTreeMap<String, Option<String>>) {
        let mut shared = Vec::new();
        let group =
            only(self.nodes.iter().map(|node| groups.get(node).and_then(Option::as_ref))).flatten();
        let members = groups.values().filter(|it| it.as_ref() == group).count();
        if let Some(group) = group.filter(|_| members < groups.len()) {
            shared.push(format!(
                "every affected node is in node group {group} ({} of {})",
                self.nodes.len(),
                count(members, "node")
            ));
            self.group = Some(group.clone());
        }
        let affected = &self.finding.affected;
        let all_listed = self.finding.affected.len() == self.finding.clients;
        if let Some(Some(namespace)) = only(affected.iter().map(|client| client.namespace.as_ref()))
            .filter(|_| all_listed && affected.len() > 1)
        {
            shared.push(
                match only(affected.iter().map(|client| client.workload.as_ref())).flatten() {
                    Some(workload) => {
                        format!("every affected pod belongs to {namespace}/{workload}")
                    }
                    None => format!("every affected pod is in namespace {namespace}"),
                },
            );
        }
        self.shared = (!shared.is_empty()).then(|| shared.join("; "));
        self.finding.affected.truncate(MAX_AFFECTED);
    }

    pub fn print(&self, out: &mut impl Write, paint: Paint) -> io::Result<()> {
        let finding = &self.finding;
        let mut lines = Vec::new();
        if finding.queries > 0 {
            let queries = count(finding.queries, "query");
            let clients = count(finding.clients, "client");
            lines.push((
                "  hit: ",
                format!(
                    "{queries} from {clients} ({}) on {}",
                    listed(&finding.affected),
                    listed(&self.nodes)
                ),
            ));
        }
        lines.extend(self.shared.clone().map(|shared| ("  clue:", shared)));
        writeln!(out)?;
        paint.finding_with(out, finding, &lines)
    }
}

/// The value that all items have.
fn only<T: Ord>(items: impl Iterator<Item = T>) -> Option<T> {
    let mut distinct: BTreeSet<_> = items.collect();
    distinct.pop_first().filter(|_| distinct.is_empty())
}

/// What tells two findings of one kind and reason apart.
fn subject(finding: &Finding) -> String {
    let backend = finding.backend.as_ref().map(|backend| backend.endpoint());
    match (finding.kind, finding.reason.as_deref()) {
        (Kind::WrongNameserver | Kind::ServiceNotProgrammed | Kind::BadReply, _) => {
            format!("{:?}", finding.nameserver)
        }
        (Kind::DroppedOnNode, _) => format!("{:?}", finding.direction),
        (Kind::SearchPath, _) => format!(
            "{:?}",
            finding.affected.first().map(|client| (&client.namespace, &client.workload))
        ),
        (Kind::PathBlocked | Kind::LostInNetwork, _) => {
            format!("{backend:?} {:?}", finding.transport)
        }
        (Kind::ErrorAnswer | Kind::AllowanceExceeded | Kind::BlindSpot, _)
        | (_, Some("no_endpoints")) => String::new(),
        _ => format!("{backend:?}"),
    }
}

/// One finding for each cause: those that are open, by kind, and then those that are over.
pub fn merge(survey: &Survey, groups: &BTreeMap<String, Option<String>>) -> Vec<Merged> {
    let mut all: Vec<_> =
        survey.reports.values().flat_map(|reported| &reported.report.findings).collect();
    all.sort_by_key(|finding| std::cmp::Reverse(finding.queries));
    let mut causes = BTreeMap::<_, Merged>::new();
    for finding in all {
        let key = (
            finding.state == FindingState::Resolved,
            finding.kind,
            finding.reason.clone(),
            subject(finding),
        );
        causes
            .entry(key)
            .and_modify(|merged| merged.absorb(finding))
            .or_insert_with(|| Merged::new(finding.clone()));
    }
    causes.values_mut().for_each(|merged| merged.find_what_is_shared(groups));
    causes.into_values().collect()
}
