//! The start of every investigation: what the application gets, and the stages before cluster DNS.

use std::time::Duration;

use whydns_core::{
    phrases::{count, latency, listed},
    probe::Libc,
    wire::packet::{Endpoint, Transport},
};

use super::{
    lookup::{self, Replay, Step},
    path, resolver,
};
use crate::{
    case::{Case, Harm, Outcome, Query, Site, Trouble},
    model::{Ending, Manner},
    services,
};

/// A search whose needless tries take this long is a stall.
const LONG_DETOUR: Duration = Duration::from_millis(150);

/// No link is too narrow for a reply of this many bytes.
const SMALL_REPLY: usize = 512;

pub enum Located<'a> {
    /// The lookup works, with this answer in words.
    Works {
        answer: String,
        facts: Vec<String>,
        /// What is amiss although it works, in sentences.
        remarks: Vec<String>,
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
    let real = case.service().and_then(|service| services::cluster_ips(service, case.reader));
    let recorded = case
        .service()
        .filter(|_| !case.is_nameless)
        .and_then(|service| services::addresses(service, case.reader));
    let follow_against_the_api = |harm, step: Step<'a>| {
        let is_contradicted = |(all, _): &&(Vec<_>, _)| {
            harm == Harm::WrongAddress
                || (step.outcome.is_denial() && case.qtype.is_none() && !all.is_empty())
        };
        let fact = recorded
            .as_ref()
            .filter(is_contradicted)
            .map(|(all, since)| against_the_api(all, *since, step.outcome));
        let mut trouble = follow(case, harm, step)?;
        trouble.facts.extend(fact);
        Some(Located::Broken(trouble))
    };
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
            Located::Broken(Trouble::new(Harm::WrongAddress, meant, Site::HostsFile, facts))
        } else {
            let mut remarks = facts;
            if let Some(dns) = by_itself
                .filter(|it| it.has_data() && !hosts.iter().any(|ip| it.addresses().contains(ip)))
            {
                remarks.push(format!("That hides the address in DNS, which is {dns}"));
            }
            if case.pod.as_ref().is_some_and(|pod| pod.spec.host_network) {
                remarks.push("With hostNetwork, that file is a copy of the node's".into());
            }
            Located::Works { answer: listed(hosts), remarks, facts: Vec::new() }
        });
    }

    if case.settings.skips_dns && case.qtype.is_none() && !case.settings.libc.is_musl() {
        let facts = vec!["The `hosts:` line of its /etc/nsswitch.conf lacks `dns`".into()];
        return Some(Located::Broken(Trouble::new(Harm::Fails, meant, Site::NameSwitch, facts)));
    }

    let (Replay { last, stall, first_failure, spoiler, detours, detour_time }, by_itself) =
        (replay?, by_itself?);
    let harm = if last.outcome.has_data() { Harm::Stalls } else { Harm::Fails };
    // glibc asks for the bare name after a suffix has ended its search, but it is that suffix that matters.
    let is_a_last_try = harm == Harm::Fails
        && last.query.name != meant.name
        && case.suffix_of(&last.query).is_none();
    let last = first_failure.clone().filter(|_| is_a_last_try).unwrap_or(last);

    if let Some(way) = way
        && let path::Way::Broken(site, facts) = way?
    {
        return Some(Located::Broken(Trouble::new(harm, case.control(), site, facts)));
    }
    let in_search_list = |harm, facts| {
        let site = Site::SearchList { last: last.query.clone(), outcome: last.outcome };
        Located::Broken(Trouble::new(harm, meant.clone(), site, facts))
    };
    let both = vec![
        format!("The search ends at {}, which gets {}", last.query, last.outcome),
        format!("With a final dot, {meant} gets {by_itself}"),
    ];
    let is_elsewhere = last.query.name != meant.name;
    let as_typed = case.query(&case.name.to_string(), case.main_type());
    if harm == Harm::Fails {
        if let Some(spoiler) = spoiler {
            let mut trouble = follow(case, harm, spoiler)?;
            trouble.facts.insert(
                1,
                "The other type of address resolves, but the pod's library discards that after such a reply"
                    .into(),
            );
            return Some(Located::Broken(trouble));
        }
        if is_elsewhere && by_itself.has_data() {
            // Cluster DNS owes an answer under its own suffixes. The name itself may only have come from a cache.
            if let Some(failure) = first_failure.filter(|it| case.is_in_cluster(&it.query)) {
                return follow(case, harm, failure).map(Located::Broken);
            }
            if last.outcome.has_a_reply() || is_silent_alone(case, &last, &meant)? {
                return Some(in_search_list(harm, both));
            }
            return follow(case, Harm::SometimesFails, last).map(Located::Broken);
        }
        return follow_against_the_api(
            harm,
            Step { query: meant, server: first, outcome: by_itself },
        );
    }
    if is_elsewhere
        && last.outcome.addresses() != by_itself.addresses()
        && is_captured(case, &last, &meant, by_itself.has_data())?
    {
        return Some(in_search_list(Harm::WrongAddress, both));
    }
    let has_one_too_many = recorded
        .as_ref()
        .is_some_and(|(all, _)| last.outcome.addresses().iter().any(|ip| !all.contains(ip)));
    let contradicts_the_api = (has_one_too_many && case.is_in_cluster(&last.query))
        || is_wrong(&Vec::from_iter(last.outcome.addresses()));
    if contradicts_the_api && !is_elsewhere {
        return follow_against_the_api(Harm::WrongAddress, last);
    }
    if case.skips_search
        && last.query.name != as_typed.name
        && !case.ask("no search list", first, &as_typed)?.has_data()
    {
        let facts = vec![
            format!("The pod has asked for {as_typed} only as it was typed, which does not exist"),
            format!("By the search list it is {}, which gets {}", last.query, last.outcome),
        ];
        return Some(Located::Broken(Trouble::new(Harm::Fails, last.query, Site::NoSearch, facts)));
    }
    if let Some(stall) = stall {
        let suffix = case.suffix_of(&stall.query).filter(|_| stall.query.name != last.query.name);
        if suffix.is_some()
            && !case.is_in_cluster(&stall.query)
            && is_silent_alone(case, &stall, &last.query)?
        {
            let facts = vec![
                format!("{} gives {} for {}", stall.server.ip, stall.outcome, stall.query),
                format!("With a final dot, {} gets {}", last.query, last.outcome),
            ];
            let site = Site::SearchList { last: stall.query, outcome: stall.outcome };
            return Some(Located::Broken(Trouble::new(Harm::Stalls, last.query, site, facts)));
        }
        let detour = suffix.map(|suffix| format!("That query is only a try under the search suffix {suffix}, which `{}` with its final dot would skip", last.query.name));
        let mut trouble = follow(case, Harm::Stalls, stall)?;
        trouble.facts.splice(1..1, detour);
        return Some(Located::Broken(trouble));
    }
    if detour_time >= LONG_DETOUR && !is_elsewhere {
        let fact = format!(
            "With ndots:{}, {} fail before the name itself is tried. They took {}",
            case.settings.ndots,
            count(detours, "try"),
            latency(detour_time)
        );
        return Some(in_search_list(Harm::Stalls, vec![fact]));
    }
    if let Some(trouble) = disagreeing_nameserver(case, &last) {
        return Some(Located::Broken(trouble));
    }
    if *last.outcome.ending() == Ending::Truncated && case.transport == Transport::Udp {
        return over_tcp(case, &last);
    }
    let mut facts = vec![format!("{} gives {} for {}", last.server.ip, last.outcome, last.query)];
    let mut remarks = Vec::from_iter(local_answer(case, &last.query));
    if detours > 0 && !is_elsewhere && case.name.itself().dots() >= 2 {
        remarks.push(format!("With ndots:{} it is first tried under {} in vain, which a final dot or a lower `ndots` would spare", case.settings.ndots, count(detours, "search suffix")));
    }
    if case.is_cluster_dns(last.server.ip)
        && let Some(trouble) =
            resolver::behind_an_answer(case, &last.query, &mut facts, &mut remarks)
    {
        return Some(Located::Broken(trouble));
    }
    Some(Located::Works { answer: last.outcome.to_string(), facts, remarks })
}

