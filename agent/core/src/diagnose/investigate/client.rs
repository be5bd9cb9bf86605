//! The start of every investigation: what the application gets, and the stages before cluster DNS.

use super::{
    lookup::{self, Replay, Step},
    path, resolver,
};
use crate::{
    diagnose::{
        case::{Case, Harm, Outcome, Query, Site, Trouble},
        causes::service_record,
    },
    model::Manner,
    phrases::listed,
    wire::packet::Endpoint,
};

pub enum Located<'a> {
    /// The lookup works, with this answer in words.
    Works {
        answer: String,
        facts: Vec<String>,
    },
    Broken(Trouble<'a>),
}

/// It returns `None` while a trial that it depends on has no result.
pub fn locate<'a>(case: &Case<'a>) -> Option<Located<'a>> {
    let first = case.nameservers().next()?;
    let has_opted_out = case
        .pod
        .as_ref()
        .is_some_and(|pod| pod.why_not_cluster_dns().is_some() || pod.dns_policy() == "None");
    if case.is_nameless && has_opted_out && !case.is_cluster_dns(first.ip) {
        return test_own_nameserver(case, first);
    }
    let meant = case.meant();
    let by_itself = case.ask("the full name, with a final dot", first, &meant);
    let replay = lookup::replay(case);
    let way = case.is_cluster_dns(first.ip).then(|| path::test(case, first));
    // These are needed only if something fails, but asking now saves a round.
    case.ask_backends(&meant);
    case.backends().first().map(|backend| case.route(backend, &meant));
    let real = case.service().and_then(|service| service_record::cluster_ips(service, case.reader));
    let is_wrong = |given: &[std::net::IpAddr]| {
        real.as_ref()
            .is_some_and(|real| !given.is_empty() && !given.iter().any(|ip| real.contains(ip)))
    };

    let hosts = &case.settings.hosts;
    if !hosts.is_empty() && case.qtype.is_none() {
        let facts = vec![format!(
            "The pod's /etc/hosts has {} for {}, so it does not ask DNS",
            listed(hosts),
            case.name
        )];
        return Some(if is_wrong(hosts) {
            Located::Broken(Trouble {
                harm: Harm::WrongAddress,
                query: meant,
                site: Site::HostsFile,
                facts,
            })
        } else {
            Located::Works { answer: listed(hosts), facts }
        });
    }

    let (Replay { last, stall }, by_itself) = (replay?, by_itself?);
    let harm = if last.outcome.has_data() { Harm::Stalls } else { Harm::Fails };
    if let Some(way) = way
        && let path::Way::Broken(site, facts) = way?
    {
        return Some(Located::Broken(Trouble { harm, query: case.control(), site, facts }));
    }
    let in_search_list = |harm, facts| {
        let site = Site::SearchList { last: last.query.clone(), outcome: last.outcome };
        Located::Broken(Trouble { harm, query: meant.clone(), site, facts })
    };
    let both = vec![
        format!("The search ends at {}, which gets {}", last.query, last.outcome),
        format!("With a final dot, {meant} gets {by_itself}"),
    ];
    let is_elsewhere = last.query.name != meant.name;
    if harm == Harm::Fails {
        if is_elsewhere && by_itself.has_data() {
            return Some(in_search_list(harm, both));
        }
        return follow(case, harm, Step { query: meant, server: first, outcome: by_itself })
            .map(Located::Broken);
    }
    if is_elsewhere
        && !case.is_in_cluster(&last.query)
        && is_captured(case, &last, &meant, by_itself.has_data())?
        && last.outcome.addresses() != by_itself.addresses()
    {
        return Some(in_search_list(Harm::WrongAddress, both));
    }
    if is_wrong(&Vec::from_iter(last.outcome.addresses())) && !is_elsewhere {
        return follow(case, Harm::WrongAddress, last).map(Located::Broken);
    }
    if let Some(stall) = stall {
        return follow(case, Harm::Stalls, stall).map(Located::Broken);
    }
    let mut facts = vec![format!("{} gives {} for {}", last.server.ip, last.outcome, last.query)];
    if case.is_cluster_dns(last.server.ip)
        && let Some(trouble) = resolver::behind_an_answer(case, &last.query, &mut facts)
    {
        return Some(Located::Broken(trouble));
    }
    Some(Located::Works { answer: last.outcome.to_string(), facts })
}

