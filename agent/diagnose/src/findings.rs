//! Makes findings of incidents.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use foldhash::HashMap;
use whydns_core::{
    facts::ClientRef,
    observe::{
        MAX_AFFECTED, MAX_NAMES, Observation, RemoteImpact,
        rules::{Confidence, Details, Kind, Severity, Subject},
    },
    phrases::{count, listed},
};

use super::{
    analysis::Analysis,
    causes, changes,
    incidents::{self, Incident},
    outages,
    reader::Reader,
    survey::{Sighted, Survey},
    weight::detected,
};
use crate::{
    model::{Finding, Spread},
    signals::split_in_words,
};

/// The findings that the question is about, each followed by its symptoms.
pub fn find<'a>(survey: &Survey<'a>, reader: &Reader<'a>) -> Vec<Finding> {
    let detected = causes::detect_all(survey, reader);
    let departed = reader.evidence.metrics.iter().flatten().flat_map(|metrics| &metrics.departed);
    let mut observations = survey.observations.clone();
    for observation in detected.iter().chain(departed) {
        observations.push(Sighted {
            observation,
            view: None,
            is_asked_about: survey.concerns_everyone(observation, reader),
        });
    }
    let mut findings = of_incidents(incidents::merge(&observations, reader), reader);
    outages::weigh(&mut findings, reader);
    changes::attach(&mut findings, reader);
    findings
}

fn of_incidents(mut incidents: Vec<Incident<'_>>, reader: &Reader<'_>) -> Vec<Finding> {
    let cause_of = incidents::link(&incidents);
    let mut shown = BTreeSet::new();
    for (at, incident) in incidents.iter_mut().enumerate() {
        if incident.is_asked_about() {
            incident.narrow();
            shown.insert(at);
            shown.extend(cause_of[at]);
        }
    }
    let mut shown = Vec::from_iter(shown);
    shown.sort_by_key(|&at| {
        (
            cause_of[at].unwrap_or(at),
            cause_of[at].is_some(),
            incidents[at].lead.severity,
            Reverse(incidents[at].lead.impact.queries),
        )
    });

    let groups = reader
        .evidence
        .nodes
        .iter()
        .filter(|it| it.unsupported.is_none())
        .map(|it| (it.node.as_str(), it.group.as_deref()))
        .collect();
    shown
        .into_iter()
        .map(|at| of_incident(&incidents[at], cause_of[at].map(|cause| &incidents[cause]), &groups))
        .collect()
}

/// The finding for one observation alone.
pub fn of_observation(
    observation: &Observation,
    analysis: &Analysis,
    caused_by: Option<String>,
) -> Finding {
    let impact = observation.impact.clone();
    let Details { direction, drop_reason, scope, loss_rate, names, zone, last_answer } =
        analysis.details.clone();
    // A symptom makes no guess, because another finding has been found to be the cause.
    let is_symptom = caused_by.is_some();
    let guess = if is_symptom { None } else { analysis.guess.as_ref() };
    Finding {
        time: observation.time,
        id: observation.id.clone(),
        state: observation.state.into(),
        kind: analysis.kind.clone(),
        reason: analysis.reason.clone(),
        severity: observation.severity.into(),
        caused_by,
        confidence: analysis.confidence.into(),
        node: impact.node,
        nameserver: impact.nameserver,
        backend: impact.backend,
        transport: impact.transport.map(Into::into),
        direction: direction.map(Into::into),
        drop_reason,
        scope: scope.map(Into::into),
        loss_rate,
        leg: impact.leg.map(Into::into),
        since: impact.since,
        last_seen: impact.last_seen,
        queries: impact.queries,
        clients: impact.clients,
        affected: impact.affected,
        contrast: impact.split.as_ref().map(split_in_words),
        names,
        zone,
        last_answer,
        changes: Vec::new(),
        is_unfinished: observation.is_unfinished,
        message: Vec::from_iter(analysis.facts.iter().chain(guess).map(String::as_str)).join(". "),
        next_step: analysis.next_step.clone(),
        stage: analysis.stage.map(Into::into),
        root_cause: if is_symptom { None } else { analysis.root_cause.clone() },
        evidence: analysis.facts.clone(),
        ruled_out: analysis.ruled_out.clone(),
        candidates: if is_symptom { Vec::new() } else { analysis.candidates.clone() },
        spread: None,
    }
}

