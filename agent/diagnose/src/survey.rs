//! Decides which nodes a question needs, and collects their observations.

use std::{net::IpAddr, time::Duration};

use foldhash::HashSet;
use jiff::{SignedDuration, Timestamp};
use whydns_core::{
    counts::Row,
    history::NodeReport,
    observe::{Leg, Observation, rules::blind_spot::BlindSpot},
};

use super::reader::Reader;
use crate::model::{
    AgentAnswer, Clients, ClusterNode, PodTarget, Reading, SilentNode, Topic, Unread,
};

/// One node's report with its clock, whether it is from history or from an experiment.
#[derive(Clone, Copy)]
pub struct NodeView<'a> {
    pub node: &'a str,
    pub report: &'a NodeReport,
    pub complete_until: Timestamp,
    pub clock_ahead: SignedDuration,
    pub clock_bounds: (SignedDuration, SignedDuration),
}

impl<'a> NodeView<'a> {
    fn new<T>(node: &'a str, answer: &AgentAnswer<T>, report: &'a NodeReport) -> Self {
        let &AgentAnswer { complete_until, clock_ahead, clock_bounds, .. } = answer;
        Self { node, report, complete_until, clock_ahead, clock_bounds }
    }

    fn of(node: &'a str, answer: &'a AgentAnswer<NodeReport>) -> Self {
        Self::new(node, answer, &answer.report)
    }
}

/// An observation, and where it is from.
#[derive(Clone, Copy)]
pub struct Sighted<'a> {
    pub observation: &'a Observation,
    /// It is `None` for one that no agent reported.
    pub view: Option<NodeView<'a>>,
    /// Whether the question is about it. Any other matters only if it is the cause of such a one.
    pub is_asked_about: bool,
}

#[derive(Default)]
pub struct Survey<'a> {
    /// The nodes that the question is about, and that have answered.
    pub asked: Vec<NodeView<'a>>,
    pub silent: Vec<SilentNode>,
    /// How many nodes the question is about. With Prometheus, not all of those are asked.
    pub nodes_total: usize,
    pub unsupported: Vec<SilentNode>,
    /// The node of the question's pod, if that is known.
    pub pod_node: Option<&'a str>,
    /// The cache on that node if the pod uses one, with the report of the node's own queries.
    pub cache: Option<(IpAddr, NodeView<'a>)>,
    /// The report about all of its clients, of each node for which the evidence has one.
    pub whole_nodes: Vec<NodeView<'a>>,
    pub observations: Vec<Sighted<'a>>,
}

impl<'a> Survey<'a> {
    pub fn take(reader: &Reader<'a>) -> Self {
        let mut survey = Self::default();
        match &reader.question.topic {
            Topic::Cluster | Topic::Report => survey.ask_cluster(reader),
            Topic::Pod(target) => survey.ask_pod(reader, target),
            Topic::Lookup { target, .. } => {
                survey.pod_node = target.node.as_deref();
                survey.ask_experiments(reader, Vec::from_iter(survey.pod_node));
            }
            Topic::Probe { nodes, .. } => {
                let nodes = survey.named_or_all(reader, nodes);
                survey.ask_experiments(reader, nodes);
            }
            // The audit comes first, because the report tells of the lookup that it makes.
            Topic::Node(node) => {
                survey.nodes_total = 1;
                if reader.audit(node).is_ok() || reader.report_at_hand(node, Clients::All).is_some()
                {
                    survey.add(
                        node,
                        reader.report(node, Clients::All).map(|it| NodeView::of(node, it)),
                    );
                }
            }
            Topic::Names { .. } | Topic::Diagnosis(_) | Topic::Risks(_) => return survey,
        }
        survey.follow_cache(reader);
        survey.ask_backends(reader);
        survey.collect(reader);
        survey
    }

