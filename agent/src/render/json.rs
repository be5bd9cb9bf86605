//! What each command prints with `-o json`. Scripts rely on these names, so add fields and change none.

use serde::Serialize;
use serde_json::{Value, json};
use whydns_core::{health::Health, observe::rules::blind_spot::BlindSpot, record::Query};
use whydns_diagnose::model::{
    Check, CloudVerdict, Coverage, Diagnosis, DnsPod, DnsServiceState, FailedLookup, HeldAnswer,
    Investigation, LookupDiagnosis, MatrixCell, MissingAgents, PodDiagnosis, PodRoute,
    PolicyDenial, ProbeDiagnosis, SharedBlindSpot, TrafficSeen, UplinkCounters,
};

/// The fields that every command with findings has.
#[derive(Serialize)]
struct Conclusions<'a> {
    healthy: Health,
    findings: Vec<Value>,
    not_checked: &'a [String],
}

fn conclusions(diagnosis: &Diagnosis) -> Conclusions<'_> {
    let mut findings = Vec::new();
    for finding in &diagnosis.findings {
        let mut object = json!(finding);
        object["type"] = "finding".into();
        // Only `check` is about one node. The others have `nodes` in place of `node`.
        if diagnosis.audit.is_none()
            && let Some(fields) = object.as_object_mut()
        {
            fields.remove("node");
        }
        findings.push(object);
    }
    Conclusions { healthy: diagnosis.healthy, findings, not_checked: &diagnosis.not_checked }
}

#[derive(Serialize)]
pub struct DiagnoseJson<'a> {
    #[serde(flatten)]
    conclusions: Conclusions<'a>,
    #[serde(flatten)]
    investigation: Option<&'a Investigation>,
    #[serde(flatten)]
    coverage: &'a Coverage,
}

pub fn diagnose(diagnosis: &Diagnosis) -> DiagnoseJson<'_> {
    DiagnoseJson {
        conclusions: conclusions(diagnosis),
        investigation: diagnosis.investigation.as_ref(),
        coverage: &diagnosis.coverage,
    }
}

#[derive(Serialize)]
pub struct StatusJson<'a> {
    #[serde(flatten)]
    conclusions: Conclusions<'a>,
    #[serde(flatten)]
    coverage: &'a Coverage,
    traffic: &'a TrafficSeen,
    dns_service: Value,
    dns_pods: &'a [DnsPod],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    configuration: &'a [Check],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    missing_agents: &'a [MissingAgents],
    #[serde(skip_serializing_if = "Option::is_none")]
    prometheus: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paths: Option<&'a [MatrixCell]>,
    #[serde(flatten)]
    probe: Option<&'a ProbeDiagnosis>,
}

pub fn status(diagnosis: &Diagnosis) -> StatusJson<'_> {
    let dns_service = match &diagnosis.dns_service {
        Some(Ok(DnsServiceState { namespace, name, ready_endpoints, .. })) => {
            json!({"namespace": namespace, "name": name, "ready_endpoints": ready_endpoints})
        }
        Some(Err(why)) => json!({"unchecked": why.error}),
        None => Value::Null,
    };
    StatusJson {
        conclusions: conclusions(diagnosis),
        coverage: &diagnosis.coverage,
        traffic: &diagnosis.traffic,
        dns_service,
        dns_pods: &diagnosis.dns_pods,
        configuration: &diagnosis.checks,
        missing_agents: &diagnosis.missing_agents,
        prometheus: diagnosis.prometheus.as_deref(),
        paths: None,
        probe: None,
    }
}

pub fn paths(diagnosis: &Diagnosis) -> StatusJson<'_> {
    StatusJson { paths: Some(&diagnosis.paths), ..status(diagnosis) }
}

pub fn probe(diagnosis: &Diagnosis) -> StatusJson<'_> {
    StatusJson { probe: diagnosis.probe.as_ref(), ..paths(diagnosis) }
}

/// The fields that `explain` and `resolve` share.
#[derive(Serialize)]
struct AboutPod<'a> {
    pod: &'a str,
    node: &'a str,
    #[serde(flatten)]
    conclusions: Conclusions<'a>,
    configuration: &'a [Check],
    policies: &'a [PolicyDenial],
    aws: Option<&'a [CloudVerdict]>,
}

fn about_pod<'a>(diagnosis: &'a Diagnosis, pod: &'a PodDiagnosis) -> AboutPod<'a> {
    AboutPod {
        pod: &pod.pod,
        node: &pod.node,
        conclusions: conclusions(diagnosis),
        configuration: &diagnosis.checks,
        policies: &pod.policies,
        aws: pod.aws.as_deref(),
    }
}

#[derive(Serialize)]
pub struct ExplainJson<'a> {
    #[serde(flatten)]
    about: AboutPod<'a>,
    #[serde(flatten)]
    coverage: &'a Coverage,
    traffic: &'a TrafficSeen,
    lookups: Option<&'a [FailedLookup]>,
    paths: &'a [PodRoute],
    samples: &'a [Query],
    answers: &'a [HeldAnswer],
}

pub fn explain(diagnosis: &Diagnosis) -> Option<ExplainJson<'_>> {
    let pod = diagnosis.pod.as_ref()?;
    Some(ExplainJson {
        about: about_pod(diagnosis, pod),
        coverage: &diagnosis.coverage,
        traffic: &diagnosis.traffic,
        lookups: pod.lookups.as_deref(),
        paths: &pod.paths,
        samples: &pod.samples,
        answers: &pod.answers,
    })
}

#[derive(Serialize)]
pub struct ResolveJson<'a> {
    #[serde(flatten)]
    about: AboutPod<'a>,
    #[serde(flatten)]
    lookup: &'a LookupDiagnosis,
    blind_spots: &'a [SharedBlindSpot],
}

pub fn resolve(diagnosis: &Diagnosis) -> Option<ResolveJson<'_>> {
    Some(ResolveJson {
        about: about_pod(diagnosis, diagnosis.pod.as_ref()?),
        lookup: diagnosis.lookup.as_ref()?,
        blind_spots: &diagnosis.coverage.blind_spots,
    })
}

#[derive(Serialize)]
pub struct CheckJson<'a> {
    node: Option<&'a str>,
    #[serde(flatten)]
    conclusions: Conclusions<'a>,
    checks: &'a [Check],
    blind_spots: Vec<&'a BlindSpot>,
    uplink_counters: &'a UplinkCounters,
}

pub fn check(diagnosis: &Diagnosis) -> Option<CheckJson<'_>> {
    let audit = diagnosis.audit.as_ref()?;
    Some(CheckJson {
        node: audit.node.as_deref(),
        conclusions: conclusions(diagnosis),
        checks: &diagnosis.checks,
        blind_spots: diagnosis.coverage.blind_spots.iter().map(|shared| &shared.spot).collect(),
        uplink_counters: &audit.uplink_counters,
    })
}

pub fn audit(Diagnosis { risks, checks, not_checked, .. }: &Diagnosis) -> Value {
    json!({"risks": risks, "checks": checks, "not_checked": not_checked})
}
