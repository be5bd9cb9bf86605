//! Nothing is left to answer for cluster DNS: its pods are not ready, or its Service selects none.
//!
//! The API alone confirms it, because there may be no node left to run an agent. One ready endpoint
//! refutes it.

use whydns_core::{
    observe::{
        Impact, LinkHints, Observation, Unavailability,
        rules::{Server, Severity, Signal, resolver_unavailable::ResolverUnavailable},
    },
    phrases::{count, quoted},
};

use crate::model::Stage;
use std::net::Ipv4Addr;

use crate::{
    cluster_dns,
    model::{
        DnsServiceState, LogEvent,
        kubernetes::{Pod, PodTrouble},
    },
    reader::Reader,
    survey::Survey,
    weight::{Confirmation, Symptom, Weight},
};

const CODE: &str = "dns_pods_down";

/// Why cluster DNS is down and what to do, if it is down.
fn outage(reader: &Reader<'_>) -> Option<Confirmation> {
    let service = reader.dns_service();
    let pods = reader.dns_pods();
    if service.as_ref().is_ok_and(|service| service.ready_endpoints > 0) {
        return None;
    }
    let known_pods = pods.clone().unwrap_or_default();
    let ready = known_pods.iter().filter(|pod| pod.trouble().is_none()).count();
    // A pod that has ended for good says less than its successor does.
    let troubled = known_pods.iter().filter_map(|pod| Some((pod, pod.trouble()?)));
    let example = troubled.min_by_key(|(_, trouble)| matches!(trouble, PodTrouble::Phase(_)));

    let (stage, message, next_step) = match example {
        Some((pod, trouble)) if ready == 0 => (
            Stage::Resolver,
            format!(
                "None of the {} DNS pods is ready. {} {trouble}{}",
                known_pods.len(),
                pod.metadata.name,
                last_words(&trouble, reader).unwrap_or_default()
            ),
            step_for(pod, &trouble),
        ),
        _ => {
            let DnsServiceState { namespace, name, .. } = service.ok()?;
            let kubectl = format!("kubectl -n {}", quoted(namespace));
            let get = format!("`{kubectl} get service {} -o wide`", quoted(name));
            match (pods, ready) {
                (Err(_), _) => (
                    Stage::Service,
                    String::new(),
                    format!("See why the pods that {get} selects are not ready"),
                ),
                (_, 0) => (
                    Stage::Resolver,
                    "No DNS pod was found".into(),
                    format!(
                        "See what should make the pods that {get} selects: `{kubectl} get deployments,daemonsets`"
                    ),
                ),
                _ => (
                    Stage::Service,
                    format!("Yet the cluster has {}", count(ready, "ready DNS pod")),
                    format!("Compare the selector in {get} with those pods' labels"),
                ),
            }
        }
    };
    Some(Confirmation { stage: Some(stage), object: Some(CODE.into()), message, next_step })
}

/// How the log of a crashing pod ends. This makes no request, since a crash has the logs read anyway.
fn last_words(trouble: &PodTrouble, reader: &Reader<'_>) -> Option<String> {
    let PodTrouble::Crashing { .. } = trouble else { return None };
    let (_, line) = cluster_dns::logged(reader, |event| event == LogEvent::LastWords)?;
    Some(format!(". Its log ends with: {}", line.quote))
}

fn step_for(pod: &Pod, trouble: &PodTrouble) -> String {
    let namespace = quoted(&pod.metadata.namespace);
    let name = quoted(&pod.metadata.name);
    let describe = format!("`kubectl -n {namespace} describe pod {name}`");
    let logs = format!("kubectl -n {namespace} logs {name}");
    let is_pending = matches!(trouble, PodTrouble::Unschedulable(_))
        || matches!(trouble, PodTrouble::Phase(phase) if phase == "Pending");
    match trouble {
        _ if is_pending => "DNS is the victim here, not the cause: give these pods a node. If nodes never join, run `whydns check` on one".into(),
        PodTrouble::Crashing { .. } => format!("Read `{logs} --previous` and {describe}"),
        _ => format!("Read `{logs}` and {describe}"),
    }
}

pub fn detect(survey: &Survey<'_>, reader: &Reader<'_>) -> Option<Observation> {
    if !survey.needs_dns_service() {
        return None;
    }
    outage(reader)?;
    let now = reader.question.window.asked_at;
    let troubled = reader.dns_pods().into_iter().flatten().filter(|pod| pod.trouble().is_some());
    let since = troubled.filter_map(Pod::changed_at).max().unwrap_or(now);
    let service = reader.dns_service().ok();
    let signal = ResolverUnavailable {
        reason: Unavailability::NoEndpoints,
        server: Server::Many { example: Ipv4Addr::UNSPECIFIED.into() },
        service_namespace: service.map(|it| it.namespace.clone()).unwrap_or_default(),
        service_name: service.map(|it| it.name.clone()).unwrap_or_default(),
    };
    let impact = Impact {
        since,
        hints: LinkHints { is_cluster_dns: true, ..LinkHints::default() },
        ..Impact::default()
    };
    Some(Observation {
        time: now,
        ..Observation::open(since, signal.into(), Severity::Fault, impact)
    })
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let Signal::ResolverUnavailable(ResolverUnavailable {
        reason: Unavailability::NoEndpoints,
        ..
    }) = symptom.signal()
    else {
        return None;
    };
    if !symptom.is_current() {
        return None;
    }
    outage(symptom.reader).map(Weight::Confirmed)
}
