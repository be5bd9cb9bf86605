//! Follows a query that has reached a DNS pod: through its Corefile, and on to its upstreams.

use whydns_core::{facts::BackendRef, wire::packet::Endpoint};

use crate::{
    case::{Case, Harm, Outcome, Query, Site, Trouble},
    causes::{forwarding_loop, network_policy},
    model::{Ending, Manner, Place, corefile::CorefileRoute},
    services,
};

/// The most upstreams of one `forward` that are asked.
const MAX_UPSTREAMS: usize = 4;
/// An upstream is suspect if it has left a query unanswered in this many of the last seconds.
const RECENT_SECONDS: usize = 10;

/// Where `outcome`, which `backend` gave for `query`, comes from. If the pod `lacks_an_answer`, a denial among
/// the replies is not the trouble.
pub fn locate<'a>(
    case: &Case<'a>,
    backend: &'a BackendRef,
    query: &Query,
    outcome: Outcome<'a>,
    lacks_an_answer: bool,
    facts: &mut Vec<String>,
) -> Option<Site<'a>> {
    let is_denied = outcome.is_denial() && !lacks_an_answer;
    let route = case.route(backend, query);
    let mut may_be_the_proxy =
        case.settings.has_dns_proxy || network_policy::proxy_policy(case).is_some();
    // A Corefile can tell one client from another, which would look the same.
    if may_be_the_proxy
        && route.is_some_and(|it| it.doubt.is_none() && it.rcode.as_deref() != outcome.rcode())
        && let Some(place) = case.place_of(backend)
        && let Some(own) = case.trials.ask("past the proxy", &place, backend.endpoint(), query)
    {
        if own.is_an_answer() && own.ending() != outcome.ending() {
            facts.push(format!("From its own network, past any proxy, {backend} gives {own}"));
            return Some(Site::Proxy(outcome));
        }
        may_be_the_proxy = own.ending() != outcome.ending();
    }
    let at_the_resolver = |is_certain| {
        Some(Site::Resolver {
            backend,
            route,
            outcome,
            is_certain: is_certain && !may_be_the_proxy,
        })
    };
    let has_a_record =
        case.service().and_then(|service| services::has_a_record(service, case.reader));
    let Some(route) = route else {
        // Without privileges no Corefile is ever read, so a denial is taken at its word unless the API refutes it.
        let is_believed = case.reader.question.is_unprivileged
            && has_a_record != Some(true)
            && case
                .ask("a name that needs no upstream", backend.endpoint(), &case.control())?
                .has_data();
        let is_missing = case.is_in_cluster(query) && has_a_record == Some(false);
        return if (is_missing || is_believed) && is_denied {
            Some(Site::Record { route })
        } else {
            at_the_resolver(false)
        };
    };
    facts.extend(in_words(route, query));
    let Some(handler) = route.handler.as_ref().filter(|_| route.doubt.is_none()) else {
        return at_the_resolver(route.doubt.is_none() || route.misspelt.is_some());
    };
    if handler.keyword == "kubernetes"
        && is_denied
        && route.rewrite.is_none()
        && !handler.hides_pods
    {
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
        || forwarding_loop::own_upstream(case, backend, route).is_some()
        || (query.name.contains(".svc.") && case.is_in_cluster(query))
    {
        return at_the_resolver(true);
    }

    let asker = case.place_of(backend)?;
    let theirs = test_upstreams(case, &asker, route, query, false);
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
    if is_denied {
        if let Some(denial) = theirs.iter().find(|(_, it)| it.is_denial()) {
            // A name that has a record of one type exists, so NXDOMAIN for another type is wrong.
            let denies_the_name =
                *denial.1.ending() == Ending::NoName && query.qtype != case.main_type();
            return Some(if has_data || denies_the_name {
                upstream(denial)
            } else {
                Site::Record { route: Some(route) }
            });
        }
    } else if failing.is_some() {
        return failing.map(upstream);
    } else {
        // An upstream that loses some queries can pass one trial.
        let bursts = ask_upstreams(case, &asker, route, query, Manner::Burst);
        if let Some(lossy) = bursts.iter().find(|(_, it)| it.loses()) {
            facts.push(format!("In a burst, {} gives {}", lossy.0.ip, lossy.1));
            return Some(upstream(lossy));
        }
    }
    at_the_resolver(has_data || failing.is_none())
}

fn upstreams(route: &CorefileRoute) -> impl Iterator<Item = Endpoint> {
    route.handler.iter().flat_map(|it| &it.upstreams).copied().take(MAX_UPSTREAMS)
}