/// Says what the API server has for a name in place of `outcome`, and how long that may still be cached.
fn against_the_api(
    addresses: &[std::net::IpAddr],
    since: Option<jiff::Timestamp>,
    outcome: Outcome<'_>,
) -> String {
    let addresses =
        if addresses.is_empty() { "no ready address".into() } else { listed(addresses) };
    let since =
        since.map(|time| format!(" since {} UTC", time.strftime("%F %T"))).unwrap_or_default();
    let kept = outcome
        .0
        .ttl
        .map(|ttl| format!(". By its TTL, the answer that differs may be kept for {ttl} s more"))
        .unwrap_or_default();
    format!("The API server has had {addresses} for that name{since}{kept}")
}

/// The remark that the Corefile answers for an outside name by itself, so that no change to its record shows.
fn local_answer(case: &Case<'_>, query: &Query) -> Option<String> {
    let route =
        case.route(case.backends().first().filter(|_| !case.is_in_cluster(query))?, query)?;
    let handler = route.handler.as_ref().filter(|it| {
        route.doubt.is_none() && ["hosts", "template", "file"].contains(&&*it.keyword)
    })?;
    Some(format!(
        "That answer is fixed by `{}` on {}, and does not come from the name's own servers",
        handler.keyword, handler.position
    ))
}

