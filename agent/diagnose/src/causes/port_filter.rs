//! A filter between two nodes blocks the DNS port.
//!
//! The agents at both ends confirm that the packets end in between. Another port of the same pod then shows
//! that it is not the address which is unreachable. whydns cannot tell which device the filter is.

use whydns_core::{
    facts::cloud::{Cloud, CloudFilters},
    wire::packet::{Endpoint, Transport},
};

use crate::{
    case::{Case, Hop, Outcome, Trouble},
    model::{Clients, LossCause, Manner, Place, Stage},
    weight::Weight,
};

/// What a handshake gets at one of the DNS pod's ports that are not DNS.
pub fn other_port<'a>(case: &Case<'a>, hop: &Hop<'_>) -> Option<(u16, Outcome<'a>)> {
    let port = case
        .pod_at(hop.to.as_ref()?)?
        .tcp_ports()
        .find(|port| Manner::OTHER_PORTS.contains(port))?;
    let server = Endpoint { port, ..hop.asked };
    let outcome = case.trials.ask_in(
        Manner::Connect,
        "another port of the DNS pod",
        &hop.from,
        server,
        &case.control().over(Transport::Tcp),
    )?;
    Some((port, outcome))
}

fn cloud(case: &Case<'_>) -> Option<Cloud> {
    case.reader
        .report(&case.place.node, Clients::All)
        .ok()?
        .report
        .environment
        .cloud
        .as_ref()?
        .parse()
        .ok()
}

/// What filters traffic between the nodes here, in the plural.
pub fn filters(case: &Case<'_>) -> &'static str {
    CloudFilters::of(cloud(case)).name
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let hop = &Hop::blocked_between_nodes(case, &trouble.site)?;
    let (near, far) = (&hop.from.node, &hop.remote_end()?.node);
    let other_transport = hop.transport.other();
    let twin = case.ask("the other transport", hop.asked, &case.control().over(other_transport));
    let elsewhere = other_port(case, hop);
    let from_the_node = case.trials.ask(
        "from the node",
        &Place::node(near),
        hop.asked,
        &case.control().over(hop.transport),
    );
    let route = case.trials.ip_route(&Place::node(near), hop.asked.ip)??;
    let filters = filters(case);
    let (from, to, address) = match trouble.loss()? {
        LossCause::PathBlocked => (near, far, hop.flow.server.ip),
        LossCause::ReturnPathBlocked => (far, near, hop.flow.source.ip),
        _ => return None,
    };
    let works = [(hop.asked.port, other_transport, twin)]
        .into_iter()
        .chain(elsewhere.map(|(port, outcome)| (port, Transport::Tcp, Some(outcome))));
    let works = works.into_iter().find(|(.., outcome)| outcome.is_some_and(Outcome::has_a_reply));

    let (transport, port) = (hop.transport.name(), hop.asked.port);
    Some(match (&route.tunnel, works) {
        (Some(_), _) => return None,
        (None, None) if from_the_node?.is_an_answer() => Weight::likely(
            format!(
                "{near} itself reaches the DNS pod, so the network passes nodes' addresses but does not route or admit that of the pod, {}",
                hop.flow.source.ip
            ),
            format!(
                "Route the pods' range to {near}, allow it in the {filters}, and turn off any check of source addresses. Or have the CNI use a tunnel"
            ),
        ),
        (None, None) => Weight::likely(
            format!(
                "A filter that admits nothing from {from} to the pods of {to}, or a missing route to them: no port of the DNS pod works"
            ),
            format!(
                "Check that the network routes {address} to {to}, and that the {filters} pass pods' addresses both ways"
            ),
        ),
        (None, Some((open_port, open_transport, _))) => {
            let both = if twin?.has_a_reply() { transport } else { "UDP and TCP" };
            let (what, side) =
                if from == near { ("queries to", "to") } else { ("replies from", "from") };
            let with_aws = if cloud(case) == Some(Cloud::Aws) && !case.reader.question.may_ask_aws {
                ". With `--aws`, whydns finds the rule"
            } else {
                ""
            };
            Weight::confirmed(
                Stage::Network,
                format!("{from} {to}"),
                format!(
                    "A filter between {from} and {to} drops {both} {what} port {port}. The same pod is reached on {} port {open_port}",
                    open_transport.name()
                ),
                format!(
                    "Allow UDP and TCP {side} port {port} in the {filters}, for packets from {from} and its pods to {to}{with_aws}"
                ),
            )
        }
    })
}
