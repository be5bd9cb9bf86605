//! Merges the nodes' findings into one for each cause, and finds what its victims have in common.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use whydns_core::{
    diagnose::{MAX_AFFECTED, RemoteImpact, ReportedFinding},
    facts::{BackendRef, ClientRef},
};

use super::NodeGroups;
use crate::protocol::answers::{CloudVerdict, LossCause, PodTrouble, PolicyDenial};

/// All the evidence for one cause.
#[derive(Clone, Debug)]
pub struct Merged {
    /// The finding of the node that was hit hardest.
    pub lead: ReportedFinding,
    pub others: Vec<ReportedFinding>,
    /// All the nodes that have it, with the hardest hit first.
    pub nodes: Vec<String>,
    /// The figures of all those nodes together.
    pub since: Timestamp,
    pub time: Timestamp,
    pub last_seen: Option<Timestamp>,
    pub queries: u64,
    pub clients: usize,
    pub affected: Vec<ClientRef>,
    pub common_group: Option<CommonGroup>,
    pub common_owner: Option<CommonOwner>,
    /// What the backend's agent, the Kubernetes API and the cloud's rules add.
    pub corroboration: Option<Corroboration>,
    pub outage: Option<DnsOutage>,
    pub cloud: Vec<CloudVerdict>,
    pub policy: Option<PolicyDenial>,
    /// The range of the backend's node, if the backend's address is outside it.
    pub missed_range: Option<ipnet::IpNet>,
    /// For a slow backend that its own node saw answering quickly, the 99th percentile there.
    pub quick_at_home: Option<Duration>,
    /// The ID of the merged finding that this one is only a symptom of.
    pub caused_by: Option<String>,
}

/// The node group that all the affected nodes are in, in a cluster that has other nodes too.
#[derive(Clone, Debug)]
pub struct CommonGroup {
    pub name: String,
    pub size: usize,
}

/// The namespace that all the affected pods are in, and their workload if they share that too.
#[derive(Clone, Debug)]
pub struct CommonOwner {
    pub namespace: Arc<str>,
    pub workload: Option<Arc<str>>,
}

/// What the agent on a backend's node saw of the queries that another node lost.
#[derive(Clone, Debug)]
pub struct Corroboration {
    pub cause: LossCause,
    pub client_node: String,
    pub lost: u64,
    /// How many of those the cause accounts for, which is more than half.
    pub explained: u64,
    pub backend: BackendRef,
    /// The backend's node's own finding about those queries, which knows the details.
    pub counterpart: Option<ReportedFinding>,
}

/// The state of cluster DNS when nothing is left to answer for it.
#[derive(Clone, Debug)]
pub enum DnsOutage {
    /// It names one of the pods, and what is wrong with that one.
    NoPodIsReady { pods: usize, namespace: String, example: String, trouble: PodTrouble },
    /// The Service has no endpoint, although no pod of it is in trouble.
    NoEndpoints { namespace: String, name: String, ready_pods: usize },
}

impl Merged {
    pub fn new(lead: ReportedFinding) -> Self {
        let record = &lead.record;
        Self {
            nodes: record.node.iter().map(ToString::to_string).collect(),
            since: record.since,
            time: record.time,
            last_seen: record.last_seen,
            queries: record.queries,
            clients: record.clients,
            affected: record.affected.clone(),
            common_group: None,
            common_owner: None,
            corroboration: None,
            outage: None,
            cloud: Vec::new(),
            policy: None,
            missed_range: None,
            quick_at_home: None,
            caused_by: None,
            lead,
            others: Vec::new(),
        }
    }

    /// Merges findings that have one cause. It returns `None` if there are none.
    fn of(mut findings: Vec<&ReportedFinding>, groups: &NodeGroups) -> Option<Self> {
        findings.sort_by_key(|finding| {
            let queries = finding.record.queries;
            Reverse((queries.saturating_sub(finding.remote().queries), queries))
        });
        let (&lead, others) = findings.split_first()?;
        let mut merged = Self::new(lead.clone());
        merged.others = others.iter().copied().cloned().collect();
        // One node can have several findings of one cause, if it resolved and came back.
        let mut nodes = BTreeSet::from([&lead.record.node]);
        let mut clients = BTreeSet::from_iter(&lead.record.affected);
        for ReportedFinding { record, .. } in others {
            merged.since = merged.since.min(record.since);
            merged.time = merged.time.max(record.time);
            merged.last_seen = merged.last_seen.max(record.last_seen);
            merged.queries = merged.queries.saturating_add(record.queries);
            let new: Vec<_> = record.affected.iter().filter(|it| !clients.contains(it)).collect();
            let counted_already = record.affected.len() - new.len();
            merged.clients =
                merged.clients.saturating_add(record.clients.saturating_sub(counted_already));
            merged.affected.extend(new.iter().copied().cloned());
            clients.extend(new);
            if nodes.insert(&record.node) {
                merged.nodes.extend(record.node.as_deref().map(String::from));
            }
        }
        merged.count_each_query_once();
        merged.common_group = common_group(&merged.nodes, groups);
        // What the listed clients share says nothing if some clients are not listed.
        if merged.affected.len() == merged.clients {
            merged.common_owner = common_owner(&merged.affected);
        }
        merged.affected.truncate(MAX_AFFECTED);
        Some(merged)
    }