/// A fault that experiments have found for `client`, still without words.
pub fn of_experiment(
    kind: Kind,
    node: &str,
    client: Option<ClientRef>,
    reader: &Reader<'_>,
) -> Finding {
    let observation = detected("experiment", Severity::Fault, None, reader);
    Finding {
        id: String::new(),
        kind: kind.into(),
        reason: None,
        confidence: Confidence::Observed.into(),
        node: Some(node.into()),
        clients: usize::from(client.is_some()),
        affected: Vec::from_iter(client),
        root_cause: None,
        candidates: Vec::new(),
        spread: Some(Spread { nodes: vec![node.into()], ..Spread::default() }),
        ..super::describe(&observation)
    }
}

/// Each node's group, if it has one.
type NodeGroups<'a> = HashMap<&'a str, Option<&'a str>>;

fn of_incident(
    incident: &Incident<'_>,
    cause: Option<&Incident<'_>>,
    groups: &NodeGroups<'_>,
) -> Finding {
    let mut analysis = Analysis::clone(&incident.analysis);
    let mut spread = Spread {
        cause: analysis.loss.map(Into::into),
        nodes: incident.nodes().into_iter().map(Into::into).collect(),
        ..Spread::default()
    };
    for Observation { impact, signal, .. } in incident.observations() {
        add_new(&mut spread.backends, impact.backend.clone(), MAX_AFFECTED);
        add_new(&mut spread.transports, impact.transport.map(Into::into), usize::MAX);
        add_new(&mut analysis.details.names, signal.details().names, MAX_NAMES);
    }
    analysis.facts.extend(extent_of(incident, &spread));

    let mut finding =
        of_observation(incident.lead, &analysis, cause.map(|cause| cause.lead.id.clone()));
    for Observation { impact, time, .. } in incident.observations() {
        finding.since = finding.since.min(impact.since);
        finding.time = finding.time.max(*time);
        finding.last_seen = finding.last_seen.max(impact.last_seen);
    }
    add_up_clients(incident, &mut finding);

    // A policy goes by pods, wherever they run.
    let is_a_policy = finding.root_cause.as_deref() == Some(causes::network_policy::CODE);
    let group = common_group(&spread.nodes, groups).filter(|_| !is_a_policy);
    // What is true of one node out of one is no clue.
    let in_one_group = group.filter(|(_, size)| *size > 1).map(|(name, size)| {
        format!(
            "every affected node is in node group {name} ({} of {})",
            spread.nodes.len(),
            count(size, "node")
        )
    });
    spread.group = group.map(|(name, _)| name.into());
    spread.shared = in_one_group
        .into_iter()
        .chain(common_owner(&finding))
        .reduce(|first, second| format!("{first}; {second}"));
    finding.affected.truncate(MAX_AFFECTED);
    Finding { spread: Some(spread), ..finding }
}

pub fn add_new<T: PartialEq>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>, limit: usize) {
    for item in items {
        if list.len() < limit && !list.contains(&item) {
            list.push(item);
        }
    }
}

/// Names the other backends and transports, since the lead's words are about only one of each.
fn extent_of(incident: &Incident<'_>, spread: &Spread) -> Option<String> {
    // Only for these does the backend say where the trouble is.
    let impact = &incident.lead.impact;
    if !matches!(incident.lead.signal.subject(impact), Subject::Backend(_)) {
        return None;
    }
    let others: Vec<_> =
        spread.backends.iter().filter(|it| Some(*it) != impact.backend.as_ref()).collect();
    match (&others[..], spread.transports.len()) {
        ([], 0 | 1) => None,
        ([], _) => Some("It happens over both UDP and TCP".into()),
        (_, 0 | 1) => Some(format!("The same happens with {}", listed(others))),
        _ => Some(format!("The same happens with {}, over UDP and TCP", listed(others))),
    }
}

