//! Nothing routes the pods of one node to the other: the route is gone from a node, or from AWS's route table.
//!
//! Packets that never arrive confirm it, together with a sign that there should be a route: the other node
//! has one for the way back, a third node has one, or the node has an overlay that the packets do not use.

use std::net::IpAddr;

use whydns_core::phrases::quoted;

use super::{node_daemon, port_filter};
use crate::{
    case::{Case, Hop, Trouble},
    model::{
        LossCause, Place, RouteReport, Stage,
        aws::{CloudPath, Crossing, VpcRoute},
        kubernetes::{Node, Scope},
    },
    weight::Weight,
};

/// The most other nodes whose routes are compared.
const WITNESSES: usize = 2;

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let hop = &Hop::blocked_between_nodes(case, &trouble.site)?;
    let near = (hop.from.node.as_str(), hop.flow.source.ip);
    let far = (hop.remote_end()?.node.as_str(), hop.flow.server.ip);
    let route = |node: &str, to| case.trials.ip_route(&Place::node(node), to).flatten();
    let (there, back) = (route(near.0, far.1), route(far.0, near.1));
    if port_filter::other_port(case, hop).is_some_and(|(_, outcome)| outcome.has_a_reply()) {
        return Some(Weight::RuledOut(
            "A missing route: the DNS pod's other port is reached".into(),
        ));
    }
    let ((node, own), (other, to), taken, opposite) = match trouble.loss()? {
        LossCause::PathBlocked => (near, far, there?, back?),
        LossCause::ReturnPathBlocked => (far, near, back?, there?),
        _ => return None,
    };
    if is_for_one_node(taken, own) || taken.tunnel.is_some() {
        return None;
    }

    let third_nodes = case
        .reader
        .evidence
        .nodes
        .iter()
        .map(|it| &it.node)
        .filter(|it| *it != node && *it != other);
    let theirs: Vec<_> =
        third_nodes.take(WITNESSES).filter_map(|third| Some((third, route(third, to)?))).collect();
    // A reply to the node's own address needs no route to pods.
    let is_to_a_pod = to != near.1 || hop.flow.source.ip == hop.flow.client.ip;
    let sign = if is_for_one_node(opposite, to) {
        Some(format!("{other} has one for the way back, `{}`", opposite.route))
    } else if let Some((third, route)) = theirs.iter().find(|(_, it)| is_for_one_node(it, own)) {
        Some(format!("{third} has one, `{}`", route.route))
    } else {
        taken
            .overlay
            .as_ref()
            .map(|tunnel| format!("The pod network's tunnel {tunnel} is left unused"))
    };
    let Some(sign) = sign.filter(|_| is_to_a_pod) else {
        let crossing = Crossing {
            node: near.0.into(),
            source: near.1,
            backend_node: far.0.into(),
            backend: far.1,
        };
        let CloudPath::OutsideVpc { routes } = case.reader.cloud_path(crossing)? else {
            return None;
        };
        let routes =
            routes.as_ref().inspect_err(|why| case.reader.note_unread(why.to_string())).ok()?;
        return in_the_vpc(case, routes.iter().find(|it| it.to == to)?, other);
    };
    let agent = node_daemon::cni_agent_down(case, node)
        .map(|state| format!(". The CNI's agent {state}"))
        .unwrap_or_default();
    Some(Weight::confirmed(
        Stage::Node,
        node,
        format!(
            "{node} has no route to the pods of {other}, so packets for {to} follow `{}` and are lost. {sign}{agent}",
            taken.route
        ),
        format!(
            "The CNI's agent on {node} writes that route, and writes it again when it starts. Read its log first: `kubectl get pods -A --field-selector spec.nodeName={}` lists it",
            quoted(node)
        ),
    ))
}

/// Whether a route is one that a CNI writes for a single node's pods. That cannot hold a pod of the node
/// that has the route.
fn is_for_one_node(route: &RouteReport, own_pod: IpAddr) -> bool {
    route.has_gateway && route.prefix.is_some_and(|prefix| !prefix.contains(&own_pod))
}

fn in_the_vpc(case: &Case<'_>, route: &VpcRoute, node: &str) -> Option<Weight> {
    let VpcRoute { to, table, instance, .. } = route;
    let aws = route
        .region
        .as_ref()
        .map_or("aws ec2".into(), |region| format!("aws ec2 --region {}", quoted(region)));
    if route.is_right {
        let Some(interface) = &route.checking_interface else {
            return Some(Weight::RuledOut(format!(
                "The VPC's route table {table}: it sends {to} to {node}"
            )));
        };
        return Some(Weight::confirmed(
            Stage::Network,
            interface,
            format!(
                "EC2's source and destination check is on for {node} ({interface}), so it drops the packets of that node's pods"
            ),
            format!(
                "Turn it off: `{aws} modify-network-interface-attribute --network-interface-id {} --no-source-dest-check`",
                quoted(interface)
            ),
        ));
    }
    let ranges = case.reader.get::<Node>(Scope::Cluster, node).ok()??.spec.pod_cidrs;
    let range = ranges.into_iter().find(|range| range.contains(to))?;
    let verb = if route.range == Some(range) { "replace" } else { "create" };
    let flag =
        if to.is_ipv4() { "--destination-cidr-block" } else { "--destination-ipv6-cidr-block" };
    Some(Weight::confirmed(
        Stage::Network,
        table,
        format!(
            "The VPC's route table {table} does not send {range}, the pods of {node}, to that node"
        ),
        format!(
            "Add the route: `{aws} {verb}-route --route-table-id {} {flag} {range} --instance-id {}`. Then see why the cloud controller has not",
            quoted(table),
            quoted(instance)
        ),
    ))
}