    /// The findings of all the nodes.
    pub fn members(&self) -> impl Iterator<Item = &ReportedFinding> {
        std::iter::once(&self.lead).chain(&self.others)
    }

    /// A query that crosses nodes is counted by its client's node and again by its resolver's. This
    /// takes out the second count, as far as the clients' nodes have reported.
    fn count_each_query_once(&mut self) {
        let mut at_resolvers = RemoteImpact::default();
        let mut at_clients = RemoteImpact::default();
        let mut local_clients = BTreeSet::new();
        for member in self.members() {
            let record = &member.record;
            let remote = member.remote();
            at_resolvers.queries = at_resolvers.queries.saturating_add(remote.queries);
            at_resolvers.clients = at_resolvers.clients.saturating_add(remote.clients);
            if remote.queries == 0 {
                at_clients.queries = at_clients.queries.saturating_add(record.queries);
                at_clients.clients = at_clients.clients.saturating_add(record.clients);
                local_clients.extend(record.affected.iter().cloned());
            }
        }
        if at_resolvers.queries == 0 || at_clients.queries == 0 {
            return;
        }
        self.queries -= at_resolvers.queries.min(at_clients.queries);
        self.clients = self.clients.saturating_sub(at_resolvers.clients.min(at_clients.clients));
        // A resolver's node knows a client elsewhere only by its address, which NAT may have changed.
        let all_are_known = at_resolvers.clients <= at_clients.clients;
        self.affected.retain(|client| {
            let is_remote = client.interface.is_none() && !local_clients.contains(client);
            !(is_remote && (all_are_known || local_clients.iter().any(|it| it.ip == client.ip)))
        });
        self.clients = self.clients.max(self.affected.len());
    }

    /// Takes in another merged finding, which has turned out to have the same cause.
    pub(super) fn join(&mut self, other: &Self, groups: &NodeGroups) {
        let members = self.members().chain(other.members());
        let harder_hit =
            if other.lead.record.queries > self.lead.record.queries { other } else { &*self };
        if let Some(joined) = Self::of(members.collect(), groups) {
            *self = Self { corroboration: harder_hit.corroboration.clone(), ..joined };
        }
    }
}

/// One finding for each cause. Those that are open come first, and then the order is by severity
/// and by kind.
pub fn merge<'a>(
    findings: impl Iterator<Item = &'a ReportedFinding>,
    groups: &NodeGroups,
) -> Vec<Merged> {
    let mut by_cause = BTreeMap::<_, Vec<_>>::new();
    for finding in findings {
        let record = &finding.record;
        // Severity is part of the key, so that one node's notice can never hide another's fault.
        let rank = (!record.is_open(), record.severity(), &record.kind);
        let cause = (&record.reason, finding.subject(), finding.variant());
        by_cause.entry((rank, cause)).or_default().push(finding);
    }
    by_cause.into_values().filter_map(|members| Merged::of(members, groups)).collect()
}

fn common_group(nodes: &[String], groups: &NodeGroups) -> Option<CommonGroup> {
    let name = only(nodes.iter().map(|node| groups.get(node)?.as_ref()))?;
    let size = groups.values().filter(|group| group.as_ref() == Some(name)).count();
    (size < groups.len()).then(|| CommonGroup { name: name.clone(), size })
}

fn common_owner(clients: &[ClientRef]) -> Option<CommonOwner> {
    let namespace = only(clients.iter().map(|client| client.namespace.clone()))?;
    let workload = only(clients.iter().map(|client| client.workload.clone()));
    (clients.len() > 1).then_some(CommonOwner { namespace, workload })
}

/// The value that every item has, if each has one and they are all the same.
fn only<T: PartialEq>(mut items: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = items.next()??;
    items.all(|item| item.as_ref() == Some(&first)).then_some(first)
}
