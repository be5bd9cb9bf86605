//! Finds the route, rule, address, NAT or old file that sent a failing query out of its usual way.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::case::Example;
use crate::{
    correlate::{Direction, Exit, Origin},
    facts::{
        Facts, MESH_DNS_PORT,
        routing::{RouteKind, RouteTaken, RoutedPod, RoutingTables, far_away},
    },
    observe::verdict::{DropSource, Leg, NoVerdict, Outcome, Unavailability},
    time::Time,
};

#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Detour {
    /// NAT sent a query for a known nameserver to a server that is no endpoint of the DNS Service.
    Translated { from: IpAddr, to: IpAddr },
    /// A resolver asked a nameserver from its resolv.conf, which the node's own does not name.
    OldUpstream { ip: IpAddr, nodes: Vec<IpAddr> },
    /// The nameserver's address is the node's own, on an interface that is not an uplink.
    OwnAddress { ip: IpAddr, device: String },
    /// The route refuses packets, or leads to an interface that is not an uplink.
    DeadEnd { route: String, rule: Option<String> },
    /// The route leads to an uplink, but is not the one that the node's other traffic takes.
    SideRoute { route: String, rule: Option<String> },
    /// The pod sends its queries for cluster DNS out of a second interface, past the node that would translate them.
    SideInterface { device: String },
}

impl Detour {
    /// The detour that `query` took, if it took one.
    pub fn of(query: &Example, facts: &Facts) -> Option<Self> {
        Self::by_a_second_interface(query, facts)
            .or_else(|| Self::by_nat(query, facts))
            .or_else(|| Self::by_an_old_file(query, facts))
            .or_else(|| Self::by_routing(query, facts.node.routing.as_deref()?, facts))
    }

    fn by_a_second_interface(query: &Example, facts: &Facts) -> Option<Self> {
        let Origin::Pod(pod) = query.origin else { return None };
        let device = facts.inside(pod)?.side_interface.clone()?;
        (facts.is_cluster_dns(query.nameserver.ip) && query.reply_source.is_none())
            .then_some(Self::SideInterface { device })
    }

    fn by_nat(query: &Example, facts: &Facts) -> Option<Self> {
        let from = query.nameserver.ip;
        let to = query.backend.filter(|backend| backend.port != MESH_DNS_PORT)?.ip;
        // Without a current list of endpoints, any address could be one.
        let has_endpoints_in_view = facts.cluster.service_at(from, Time::NEVER).is_some();
        let is_meant_as_asked =
            facts.node.nameservers.contains(&from) && !facts.is_cluster_dns(from);
        let is_unexpected = from != to
            && facts.cluster.known_backend(to).is_none()
            && (has_endpoints_in_view || is_meant_as_asked);
        is_unexpected.then_some(Self::Translated { from, to })
    }

    fn by_an_old_file(query: &Example, facts: &Facts) -> Option<Self> {
        let Origin::Pod(pod) = query.origin else { return None };
        let pod = facts.pods.get(&pod)?;
        let ip = query.nameserver.ip;
        let mut nodes = facts.node.nameservers.clone();
        nodes.retain(|ip| !ip.is_loopback() && !facts.node.former_nameservers.contains(ip));
        let is_inherited = pod.inside.as_ref()?.leads_to(ip)?
            && pod.identity.as_ref().is_none_or(|it| !it.cluster_first && it.chosen.is_empty());
        let is_old = !nodes.is_empty()
            && !nodes.contains(&ip)
            && !facts.is_cluster_dns(ip)
            && !facts.is_local(ip);
        let has_failed = query.leg == Leg::Upstream && query.outcome.verdict().is_failure();
        (has_failed && is_inherited && is_old).then_some(Self::OldUpstream { ip, nodes })
    }

    fn by_routing(query: &Example, tables: &dyn RoutingTables, facts: &Facts) -> Option<Self> {
        let to = query.destination().ip;
        if !may_be_misrouted(query) || to.is_loopback() {
            return None;
        }
        let from = match query.origin {
            Origin::Pod(pod) => {
                Some(RoutedPod { ip: query.client.ip, interface: &facts.pods.get(&pod)?.interface })
            }
            Origin::Node => None,
            Origin::Network | Origin::Unseen | Origin::File => return None,
        };
        let RouteTaken { kind, text: route, device, rule, .. } = tables.look_up(from, to)?;
        let uplink = device.as_deref().and_then(|device| facts.uplink_behind(device));
        let found_no_socket = matches!(query.outcome, Outcome::ResolverUnavailable(_));
        match kind {
            RouteKind::Local
                if found_no_socket && uplink.is_none() && facts.node.own_dns != Some(to) =>
            {
                Some(Self::OwnAddress { ip: to, device: device? })
            }
            RouteKind::Local | RouteKind::SameBridge => None,
            _ if found_no_socket => None,
            RouteKind::Refusing => query.exit.is_none().then_some(Self::DeadEnd { route, rule }),
            RouteKind::Onward => {
                let usual = tables.look_up(None, far_away(to)).and_then(|it| it.device);
                let is_a_pods = device.as_deref().is_some_and(|device| facts.leads_to_pods(device));
                match uplink {
                    _ if is_a_pods || (device == usual && rule.is_none()) => None,
                    None => query.exit.is_none().then_some(Self::DeadEnd { route, rule }),
                    // A firewall's mark can choose another route than the one that was looked up.
                    Some((id, _)) if query.exit.is_some_and(|exit| exit != Exit::Uplink(id)) => {
                        None
                    }
                    // An overlay is the usual way to the cluster's own pods.
                    Some((_, it))
                        if it.outer.is_some()
                            && (to != query.nameserver.ip
                                || facts.cluster.known_backend(to).is_some()) =>
                    {
                        None
                    }
                    Some(_) => Some(Self::SideRoute { route, rule }),
                }
            }
        }
    }

    /// A name for the detour if it is a cause, so that observations without it are kept apart.
    pub fn variant(&self) -> &'static str {
        match self {
            Self::Translated { .. } => "translated",
            Self::OldUpstream { .. } => "old_upstream",
            Self::OwnAddress { .. } => "own_address",
            Self::DeadEnd { .. } => "dead_end",
            Self::SideInterface { .. } => "side_interface",
            Self::SideRoute { .. } => "",
        }
    }
}

/// Whether a wrong route could end a query in the way that this one ended.
fn may_be_misrouted(query: &Example) -> bool {
    let stayed_on_the_node =
        !matches!(query.exit, Some(Exit::Pod(_))) && query.dropped_in.is_none();
    stayed_on_the_node
        && match query.outcome {
            Outcome::DroppedOnNode(DropSource::Routing | DropSource::Neighbour) => {
                query.direction == Some(Direction::Query)
            }
            Outcome::ResolverUnavailable(Unavailability::NotListening)
            | Outcome::LostInNetwork(_)
            | Outcome::Unanswered(NoVerdict::NoVisibility) => true,
            _ => false,
        }
}
