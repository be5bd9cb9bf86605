//! A security group, a network ACL or another cloud's firewall blocks a path.
//!
//! A rule of AWS that denies the packets which go missing confirms it. Rules that allow the path refute
//! it, and so do queries that end on the backend's node, or a contrast that no such rule could make.

mod evaluate;

use whydns_core::{
    correlate::Direction,
    facts::{BackendRef, cloud::CloudFilters},
    observe::rules::{BlockScope, Signal, path_blocked::PathBlocked},
    wire::packet::Transport,
};

use self::evaluate::Flow;
use std::net::IpAddr;

use crate::{
    model::{
        CloudVerdict, Denial, LossCause, Stage,
        aws::{CloudPath, Crossing},
        kubernetes::{Node, Scope},
    },
    reader::Reader,
    signals::Circumstances,
    weight::{Symptom, Weight},
};

/// The two ends of Linux's range of client ports, which are tried if no failed query gives a port.
const CLIENT_PORTS: [u16; 2] = [32768, 60999];

pub const CODE: &str = "cloud_rule";

/// What AWS's rules say of the way from `source` on `node` to a DNS pod, if they have been read.
pub fn verdict(
    node: &str,
    source: IpAddr,
    backend: &BackendRef,
    transport: Transport,
    reader: &Reader<'_>,
) -> Option<CloudVerdict> {
    let crossing = Crossing {
        node: node.into(),
        source,
        backend_node: backend.node.as_deref()?.into(),
        backend: backend.ip,
    };
    let (allowed, message, denials) = match reader.cloud_path(crossing)? {
        CloudPath::OutsideVpc { .. } => (
            None,
            "An end's address is on no network interface of the VPC. With an overlay, check the tunnel's port between the nodes".into(),
            Vec::new(),
        ),
        CloudPath::NotInEc2 { error } => (None, error.clone(), Vec::new()),
        CloudPath::Rules(rules) => {
            let client_ports = client_ports(source, backend, reader);
            let flow = Flow { from: &rules.from, to: &rules.to, port: backend.port, transport, client_ports };
            let denials = flow.denials(&rules.prefix_lists, rules.region.as_deref());
            let message = match &denials[..] {
                [] => format!("The security groups and network ACLs of {} and {} allow the path, both ways", rules.from.interface, rules.to.interface),
                all => sentences(all),
            };
            (Some(denials.is_empty()), message, denials)
        }
    };
    Some(CloudVerdict {
        source,
        backend: backend.ip,
        transport,
        allowed,
        message,
        denials,
        confirms_a_finding: false,
    })
}

fn sentences(denials: &[Denial]) -> String {
    Vec::from_iter(denials.iter().map(|denial| denial.message.as_str())).join(". ")
}

/// The source ports that the network saw on failed queries from `source` to `backend`.
fn client_ports(source: IpAddr, backend: &BackendRef, reader: &Reader<'_>) -> Vec<u16> {
    let reports = reader.evidence.reports.0.values().flatten().map(|answer| &answer.report);
    let experiments =
        reader.evidence.experiments.0.values().flatten().map(|answer| &answer.report.report);
    // Source NAT changes the port too, so a sample counts only if the address is still the pod's.
    let samples =
        reports.chain(experiments).flat_map(|report| &report.samples).map(|sample| &sample.asked);
    let ports: Vec<_> = samples
        .filter(|it| it.backend.as_ref() == Some(backend) && it.client.ip == source)
        .map(|it| it.client.port)
        .collect();
    if ports.is_empty() { CLIENT_PORTS.into() } else { ports }
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let Signal::PathBlocked(block) = symptom.signal() else { return None };
    let impact = symptom.impact;
    let filters = CloudFilters::of(impact.environment.cloud);
    let loss = symptom.loss.map(|loss| loss.cause);
    if !symptom.is_lost_on_the_way() {
        return impact
            .environment
            .cloud
            .map(|_| Weight::RuledOut(format!("The {}: the queries got past them", filters.name)));
    }
    if symptom.is_current()
        && let Some(verdict) =
            verdict(impact.node(), block.source, &block.backend, block.transport, symptom.reader)
        && let Some(weight) = weigh_rules(verdict, loss)
    {
        return Some(weight);
    }
    if impact.split.as_ref().is_some_and(|split| !split.is_by_source()) {
        return None;
    }
    let host = block.backend.host();
    Some(match loss {
        Some(LossCause::ReturnPathBlocked) if !filters.can_block_replies => {
            Weight::RuledOut(format!("The {}: they always let replies back", filters.name))
        }
        Some(LossCause::ReturnPathBlocked) if impact.environment.cloud.is_none() => Weight::likely(
            filters.guess,
            format!(
                "Check the route from {host} back to {}, and that the firewalls on it pass replies from port {} to ports 1024-65535",
                block.source, block.backend.port
            ),
        ),
        Some(LossCause::ReturnPathBlocked) => Weight::likely(
            "A network ACL is the likely cause",
            format!(
                "Security groups always let replies back, so check the network ACLs of both subnets: out of \
                 {host}'s and into the clients', from port {} to ports 1024-65535",
                block.backend.port
            ),
        ),
        _ => Weight::likely(filters.guess, step_without_rules(block, symptom, &filters)),
    })
}

