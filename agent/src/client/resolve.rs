//! Gathers the answer of `resolve`: one lookup as a pod would make it, and why it went as it did.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use whydns_core::{
    diagnose::{FindingRecord, Kind, Verdict},
    history::{MissedName, ReportRequest},
    phrases::{count, listed},
    probe::TypedName,
};

use super::{
    config,
    fleet::{
        Fleet,
        explain::PodInquiry,
        probe::{LATELY, Sounding},
    },
    remote::ApiServer,
};
use crate::protocol::{
    answers::FleetFinding,
    api,
    kubernetes::is_on_host_network,
    probe::{Libc, PathTest, ResolveRequest, WalkReport},
    probed::{BackendAnswer, Conclusion, Resolution},
    view::pods::cgroup_uid,
};

/// The evidence about one lookup. The cloud's rules can be added to it before it becomes an answer.
pub struct NameInquiry {
    pub of_pod: PodInquiry,
    name: TypedName,
    walk: WalkReport,
    backends: Vec<BackendAnswer>,
    notes: Vec<String>,
}

impl NameInquiry {
    /// Has the agent on `node` look `name` up as `pod`.
    pub async fn gather(
        cluster: &ApiServer,
        fleet: &impl Fleet,
        (pod, node): (&Pod, String),
        name: TypedName,
        libc: Option<Libc>,
    ) -> Result<Self> {
        let request = ResolveRequest {
            asked_by: cluster.user_name().await,
            namespace: pod.namespace().unwrap_or_default(),
            pod: pod.name_any(),
            uid: cgroup_uid(pod).unwrap_or_default(),
            host_network: is_on_host_network(pod),
            name,
            libc,
        };
        let url = api::url(api::RESOLVE, &request);
        let Sounding { survey, tests, walk, notes } =
            Sounding::take(fleet, vec![node.clone()], &url).await?;
        let walk = walk.context("the agent's answer has no lookup")?;
        let about = ReportRequest {
            pod: Some((request.namespace.into(), request.pod.into())),
            host_network: request.host_network,
            ..ReportRequest::last(LATELY, jiff::Timestamp::now())
        };
        let mut of_pod = PodInquiry::of_survey(fleet, survey, node, &about).await?;
        of_pod.resolv_conf = walk.resolv_conf.clone();
        config::examine(cluster, pod, &mut of_pod).await;
        let backends = tests.iter().filter_map(|(_, test)| answer_of(test)).collect();
        Ok(Self { of_pod, name: request.name, walk, backends, notes: Vec::from_iter(notes) })
    }

    pub fn into_answer(self) -> Resolution {
        let Self { of_pod, name, walk, backends, notes } = self;
        let explanation = of_pod.into_answer();
        let missed = explanation.lookups.iter().flatten().next();
        let conclusion = conclude(&walk, &backends, missed, &explanation.findings);
        Resolution {
            pod: explanation.pod,
            node: explanation.node,
            name: name.to_string(),
            libc: walk.libc,
            resolved: !walk.addresses.is_empty(),
            resolved_as: walk.resolved_as,
            addresses: walk.addresses,
            duration_us: walk.duration_us,
            conclusion,
            tried: walk.tried.into_iter().map(|sent| sent.record).collect(),
            backends,
            findings: explanation.findings,
            configuration: explanation.configuration,
            policies: explanation.policies,
            aws: explanation.aws,
            blind_spots: explanation.coverage.blind_spots,
            notes,
        }
    }
}

fn answer_of(test: &PathTest) -> Option<BackendAnswer> {
    let deciding = &test.failures().next().or(test.tries.first())?.record;
    let failed = test.failures().count();
    Some(BackendAnswer {
        backend: test.server.clone(),
        transport: test.transport.clone(),
        verdict: deciding.verdict.clone(),
        resolved: failed == 0,
        queries: test.tries.len(),
        failed,
        query: deciding.clone(),
    })
}

/// Picks the one cause to end with. A fault comes first only if it is what the lookup ran into: a
/// blocked backend is not why a misspelt name was denied.
fn conclude(
    walk: &WalkReport,
    backends: &[BackendAnswer],
    missed: Option<&MissedName>,
    findings: &[FleetFinding],
) -> Conclusion {
    let is_root_fault = |it: &&FleetFinding| {
        it.is_open_fault() && it.record.caused_by.is_none() && it.record.kind != Kind::LookupFailed
    };
    let fault = findings.iter().find(is_root_fault).map(|finding| &finding.record);
    let is_misdirected = fault.is_some_and(|fault| fault.kind == Kind::WrongNameserver);
    if let Some(disagreement) = disagreement(backends).filter(|_| !is_misdirected) {
        return disagreement;
    }
    if let Some(missed) = missed.filter(|_| walk.addresses.is_empty()) {
        return match fault.filter(|_| missed.is_of_a_verdict() || is_misdirected) {
            Some(fault) => of_finding(fault, missed.cause.clone()),
            None => {
                let cause = missed.cause.clone().unwrap_or(missed.outcome.to_string());
                in_words(cause, missed.message.clone(), &missed.next_step)
            }
        };
    }
    fault.map_or_else(|| by_the_sockets(walk, backends), |fault| of_finding(fault, None))
}

