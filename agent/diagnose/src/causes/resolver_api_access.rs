//! CoreDNS cannot read Services from the API server, so it fails the cluster's own names.
//!
//! Its log confirms it. Logs without such a line do not refute it, because they reach back only so far.
//! A newer CoreDNS logs no reason, and its metrics tell that instead.

use whydns_core::{
    correlate::Direction,
    observe::ErrorCode,
    wire::packet::{Endpoint, Transport},
};

use super::firewall_rule;
use crate::{
    case::{Case, Site, Trouble},
    cluster_dns,
    model::{
        LogEvent, Place, ResolverMetrics, Stage,
        firewall::FlowPacket,
        kubernetes::{Pod, PodTrouble},
    },
    reader::Reader,
    services,
    weight::{Symptom, Weight},
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let error = cluster_dns::error_of(symptom)?;
    if !error.is_in_cluster || error.reason != ErrorCode::Servfail {
        return None;
    }
    Some(by_the_logs(symptom.reader, None))
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    if matches!(trouble.site, Site::NoBackend) {
        let pods = case.reader.dns_pods().ok()?;
        let is_waiting = |pod: &Pod| match pod.trouble() {
            Some(PodTrouble::Crashing { reason, .. }) => reason.as_deref() != Some("OOMKilled"),
            trouble => matches!(trouble, Some(PodTrouble::Unready(None))),
        };
        let waiting = pods.iter().find(|pod| is_waiting(pod))?;
        let (namespace, name) = (&waiting.metadata.namespace, &waiting.metadata.name);
        let metrics =
            case.metrics_at(&Place::pod(waiting.spec.node_name.as_ref()?, namespace, name));
        let Weight::Confirmed(mut confirmation) = by_the_logs(case.reader, metrics) else {
            return None;
        };
        confirmation.message.insert_str(0, "No DNS pod is ready, because ");
        confirmation.message.extend(blocking_rule(case, waiting));
        return Some(Weight::Confirmed(confirmation));
    }
    let Site::Resolver { route: Some(route), backend, .. } = &trouble.site else { return None };
    let handler = route.handler.as_ref().filter(|it| {
        it.keyword == "kubernetes"
            && !it.hides_the_namespace
            && !it.hides_pods
            && route.rewrite.is_none()
    });
    handler.map(|_| by_the_logs(case.reader, case.metrics_of(backend)))
}

/// A sentence about the firewall rule on the pod's node that drops its connections to the API server, if one does.
fn blocking_rule(case: &Case<'_>, pod: &Pod) -> Option<String> {
    let (asked, server) = services::api_server(case.reader)?;
    let client = Endpoint {
        ip: pod.addresses().into_iter().find(|ip| ip.is_ipv4() == asked.ip.is_ipv4())?,
        port: 40_000,
    };
    let node = Place::node(pod.spec.node_name.as_deref()?);
    let trace = case.trials.firewall(
        &node,
        FlowPacket {
            client,
            asked,
            server,
            transport: Transport::Tcp,
            direction: Direction::Query,
        },
    )?;
    let rule = firewall_rule::culprit(trace).filter(|_| trace.is_blocked)?;
    let owner = rule.owner.map(|it| format!(", which is {it}'s,")).unwrap_or_default();
    Some(format!(
        ". On {node}, {}{owner} drops its connections to {}",
        firewall_rule::in_words(rule),
        asked.ip
    ))
}

fn by_the_logs(reader: &Reader<'_>, metrics: Option<ResolverMetrics>) -> Weight {
    let _ = cluster_dns::read_logs(reader);
    let logged = cluster_dns::logged(reader, |it| {
        matches!(it, LogEvent::ApiForbidden | LogEvent::ApiUnreachable | LogEvent::ApiUnsynced)
    });
    let Some((pod, line)) = logged else {
        return Weight::Possible("The resolver cannot read Services from the API server".into());
    };
    let event = match metrics.filter(|_| line.event == LogEvent::ApiUnsynced) {
        Some(ResolverMetrics { api_refusals: 1.., api_errors: 0, .. }) => LogEvent::ApiForbidden,
        Some(ResolverMetrics { api_refusals: 0, api_errors: 1.., .. }) => LogEvent::ApiUnreachable,
        _ => line.event,
    };
    let (trouble, next_step) = match event {
        LogEvent::ApiForbidden => (
            "is refused by",
            "Give its ClusterRole `list` and `watch` on services, namespaces, pods and endpointslices",
        ),
        LogEvent::ApiUnreachable => (
            "cannot read Services from",
            "The resolver cannot reach the API server: check its way to the kubernetes Service",
        ),
        _ => (
            "cannot read Services from",
            "The resolver cannot reach the API server, or lacks the rights: check its way to the kubernetes Service, and its ClusterRole",
        ),
    };
    Weight::confirmed(
        Stage::Resolver,
        "the API server",
        format!("{pod} {trouble} the API server. Its log has: {}", line.quote),
        format!(
            "{next_step}. Do not restart the DNS pods before that is mended: they would lose the records that they still have"
        ),
    )
}
