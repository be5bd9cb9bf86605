//! The checklist of `check`. An item is a fault only together with a finding, which `status` has too.

use std::{collections::BTreeSet, sync::Arc};

use whydns_core::{
    facts::{Contact, Counter, environment::EnvironmentReport},
    history::{NodeReport, NodeState},
    observe::{Unavailability, rules::Kind},
    phrases::{count, listed},
};

use crate::{
    causes::{conntrack_full, forwarding_loop, forwarding_off},
    model::{Check, DnsServiceState, Finding, Grade, HostnameLookup, NodeAudit, ResolvConfQuirk},
};

/// The most different remarks on resolv.conf files that are listed.
const MAX_REMARKS: usize = 8;

/// Scripts may rely on the order of the items, so new ones go last.
pub fn checks(audit: &NodeAudit, report: &NodeReport, findings: &[Finding]) -> Vec<Check> {
    let state = report.state.clone().unwrap_or_default();
    let mut checks = vec![
        kubernetes(audit),
        cluster_dns(audit, &report.environment, findings),
        pod_nameservers(audit, findings),
        node_resolver(audit),
        hostname(audit, &state),
        forwarding(&state),
        reverse_path(audit),
        bridge(audit),
        conntrack(audit, &state),
    ];
    checks.extend(audit.allowances.as_deref().map(allowances));
    checks.extend(resolv_confs(audit));
    checks.push(environment(&report.environment));
    checks
}

fn kubernetes(audit: &NodeAudit) -> Check {
    let (grade, message) = match audit.contact {
        Contact::Off => (Grade::Skipped, "not asked, since there is no --node-name"),
        Contact::Starting => (Grade::Note, "the API server has not answered yet"),
        Contact::Live => (Grade::Ok, "the API server answers"),
        Contact::Lost(_) => (Grade::Note, audit.error.as_str()),
    };
    Check::new("kubernetes", grade, message)
}

fn cluster_dns(audit: &NodeAudit, environment: &EnvironmentReport, findings: &[Finding]) -> Check {
    let addresses = listed(&audit.cluster_dns);
    let (grade, message) = match (&environment.cluster_dns, &audit.dns_service) {
        (Some(own), _) => (Grade::Ok, format!("{addresses}, which is {own}")),
        (None, Some(DnsServiceState { namespace, name, ready_endpoints, .. })) => {
            let is_down = findings.iter().any(|it| {
                it.is_open_fault()
                    && it.reason.as_deref() == Some(Unavailability::NoEndpoints.into())
            });
            let grade = match ready_endpoints {
                0 if is_down => Grade::Fault,
                0 if environment.needs_dns_service => Grade::Note,
                _ => Grade::Ok,
            };
            (
                grade,
                format!(
                    "{addresses} ({namespace}/{name}) has {}",
                    count(*ready_endpoints, "ready endpoint")
                ),
            )
        }
        (None, None) if addresses.is_empty() => (Grade::Skipped, "not known".into()),
        (None, None) => (Grade::Ok, format!("{addresses}, as --cluster-dns says")),
    };
    Check::new("cluster_dns", grade, message)
}

fn pod_nameservers(audit: &NodeAudit, findings: &[Finding]) -> Check {
    let read =
        format!("read the resolv.conf of {} of {}", audit.pods_read, count(audit.pods, "pod"));
    let wrong: BTreeSet<_> = findings
        .iter()
        .filter(|it| it.is_open_fault() && it.kind == Kind::WrongNameserver)
        .filter_map(|it| it.nameserver)
        .collect();
    let (grade, rest) = if audit.cluster_dns.is_empty() || audit.pods_read == 0 {
        (Grade::Skipped, ", and judged none".into())
    } else if wrong.is_empty() {
        (Grade::Ok, "; all are right".into())
    } else {
        (Grade::Fault, format!("; some name {}", listed(wrong)))
    };
    Check::new("pod_nameservers", grade, read + &rest)
}

fn node_resolver(audit: &NodeAudit) -> Check {
    if audit.nameservers.is_empty() {
        return Check::new(
            "node_resolver",
            Grade::Note,
            "the node's resolv.conf names no nameserver",
        );
    }
    let named = audit.nameservers.iter().map(|(ip, cloud)| match cloud {
        Some(cloud) => format!("{ip} ({})", cloud.resolver()),
        None => ip.to_string(),
    });
    Check::new("node_resolver", Grade::Ok, listed(named))
}