fn weigh_rules(mut verdict: CloudVerdict, loss: Option<LossCause>) -> Option<Weight> {
    if verdict.allowed? {
        return Some(Weight::RuledOut(verdict.message));
    }
    // A rule against the query cannot be in force if the query arrived.
    if loss == Some(LossCause::ReturnPathBlocked) {
        verdict.denials.retain(|denial| denial.direction == Direction::Reply);
    }
    let stops_the_query = verdict.denials.iter().any(|denial| denial.direction == Direction::Query);
    if verdict.denials.is_empty() || (loss == Some(LossCause::PathBlocked) && !stops_the_query) {
        return Some(Weight::RuledOut(
            "No security group or network ACL denies the packets that go missing".into(),
        ));
    }
    let commands: Vec<_> =
        verdict.denials.iter().map(|denial| format!("`{}`", denial.command)).collect();
    let next_step = format!("Add what is missing: {}", commands.join(" and "));
    Some(Weight::confirmed(
        Stage::Network,
        &verdict.denials[0].id,
        sentences(&verdict.denials),
        next_step,
    ))
}

/// The sources that a rule must allow. If a whole node is blocked, one pod's address would mend too little.
fn sources(block: &PathBlocked, symptom: &Symptom<'_>) -> String {
    let Symptom { impact, reader, .. } = *symptom;
    let source = block.source;
    let is_a_pods = impact.affected.iter().any(|it| it.ip == source && it.interface.is_some());
    if block.scope == BlockScope::Pod || !is_a_pods {
        return source.to_string();
    }
    let name = impact.node();
    let node = reader.get::<Node>(Scope::Cluster, name).ok().flatten().unwrap_or_default();
    match node.spec.pod_cidrs.iter().find(|range| range.contains(&source)) {
        Some(range) => format!("{range}, the pod range of {name}"),
        None => format!("every pod on {name}, such as {source}"),
    }
}

fn step_without_rules(
    block: &PathBlocked,
    symptom: &Symptom<'_>,
    filters: &CloudFilters,
) -> String {
    let PathBlocked { uplink, backend, .. } = block;
    let node = symptom.impact.node();
    let CloudFilters { name, of_an_uplink, of_a_pod, .. } = filters;
    let host = backend.host();
    let replies = if filters.can_block_replies { ", and let the replies back" } else { "" };
    let mut step = match &block.tunnel {
        Some(outer) => format!(
            "The queries travel inside {uplink}: check that the {name} between {node} and {host} allow {outer}, both ways"
        ),
        None => format!(
            "Check that the {name} of {host} allow UDP and TCP {} from {}{replies}",
            backend.port,
            sources(block, symptom)
        ),
    };
    if let Some(listing) = filters.listing {
        step += &format!(": `{listing}`");
    }
    match block.scope {
        BlockScope::Node => step,
        BlockScope::Uplink => {
            format!("{step}. Start with {of_an_uplink} of the network interface behind {uplink}")
        }
        BlockScope::Pod => format!("{step}. Start with what is these clients' own: {of_a_pod}"),
    }
}
