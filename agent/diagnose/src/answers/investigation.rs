//! What `diagnose` says: it chooses what to investigate, and joins the results with what the agents have seen.

use std::cmp::Reverse;

use jiff::SignedDuration;
use whydns_core::{
    health::Health,
    observe::{
        FindingState, LastAnswer, Leg,
        lookups::LookupOutcome,
        rules::{Kind, Severity},
    },
    phrases::listed,
    probe::TypedName,
    wire::{dns::Qtype, packet::Transport},
};

use super::held;
use crate::{
    case::{Case, Trials},
    changes,
    findings::add_new,
    investigate::{Conclusion, conclude, handover, upstreams_alone},
    model::{
        AgentAnswer, Clients, ClusterNode, Diagnosis, Experiment, FailedLookup, Finding,
        HeldAnswer, Inquiry, Investigation, Place, PodTarget, Stage, Topic, kubernetes::Pod,
    },
    outages,
    reader::Reader,
};

/// The most pods that are investigated.
const MAX_PODS: usize = 3;
/// The most failing names of each pod that are investigated.
const MAX_NAMES: usize = 2;
/// A node that has been watched for less than this, or has sent no query, is probed.
const ENOUGH_HISTORY: SignedDuration = SignedDuration::from_secs(60);
/// The most such nodes that are probed while the others show that DNS works.
const MAX_PROBED: usize = 64;

#[derive(Default)]
struct Results {
    works: Vec<(String, Vec<String>)>,
    findings: Vec<Finding>,
    /// The names that have been investigated to the end.
    names: Vec<String>,
    is_incomplete: bool,
    /// Whether the upstreams were to be tested, and could not be.
    lacks_the_upstreams: bool,
}

pub fn answer(inquiry: &Inquiry, reader: &Reader<'_>) -> Diagnosis {
    let trials = Trials::new(reader);
    let mut results = Results::default();
    let may_try = reader.question.is_about_now();
    if reader.question.is_unprivileged {
        return without_agents(inquiry, &trials);
    }
    let (mut diagnosis, targets) = if inquiry.pods.is_empty() {
        of_cluster(reader)
    } else {
        (Diagnosis::default(), worst_first(&inquiry.pods, reader))
    };
    for (at, target) in targets.iter().enumerate() {
        let mut seen = answer_to(reader, Topic::Pod(target.clone()));
        if may_try {
            // Evidence holds one captured lookup for each node.
            let may_capture =
                !inquiry.pods.is_empty() && targets[..at].iter().all(|it| it.node != target.node);
            let known = if inquiry.pods.is_empty() { &diagnosis.findings } else { &seen.findings };
            investigate(&trials, target, inquiry, &seen, &mut results, |case, is_worth_it| {
                watched(case, target, known, may_capture && is_worth_it)
            });
            // The pod's own queries can fail where new ones work, as on a socket that is tied to a DNS pod that has gone.
            if results.findings.is_empty()
                && !results.is_incomplete
                && has_open_queries(target, reader)
            {
                seen = reader.complete_answer_to(Topic::Pod(target.clone()), super::answer);
            }
        }
        match (inquiry.pods.is_empty(), at) {
            (true, _) => {}
            (false, 0) => diagnosis = seen,
            (false, _) => diagnosis.findings.extend(Vec::from_iter(
                seen.findings
                    .into_iter()
                    .filter(|new| diagnosis.findings.iter().all(|it| it.id != new.id)),
            )),
        }
    }
    if inquiry.pods.is_empty() {
        // Every cluster has clients that ask for names which do not exist.
        for finding in results.findings.iter_mut().filter(|it| {
            it.stage == Some(Stage::Record.into()) || it.stage == Some(Stage::Pod.into())
        }) {
            finding.severity = Severity::Notice.into();
        }
        results.works.clear();
        let mut faults = diagnosis.findings.iter().filter(|it| it.is_open_fault()).peekable();
        let may_be_upstream = faults.peek().is_none() || faults.any(is_upstream);
        if may_try && may_be_upstream && !results.findings.iter().any(Finding::is_open_fault) {
            test_upstreams(&trials, &mut results);
        }
    }

    let mut answers = Vec::new();
    if let Some(target) = targets
        .first()
        .filter(|_| may_try && !inquiry.pods.is_empty() && results.findings.is_empty())
    {
        answers = held::as_tried(
            target,
            inquiry.name.as_ref().map(|name| name.itself().typed()).as_deref(),
            &trials,
        );
        if let Some(HeldAnswer { name, stale, message, .. }) =
            answers.first().filter(|it| !it.stale.is_empty())
        {
            let sentence = format!(
                "It is not DNS: {} still connects to {}, which {name} no longer gives. Have the application look the name up again and reconnect, or restart it",
                target.label(),
                listed(stale)
            );
            results.works.insert(0, (sentence, vec![message.clone()]));
        }
    }
    let experiments = trials.experiments();
    if let [target] = &targets[..]
        && !inquiry.pods.is_empty()
    {
        for finding in
            diagnosis.findings.iter_mut().filter(|it| has_ended(it, target, &experiments))
        {
            finding.state = FindingState::Resolved.into();
        }
    }
    let watched_health = diagnosis.healthy;
    diagnosis.findings = join(&mut results, diagnosis.findings, inquiry.name.is_some());
    changes::attach(&mut diagnosis.findings, reader);
    diagnosis.failing_lookups = outages::headline(&diagnosis.findings);
    let is_failing = if may_try {
        diagnosis.findings.iter().any(Finding::is_open_fault)
    } else {
        watched_health == Health::Failing
    };
    let saw_enough = if inquiry.pods.is_empty() || !may_try {
        watched_health == Health::Healthy && !results.lacks_the_upstreams
    } else {
        !results.is_incomplete
    };
    diagnosis.healthy = Health::judge(is_failing, saw_enough);
    diagnosis.investigation = Some(Investigation {
        summary: summary(&diagnosis, &results),
        evidence: results.works.into_iter().next().map(|(_, facts)| facts).unwrap_or_default(),
        experiments,
        answers,
        handover: None,
    });
    diagnosis.not_checked = reader.not_checked();
    diagnosis
}

