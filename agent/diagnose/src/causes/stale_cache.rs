//! CoreDNS's cache still has an answer that is no longer true.
//!
//! A query that gets past the cache confirms it: one of a type that nobody has asked for, or one to the upstream.

use std::net::IpAddr;

use whydns_core::wire::{dns::Qtype, packet::Endpoint};

use crate::{
    case::{Case, Harm, Query, Site, Trouble},
    cluster_dns,
    model::{Ending, Manner, Stage},
    services,
    weight::Weight,
};

const ENDS_BY_ITSELF: &str =
    "It ends by itself when that entry expires. To shorten such waits, lower the cache's time";

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    if let Site::Cache(ip) = trouble.site {
        return of_the_node(case, trouble, ip);
    }
    let Site::Resolver { backend, route: Some(route), outcome, .. } = trouble.site else {
        return None;
    };
    let (cache, handler, query) = (route.cache.as_ref()?, route.handler.as_ref()?, &trouble.query);
    if route.doubt.is_some() || route.rewrite.is_some() {
        return None;
    }
    let sign = match (&*handler.keyword, handler.upstreams.first()) {
        ("kubernetes", _) if trouble.harm == Harm::WrongAddress => {
            // Since version 1.11.2, CoreDNS caches a query that turns validation off apart from the others.
            let fresh = case.trials.ask_in(
                Manner::Unchecked,
                "a flag that is not cached",
                &case.place,
                backend.endpoint(),
                query,
            )?;
            if !fresh.is_an_answer() || fresh.addresses() == outcome.addresses() {
                return Some(Weight::Possible(format!("An old answer in the `cache` on {cache}")));
            }
            let message = format!(
                "The `cache` on {cache} still has an old answer for {query}: past it, the same pod gives {fresh}"
            );
            return Some(Weight::confirmed(Stage::Resolver, "cache", message, ENDS_BY_ITSELF));
        }
        ("kubernetes", _) if *outcome.ending() == Ending::NoName => {
            let other = Query {
                qtype: if query.qtype == Qtype::SRV { Qtype::A } else { Qtype::SRV },
                ..query.clone()
            };
            let fresh = case.ask("a type that is not cached", backend.endpoint(), &other)?;
            fresh.has_data().then_some("for another type the same pod finds it".to_owned())?
        }
        ("forward", Some(&server)) if outcome.is_denial() => {
            let fresh = case.trials.ask_in(
                Manner::Few,
                "the upstream directly",
                &case.place_of(backend)?,
                server,
                &query.as_forwarded(Some(route)),
            )?;
            fresh.has_data().then(|| format!("the upstream {} now gives {fresh}", server.ip))?
        }
        _ => return None,
    };
    Some(Weight::confirmed(
        Stage::Resolver,
        "cache",
        format!(
            "The `cache` on {cache} still has the negative answer from before {query} existed: {sign}"
        ),
        format!(
            "It ends by itself when that entry expires. To shorten such waits, lower the cache's `denial` time: {}",
            cluster_dns::edit_command_for(case.reader, cache)
        ),
    ))
}

/// The node's cache answers otherwise than every DNS pod behind it.
fn of_the_node(case: &Case<'_>, trouble: &Trouble<'_>, ip: IpAddr) -> Option<Weight> {
    let query = &trouble.query;
    let cached =
        case.ask("nothing", Endpoint { ip, port: 53 }, query).filter(|it| it.is_an_answer())?;
    let control = case.ask("nothing", Endpoint { ip, port: 53 }, &case.control())?;
    let recorded = services::addresses(case.service()?, case.reader);
    // A cache that asks the wrong server has no name of the cluster at all.
    (recorded.is_some() && control.has_data() && cached.0.ttl.is_some()).then(|| {
        let message = format!("The node's DNS cache at {ip} still gives {cached} for {query}, and the DNS pods no longer do");
        Weight::confirmed(Stage::Proxy, "cache", message, ENDS_BY_ITSELF)
    })
}