/// Whether the query under a search suffix is never answered while the name itself always is. Otherwise that
/// silence was chance, and the loss lies further on.
fn is_silent_alone(case: &Case<'_>, last: &Step<'_>, meant: &Query) -> Option<bool> {
    let [suffixed, plain] = [&last.query, meant].map(|query| {
        case.trials.ask_in(Manner::Few, "a second try", &case.place, last.server, query)
    });
    Some(!suffixed?.has_a_reply() && plain?.lost() == 0)
}

/// musl takes whichever nameserver replies first, and `rotate` has glibc take them in turn. So one that
/// denies the name makes some lookups fail, wherever it stands in the list.
fn disagreeing_nameserver<'a>(case: &Case<'a>, last: &Step<'a>) -> Option<Trouble<'a>> {
    if !case.settings.libc.is_musl() && !case.settings.rotates {
        return None;
    }
    let mut others = case
        .nameservers()
        .filter_map(|server| Some((server, case.ask("nothing", server, &last.query)?)));
    let (server, denial) = others.find(|(_, outcome)| outcome.is_denial())?;
    let habit = if case.settings.libc.is_musl() {
        "musl asks them all at once and takes the first reply"
    } else {
        "`options rotate` has it ask them in turn"
    };
    let facts = vec![
        format!(
            "{} gives {} for {}, and {} gives {denial}",
            last.server.ip, last.outcome, last.query, server.ip
        ),
        format!("Both are the pod's nameservers, and {habit}"),
    ];
    Some(Trouble::new(Harm::SometimesFails, last.query.clone(), Site::Nameserver(server.ip), facts))
}

/// Goes through the whole lookup again over TCP, as a client must whose answer does not fit a datagram.
fn over_tcp<'a>(case: &Case<'a>, last: &Step<'a>) -> Option<Located<'a>> {
    let mut located = locate(&Case { transport: Transport::Tcp, ..case.clone() })?;
    let (Located::Works { facts, .. } | Located::Broken(Trouble { facts, .. })) = &mut located;
    facts.insert(
        0,
        format!(
            "The answer for {} is too large for UDP, so the client has to ask again over TCP",
            last.query
        ),
    );
    if let Located::Works { remarks, .. } = &mut located {
        let old_musl = if case.settings.libc == Libc::OldMusl {
            ". This pod's musl is older than 1.2.4 (Alpine 3.18), so it does not, and gets only what fits"
        } else {
            ""
        };
        remarks.insert(0, format!("The answer is too large for UDP, so it works only for clients that retry over TCP{old_musl}"));
    }
    Some(located)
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
    Some(Located::Works { answer: outcome.to_string(), facts: vec![fact], remarks: Vec::new() })
}

/// Whether a search suffix has answered for a name that was not meant to be under it. A short name that
/// is found under a suffix is what a search list is for, unless the suffix answers for any name, or the name is
/// another Service's.
fn is_captured(
    case: &Case<'_>,
    last: &Step<'_>,
    meant: &Query,
    meant_exists: bool,
) -> Option<bool> {
    if case.is_in_cluster(&last.query) {
        return Some(meant_exists && case.is_in_cluster(meant));
    }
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
    // A lookup can stall on a query that is rightly denied, such as AAAA for a name that has only A.
    let lacks_an_answer = harm == Harm::Stalls || !outcome.is_an_answer();
    let is_denied = outcome.is_denial() && !lacks_an_answer;
    let is_better = |other: Outcome<'_>| match harm {
        Harm::WrongAddress => other.has_data() && other.addresses() != outcome.addresses(),
        _ if is_denied => other.has_data(),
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
        } else if is_denied {
            Site::Record { route: None }
        } else {
            Site::Upstream { asker: case.place.clone(), server, route: None, outcome }
        }
    } else if let Some(&(backend, outcome)) = as_bad.first() {
        if backend.ip != server.ip {
            facts.push(format!(
                "Directly from {} the pod gets {outcome}",
                listed(as_bad.iter().map(|(backend, _)| backend))
            ));
        }
        let site = resolver::locate(case, backend, &query, outcome, lacks_an_answer, &mut facts);
        // The way has passed small replies. If only this one is lost there, the DNS pod is not at fault.
        let at_home = case
            .place_of(backend)
            .filter(|_| !outcome.has_a_reply() && query.transport == Transport::Tcp);
        match at_home.map(|place| {
            case.trials.ask("from the DNS pod itself", &place, backend.endpoint(), &query)
        }) {
            Some(Some(own))
                if own.is_an_answer() && own.0.size > SMALL_REPLY && own.tardiness().is_none() =>
            {
                facts.push(format!(
                    "From its own network, {backend} answers at once with {} bytes",
                    own.0.size
                ));
                Site::LargeReply { backend, size: own.0.size }
            }
            Some(None) => return None,
            _ => site?,
        }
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
            _ => resolver::locate(case, backend, &query, outcome, lacks_an_answer, &mut facts)?,
        }
    };
    Some(Trouble::new(harm, query, site, facts))
}
