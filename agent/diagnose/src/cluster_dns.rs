//! Reads what several causes need to know about cluster DNS: its Corefile and its pods' logs.

use std::collections::BTreeMap;

use whydns_core::{
    history::WorkloadCounts,
    observe::{
        Unavailability,
        rules::{Signal, error_answer::ErrorAnswer},
    },
    phrases::{listed, percent, quoted},
};

use super::{reader::Reader, weight::Symptom};
use crate::model::{
    LogEvent, LogKey, LogLine, ObjectName, Reading,
    corefile::{Corefile, Position},
    kubernetes::{Pod, PodTrouble},
};

/// The most pods whose logs are read.
const MAX_LOGS: usize = 4;

/// The ConfigMap with the Corefile, which is the first that the DNS pods mount.
pub fn config_map(reader: &Reader<'_>) -> Reading<Option<ObjectName>> {
    Ok(reader.dns_pods()?.iter().find_map(|pod| {
        let map = pod.spec.volumes.iter().find_map(|volume| volume.config_map.as_ref())?;
        Some(ObjectName { namespace: pod.metadata.namespace.clone(), name: map.name.clone() })
    }))
}

/// The Corefile, if cluster DNS has one.
pub fn corefile<'a>(reader: &Reader<'a>) -> Reading<Option<&'a Corefile>> {
    let Some(map) = config_map(reader)? else { return Ok(None) };
    reader.corefile(map).map(Option::as_ref)
}

/// The command that edits the Corefile, in backticks.
pub fn edit_command(reader: &Reader<'_>) -> String {
    edit_command_of(reader, None)
}

/// The same for the files that AKS and k3s import.
pub fn custom_edit_command(reader: &Reader<'_>) -> String {
    edit_command_of(reader, Some("coredns-custom"))
}

/// The same for one line. A file that is not named as those are is taken to lie beside the Corefile.
pub fn edit_command_for(reader: &Reader<'_>, position: &Position) -> String {
    let is_custom = |file: &String| file.ends_with(".server") || file.ends_with(".override");
    if position.file.as_ref().is_some_and(is_custom) {
        custom_edit_command(reader)
    } else {
        edit_command(reader)
    }
}

fn edit_command_of(reader: &Reader<'_>, other_map: Option<&str>) -> String {
    let usual = || ObjectName { namespace: "kube-system".into(), name: "coredns".into() };
    let map = config_map(reader).ok().flatten().unwrap_or_else(usual);
    let name = other_map.unwrap_or(&map.name);
    format!("`kubectl -n {} edit configmap {}`", quoted(&map.namespace), quoted(name))
}

/// The logs that are worth reading, with those of the pods in trouble first.
fn log_keys(reader: &Reader<'_>) -> Reading<Vec<LogKey>> {
    let mut pods = Vec::from_iter(reader.dns_pods()?);
    pods.sort_by_key(|pod| {
        pod.status.container_statuses.iter().all(|it| it.ready && it.restart_count == 0)
    });
    Ok(pods.into_iter().filter_map(log_key).take(MAX_LOGS).collect())
}

/// For a container that waits to be started again, the kubelet gives the log of its last run.
fn log_key(pod: &Pod) -> Option<LogKey> {
    let container = pod
        .status
        .container_statuses
        .iter()
        .find(|it| it.restart_count > 0 || it.state.waiting.is_none())?;
    Some(LogKey {
        namespace: pod.metadata.namespace.clone(),
        pod: pod.metadata.name.clone(),
        container: container.name.clone(),
    })
}

/// Asks for the DNS pods' logs. It fails if there is one that could not be read.
pub fn read_logs(reader: &Reader<'_>) -> Reading<()> {
    let logs: Vec<_> = log_keys(reader)?.into_iter().map(|key| reader.log(key)).collect();
    logs.into_iter().try_for_each(|log| log.map(drop))
}

/// The gravest line that is `wanted` in the logs at hand, with its pod's name. This makes no request.
pub fn logged<'a>(
    reader: &Reader<'a>,
    wanted: impl Fn(LogEvent) -> bool,
) -> Option<(String, &'a LogLine)> {
    let mut lines = Vec::new();
    for key in log_keys(reader).ok()? {
        let log = reader.evidence.logs.0.get(&key).into_iter().flatten().flatten();
        lines.extend(log.filter(|line| wanted(line.event)).map(|line| (key.pod.clone(), line)));
    }
    lines.into_iter().min_by_key(|(_, line)| line.event)
}

/// Whether the symptom is that no pod of cluster DNS listens, while one of them keeps crashing.
pub fn is_crash(symptom: &Symptom<'_>) -> bool {
    let Signal::ResolverUnavailable(signal) = symptom.signal() else { return false };
    let is_down =
        matches!(signal.reason, Unavailability::NoEndpoints | Unavailability::NotListening);
    // Between two crashes a container runs for a moment, and is then only not ready.
    let crashes = |pod: &Pod| match pod.trouble() {
        Some(PodTrouble::Crashing { .. }) => true,
        Some(PodTrouble::Unready(_)) => {
            pod.status.container_statuses.iter().any(|it| it.restart_count > 0)
        }
        _ => false,
    };
    is_down
        && symptom.is_current()
        && symptom.impact.hints.is_cluster_dns
        && symptom.reader.dns_pods().is_ok_and(|pods| pods.iter().any(crashes))
}

/// The error that cluster DNS answers with, if that is the symptom.
pub fn error_of<'a>(symptom: &'a Symptom<'_>) -> Option<&'a ErrorAnswer> {
    match symptom.signal() {
        Signal::ErrorAnswer(error)
            if symptom.is_current()
                && symptom.impact.hints.is_cluster_dns
                && !error.is_by_policy =>
        {
            Some(error)
        }
        _ => None,
    }
}

/// Who sends most of the queries, in sentences that each start with a full stop. `counted` picks the
/// queries that matter, and `what` names them. It is empty if nobody stands out.
pub fn whose_load(reader: &Reader<'_>, what: &str, counted: fn(&WorkloadCounts) -> u64) -> String {
    let mut workloads = BTreeMap::<_, f64>::new();
    let mut suffixes = BTreeMap::<_, f64>::new();
    let nodes = reader.evidence.nodes.iter().filter(|it| it.unsupported.is_none());
    for report in nodes.filter_map(|it| Some(&reader.names(&it.node).ok()?.report)) {
        for it in &report.workloads {
            *workloads.entry(it.namespace.as_deref().zip(it.workload.as_deref())).or_default() +=
                counted(&it.counts) as f64;
        }
        for (suffix, denials) in &report.suffixes {
            *suffixes.entry(suffix).or_default() += *denials as f64;
        }
    }
    let total: f64 = workloads.values().sum();
    let stands_out = |queries: f64| queries > 0.0 && queries >= total / 5.0;
    let mut heavy: Vec<_> = workloads
        .into_iter()
        .filter_map(|(workload, queries)| Some((workload?, queries)))
        .filter(|(_, queries)| stands_out(*queries))
        .collect();
    heavy.sort_by(|a, b| b.1.total_cmp(&a.1));

    let mut words = String::new();
    if !heavy.is_empty() {
        let shares = heavy.iter().map(|((namespace, name), queries)| {
            format!("{} from {namespace}/{name}", percent(queries / total))
        });
        words += &format!(". Of {what}, {}", listed(shares).replacen(" from", " come from", 1));
    }
    let worst = suffixes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    if let Some((suffix, denials)) = worst.filter(|(_, denials)| stands_out(*denials)) {
        words += &format!(
            ". Needless tries under the search suffix {suffix} are {} of {what}",
            percent(denials / total)
        );
    }
    words
}