/// A pod that does without cluster DNS on purpose needs no Service's name, and only a server that replies.
fn test_own_nameserver<'a>(case: &Case<'a>, server: Endpoint) -> Option<Located<'a>> {
    let query = Query::root();
    let outcome = case.ask("a name that every server has", server, &query)?;
    if !outcome.has_a_reply() {
        return follow(case, Harm::Fails, Step { query, server, outcome }).map(Located::Broken);
    }
    let fact = format!(
        "Its nameserver {} replies. That is not cluster DNS, so it has no Service's name",
        server.ip
    );
    Some(Located::Works { answer: outcome.to_string(), facts: vec![fact] })
}

/// Whether a search suffix has answered for a name that was not meant to be under it. A short name that
/// is found under a suffix is what a search list is for, unless the suffix answers for any name.
fn is_captured(
    case: &Case<'_>,
    last: &Step<'_>,
    meant: &Query,
    meant_exists: bool,
) -> Option<bool> {
    let is_meant_elsewhere = meant_exists
        || case.settings.is_public_name
        || (case.is_in_cluster(meant)
            && case.service().is_some_and(|it| !it.namespaces.is_empty()));
    Some(is_meant_elsewhere && case.wildcard_under(&last.query)?.has_data())
}

/// Follows one query that went wrong past the pod's nameserver.
fn follow<'a>(case: &Case<'a>, harm: Harm, step: Step<'a>) -> Option<Trouble<'a>> {
    let Step { query, server, outcome } = step;
    let direct = case.ask_backends(&query);
    if direct.len() < case.backends().len() {
        return None;
    }
    let mut facts = vec![format!("{} gives {outcome} for {query}", server.ip)];
    let is_better = |other: Outcome<'_>| match harm {
        Harm::WrongAddress => other.has_data() && other.addresses() != outcome.addresses(),
        _ if outcome.is_denial() => other.has_data(),
        _ => other.is_an_answer() && !other.loses(),
    };
    let (better, as_bad): (Vec<_>, Vec<_>) =
        direct.iter().copied().partition(|(_, other)| is_better(*other));
    if let Some((_, other)) = better.first() {
        facts.push(format!(
            "Directly from {} the pod gets {other}",
            listed(better.iter().map(|(backend, _)| backend))
        ));
    }

    let site = if !case.is_cluster_dns(server.ip) {
        if !better.is_empty()
            && (better.iter().any(|(_, other)| other.has_data()) || !outcome.has_a_reply())
            && !case.is_the_nodes_resolver(server.ip, &query)
        {
            Site::Nameserver(server.ip)
        } else if outcome.is_denial() {
            Site::Record { route: None }
        } else {
            Site::Upstream { asker: case.place.clone(), server, route: None, outcome }
        }
    } else if let Some(&(backend, outcome)) = as_bad.first() {
        facts.push(format!(
            "Directly from {} the pod gets {outcome}",
            listed(as_bad.iter().map(|(backend, _)| backend))
        ));
        resolver::locate(case, backend, &query, outcome, &mut facts)?
    } else {
        // Every DNS pod does better. Either what is in front of them is at fault, or the failure comes and goes.
        let again =
            case.trials.ask_in(Manner::Again, "a second try", &case.place, server, &query)?;
        let backend = direct.first()?.0;
        facts.push(format!("On a second try {} gives {again}", server.ip));
        match (is_better(again), case.settings.local_nameservers.contains(&server.ip)) {
            (false, true) => Site::Cache(server.ip),
            (false, false) if case.backends().len() == case.settings.backends.len() => {
                Site::ServiceAddress(server.ip)
            }
            _ => resolver::locate(case, backend, &query, outcome, &mut facts)?,
        }
    };
    Some(Trouble { harm, query, site, facts })
}
