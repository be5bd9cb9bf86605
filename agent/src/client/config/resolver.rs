//! Gathers what the API server knows of cluster DNS itself: its Corefile, its pods' restarts, and
//! the lines of their logs that tell of a known trouble.

use anyhow::{Context, Result};
use futures_util::future::join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ConfigMap, ContainerStatus, Pod, Service};
use kube::{Api, ResourceExt, api::LogParams};
use whydns_core::{history::ResolvConfReport, phrases::count};

use super::{corefile, list, unchecked};
use crate::{
    client::remote::{ApiServer, ask},
    protocol::{
        audit::{Grade, Item},
        dns_service::addresses,
    },
};

/// How far back restarts and logs are looked at.
const RECENT: SignedDuration = SignedDuration::from_mins(15);
/// The most pods whose logs are read, and the most lines and bytes of each.
const MAX_LOGS: usize = 4;
const LOG_LINES: i64 = 200;
const LOG_BYTES: i64 = 256 << 10;
/// The most characters of a line that are shown.
const MAX_QUOTE: usize = 240;

/// Words in CoreDNS's log, in lower case, and what each means. The gravest come first.
const TELLING: [(&str, &str); 7] = [
    (
        "plugin/loop: loop",
        "found that it forwards to itself. Its resolv.conf, which is a copy of the node's, likely \
         names a loopback address: point the kubelet's resolvConf at /run/systemd/resolve/resolv.conf",
    ),
    ("error during parsing", "cannot read its Corefile"),
    ("failed to list", "cannot read Services from the API server"),
    ("failed to watch", "cannot follow Services on the API server"),
    ("unsynced kubernetes api", "started without having reached the API server"),
    ("exceeded maximum", "has more queries waiting for its upstream than max_concurrent allows"),
    ("plugin/errors", "has failed queries"),
];

/// `resolv_conf` is that of the pod which is being explained, if one is.
pub async fn clues(cluster: &ApiServer, resolv_conf: Option<&ResolvConfReport>) -> Vec<Item> {
    let home = cluster.dns_home().await;
    let mut pods: Vec<Pod> = match list(cluster, &home.namespace, home.pods()).await {
        Ok(pods) => pods,
        Err(error) => return vec![unchecked("dns_pods", &error)],
    };
    // The pods in trouble have the logs that are worth reading.
    pods.sort_by_key(|pod| containers(pod).all(|it| it.ready && it.restart_count == 0));
    let mut items = match read_corefile(cluster, &pods).await {
        Ok(Some(text)) => {
            let services = list::<Service>(cluster, &home.namespace, home.services()).await;
            let specs = services.iter().flatten().flat_map(|service| &service.spec);
            let own_addresses = addresses(specs.flat_map(|spec| spec.cluster_ips.iter().flatten()));
            let mut search = resolv_conf.iter().flat_map(|file| &file.search);
            corefile::judge(&text, &own_addresses, search.find_map(|it| it.strip_prefix("svc.")))
        }
        Ok(None) => Vec::new(),
        Err(error) => vec![unchecked("corefile", &error)],
    };
    items.extend(pods.iter().filter_map(|pod| restarts(pod, Timestamp::now())).take(MAX_LOGS));
    let logs = join_all(pods.iter().take(MAX_LOGS).map(|pod| read_log(cluster, pod))).await;
    let told =
        pods.iter().zip(&logs).filter_map(|(pod, log)| telling_line(pod, log.as_ref().ok()?));
    items.extend(told.min_by_key(|(gravity, _)| *gravity).map(|(_, item)| item));
    items.extend(logs.iter().find_map(|log| Some(unchecked("dns_log", log.as_ref().err()?))));
    items
}

fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten())
}

/// The name of the ConfigMap with the Corefile, which is the first that the DNS pods mount.
pub fn corefile_map(pods: &[Pod]) -> Option<&str> {
    let mut volumes =
        pods.iter().flat_map(|pod| &pod.spec).flat_map(|it| it.volumes.iter().flatten());
    volumes.find_map(|volume| Some(volume.config_map.as_ref()?.name.as_str()))
}