    /// The `named` nodes, or if there are none all that can run an agent.
    pub fn named_or_all(&mut self, reader: &Reader<'a>, named: &'a [String]) -> Vec<&'a str> {
        let mut nodes: Vec<_> = named.iter().map(String::as_str).collect();
        if named.is_empty() {
            for ClusterNode { node, unsupported, .. } in &reader.evidence.nodes {
                match unsupported {
                    Some(why) => self
                        .unsupported
                        .push(SilentNode { node: node.clone(), reason: why.to_string() }),
                    None => nodes.push(node),
                }
            }
        }
        self.nodes_total = nodes.len();
        nodes
    }

    fn add(&mut self, node: &str, view: Reading<NodeView<'a>>) {
        match view {
            Ok(view) => self.asked.push(view),
            Err(why) => self.silent.push(SilentNode { node: node.into(), reason: why.to_string() }),
        }
    }

    fn ask_cluster(&mut self, reader: &Reader<'a>) {
        let mut nodes = self.named_or_all(reader, &[]);
        if reader.question.uses_prometheus {
            let Ok(metrics) = reader.metrics() else { return };
            let scraped = HashSet::from_iter(metrics.scraped.iter().map(String::as_str));
            let troubled = HashSet::from_iter(metrics.troubled.iter().map(String::as_str));
            for node in nodes.extract_if(.., |node| !scraped.contains(node)) {
                self.add(node, Err(Unread::new("Prometheus has no metrics from it")));
            }
            nodes.retain(|node| troubled.contains(node));
        }
        for node in nodes {
            self.add(node, reader.report(node, Clients::All).map(|it| NodeView::of(node, it)));
        }
    }

    fn ask_pod(&mut self, reader: &Reader<'a>, target: &'a PodTarget) {
        let clients = target.clients();
        self.pod_node = target.node.as_deref().or_else(|| self.find_former_node(reader, &clients));
        let Some(node) = self.pod_node else { return };
        self.nodes_total = 1;
        self.silent.clear();
        self.unsupported.clear();
        let _ = reader.report(node, Clients::All);
        self.add(node, reader.report(node, clients).map(|it| NodeView::of(node, it)));
    }

    /// The node whose agent remembers most of a pod that no longer exists.
    fn find_former_node(&mut self, reader: &Reader<'a>, clients: &Clients) -> Option<&'a str> {
        let mut memories = Vec::new();
        for node in self.named_or_all(reader, &[]) {
            match reader.report(node, clients.clone()) {
                Ok(AgentAnswer { report, .. }) => memories.push((
                    (Row::total(&report.pod_paths).counts.asked, report.observations.len()),
                    node,
                )),
                Err(why) => self.add(node, Err(why)),
            }
        }
        let (memory, node) = memories.into_iter().max_by_key(|(memory, _)| *memory)?;
        (memory != (0, 0)).then_some(node)
    }

    fn ask_experiments(&mut self, reader: &Reader<'a>, nodes: Vec<&'a str>) {
        self.nodes_total = nodes.len();
        for node in nodes {
            self.add(
                node,
                reader.experiment(node).map(|it| NodeView::new(node, it, &it.report.report)),
            );
        }
    }

    /// If the pod has asked a cache on its node, the path that crosses nodes is the cache's.
    fn follow_cache(&mut self, reader: &Reader<'a>) {
        let (Some(target), Some(own)) = (reader.question.pod(), self.asked.first()) else { return };
        let local = &own.report.environment.local_nameservers;
        if let Some(cache) = own
            .report
            .pod_paths
            .iter()
            .filter_map(|row| row.nameserver)
            .find(|ip| local.contains(ip))
            && !target.host_network
            && let Ok(answer) = reader.report(own.node, Clients::Host)
        {
            self.cache = Some((cache, NodeView::of(own.node, answer)));
        }
    }

    /// Asks the nodes of the backends that the observations are about, since the cause may lie there.
    fn ask_backends(&mut self, reader: &Reader<'a>) {
        let views = self.asked.iter().chain(self.cache.iter().map(|(_, view)| view));
        let observations = views.flat_map(|view| &view.report.observations);
        let backends: HashSet<_> =
            observations.filter_map(|it| it.impact.backend.as_ref()?.node.as_deref()).collect();
        for ClusterNode { node, unsupported, .. } in &reader.evidence.nodes {
            if backends.contains(node.as_str()) && unsupported.is_none() {
                let _ = reader.report(node, Clients::All);
            }
            self.whole_nodes
                .extend(reader.report_at_hand(node, Clients::All).map(|it| NodeView::of(node, it)));
        }
    }

    /// Takes every observation at hand, and not only those that the question is about. So two commands
    /// that have the same evidence weigh the same things.
    fn collect(&mut self, reader: &Reader<'a>) {
        let mut wanted = HashSet::default();
        for view in &self.asked {
            wanted.extend(view.report.observations.iter().map(|it| (view.node, &it.id)));
        }
        if let Some((_, view)) = self.cache {
            // The node's other queries, as to its own resolver, have nothing to do with the pod.
            let of_the_cache =
                view.report.observations.iter().filter(|it| it.impact.hints.is_cluster_dns);
            wanted.extend(of_the_cache.map(|it| (view.node, &it.id)));
        }

        let mut known = HashSet::default();
        for view in self
            .whole_nodes
            .iter()
            .chain(&self.asked)
            .chain(self.cache.iter().map(|(_, view)| view))
        {
            for observation in &view.report.observations {
                let key = (view.node, &observation.id);
                let is_asked_about = match &reader.question.topic {
                    Topic::Cluster | Topic::Report => true,
                    Topic::Node(_) => wanted.contains(&key) && observation.is_open(),
                    Topic::Pod(target) => {
                        wanted.contains(&key)
                            || observation.impact.affected.iter().any(|it| target.is(it))
                            || self.concerns_everyone(observation, reader)
                    }
                    _ => wanted.contains(&key),
                };
                if known.insert(key) {
                    self.observations.push(Sighted {
                        observation,
                        view: Some(*view),
                        is_asked_about,
                    });
                }
            }
        }
    }

    /// Whether the question is about an observation that has hit no client in particular.
    pub fn concerns_everyone(&self, observation: &Observation, reader: &Reader<'_>) -> bool {
        let impact = &observation.impact;
        let Some(node) = impact.node.as_deref() else { return impact.clients == 0 };
        impact.clients == 0
            && match &reader.question.topic {
                Topic::Cluster | Topic::Report => true,
                Topic::Node(asked) => asked == node,
                Topic::Pod(target) => {
                    self.pod_node == Some(node)
                        && observation.is_open()
                        && (target.host_network || impact.leg != Some(Leg::Node))
                }
                // An experiment is judged by what became of its own queries.
                Topic::Lookup { .. }
                | Topic::Probe { .. }
                | Topic::Names { .. }
                | Topic::Diagnosis(_)
                | Topic::Risks(_) => false,
            }
    }

    /// The longest time that any report covers.
    pub fn span(&self) -> Option<Duration> {
        let spans = self
            .asked
            .iter()
            .map(|it| it.report.covers_until.duration_since(it.report.covers_from));
        spans.map(|span| span.try_into().unwrap_or_default()).max()
    }

    /// Whether the DNS Service matters, as it does unless every node is known to do without it.
    pub fn needs_dns_service(&self) -> bool {
        self.asked.is_empty()
            || self.asked.iter().any(|view| view.report.environment.needs_dns_service)
    }

    /// Whether every node that was asked has answered, and could see how its queries ended.
    pub fn saw_everything(&self) -> bool {
        let mut spots = self.asked.iter().flat_map(|view| &view.report.blind_spots);
        self.silent.is_empty() && self.nodes_total > 0 && !spots.any(BlindSpot::hides_outcomes)
    }
}
