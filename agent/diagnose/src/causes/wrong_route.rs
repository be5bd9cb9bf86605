//! A route or an address on the node keeps the queries from their server.
//!
//! A route that leads to no uplink confirms it, and so does the server's address on the node itself. A
//! route by another uplink than the usual one may well be meant.

use std::net::IpAddr;

use whydns_core::{observe::Detour, phrases::quoted};

use crate::{
    case::{Case, Hop, Site, Trouble},
    model::{Place, RouteEnd, RouteReport, Stage},
    weight::{Symptom, Weight},
};

const OVERLAP: &str = "Remove that route, or move what made it, such as a Docker network or a VPN, to a range that does not overlap the server's";

fn by_the_first_interface(nameserver: IpAddr) -> String {
    format!(
        "Give the pod a route to {nameserver}, or to all Services, by eth0. With Multus, take `default-route` out of its networks annotation"
    )
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    Some(match symptom.impact.detour.as_ref()? {
        Detour::OwnAddress { ip, device } => {
            let next_step = format!(
                "If a node-local cache or kube-proxy should serve it, see why that does not. If the address \
                 is left over, remove it: `ip addr flush to {ip} dev {}`",
                quoted(device)
            );
            Weight::confirmed(Stage::Node, ip.to_string(), "", next_step)
        }
        Detour::DeadEnd { route, .. } => Weight::confirmed(Stage::Node, route, "", OVERLAP),
        Detour::SideRoute { route, .. } => {
            Weight::Possible(format!("The route `{route}`, unless it is meant"))
        }
        Detour::SideInterface { device } => Weight::confirmed(
            Stage::Pod,
            device,
            "",
            by_the_first_interface(symptom.impact.nameserver?),
        ),
        Detour::Translated { .. } | Detour::OldUpstream { .. } => return None,
    })
}

/// A server outside the cluster is lost to it if its address lies in a range that the cluster uses for itself.
pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let hop = Hop::all(case, &trouble.site).pop().filter(|hop| !hop.outcome.has_a_reply())?;
    if let Some(weight) = inside_the_pod(case, &hop) {
        return Some(weight);
    }
    let Site::Upstream { .. } = trouble.site else { return None };
    let (node, ip) = (Place::node(&hop.from.node), hop.flow.server.ip);
    let is_a_pod = case.pod_at(&hop.from).is_some_and(|pod| !pod.spec.host_network);
    let (of_node, of_pod) = (case.trials.ip_route(&node, ip), case.trials.ip_route(&hop.from, ip));
    let in_the_pod_range = "Move the cluster's pod range so that it does not overlap that address, or use another upstream";
    let (place, route, next_step) = match (of_node?, of_pod?) {
        (None, _) => {
            let message = format!("{node} has no route to the upstream {ip}");
            return Some(Weight::confirmed(
                Stage::Node,
                ip.to_string(),
                message,
                "Give it one, or use an upstream that it can reach",
            ));
        }
        (Some(route), _) if route.leads_to == RouteEnd::Nowhere => (&node, route, OVERLAP),
        (Some(route), _)
            if route.tunnel.is_some() && route.overlay.is_some() && route.prefix.is_some() =>
        {
            (&node, route, in_the_pod_range)
        }
        (Some(of_node), Some(route))
            if is_a_pod
                && of_node.leads_to == RouteEnd::Uplink
                && route.prefix.is_some()
                && !route.has_gateway
                && route.leads_to != RouteEnd::Here =>
        {
            (&hop.from, route, in_the_pod_range)
        }
        _ => return None,
    };
    Some(Weight::confirmed(
        Stage::Node,
        &route.route,
        format!(
            "The route `{}` of {place} covers the upstream {ip}, so queries for it never get there",
            route.route
        ),
        next_step,
    ))
}

/// The pod has no route to the server, or one that has it look for the server on its own link, where it is not.
fn inside_the_pod(case: &Case<'_>, hop: &Hop<'_>) -> Option<Weight> {
    let pod = case.pod_at(&hop.from).filter(|pod| !pod.spec.host_network)?;
    let (place, ip) = (&hop.from, hop.asked.ip);
    if let Some(device) = case
        .settings
        .side_interface
        .as_ref()
        .filter(|_| *place == case.place && case.is_cluster_dns(ip))
    {
        let message = format!(
            "{place} sends its queries for {ip} out of its second interface {device}, past the node that would translate them"
        );
        return Some(Weight::confirmed(Stage::Pod, device, message, by_the_first_interface(ip)));
    }
    let is_the_pods_subnet = |route: &RouteReport| {
        route.prefix.is_none_or(|it| pod.addresses().iter().any(|own| it.contains(own)))
    };
    let message = match case.trials.ip_route(place, ip)? {
        None => format!(
            "{place} has no route to {ip}{}",
            if pod.addresses().iter().all(|own| own.is_ipv4() != ip.is_ipv4()) {
                ", and no address of that family"
            } else {
                ""
            }
        ),
        Some(route)
            if route.leads_to == RouteEnd::Nowhere
                || (route.leads_to == RouteEnd::Uplink
                    && !route.has_gateway
                    && !is_the_pods_subnet(route)) =>
        {
            format!(
                "Inside {place}, the route `{}` keeps queries for {ip} from the pod's gateway",
                route.route
            )
        }
        Some(_) => return None,
    };
    Some(Weight::confirmed(
        Stage::Pod,
        ip.to_string(),
        message,
        "Use a nameserver that the pod can reach, or correct what writes its routes: the CNI's configuration, or a VPN client in the pod",
    ))
}
