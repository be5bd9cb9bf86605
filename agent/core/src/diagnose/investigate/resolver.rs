//! Follows a query that has reached a DNS pod: through its Corefile, and on to its upstreams.

use crate::{
    diagnose::{
        case::{Case, Harm, Outcome, Query, Site, Trouble},
        causes::service_record,
    },
    facts::BackendRef,
    model::{Ending, Manner, Place, corefile::CorefileRoute},
    wire::packet::Endpoint,
};

/// The most upstreams of one `forward` that are asked.
const MAX_UPSTREAMS: usize = 4;

/// Where `outcome`, which `backend` gave for `query`, comes from.
pub fn locate<'a>(
    case: &Case<'a>,
    backend: &'a BackendRef,
    query: &Query,
    outcome: Outcome<'a>,
    facts: &mut Vec<String>,
) -> Option<Site<'a>> {
    let route = case.route(backend, query);
    // A sidecar's proxy may have answered in the DNS pod's place.
    let at_the_resolver = |is_certain| {
        Some(Site::Resolver {
            backend,
            route,
            outcome,
            is_certain: is_certain && !case.settings.has_dns_proxy,
        })
    };
    let has_a_record =
        case.service().and_then(|service| service_record::has_a_record(service, case.reader));
    let Some(route) = route else {
        return if case.is_in_cluster(query) && has_a_record == Some(false) && outcome.is_denial() {
            Some(Site::Record { route })
        } else {
            at_the_resolver(false)
        };
    };
    facts.extend(in_words(route, query));
    let Some(handler) = route.handler.as_ref().filter(|_| route.doubt.is_none()) else {
        return at_the_resolver(route.doubt.is_none() || route.misspelt.is_some());
    };
    if handler.keyword == "kubernetes" && outcome.is_denial() && route.rewrite.is_none() {
        let should_exist = *query == case.control()
            || (*outcome.ending() == Ending::NoName && has_a_record == Some(true));
        // A denial of the one name that every cluster has is never the record's fault.
        let control =
            case.ask("a name that needs no upstream", backend.endpoint(), &case.control())?;
        return if should_exist || *control.ending() == Ending::NoName {
            at_the_resolver(true)
        } else {
            Some(Site::Record { route: Some(route) })
        };
    }
    if handler.keyword != "forward"
        || route.rewrite.is_some()
        || (query.name.contains(".svc.") && case.is_in_cluster(query))
    {
        return at_the_resolver(true);
    }

    let asker = case.place_of(backend)?;
    let theirs = ask_upstreams(case, &asker, route, query, Manner::Usual);
    if theirs.is_empty() {
        return at_the_resolver(false);
    }
    facts.extend(
        theirs
            .iter()
            .map(|(server, outcome)| format!("From {asker}, {} gives {outcome}", server.ip)),
    );
    let upstream = |&(server, outcome): &(Endpoint, Outcome<'a>)| Site::Upstream {
        asker: asker.clone(),
        server,
        route: Some(route),
        outcome,
    };
    let has_data = theirs.iter().any(|(_, it)| it.has_data());
    let failing = theirs.iter().find(|(_, it)| !it.is_an_answer() || it.loses());
    match theirs.iter().find(|(_, it)| it.is_denial()) {
        Some(denial) if outcome.is_denial() && has_data => return Some(upstream(denial)),
        Some(_) if outcome.is_denial() => return Some(Site::Record { route: Some(route) }),
        _ if outcome.is_denial() => {}
        _ if failing.is_some() => return failing.map(upstream),
        _ => {
            // An upstream that loses some queries can pass one trial.
            let bursts = ask_upstreams(case, &asker, route, query, Manner::Burst);
            if let Some(lossy) = bursts.iter().find(|(_, it)| it.loses()) {
                facts.push(format!("In a burst, {} gives {}", lossy.0.ip, lossy.1));
                return Some(upstream(lossy));
            }
        }
    }
    at_the_resolver(has_data || failing.is_none())
}

fn ask_upstreams<'a>(
    case: &Case<'a>,
    asker: &Place,
    route: &CorefileRoute,
    query: &Query,
    manner: Manner,
) -> Vec<(Endpoint, Outcome<'a>)> {
    let upstreams = route.handler.iter().flat_map(|it| &it.upstreams).take(MAX_UPSTREAMS);
    upstreams
        .filter_map(|&server| {
            Some((
                server,
                case.trials.ask_in(manner, "the upstream directly", asker, server, query)?,
            ))
        })
        .collect()
}

fn in_words(route: &CorefileRoute, query: &Query) -> Option<String> {
    let handler = route.handler.as_ref().filter(|_| route.doubt.is_none())?;
    let renamed = route
        .rewrite
        .as_ref()
        .map(|(position, name)| format!(", once {position} has rewritten it to {name}"))
        .unwrap_or_default();
    Some(format!("`{}` on {} takes {query}{renamed}", handler.keyword, handler.position))
}

/// Looks at the upstreams although the pod got an answer, which may have come from a cache. A lookup in
/// the cluster needs none, and has them tested only if no name was asked about.
pub fn behind_an_answer<'a>(
    case: &Case<'a>,
    answered: &Query,
    facts: &mut Vec<String>,
) -> Option<Trouble<'a>> {
    let query = if *answered == case.control() && case.is_nameless {
        Query::root()
    } else {
        answered.clone()
    };
    if case.is_in_cluster(&query) {
        return None;
    }
    let manner = if case.has_failed_before { Manner::Burst } else { Manner::Usual };
    let mut results = Vec::new();
    for backend in case.backends().iter().take(2) {
        let Some((route, asker)) = case.route(backend, &query).zip(case.place_of(backend)) else {
            continue;
        };
        if results.is_empty() && query == *answered {
            facts.extend(in_words(route, &query));
        }
        results.push((ask_upstreams(case, &asker, route, &query, manner), route, asker));
    }
    // CoreDNS avoids an upstream that is down, so one of several does no harm.
    let (theirs, route, asker) = results
        .iter()
        .find(|(theirs, ..)| !theirs.is_empty() && theirs.iter().all(|(_, it)| it.loses()))?;
    let (server, outcome) = theirs[0];
    facts.push(format!("From {asker}, {} gives {outcome} for {query}", server.ip));
    let harm = if outcome.has_a_reply() { Harm::Stalls } else { Harm::Fails };
    Some(Trouble {
        harm,
        query,
        site: Site::Upstream { asker: asker.clone(), server, route: Some(route), outcome },
        facts: facts.clone(),
    })
}