/// The same investigation, with nothing but its experiments and the namespace's own objects.
fn without_agents(inquiry: &Inquiry, trials: &Trials<'_>) -> Diagnosis {
    let mut results = Results::default();
    let mut diagnosis = Diagnosis::default();
    if let Some(target) = inquiry.pods.first() {
        investigate(trials, target, inquiry, &diagnosis, &mut results, |_, _| None);
    }
    diagnosis.findings = join(&mut results, Vec::new(), true);
    diagnosis.healthy = Health::judge(!diagnosis.findings.is_empty(), !results.is_incomplete);
    diagnosis.investigation = Some(Investigation {
        summary: summary(&diagnosis, &results),
        evidence: results.works.pop().map(|(_, facts)| facts).unwrap_or_default(),
        experiments: trials.experiments(),
        answers: Vec::new(),
        handover: diagnosis.findings.first().and_then(|it| handover::text(it, inquiry)),
    });
    diagnosis.not_checked = handover::UNSEEN.map(String::from).into();
    diagnosis.not_checked.extend(trials.reader.not_checked());
    diagnosis
}

fn answer_to(reader: &Reader<'_>, topic: Topic) -> Diagnosis {
    reader.answer_to(topic, super::answer)
}

/// Whether the finding is about the DNS pods' own queries.
fn is_upstream(finding: &Finding) -> bool {
    finding.leg == Some(Leg::Upstream.into())
}

fn has_open_queries(target: &PodTarget, reader: &Reader<'_>) -> bool {
    let window = &reader.question.window;
    let answer =
        target.node.as_deref().and_then(|node| reader.report_at_hand(node, target.clients()));
    !window.wait && answer.is_some_and(|it| it.complete_until < window.asked_at)
}