fn of_finding(fault: &FindingRecord, cause: Option<String>) -> Conclusion {
    let cause = cause.unwrap_or(fault.kind.to_string());
    Conclusion { is_a_finding: true, ..in_words(cause, fault.message.clone(), &fault.next_step) }
}

fn in_words(cause: impl Into<String>, message: String, next_step: &str) -> Conclusion {
    let next_step = Some(next_step.into());
    Conclusion { cause: Some(cause.into()), message, next_step, is_a_finding: false }
}

/// The conclusion if some backends have an address for the name and others deny it.
fn disagreement(backends: &[BackendAnswer]) -> Option<Conclusion> {
    let named = |wanted: fn(&&BackendAnswer) -> bool| {
        let mut names: Vec<_> =
            backends.iter().filter(wanted).map(|it| it.backend.to_string()).collect();
        names.dedup();
        Some(listed(&names)).filter(|_| !names.is_empty())
    };
    let having = named(|it| it.resolved)?;
    let denying = named(|it| !it.resolved && it.verdict == Verdict::Ok)?;
    Some(in_words(
        "inconsistent",
        format!("The name resolves at {having}, but is denied by {denying}"),
        "if the name is new, ask again in 30 s, when cached denials have expired. Otherwise compare \
         those pods' Corefiles, upstreams and logs",
    ))
}

/// The conclusion when no rule had anything to say, from what the queries themselves got.
fn by_the_sockets(walk: &WalkReport, backends: &[BackendAnswer]) -> Conclusion {
    let of_walk = walk
        .tried
        .iter()
        .filter(|sent| !sent.succeeded)
        .map(|sent| (&sent.record, sent.error.as_ref()));
    let of_backends =
        backends.iter().filter(|it| it.verdict != Verdict::Ok).map(|it| (&it.query, None));
    if let Some((query, error)) = of_walk.chain(of_backends).next() {
        let server = query.asked.server_label();
        let error =
            error.map(|error| format!(", and its socket said: {error}")).unwrap_or_default();
        return in_words(
            query.verdict.to_string(),
            format!("A query to {server} ended as {}{error}", query.title()),
            "run this again to see whether it lasts, and `whydns probe` to see whether other nodes have it",
        );
    }
    if walk.addresses.is_empty() {
        return in_words(
            "no_such_name",
            "No server that was asked has an address for it".into(),
            "check its spelling, and which server should know it",
        );
    }
    let message = if walk.is_in_hosts_file {
        "The pod's /etc/hosts has it, so no query was sent".into()
    } else if backends.is_empty() {
        "It resolves for the pod. No backend was asked directly".into()
    } else if backends.iter().all(|it| it.resolved) {
        format!(
            "It resolves for the pod, and on {} to backends",
            count(backends.len(), "direct path")
        )
    } else {
        "It resolves at the pod's own nameserver, although cluster DNS does not know it".into()
    };
    Conclusion { cause: None, message, next_step: None, is_a_finding: false }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn asked(pod: &str, verdict: &str, succeeded: bool) -> BackendAnswer {
        let server = json!({"ip": "10.0.2.2", "port": 53, "pod": pod});
        let record = json!({
            "time": "2026-03-02T03:02:11Z", "leg": "client", "transport": "udp", "attempts": 1,
            "client": {"ip": "10.0.1.2", "port": 4000}, "nameserver": "10.0.2.2", "backend": server,
            "answers": [], "truncated": false, "verdict": verdict,
        });
        let tries = json!([{"record": record, "succeeded": succeeded}]);
        let test = json!({"role": "backend", "server": server, "transport": "udp", "name": "db.", "tries": tries});
        answer_of(&from_value(test).unwrap()).unwrap()
    }

    #[test]
    fn a_name_that_resolved_has_a_cause_if_any_backend_differs() {
        let walk = json!({"libc": "glibc", "is_in_hosts_file": false, "addresses": ["10.1.1.1"], "tried": [], "duration_us": 1});
        let walk = from_value(walk).unwrap();
        let with = |second| conclude(&walk, &[asked("first", "ok", true), second], None, &[]);
        assert_eq!(with(asked("second", "ok", true)).cause, None);
        let silent = with(asked("second", "lost_in_network", false));
        assert_eq!(silent.cause.as_deref(), Some("lost_in_network"));
        let denying = with(asked("second", "ok", false));
        assert_eq!(denying.cause.as_deref(), Some("inconsistent"));
        assert!(denying.message.ends_with("denied by second (10.0.2.2)"), "{denying:?}");
        // A pod may have a nameserver of its own, which knows names that cluster DNS does not.
        assert_eq!(conclude(&walk, &[asked("first", "ok", false)], None, &[]).cause, None);
    }
}
