//! Whether each workload's own settings, and the policies around it, leave it with DNS.

use std::net::Ipv4Addr;

use serde_json::json;
use whydns_core::{facts::resolv_conf::USED_NAMESERVERS, wire::packet::Transport};

use super::{
    Audit,
    objects::{Workload, apply, workload_of},
};
use crate::{
    causes::network_policy::{NAME_LABEL, Nameserver, PolicyOutline},
    model::{Level, PolicyDenial, PolicySide, Reading, Risk, kubernetes::Pod},
};

/// How many suffixes the kubelet adds.
const CLUSTER_SUFFIXES: usize = 3;
/// About how many characters those suffixes have together.
const CLUSTER_SUFFIXES_LENGTH: usize = 60;
/// The most suffixes that glibc before 2.26 reads.
const MAX_SUFFIXES: usize = 6;
/// The longest search line that musl reads.
const MAX_LINE: usize = 255;
/// Where node-local-dns usually listens.
const NODE_CACHE: Ipv4Addr = Ipv4Addr::new(169, 254, 20, 10);

fn pods(audit: &Audit<'_>) -> Reading<Vec<Pod>> {
    let mut pods = Vec::from_iter(audit.all::<Workload>()?.into_iter().map(Workload::into_pod));
    // The pods of a StatefulSet differ in their labels.
    pods.dedup_by_key(|pod| workload_of(&pod.metadata));
    Ok(pods)
}

fn uses_cluster_dns(pod: &Pod) -> bool {
    pod.why_not_cluster_dns().is_none() && pod.dns_policy() != "None"
}

pub fn settings(audit: &mut Audit<'_>) -> Reading<()> {
    for pod in pods(audit)? {
        let workload = workload_of(&pod.metadata);
        let mut risks = Vec::new();
        // The cluster's own daemons do without cluster DNS on purpose.
        let is_the_clusters = pod.metadata.namespace.ends_with("-system")
            || pod.metadata.namespace.starts_with("openshift-");
        if pod.spec.host_network && pod.dns_policy() == "ClusterFirst" && !is_the_clusters {
            let message = format!(
                "The {workload} has hostNetwork, so it gets its node's resolver and no Service resolves for it"
            );
            risks.push(Risk::new(
                "host_network",
                Level::Low,
                message,
                audit.patch(&pod.metadata, json!({"dnsPolicy": "ClusterFirstWithHostNet"})),
            ));
        }
        if let Some(config) = &pod.spec.dns_config {
            let given = usize::from(uses_cluster_dns(&pod));
            if config.nameservers.len() + given > USED_NAMESERVERS {
                let message = format!(
                    "The {workload} has {} nameservers, and only the first {USED_NAMESERVERS} are ever asked",
                    config.nameservers.len() + given
                );
                let fix = audit.patch(&pod.metadata, json!({"dnsConfig": {"nameservers": config.nameservers[..USED_NAMESERVERS - given]}}));
                risks.push(Risk::new("too_many_nameservers", Level::Low, message, fix));
            }
            let suffixes = config.searches.len() + given * CLUSTER_SUFFIXES;
            let is_too_long =
                config.searches.join(" ").len() + given * CLUSTER_SUFFIXES_LENGTH > MAX_LINE;
            if is_too_long || suffixes > MAX_SUFFIXES {
                let (level, harm) = if is_too_long {
                    (Level::Medium, "musl ignores so long a list, and then no short name resolves")
                } else {
                    (
                        Level::Low,
                        "An outside name is tried under each of them first, and older libraries read only six",
                    )
                };
                let message = format!("The {workload} has {suffixes} search suffixes. {harm}");
                risks.push(Risk::new(
                    "too_many_suffixes",
                    level,
                    message,
                    "Shorten `dnsConfig.searches`, and use full names",
                ));
            }
        }
        audit.risks.extend(risks.into_iter().map(|risk| risk.at(pod.metadata.source.as_ref())));
    }
    Ok(())
}

pub fn policies(audit: &mut Audit<'_>) -> Reading<()> {
    let (pods, policies) = (pods(audit), PolicyOutline::of_cluster(audit.reader));
    let (pods, policies) = (pods?, policies?);
    let is_of_files = audit.search.is_of_files;
    let service =
        if is_of_files { None } else { audit.reader.dns_service()?.addresses.first().copied() };
    let has_a_cache = pods
        .iter()
        .any(|pod| pod.metadata.labels.get("k8s-app").is_some_and(|it| it == "node-local-dns"));
    for pod in pods.iter().filter(|pod| uses_cluster_dns(pod) && !pod.spec.host_network) {
        // A rule for ingress may name the pod's address, so it cannot be judged without one.
        let mut denials = policies.judge(pod, Nameserver::ClusterDns(service)).denials.into_iter();
        let Some(denial) =
            denials.find(|it| it.side == PolicySide::Egress || !pod.addresses().is_empty())
        else {
            continue;
        };
        if has_a_cache
            && policies.judge(pod, Nameserver::OnTheNode(NODE_CACHE.into())).denials.is_empty()
        {
            continue;
        }
        let is_sure = !is_of_files && policies.unread.is_none();
        let (code, level, harm) = match (denial.transports.contains(&Transport::Udp), is_sure) {
            (true, true) => (
                "policy_blocks_dns",
                Level::High,
                "Where policies are enforced, all its lookups fail",
            ),
            (true, false) => (
                "policy_blocks_dns",
                Level::Medium,
                "Unless a policy that was not read allows it, all its lookups fail",
            ),
            (false, _) => (
                "policy_blocks_tcp",
                Level::Medium,
                "Its lookups fail once an answer grows too large for UDP",
            ),
        };
        let risk = Risk::new(
            code,
            level,
            format!("{}. {harm}", denial.message),
            fix(&denial, pod, policies.dns_pod()),
        );
        audit.risks.push(risk.at(pod.metadata.source.as_ref()));
    }
    Ok(())
}

/// A policy that only adds DNS. It selects by the workload's labels, since it would cut off any pod that had no policy yet.
fn fix(denial: &PolicyDenial, pod: &Pod, dns_pod: &Pod) -> String {
    if denial.side != PolicySide::Egress || denial.rule.first().is_none_or(|line| line != "- to:") {
        return denial.next_step.clone();
    }
    let mut labels = pod.metadata.labels.clone();
    labels.retain(|key, _| !key.ends_with("/pod-name") && !key.ends_with("/pod-index"));
    let declared = dns_pod
        .spec
        .containers
        .iter()
        .flat_map(|it| &it.ports)
        .find(|it| it.name.as_deref() == Some("dns"));
    let port = declared.map_or(53, |it| it.container_port);
    let rule = json!({
        "to": [{"namespaceSelector": {"matchLabels": {NAME_LABEL: dns_pod.metadata.namespace}}}],
        "ports": [{"protocol": "UDP", "port": port}, {"protocol": "TCP", "port": port}],
    });
    apply(json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"name": format!("{}-dns", pod.metadata.name), "namespace": pod.metadata.namespace},
        "spec": {"podSelector": {"matchLabels": labels}, "policyTypes": ["Egress"], "egress": [rule]},
    }))
}
