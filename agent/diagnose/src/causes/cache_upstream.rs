//! The node's cache cannot reach cluster DNS. It asks from the node's own network and as a rule over TCP,
//! so a filter can stop it that pods get through.
//!
//! The same query from the node confirms it, by being lost at every DNS pod.

use whydns_core::{phrases::listed, wire::packet::Transport};

use crate::{
    case::{Case, Site, Trouble},
    model::{Ending, Place, Stage},
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Cache(ip) = trouble.site else { return None };
    let node = Place::node(&case.place.node);
    let is_blocked = |transport| {
        let each = case.backends().iter().take(2).map(|it| {
            case.trials.ask("from the node", &node, it.endpoint(), &case.control().over(transport))
        });
        Vec::from_iter(each).iter().all(|outcome| outcome.is_some_and(|it| !it.has_a_reply()))
    };
    let blocked = Vec::from_iter(
        [Transport::Udp, Transport::Tcp]
            .into_iter()
            .filter(|it| is_blocked(*it))
            .map(Transport::name),
    );
    let listens = case
        .trials
        .lossy(&case.place, case.nameservers().next()?)
        .is_none_or(|(_, it)| *it.ending() != Ending::PortClosed);
    (listens && !blocked.is_empty() && !case.backends().is_empty()).then(|| {
        Weight::confirmed(
            Stage::Proxy,
            ip.to_string(),
            format!("The node's DNS cache at {ip} cannot reach cluster DNS: the DNS pods answer the pod, but not {node} itself over {}", listed(&blocked)),
            format!("Allow {} port 53 from the nodes' own addresses to the DNS pods, in the network and in any policy that selects them", listed(&blocked)),
        )
    })
}
