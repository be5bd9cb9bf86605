//! The words for what any signal can come with: its clients, its server, its contrast and its detour.

use whydns_core::{
    observe::{Detour, Impact, Leg, Shared, Split},
    phrases::{count, listed, listed_among},
};

use crate::model::Stage;

/// What sentences and stages take from an [`Impact`].
pub trait Circumstances {
    /// The node, as a sentence names it.
    fn node(&self) -> &str;

    /// The clients, as in "shop/api and node-a itself".
    fn who(&self) -> String;

    /// The queries and their clients, as in "3 queries from shop/api".
    fn queries(&self) -> String;

    /// The verb that agrees with the number of queries.
    fn were(&self) -> &'static str;

    /// The stage that the server of these queries is.
    fn server_stage(&self) -> Stage;

    /// The stage that the way to that server is part of.
    fn path_stage(&self) -> Stage;
}

impl Circumstances for Impact {
    fn node(&self) -> &str {
        self.node.as_deref().unwrap_or("the node")
    }

    fn who(&self) -> String {
        let names = self.affected.iter().enumerate().map(|(place, client)| {
            if self.node_as_client == Some(place) {
                format!("{} itself", self.node())
            } else {
                client.to_string()
            }
        });
        listed_among(names, self.clients)
    }

    fn queries(&self) -> String {
        format!("{} from {}", count(self.queries, "query"), self.who())
    }

    fn were(&self) -> &'static str {
        if self.queries == 1 { "was" } else { "were" }
    }

    fn server_stage(&self) -> Stage {
        if self.hints.is_relayed {
            Stage::Proxy
        } else if self.leg == Some(Leg::Upstream) && !self.hints.is_cluster_dns {
            Stage::Upstream
        } else {
            Stage::Resolver
        }
    }

    fn path_stage(&self) -> Stage {
        if self.server_stage() == Stage::Upstream { Stage::Upstream } else { Stage::Network }
    }
}

/// Says what the queries share, in words that follow "queries".
pub fn shared_words(shared: &Shared) -> String {
    match shared {
        Shared::PortsUnder(limit) => format!("from ports under {limit}"),
        Shared::PortsFrom(limit) => format!("from port {limit} or above"),
        Shared::NodeAddress(true) => "with the node's address".into(),
        Shared::NodeAddress(false) => "with a pod's own address".into(),
        Shared::Uplink(name) => {
            format!("that left by {}", name.as_deref().unwrap_or("one uplink"))
        }
        Shared::Qtype(qtype) => format!("of type {qtype}"),
        Shared::Edns(true) => "with EDNS".into(),
        Shared::Edns(false) => "without EDNS".into(),
        Shared::Paired(true) => "sent in pairs from one socket".into(),
        Shared::Paired(false) => "sent singly".into(),
        Shared::Outside(true) => "for outside names".into(),
        Shared::Outside(false) => "for names in the cluster".into(),
        Shared::Domain => "for one domain".into(),
        Shared::Workload(workload) => format!("from {workload}"),
        Shared::Node => "from the node itself".into(),
        Shared::Client(client) => format!("from {client}"),
        Shared::Socket(socket) => format!("from the socket {socket}"),
        Shared::StoredText { message } => message.clone(),
    }
}

pub fn split_in_words(split: &Split) -> Split<String> {
    let Split { with, without, is_estimate, has_changed, .. } = *split;
    Split {
        property: split.property.clone(),
        shared: shared_words(&split.shared),
        with,
        without,
        is_estimate,
        has_changed,
    }
}

pub fn split_sentence(split: &Split) -> String {
    let Split { shared, with, without, .. } = split;
    format!(
        "{} queries {} are affected ({}{} of {}, against {} of {} others)",
        if without.failed == 0 { "Only" } else { "Mostly" },
        shared_words(shared),
        if split.is_estimate { "about " } else { "" },
        with.failed,
        with.queries,
        without.failed,
        without.queries
    )
}

pub fn detour_sentence(detour: &Detour, node: &str) -> String {
    let took = |route: &str, rule: &Option<String>| match rule {
        Some(rule) => format!("The rule `{rule}` on {node} gave them the route `{route}`"),
        None => format!("They took the route `{route}` on {node}"),
    };
    match detour {
        Detour::Translated { from, to } => {
            format!("NAT on {node} changed {from} to {to}, which is no endpoint of the DNS Service")
        }
        Detour::OldUpstream { ip, nodes } => format!(
            "That resolver has {ip} from its resolv.conf, but {node} itself uses {}",
            listed(nodes)
        ),
        Detour::OwnAddress { ip, device } => {
            format!("{ip} is an address of {node} itself, on {device}, so they never left it")
        }
        Detour::DeadEnd { route, rule } => {
            format!("{}, which leads to no uplink", took(route, rule))
        }
        Detour::SideRoute { route, rule } => took(route, rule),
        Detour::SideInterface { device } => format!(
            "The pod sends them out of its second interface {device}, past the node that would translate them"
        ),
    }
}