/// Sets the finding's queries and clients to those of all its nodes, with each counted once.
fn add_up_clients(incident: &Incident<'_>, finding: &mut Finding) {
    let mut listed = BTreeSet::new();
    let mut local = BTreeSet::new();
    // For each node: the most clients that any of its observations has, and all the clients that they list.
    let mut by_node = BTreeMap::<_, (RemoteImpact, RemoteImpact, BTreeSet<_>)>::new();
    finding.affected.clear();
    for Observation { impact, .. } in incident.observations() {
        finding
            .affected
            .extend(impact.affected.iter().filter(|client| listed.insert(*client)).cloned());
        if impact.remote.queries == 0 {
            local.extend(impact.affected.iter().map(|client| client.ip));
        }
        let (all, remote, clients) = by_node.entry(&impact.node).or_default();
        clients.extend(&impact.affected);
        all.queries = all.queries.saturating_add(impact.queries);
        all.clients = all.clients.max(impact.clients).max(clients.len());
        remote.queries = remote.queries.saturating_add(impact.remote.queries);
        remote.clients = remote.clients.max(impact.remote.clients);
    }

    let mut all = RemoteImpact::default();
    let mut at_resolvers = RemoteImpact::default();
    let mut at_clients = RemoteImpact::default();
    for (of_node, remote, _) in by_node.values() {
        all.add(of_node);
        at_resolvers.add(remote);
        if remote.queries == 0 {
            at_clients.add(of_node);
        }
    }
    // A query that crosses nodes is counted by its client's node and again by its resolver's.
    finding.queries = all.queries.saturating_sub(at_resolvers.queries.min(at_clients.queries));
    finding.clients = all.clients.saturating_sub(at_resolvers.clients.min(at_clients.clients));
    if at_resolvers.queries > 0 && at_clients.queries > 0 {
        // A resolver's node knows a client elsewhere only by its address, which NAT may have changed.
        let all_are_known = at_resolvers.clients <= at_clients.clients;
        let own: BTreeSet<_> = incident
            .observations()
            .filter(|it| it.impact.remote.queries == 0)
            .flat_map(|it| &it.impact.affected)
            .collect();
        finding.affected.retain(|client| {
            client.interface.is_some()
                || own.contains(client)
                || !(all_are_known || local.contains(&client.ip))
        });
    }
    finding.clients = finding.clients.max(finding.affected.len());
}

/// The group that all these nodes are in and its size, in a cluster that has other nodes too.
fn common_group<'a>(nodes: &[String], groups: &NodeGroups<'a>) -> Option<(&'a str, usize)> {
    let name = only(nodes.iter().map(|node| *groups.get(node.as_str())?))?;
    let size = groups.values().filter(|group| **group == Some(name)).count();
    (size < groups.len()).then_some((name, size))
}

/// What the listed clients share says nothing if there is only one, or if some are not listed.
fn common_owner(finding: &Finding) -> Option<String> {
    let clients = &finding.affected;
    if clients.len() < 2 || clients.len() != finding.clients {
        return None;
    }
    let namespace = only(clients.iter().map(|client| client.namespace.as_ref()))?;
    Some(match only(clients.iter().map(|client| client.workload.as_ref())) {
        Some(workload) => format!("every affected pod belongs to {namespace}/{workload}"),
        None => format!("every affected pod is in namespace {namespace}"),
    })
}

/// The value that every item has, if each has one and they are all the same.
fn only<T: PartialEq>(mut items: impl Iterator<Item = Option<T>>) -> Option<T> {
    let first = items.next()??;
    items.all(|item| item.as_ref() == Some(&first)).then_some(first)
}