fn hostname(audit: &NodeAudit, state: &NodeState) -> Check {
    let name = &audit.hostname;
    let (grade, message) = match &audit.hostname_lookup {
        HostnameLookup::Resolved(addresses) => {
            (Grade::Ok, format!("{name} resolves to {}", listed(addresses)))
        }
        // Many healthy nodes have a name that no resolver knows.
        HostnameLookup::NotFound => (
            Grade::Note,
            format!(
                "{name} does not resolve. If the node cannot join an EKS cluster, check the VPC's DNS hostnames setting and its DHCP options"
            ),
        ),
        HostnameLookup::NoAnswer if state.resolver_silent_at.is_some() => (
            Grade::Fault,
            format!("{name} cannot be looked up: the node's own resolver gives no answer"),
        ),
        HostnameLookup::NoAnswer => (
            Grade::Note,
            format!("the node's own resolver gave no answer for {name}, but has answered since"),
        ),
    };
    Check::new("hostname", grade, message)
}

fn forwarding(state: &NodeState) -> Check {
    let (grade, message) = match (forwarding_off::flaw(state), &state.forwarding_off) {
        (Some(name), _) => (
            Grade::Fault,
            format!("{name} is 0, so pods' queries are dropped: `sysctl -w {name}=1`"),
        ),
        (None, Some(name)) => (Grade::Note, format!("{name} is 0, but there are no pods yet")),
        (None, None) => (Grade::Ok, "on".into()),
    };
    Check::new("forwarding", grade, message)
}

fn reverse_path(audit: &NodeAudit) -> Check {
    match &audit.strict_uplinks[..] {
        [] => Check::new(
            "rp_filter",
            Grade::Ok,
            "cannot drop replies that come back by another uplink",
        ),
        strict => Check::new(
            "rp_filter",
            Grade::Note,
            format!(
                "strict on {}: a reply that comes back by another uplink is dropped",
                listed(strict)
            ),
        ),
    }
}

fn bridge(audit: &NodeAudit) -> Check {
    let (grade, message) = match &audit.bridge_filter {
        None => (Grade::Skipped, "no pod is on a bridge".into()),
        Some((_, true)) => (Grade::Ok, "bridged pods' traffic passes netfilter".into()),
        Some((name, false)) => (
            Grade::Note,
            format!(
                "{name} is not 1: unless the node masquerades, a resolver on the same bridge replies from the wrong address"
            ),
        ),
    };
    Check::new("br_netfilter", grade, message)
}

fn conntrack(audit: &NodeAudit, state: &NodeState) -> Check {
    let Some((used, limit)) = state.conntrack else {
        return Check::new("conntrack", Grade::Skipped, "not in use");
    };
    let history = match audit.conntrack_drops {
        Some((full, raced)) => {
            format!("so far {full} dropped for lack of room and {raced} in insert races")
        }
        None => "the kernel shows no counters, so its drops look like a firewall's".into(),
    };
    let grade = if conntrack_full::flaw(state).is_some() {
        Grade::Fault
    } else if audit.conntrack_drops != Some((0, 0)) || (limit > 0 && used >= limit - limit / 10) {
        Grade::Note
    } else {
        Grade::Ok
    };
    Check::new("conntrack", grade, format!("{used} of {limit} entries in use; {history}"))
}

fn allowances(counters: &[(Arc<str>, Counter, u64)]) -> Check {
    let exceeded = counters.iter().filter(|(.., value)| *value > 0);
    let exceeded = listed(
        exceeded.map(|(uplink, counter, value)| format!("{counter} is {value} on {uplink}")),
    );
    let (grade, message) = match (counters.is_empty(), exceeded.is_empty()) {
        (true, _) => (Grade::Skipped, "no uplink has ENA's allowance counters".into()),
        (_, true) => (Grade::Ok, "never exceeded".into()),
        _ => (Grade::Note, exceeded),
    };
    Check::new("ec2_allowances", grade, message)
}

/// One item for each remark, with all the pods that it is about.
fn resolv_confs(audit: &NodeAudit) -> Vec<Check> {
    let mut remarks = Vec::new();
    for (pod, ip) in &audit.self_forwarders {
        remarks.push(format!("in {pod}, {}", forwarding_loop::remark_on_resolv_conf(*ip)));
    }
    for ResolvConfQuirk { message, is_in_the_nodes, pods } in &audit.quirks {
        let owners = is_in_the_nodes
            .then_some("the node")
            .into_iter()
            .chain(pods.iter().map(String::as_str));
        remarks.push(format!("in {}, {message}", listed(owners)));
    }
    if remarks.is_empty() {
        return vec![Check::new(
            "resolv_conf",
            Grade::Ok,
            "glibc, musl, Go and BIND's tools read each file that was found alike",
        )];
    }
    remarks
        .into_iter()
        .take(MAX_REMARKS)
        .map(|remark| Check::new("resolv_conf", Grade::Note, remark))
        .collect()
}

fn environment(report: &EnvironmentReport) -> Check {
    match &report.unseen[..] {
        [] => Check::new("environment", Grade::Ok, report.phrase()),
        unseen => Check::new(
            "environment",
            Grade::Note,
            format!("{}. Here, {}", report.phrase(), unseen.join("; ")),
        ),
    }
}