/// What the agents have seen, and a pod of each of the worst findings. Where nobody asks, whydns does.
fn of_cluster(reader: &Reader<'_>) -> (Diagnosis, Vec<PodTarget>) {
    let mut diagnosis = answer_to(reader, Topic::Cluster);
    let is_unproven = |node: &&ClusterNode| {
        reader.report_at_hand(&node.node, Clients::All).is_some_and(
            |AgentAnswer { report, .. }| {
                report.paths.is_empty()
                    || report.covers_until.duration_since(report.covers_from) < ENOUGH_HISTORY
            },
        )
    };
    let mut nodes: Vec<_> =
        reader.evidence.nodes.iter().filter(is_unproven).map(|it| it.node.clone()).collect();
    if !nodes.is_empty()
        && reader.question.is_about_now()
        && !diagnosis.findings.iter().any(Finding::is_open_fault)
    {
        // No name stands for every node.
        nodes.truncate(if nodes.len() == diagnosis.coverage.nodes_reporting {
            0
        } else {
            MAX_PROBED
        });
        let probed = answer_to(
            reader,
            Topic::Probe { nodes, names: Vec::new(), tests_upstreams: false, gate: None },
        );
        if probed.traffic.queries > 0 && matches!(diagnosis.healthy, Health::Idle | Health::Healthy)
        {
            diagnosis.healthy = probed.healthy;
        }
        diagnosis.findings.splice(..0, probed.findings);
    }
    let mut targets = Vec::<PodTarget>::new();
    let open = diagnosis.findings.iter().filter(|it| {
        it.is_open()
            && it.caused_by.is_none()
            && it.severity() != Severity::Advice
            && !is_upstream(it)
    });
    for client in open.filter_map(|it| it.affected.first()).take(MAX_PODS) {
        let Ok(Some(Pod { metadata, spec, .. })) = reader.pod_of(client) else { continue };
        if !targets.iter().any(|it| it.is(client)) {
            targets.push(PodTarget {
                namespace: metadata.namespace,
                pod: metadata.name,
                node: spec.node_name,
                uid: metadata.uid,
                host_network: spec.host_network,
                ..PodTarget::default()
            });
        }
    }
    (diagnosis, targets)
}

/// The pods whose lookups have failed, or else the first, which is one that is not ready if there is any.
fn worst_first(pods: &[PodTarget], reader: &Reader<'_>) -> Vec<PodTarget> {
    let failures = |pod: &PodTarget| {
        let report = &reader.report(pod.node.as_deref()?, pod.clients()).ok()?.report;
        let missed =
            report.lookups.iter().flatten().filter(|it| !it.has_since_resolved).map(|it| it.count);
        Some(missed.chain(report.pod_paths.iter().map(|row| row.counts.failed)).sum::<u64>())
    };
    let mut counted: Vec<_> = pods.iter().map(|pod| (pod, failures(pod))).collect();
    // No trial is spent on a pod before the reports have shown which one is worth it.
    if reader.is_waiting()
        && counted.iter().all(|(_, failures)| failures.is_none())
        && pods.len() > 1
    {
        return Vec::new();
    }
    counted.sort_by_key(|&(_, failures)| Reverse(failures));
    let failing = counted.iter().filter(|(_, failures)| *failures > Some(0)).count();
    counted.into_iter().take(failing.clamp(1, MAX_PODS)).map(|(pod, _)| pod.clone()).collect()
}