/// Asks each upstream a few times. A burst could itself run into a limit on the rate, so it follows only if
/// one of those queries is lost, or if the upstreams are suspect already.
fn test_upstreams<'a>(
    case: &Case<'a>,
    asker: &Place,
    route: &CorefileRoute,
    query: &Query,
    are_suspect: bool,
) -> Vec<(Endpoint, Outcome<'a>)> {
    let few = ask_upstreams(case, asker, route, query, Manner::Few);
    if !are_suspect && few.iter().all(|(_, it)| it.lost() == 0) {
        return few;
    }
    let bursts = ask_upstreams(case, asker, route, query, Manner::Burst);
    if bursts.len() < few.len() { few } else { bursts }
}

fn ask_upstreams<'a>(
    case: &Case<'a>,
    asker: &Place,
    route: &CorefileRoute,
    query: &Query,
    manner: Manner,
) -> Vec<(Endpoint, Outcome<'a>)> {
    upstreams(route)
        .filter_map(|server| {
            Some((
                server,
                case.trials.ask_in(
                    manner,
                    "the upstream directly",
                    asker,
                    server,
                    &query.as_forwarded(Some(route)),
                )?,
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
    remarks: &mut Vec<String>,
) -> Option<Trouble<'a>> {
    let query = if *answered == case.control() && case.is_nameless {
        Query::root()
    } else {
        answered.clone()
    };
    if case.is_in_cluster(&query) {
        return None;
    }
    let mut results = Vec::new();
    for backend in case.backends().iter().take(2) {
        let Some((route, asker)) = case.route(backend, &query).zip(case.place_of(backend)) else {
            continue;
        };
        // Queries that are sent into a loop multiply, so none is added.
        if forwarding_loop::own_upstream(case, backend, route).is_some() {
            continue;
        }
        if results.is_empty() && query == *answered {
            facts.extend(in_words(route, &query));
        }

        let loads: Vec<_> =
            upstreams(route).map(|server| case.trials.load(&asker.node, server)).collect();
        let has_lost_some = loads
            .into_iter()
            .flatten()
            .any(|seconds| seconds.iter().take(RECENT_SECONDS).any(|it| it.silent > 0));
        results.push((
            test_upstreams(case, &asker, route, &query, case.has_suffered || has_lost_some),
            route,
            asker,
        ));
    }
    if let Some((theirs, ..)) = results.first() {
        let dead = theirs.iter().filter(|(_, it)| !it.has_a_reply());
        remarks.extend(dead.map(|(server, _)| format!("The upstream {} does not answer. CoreDNS uses the others, but a query that it tries there first takes 2 s longer", server.ip)));
    }
    results.iter().find_map(|(theirs, route, asker)| {
        let (harm, &(server, outcome)) = harm_by(theirs, route, case.has_suffered)?;
        facts.extend(theirs.iter().map(|(server, outcome)| {
            format!(
                "From {asker}, {} gives {outcome} for {}",
                server.ip,
                query.as_forwarded(Some(route))
            )
        }));
        let site = Site::Upstream { asker: asker.clone(), server, route: Some(route), outcome };
        Some(Trouble::new(harm, query.clone(), site, facts.clone()))
    })
}

type Replies<'a> = [(Endpoint, Outcome<'a>)];

/// The harm that one of the upstreams of a `forward` does, and that upstream.
fn harm_by<'r, 'a>(
    theirs: &'r Replies<'a>,
    route: &CorefileRoute,
    has_suffered: bool,
) -> Option<(Harm, &'r (Endpoint, Outcome<'a>))> {
    let first = theirs.first()?;

    if theirs.iter().all(|(_, it)| it.loses() || it.tardiness().is_some()) {
        return Some((if first.1.has_a_reply() { Harm::Stalls } else { Harm::Fails }, first));
    }
    // CoreDNS avoids an upstream that it knows to be down, so one of several need not do harm.
    if let Some(dead) = theirs.iter().find(|(_, it)| !it.has_a_reply()).filter(|_| has_suffered) {
        return Some((Harm::Stalls, dead));
    }
    // But it passes on any reply, from whichever it has picked.
    let is_shared =
        !route.handler.as_ref()?.is_sequential && theirs.iter().any(|(_, it)| it.has_data());
    let dissenter = theirs.iter().find(|(_, it)| it.has_a_reply() && !it.has_data())?;
    is_shared.then_some((Harm::SometimesFails, dissenter))
}
