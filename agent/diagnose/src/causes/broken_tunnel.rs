//! The tunnel between two nodes carries nothing: it is aimed at the wrong address or port, or the network blocks it.
//!
//! The agents at both ends confirm that the packets never arrive. The tunnel's own settings then tell which it is.

use super::port_filter;
use crate::{
    case::{Case, Hop, Trouble},
    model::{LossCause, Place, RouteEnd, Stage},
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let hop = &Hop::blocked_between_nodes(case, &trouble.site)?;
    let (near, far) = (Place::node(&hop.from.node), Place::node(&hop.remote_end()?.node));
    let (there, back) = (
        case.trials.ip_route(&near, hop.flow.server.ip),
        case.trials.ip_route(&far, hop.flow.source.ip),
    );
    let (from, to, taken, opposite) = match trouble.loss() {
        Some(LossCause::ReturnPathBlocked) => (far, near, back??, there?),
        _ => (near, far, there??, back?),
    };
    let tunnel = taken.tunnel.as_ref()?;
    let is_here = |node, peer| {
        Some(case.trials.ip_route(node, peer)?.is_some_and(|it| it.leads_to == RouteEnd::Here))
    };
    if let Some(peer) = taken.peer {
        let (is_own, is_theirs) = (is_here(&from, peer), is_here(&to, peer));
        let is_the_nodes = [Some(&hop.from), hop.to.as_ref()]
            .into_iter()
            .flatten()
            .filter(|it| it.node == to.node)
            .any(|it| case.pod_at(it).is_some_and(|pod| pod.status.host_ip == Some(peer)));
        let flaw = if is_own? {
            Some(format!("which is an address of {from} itself"))
        } else {
            (!is_theirs? && !is_the_nodes).then(|| format!("which {to} does not have"))
        };
        if let Some(flaw) = flaw {
            let message = format!(
                "The pod network's tunnel on {from} sends the packets for {to} to {peer}, {flaw}"
            );
            let next_step = "The CNI has picked the wrong interface, or has an old address of that node. Name the right one, as with flannel's `--iface` or Calico's IP_AUTODETECTION_METHOD";
            return Some(Weight::confirmed(Stage::Node, peer.to_string(), message, next_step));
        }
    }
    if !matches!(trouble.loss()?, LossCause::PathBlocked | LossCause::ReturnPathBlocked)
        || port_filter::other_port(case, hop).is_some_and(|(_, it)| it.has_a_reply())
    {
        return None;
    }
    if let Some(theirs) = opposite.and_then(|it| it.tunnel.as_ref()).filter(|it| *it != tunnel) {
        let message = format!(
            "The two ends of the pod network's tunnel differ: {from} uses {tunnel}, and {to} uses {theirs}"
        );
        return Some(Weight::confirmed(
            Stage::Node,
            "tunnel",
            message,
            "Give the CNI the same settings on every node, and restart its agent where they were old",
        ));
    }
    Some(Weight::confirmed(
        Stage::Network,
        tunnel,
        format!(
            "The network drops the packets of the pod network's tunnel, {tunnel}: they leave {from}, and never reach {to}"
        ),
        format!("Allow {tunnel} between all nodes in the {}", port_filter::filters(case)),
    ))
}
