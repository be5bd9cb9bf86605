//! The server that cluster DNS forwards to fails. Further trials tell how: each changes one thing of the query.

use crate::{
    diagnose::{
        case::{Case, Outcome, Query, Site, Trouble},
        cluster_dns,
        weight::Weight,
    },
    model::{Manner, Place, Stage},
    wire::dns::Qtype,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Upstream { asker, server, route, outcome } = &trouble.site else { return None };
    let (server, query, ip, trials) = (*server, &trouble.query, server.ip, case.trials);
    let handler = route.and_then(|route| route.handler.as_ref());
    let node = Place::node(&asker.node);
    let from_the_node = trials.ask("from the node", &node, server, query);
    let other_type = Query {
        qtype: if query.qtype == Qtype::A { Qtype::AAAA } else { Qtype::A },
        ..query.clone()
    };
    let of_other_type = trials.ask("another type", asker, server, &other_type);
    let root = trials.ask("another name", asker, server, &Query::root());
    let unchecked = (outcome.rcode() == Some("SERVFAIL"))
        .then(|| trials.ask_in(Manner::Unchecked, "DNSSEC checking off", asker, server, query))
        .flatten();
    let others = handler
        .iter()
        .flat_map(|it| &it.upstreams)
        .filter(|it| **it != server)
        .map(|&other| (other, trials.ask("the upstream directly", asker, other, query)));
    let better = others
        .collect::<Vec<_>>()
        .into_iter()
        .find(|(_, it)| it.is_some_and(Outcome::has_data))
        .map(|(other, _)| other.ip);
    let better = better.or_else(|| case.resolver_that_has(&node, query, ip));

    let named_in = match handler {
        Some(handler) if handler.uses_resolv_conf => format!("resolv.conf on {}", asker.node),
        Some(handler) => handler.position.to_string(),
        None => "the pod's resolv.conf".into(),
    };
    let it = format!("{ip}, the upstream in {named_in},");
    let switch = better.map(|other| {
        format!(
            "Use {other} in its place, which answered for this name just now: change {named_in}"
        )
    });
    let (message, next_step) = if outcome.has_a_reply() && outcome.loses() {
        let load = cluster_dns::heaviest_client(case.reader)
            .map(|it| format!(". {it}"))
            .unwrap_or_default();
        return Some(Weight::Possible(format!(
            "A limit on the rate at {ip}, or loss on the way there{load}"
        )));
    } else if from_the_node?.is_an_answer() && !from_the_node?.loses() && !outcome.is_an_answer() {
        let source = outcome
            .0
            .source
            .map(|source| format!(", whose queries leave the node as {source}"))
            .unwrap_or_default();
        (
            format!("{it} answers {} but not {asker}{source}", asker.node),
            format!(
                "Restore the masquerade rule for pods on {}, or allow the pods' range at {ip} and in any policy on the way",
                asker.node
            ),
        )
    } else if unchecked.is_some_and(Outcome::has_data) {
        (format!("{it} rejects {query} because its DNSSEC validation fails. With checking off it answers"), "Have the zone's owner mend its signatures, or set a negative trust anchor for it at the upstream".into())
    } else if !outcome.is_an_answer() && of_other_type?.is_an_answer() {
        let qtype = query.qtype.mnemonic();
        (
            format!(
                "{it} gives {outcome} for queries of type {qtype}, and answers another type for the same name"
            ),
            format!(
                "Have {ip} answer {qtype} queries, or answer them in the Corefile with a `template`"
            ),
        )
    } else if !outcome.has_a_reply() && !root?.has_a_reply() {
        (format!("{it} answers neither {asker} nor its node"), switch.unwrap_or_else(|| format!("Check that address. If it is right, the server is down or a firewall keeps {} from its port {}", asker.node, server.port)))
    } else {
        (format!("{it} gives {outcome} for {query}, which {} has", better?), switch?)
    };
    Some(Weight::confirmed(Stage::Upstream, ip.to_string(), message, next_step))
}
