//! The server that cluster DNS forwards to fails. Further trials tell how: each changes one thing of the query.

use whydns_core::wire::{dns::Qtype, packet::Transport};

use crate::{
    case::{Case, Outcome, Query, Site, Trouble},
    cluster_dns,
    model::{Ending, Manner, Place, Stage},
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Upstream { asker, server, route, outcome } = &trouble.site else { return None };
    let (server, query, ip, trials) =
        (*server, &trouble.query.as_forwarded(*route), server.ip, case.trials);
    let handler = route.and_then(|route| route.handler.as_ref());
    let node = Place::node(&asker.node);
    let from_the_node = trials.ask("from the node", &node, server, query);
    let other_type = Query {
        qtype: if query.qtype == Qtype::A { Qtype::AAAA } else { Qtype::A },
        ..query.clone()
    };
    let of_other_type = trials.ask("another type", asker, server, &other_type);
    let root = trials.ask("another name", asker, server, &Query::root().over(query.transport));
    let other_transport = query.transport.other();
    let twin = outcome
        .loses()
        .then(|| {
            trials.ask_in(
                Manner::Few,
                "the other transport",
                asker,
                server,
                &query.over(other_transport),
            )
        })
        .flatten();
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
    let better = better.or_else(|| case.resolver_that_has(&node, query, ip, false));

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
    if outcome.has_data() && !outcome.loses() {
        return Some(Weight::Possible(format!(
            "{ip} is slow itself, or waits for a server behind it"
        )));
    }
    // The other transport is trusted over partial loss only if that loss is heavy enough to have shown there too.
    let is_heavy = outcome.lost() * 3 >= outcome.0.attempts.len() * 2;
    let only_one_transport_fails =
        is_heavy && twin.is_some_and(|it| it.is_an_answer() && it.lost() == 0);
    let (message, next_step) = if only_one_transport_fails
        && (outcome.has_a_reply() || !root?.has_a_reply())
    {
        let (blocked, open) = (query.transport.name(), other_transport.name());
        let option = match (handler.and_then(|it| it.transport), query.transport) {
            (Some(Transport::Tcp), _) => ", or take `force_tcp` out of that `forward`",
            (_, Transport::Udp) if handler.is_some() => ", or add `force_tcp` to that `forward`",
            _ => "",
        };
        let forced = if handler.is_some_and(|it| it.transport == Some(Transport::Tcp)) {
            ", which `force_tcp` has CoreDNS use"
        } else {
            ""
        };
        (
            format!("{it} answers over {open}, but gives {outcome} over {blocked}{forced}"),
            format!("Let {blocked} port {} through to {ip}{option}", server.port),
        )
    } else if outcome.has_a_reply() && outcome.loses() {
        let load =
            cluster_dns::whose_load(case.reader, "the queries for outside names", |it| it.outside);
        return Some(Weight::Possible(format!(
            "A limit on the rate at {ip}, or loss on the way there{load}"
        )));
    } else if from_the_node?.is_an_answer() && !from_the_node?.loses() && !outcome.is_an_answer() {
        let flow = outcome.0.failure.as_ref();
        if let Some((reason, _)) = flow.and_then(|it| it.drop.as_ref()) {
            return Some(Weight::Possible(format!(
                "{} drops these packets of {asker} ({}), as it would for a policy",
                asker.node,
                <&str>::from(reason.known()?)
            )));
        }
        let source = flow
            .map(|flow| format!(", whose queries leave the node as {}", flow.source.ip))
            .unwrap_or_default();
        (
            format!("{it} answers {}, but gives {outcome} to {asker}{source}", asker.node),
            format!(
                "Have {ip} serve that pod's address, or have {} send its pods' queries from its own",
                asker.node
            ),
        )
    } else if unchecked.is_some_and(Outcome::has_data) {
        (format!("{it} rejects {query} because its DNSSEC validation fails. With checking off it answers"), "Have the zone's owner mend its signatures, or set a negative trust anchor for it at the upstream".into())
    } else if (!outcome.is_an_answer() && of_other_type?.is_an_answer())
        || (*outcome.ending() == Ending::NoName && of_other_type?.has_data())
    {
        let qtype = query.qtype.mnemonic();
        (
            format!(
                "{it} gives {outcome} for queries of type {qtype}, and answers another type for the same name"
            ),
            format!(
                "Have {ip} answer {qtype} queries as it should, or answer them in the Corefile with a `template`"
            ),
        )
    } else if !outcome.has_a_reply() && !root?.has_a_reply() {
        (format!("{it} answers neither {asker} nor its node"), switch.unwrap_or_else(|| format!("Check that address. If it is right, the server is down or a firewall keeps {} from its port {}", asker.node, server.port)))
    } else if let Some(handler) = handler
        .filter(|it| !it.is_sequential && it.upstreams.iter().any(|it| Some(it.ip) == better))
    {
        (
            format!(
                "The upstreams in {named_in} disagree: {} has {query}, and {ip} gives {outcome}. CoreDNS asks either at random",
                better?
            ),
            format!(
                "Take {ip} out of {named_in}, or give that zone a `forward` of its own to {}. The `forward` is on {}",
                better?, handler.position
            ),
        )
    } else {
        (format!("{it} gives {outcome} for {query}, which {} has", better?), switch?)
    };
    // A route, a rule or a ceiling looks the same from here, so those must have been looked for.
    if trials.has_gaps() {
        return Some(Weight::likely(message, next_step));
    }
    Some(Weight::confirmed(Stage::Upstream, ip.to_string(), message, next_step))
}