async fn read_corefile(cluster: &ApiServer, pods: &[Pod]) -> Result<Option<String>> {
    let Some(name) = corefile_map(pods) else { return Ok(None) };
    let namespace = &cluster.dns_home().await.namespace;
    let maps = Api::<ConfigMap>::namespaced(cluster.client.clone(), namespace);
    let map = ask(&format!("get the ConfigMap {namespace}/{name}"), maps.get(name)).await?;
    Ok(map.data.and_then(|mut data| data.remove("Corefile")))
}

/// Reads the end of a pod's log. For a pod that waits to be started again, the kubelet gives that of
/// its last run.
async fn read_log(cluster: &ApiServer, pod: &Pod) -> Result<String> {
    let is_waiting = |it: &ContainerStatus| it.state.iter().any(|state| state.waiting.is_some());
    let Some(status) = containers(pod).find(|it| it.restart_count > 0 || !is_waiting(it)) else {
        return Ok(String::new());
    };
    let selection = LogParams {
        container: Some(status.name.clone()),
        since_seconds: Some(RECENT.as_secs()),
        tail_lines: Some(LOG_LINES),
        limit_bytes: Some(LOG_BYTES),
        ..LogParams::default()
    };
    let namespace = pod.namespace().unwrap_or_default();
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), &namespace);
    let name = pod.metadata.name.as_deref().context("a pod has no name")?;
    ask(&format!("read the logs of pods in {namespace}"), pods.logs(name, &selection)).await
}

/// Tells of a pod that has lately been started again.
fn restarts(pod: &Pod, now: Timestamp) -> Option<Item> {
    containers(pod).find_map(|container| {
        let end = container.last_state.as_ref()?.terminated.as_ref()?;
        let time = end
            .finished_at
            .as_ref()
            .map(|it| it.0)
            .filter(|&it| now.duration_since(it) < RECENT)?;
        let how = match end.reason.as_deref() {
            Some("OOMKilled") => "it ran out of memory, so raise its limit".into(),
            _ => format!("it ended with status {}", end.exit_code),
        };
        let message = format!(
            "{} has had {}. At {} UTC {how}",
            pod.name_any(),
            count(container.restart_count, "restart"),
            time.strftime("%T")
        );
        Some(Item::new("dns_pods", Grade::Note, message))
    })
}

/// The gravest line of a pod's log, with its place in [`TELLING`].
fn telling_line(pod: &Pod, log: &str) -> Option<(usize, Item)> {
    TELLING.iter().enumerate().find_map(|(gravity, (words, meaning))| {
        let line = log.lines().rfind(|line| line.to_lowercase().contains(words))?;
        let quote: String = line.chars().take(MAX_QUOTE).collect();
        let message = format!("{} {meaning}. Its log has: {quote}", pod.name_any());
        Some((gravity, Item::new("dns_log", Grade::Note, message)))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::client::config::object;

    fn killed_at_three() -> Pod {
        let end =
            json!({"exitCode": 137, "reason": "OOMKilled", "finishedAt": "2026-03-02T03:00:00Z"});
        let container = json!({
            "name": "coredns", "image": "", "imageID": "", "ready": true, "restartCount": 4,
            "lastState": {"terminated": end},
        });
        object(
            json!({"metadata": {"name": "coredns-a"}, "status": {"containerStatuses": [container]}}),
        )
    }

    #[test]
    fn only_a_recent_restart_is_told() {
        let at =
            |time: &str| restarts(&killed_at_three(), time.parse().unwrap()).map(|it| it.message);
        let told = "coredns-a has had 4 restarts. At 03:00:00 UTC it ran out of memory, so raise its limit";
        assert_eq!(at("2026-03-02T03:05:00Z").as_deref(), Some(told));
        assert_eq!(at("2026-03-02T09:00:00Z"), None);
    }

    #[test]
    fn the_gravest_line_of_a_log_is_quoted() {
        let line = |log| telling_line(&killed_at_three(), log).map(|(_, item)| item.message);
        assert_eq!(line(".:53\n[INFO] plugin/reload: Running\n"), None);
        let told =
            line("E0302 Failed to watch *v1.Service\n[ERROR] plugin/errors: 2 a. A: i/o timeout\n");
        assert!(
            told.unwrap().ends_with("API server. Its log has: E0302 Failed to watch *v1.Service")
        );
    }
}