fn investigate(
    trials: &Trials<'_>,
    target: &PodTarget,
    inquiry: &Inquiry,
    seen: &Diagnosis,
    results: &mut Results,
    watched: impl Fn(&Case<'_>, bool) -> Option<Finding>,
) {
    let Some(place) = target.place() else { return };
    let failed = seen.pod.iter().flat_map(|pod| pod.lookups.iter().flatten());
    let mut lookups: Vec<(Option<TypedName>, _)> = match &inquiry.name {
        Some(name) => vec![(Some(name.clone()), inquiry.qtype.map(Qtype))],
        None => failed
            .clone()
            .filter_map(|it| {
                Some((
                    Some(it.name.parse().ok()?),
                    Qtype::parse(&it.qtype).filter(|it| *it != Qtype::A),
                ))
            })
            .take(MAX_NAMES)
            .collect(),
    };
    if lookups.is_empty() {
        lookups.push((None, None));
    }
    for (name, qtype) in lookups {
        let bare = name.as_ref().map(|name| name.itself().typed());
        let has_failed_before = failed
            .clone()
            .any(|it| Some(&it.name) == bare.as_ref() && it.outcome == LookupOutcome::Failed);
        let was_not_searched =
            |it: &FailedLookup| it.tried == [format!("{}.", it.name)] && !it.has_since_resolved;
        let skips_search =
            failed.clone().any(|it| Some(&it.name) == bare.as_ref() && was_not_searched(it));
        let has_suffered = has_failed_before || seen.findings.iter().any(Finding::is_open_fault);
        let last_answer = bare.as_deref().and_then(|name| last_answer(name, seen));
        let case = Case::open(trials, place.clone(), name, qtype).map(|case| Case {
            has_suffered,
            skips_search,
            last_answer,
            ..case
        });
        if results.add(
            case.as_ref().and_then(|case| conclude(case, |is_worth_it| watched(case, is_worth_it))),
        ) {
            results.names.extend(bare);
        }
    }
}

/// When a name last resolved: for anyone on the node if the pod has missed it since, and else for the pod itself.
fn last_answer(name: &str, seen: &Diagnosis) -> Option<LastAnswer> {
    let pod = seen.pod.as_ref()?;
    let missed = pod
        .lookups
        .iter()
        .flatten()
        .find(|it| it.name == name)
        .and_then(|it| it.last_answer.clone());
    missed.or_else(|| {
        let &HeldAnswer { time, address, .. } = pod.answers.iter().find(|it| it.name == name)?;
        Some(LastAnswer {
            time,
            address,
            namespace: None,
            workload: None,
            zone_labels: None,
            is_repeated: false,
        })
    })
}

/// The fault that capture has found on the pod's way. With `may_capture`, a lookup is captured now, and its
/// findings come before those that were `known`.
fn watched(
    case: &Case<'_>,
    target: &PodTarget,
    known: &[Finding],
    may_capture: bool,
) -> Option<Finding> {
    let first_fault = |findings: &[Finding]| {
        findings.iter().find(|it| it.is_open_fault() && it.caused_by.is_none()).cloned()
    };
    if !may_capture {
        let here: Vec<_> = known
            .iter()
            .filter(|it| it.affected.iter().any(|client| target.is(client)) || it.clients == 0)
            .cloned()
            .collect();
        return first_fault(&here);
    }
    let name = case.control().name.parse().ok()?;
    let captured =
        answer_to(case.reader, Topic::Lookup { target: target.clone(), name, libc: None });
    first_fault(&captured.findings).or_else(|| first_fault(known))
}

/// The finding about the DNS pods' upstreams, if none of them answers.
pub fn dead_upstreams(reader: &Reader<'_>) -> Vec<Finding> {
    let mut results = Results::default();
    test_upstreams(&Trials::new(reader), &mut results);
    join(&mut results, Vec::new(), false)
}

/// Tests the DNS pods' upstreams, with the settings of the first DNS pod's node.
fn test_upstreams(trials: &Trials<'_>, results: &mut Results) {
    let mut nodes = trials
        .reader
        .dns_pods()
        .unwrap_or_default()
        .iter()
        .filter_map(|pod| pod.spec.node_name.as_deref());
    let Some(node) = nodes.next() else { return };
    match Case::open(trials, Place::node(node), None, None) {
        Some(case) => results.findings.extend(upstreams_alone(&case)),
        None => results.lacks_the_upstreams = true,
    }
}

impl Results {
    /// Takes one case's conclusion, and says whether there was one. Cases with the same cause become one finding.
    fn add(&mut self, conclusion: Option<Conclusion>) -> bool {
        match conclusion {
            None => {
                self.is_incomplete = true;
                return false;
            }
            Some(Conclusion::Works(sentence, facts)) => self.works.push((sentence, facts)),
            Some(Conclusion::Broken(new)) => match self.findings.iter_mut().find(|it| {
                (&it.root_cause, &it.stage, &it.next_step)
                    == (&new.root_cause, &new.stage, &new.next_step)
            }) {
                Some(same) => {
                    add_new(&mut same.affected, new.affected, usize::MAX);
                    add_new(&mut same.names, new.names, usize::MAX);
                    same.clients = same.clients.max(same.affected.len());
                }
                None => self.findings.push(*new),
            },
        }
        true
    }
}

/// Whether a finding says that servers answer nothing, and each of them has just answered all of a burst. An
/// agent keeps a finding open for a while after its last failure.
fn has_ended(finding: &Finding, target: &PodTarget, experiments: &[Experiment]) -> bool {
    let is_total = [Kind::PathBlocked, Kind::ResolverUnavailable, Kind::ServiceNotProgrammed]
        .iter()
        .any(|kind| finding.kind == *kind);
    let Some(spread) = finding
        .spread
        .as_ref()
        .filter(|it| is_total && it.transports.iter().all(|it| *it == Transport::Udp))
    else {
        return false;
    };
    let whole_bursts: Vec<_> = experiments
        .iter()
        .filter(|it| it.from == target.label() && it.queries > 8 && it.lost == 0)
        .collect();
    let mut servers = spread.backends.iter().map(|it| it.ip).chain(finding.nameserver);
    !whole_bursts.is_empty()
        && servers.all(|ip| whole_bursts.iter().any(|it| it.server == ip.to_string()))
}

/// Puts the investigated findings first. What the agents saw of the same trouble becomes a symptom of it.
fn join(results: &mut Results, mut watched: Vec<Finding>, is_about_one_name: bool) -> Vec<Finding> {
    let mut findings = std::mem::take(&mut results.findings);
    findings.sort_by_key(Finding::severity);
    for (number, finding) in findings.iter_mut().enumerate().filter(|(_, it)| it.id.is_empty()) {
        finding.id = format!("{:08x}", number + 1);
    }
    watched.retain(|it| findings.iter().all(|own| own.id != it.id));
    let was_investigated = |it: &Finding| {
        !it.names.is_empty() && it.names.iter().all(|name| results.names.contains(name))
    };
    let is_settled =
        |it: &Finding| (is_about_one_name && !results.is_incomplete) || was_investigated(it);
    watched.retain(|it| it.kind != Kind::LookupFailed || !is_settled(it));
    for finding in watched
        .iter_mut()
        .filter(|it| it.is_open() && it.caused_by.is_none() && it.severity() != Severity::Advice)
    {
        let hits_the_same = |own: &&Finding| {
            let shares_a_pod = own.affected.iter().any(|ours| {
                finding
                    .affected
                    .iter()
                    .any(|theirs| (&ours.namespace, &ours.pod) == (&theirs.namespace, &theirs.pod))
            });
            (shares_a_pod && (finding.root_cause.is_none() || finding.stage == own.stage))
                || (own.root_cause.is_some() && own.root_cause == finding.root_cause)
                || (finding.root_cause.is_none()
                    && is_upstream(finding)
                    && own.nameserver == finding.nameserver)
        };
        if let Some(own) = findings.iter_mut().find(|own| hits_the_same(&&**own)) {
            own.since = own.since.min(finding.since);
            own.zone = own.zone.take().or(finding.zone.clone());
            finding.changes.clear();
            own.severity = own.severity().min(finding.severity()).into();
            finding.caused_by = Some(own.id.clone());
            finding.root_cause = None;
            finding.candidates.clear();
        }
    }
    findings.extend(watched);
    findings
}

fn summary(diagnosis: &Diagnosis, results: &Results) -> String {
    let mut causes = diagnosis.findings.iter().filter(|it| it.caused_by.is_none());
    let fault = causes
        .clone()
        .find(|it| it.is_open_fault())
        .or(causes.find(|it| it.is_fault() && diagnosis.healthy == Health::Failing));
    match (fault, results.works.first(), diagnosis.healthy) {
        (Some(fault), ..) => fault.statement(),
        (None, _, Health::Uncertain) => {
            "No fault was found, but not everything could be tried".into()
        }
        (None, Some((sentence, _)), _) => sentence.clone(),
        (None, None, _) if let Some(failing) = &diagnosis.failing_lookups => {
            format!("Cluster DNS works, but {failing}")
        }
        (None, None, _) => "Cluster DNS works".into(),
    }
}
