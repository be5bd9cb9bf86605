//! Tests the way from a pod to cluster DNS, with a name that needs no upstream.

use jiff::SignedDuration;
use whydns_core::{
    facts::BackendRef,
    observe::rules::{Kind, blind_spot::BlindSpot},
    phrases::listed,
    wire::{
        dns::Qtype,
        packet::{Endpoint, Transport},
    },
};

use crate::{
    case::{Case, Outcome, Site},
    model::{Clients, Ending, Manner, Place, Stage},
};

/// With no more DNS pods than this, each gets a burst at once. Otherwise they do only if the Service loses queries.
const FEW_BACKENDS: usize = 4;

pub enum Way<'a> {
    Clear,
    Broken(Site<'a>, Vec<String>),
}

pub fn test<'a>(case: &Case<'a>, nameserver: Endpoint) -> Option<Way<'a>> {
    let control = case.control();
    let burst = |varied, from: &Place, server| {
        case.trials.ask_in(Manner::Burst, varied, from, server, &control)
    };
    let usual = burst("a name that needs no upstream", &case.place, nameserver);
    if case.backends().len() > FEW_BACKENDS && !usual?.is_impaired() {
        return Some(Way::Clear);
    }
    let direct: Vec<_> = case
        .backends()
        .iter()
        .map(|backend| {
            Some((backend, burst("a DNS pod directly", &case.place, backend.endpoint())?))
        })
        .collect();
    let (usual, direct) = (usual?, direct.into_iter().collect::<Option<Vec<_>>>()?);
    let (bad, good): (Vec<_>, Vec<_>) =
        direct.into_iter().partition(|(_, outcome)| outcome.is_impaired());
    // A policy may allow only the Service's address or the node's cache. So a DNS pod that cannot be
    // asked directly matters only if the pod's own way suffers too.
    let is_sporadic = bad.iter().any(|(_, outcome)| outcome.has_a_reply());
    if !usual.is_impaired() && !is_sporadic {
        return Some(Way::Clear);
    }

    let mut facts = vec![format!(
        "{} gets {usual} from {}{}, for a name that needs no upstream",
        case.place,
        nameserver.ip,
        if case.transport == Transport::Tcp { " over TCP" } else { "" }
    )];
    facts.extend(
        bad.iter()
            .filter(|(backend, _)| backend.ip != nameserver.ip)
            .take(FEW_BACKENDS)
            .map(|(backend, outcome)| format!("Directly from {backend} it gets {outcome}")),
    );
    if !good.is_empty() {
        facts.push(format!(
            "Asked directly, {} answered every query",
            listed(good.iter().map(|(backend, _)| backend))
        ));
    }
    if bad.is_empty() {
        let site = match case.settings.local_nameservers.contains(&nameserver.ip) {
            _ if good.is_empty() => Site::NoBackend,
            true => Site::Cache(nameserver.ip),
            false => Site::ServiceAddress(nameserver.ip),
        };
        return Some(Way::Broken(site, facts));
    }

    let at_home = |backend: &BackendRef| {
        burst("from the DNS pod itself", &case.place_of(backend)?, backend.endpoint())
    };
    // Throttling shows only under load, so it is sampled during that burst.
    let answering = bad.iter().filter(|(_, outcome)| outcome.has_a_reply());
    let samples: Vec<_> = answering
        .filter_map(|&(backend, _)| Some((backend, case.trials.cpu_use(&case.place_of(backend)?)?)))
        .collect();
    // A server that was slow a moment ago may be quick now, so the way is timed again beside its own test.
    let other_type =
        case.query(&control.name, if control.qtype == Qtype::A { Qtype::AAAA } else { Qtype::A });
    let slow = bad.iter().filter(|(_, outcome)| !outcome.loses());
    let again: Vec<_> = slow
        .map(|(backend, _)| {
            case.trials.ask_in(
                Manner::Burst,
                "a second try",
                &case.place,
                backend.endpoint(),
                &other_type,
            )
        })
        .collect();
    let is_still_slow = again.iter().all(|it| it.is_some_and(Outcome::is_impaired));
    let own: Vec<_> = bad.iter().map(|&(backend, _)| (backend, at_home(backend))).collect();
    if let Some((backend, outcome)) = own
        .iter()
        .find_map(|&(backend, outcome)| Some((backend, outcome.filter(|it| it.is_impaired())?)))
    {
        facts.push(format!("Even from its own network, {backend} gives {outcome}"));
        return Some(Way::Broken(Site::DnsPod(backend), facts));
    }
    if let Some(&(backend, _)) = samples.iter().find(|(_, cpu)| cpu.throttled > 0) {
        facts.push(format!("{backend} is being throttled"));
        return Some(Way::Broken(Site::DnsPod(backend), facts));
    }
    let all_work = own.iter().all(|(_, outcome)| outcome.is_some());
    if all_work {
        facts.push("Each of those DNS pods answers every query from its own network".into());
    }
    facts.extend(common_node(&bad, &good));
    let stage = if all_work { stage_of(case, &bad, is_sporadic, is_still_slow) } else { None };
    Some(Way::Broken(
        Site::Path {
            backends: bad.iter().map(|(backend, _)| *backend).collect(),
            stage,
            is_sporadic,
        },
        facts,
    ))
}

type Results<'a> = [(&'a BackendRef, Outcome<'a>)];

fn common_node(bad: &Results<'_>, good: &Results<'_>) -> Option<String> {
    let node = bad.first()?.0.node.as_ref()?;
    let is_there = |(backend, _): &(&BackendRef, _)| backend.node.as_ref() == Some(node);
    (!good.is_empty() && bad.iter().all(is_there) && !good.iter().any(is_there))
        .then(|| format!("Every DNS pod that fails is on {node}, and none that works is"))
}

/// Queries that never leave the pod's node end there. Of those that do, only the other node can tell.
/// For a block, a captured lookup gives a better account than this.
fn stage_of(
    case: &Case<'_>,
    bad: &Results<'_>,
    is_sporadic: bool,
    is_still_slow: bool,
) -> Option<Stage> {
    let stayed = |(backend, outcome): &(&BackendRef, Outcome<'_>)| {
        backend.node.as_deref() == Some(&case.place.node)
            || outcome.0.attempts.iter().any(|it| it.ending == Ending::Dropped)
    };
    if bad.iter().all(stayed) {
        return Some(Stage::Node);
    }
    if !is_sporadic {
        return None;
    }
    if !bad.iter().all(|(_, outcome)| outcome.loses()) {
        return is_still_slow.then_some(Stage::Network);
    }
    let reports: Vec<_> = bad
        .iter()
        .map(|(backend, _)| case.reader.report(backend.node.as_deref()?, Clients::All).ok())
        .collect();
    let mut drops = false;
    for answer in reports {
        let answer = answer?;
        let report = &answer.report;
        if report.blind_spots.iter().any(BlindSpot::hides_outcomes) {
            return None;
        }
        // An observation stays open after its last drop, so only a drop since the question was asked counts.
        let asked_at = case.reader.question.window.asked_at.checked_add(answer.clock_ahead).ok()?;
        let is_after_the_bursts =
            report.now.duration_since(asked_at) >= SignedDuration::from_secs(2);
        for it in report
            .observations
            .iter()
            .filter(|it| it.is_open() && it.signal.kind() == Kind::DroppedOnNode)
        {
            if it.impact.last_seen >= Some(asked_at) {
                drops = true;
            } else if !is_after_the_bursts {
                return None;
            }
        }
    }
    Some(if drops { Stage::Node } else { Stage::Network })
}
