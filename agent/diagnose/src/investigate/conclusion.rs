//! Turns a located trouble into a finding, with its cause if something confirms one.

use whydns_core::{
    facts::{BackendRef, ClientRef},
    observe::rules::Kind,
    phrases::{count, listed, quoted},
};

use super::{
    client::{self, Located},
    handover,
};
use crate::{
    case::{Case, Harm, Site, Trouble},
    causes, cluster_dns, findings,
    model::{Finding, LossCause, Stage, UNKNOWN_CAUSE, WeighedCause},
    services,
    signals::last_resolved,
    weight::{Confirmation, Weighing},
};

pub enum Conclusion {
    /// The lookup works. The first text is a sentence that says so, and the others are the evidence.
    Works(String, Vec<String>),
    Broken(Box<Finding>),
}

/// `watched` gives what capture has found on the pod's way to cluster DNS. It is called only if the
/// trouble lies there, and is told whether a lookup should be captured for it.
pub fn conclude(
    case: &Case<'_>,
    watched: impl FnOnce(bool) -> Option<Finding>,
) -> Option<Conclusion> {
    let trouble = match client::locate(case)? {
        Located::Works { answer, facts, remarks } => {
            let mut sentences = vec![if case.is_nameless {
                format!("DNS works for {}", case.place)
            } else {
                format!("{} resolves for {}, to {answer}", case.name, case.place)
            }];
            let service = case.service().filter(|_| !case.is_nameless);
            if let Some(why) = service.and_then(|it| services::lack_of_endpoints(it, case.reader)) {
                sentences[0].insert_str(0, "It is not DNS: ");
                sentences.push(why);
            }
            sentences.extend(remarks);
            return Some(Conclusion::Works(sentences.join(". "), facts));
        }
        Located::Broken(trouble) => trouble,
    };
    Some(Conclusion::Broken(Box::new(explain(case, trouble, watched))))
}

/// The finding about the DNS pods' upstreams, if none of them answers.
pub fn upstreams_alone(case: &Case<'_>) -> Option<Finding> {
    super::resolver::behind_an_answer(case, &case.control(), &mut Vec::new(), &mut Vec::new())
        .map(|trouble| explain(case, trouble, |_| None))
}

fn explain(
    case: &Case<'_>,
    mut trouble: Trouble<'_>,
    watched: impl FnOnce(bool) -> Option<Finding>,
) -> Finding {
    if trouble.site.is_on_the_way() {
        trouble.captured = watched(trouble.site.is_worth_capturing()).map(Box::new);
    }
    let (mut headline, next_step) = site_in_words(case, &trouble);
    let mut finding =
        Finding { stage: trouble.site.stage().map(Into::into), next_step, ..blank(case, &trouble) };
    if let Some(seen) = trouble.captured.as_deref().cloned() {
        let is_exact = seen.root_cause.is_some() || seen.kind == Kind::DroppedOnNode;
        let stage = if is_exact {
            seen.stage.clone().or(finding.stage)
        } else {
            finding.stage.or(seen.stage.clone())
        };
        if is_exact {
            headline = seen.evidence.join(". ");
        }
        finding.evidence.extend(seen.evidence.iter().cloned());
        finding = Finding { evidence: finding.evidence, stage, ..seen };
    }
    finding.evidence.extend(resolvers_counters(case, &trouble.site));

    let Weighing { confirmed, likely, possible, ruled_out } = causes::examine_all(case, &trouble);
    // What the experiments say of a cause replaces what watching said of it.
    let examined = likely.iter().map(|(it, _)| it).chain(&possible).chain(&ruled_out);
    finding.candidates.retain(|it| {
        it.cause != UNKNOWN_CAUSE && examined.clone().all(|other| other.cause != it.cause)
    });
    finding.ruled_out.extend(ruled_out.into_iter().chain(cleared(case, &trouble.site)));
    let mut confirmed = confirmed.into_iter().peekable();
    let rank = |code: &str| causes::CODES.iter().position(|it| *it == code).unwrap_or(usize::MAX);
    let leading = confirmed.next_if(|(code, _)| {
        finding.root_cause.as_deref().is_none_or(|seen| rank(code) <= rank(seen))
    });
    if let Some((code, Confirmation { stage, message, next_step, .. })) = leading {
        headline = message;
        finding.stage = stage.map(Into::into).or(finding.stage);
        finding.root_cause = Some(code.into());
        finding.next_step = next_step;
    } else {
        finding.evidence.extend(confirmed.map(|(_, it)| it.message));
    }

    if finding.root_cause.is_some() {
        finding.candidates.clear();
    } else {
        if let Some((_, next_step)) = likely.first() {
            finding.next_step.clone_from(next_step);
            finding.candidates.retain(|it| !it.is_likeliest);
        }
        finding.candidates.iter_mut().for_each(|it| it.is_likeliest = false);
        finding.candidates.splice(..0, likely.into_iter().map(|(it, _)| it));
        finding.candidates.extend(possible);
        if finding.candidates.is_empty() {
            finding
                .candidates
                .push(WeighedCause::new(UNKNOWN_CAUSE, "A cause that whydns does not know"));
        }
    }
    finding.message = format!("{headline}. {}", harm_in_words(case, &trouble));
    finding
}

/// What a failing DNS pod says of itself, where that is more than routine.
fn resolvers_counters(case: &Case<'_>, site: &Site<'_>) -> Option<String> {
    let (Site::DnsPod(backend) | Site::Resolver { backend, .. }) = site else { return None };
    let metrics = case.metrics_of(backend)?;
    let mut counts = vec![format!("{} a second", count(metrics.queries_a_second, "query"))];
    let troubles = [(metrics.failed_reloads, "failed reload"), (metrics.panics, "panic")];
    counts.extend(
        troubles
            .into_iter()
            .filter(|(times, _)| *times > 0)
            .map(|(times, what)| count(times, what)),
    );
    (counts.len() > 1 || matches!(site, Site::DnsPod(_)))
        .then(|| format!("The metrics of {backend} show {}", listed(counts)))
}

fn blank(case: &Case<'_>, trouble: &Trouble<'_>) -> Finding {
    let kind = match trouble.harm {
        Harm::Fails | Harm::SometimesFails => Kind::LookupFailed,
        Harm::Stalls => Kind::SlowResolver,
        Harm::WrongAddress => Kind::WrongAnswer,
    };
    let client = case.pod.as_ref().and_then(|pod| {
        Some(ClientRef {
            ip: *pod.addresses().first()?,
            interface: None,
            namespace: Some(pod.metadata.namespace.as_str().into()),
            pod: Some(pod.metadata.name.as_str().into()),
            workload: None,
        })
    });
    let last_answer = case
        .last_answer
        .clone()
        .filter(|_| trouble.harm == Harm::Fails && !trouble.site.is_on_the_way());
    Finding {
        nameserver: match trouble.site {
            Site::Upstream { server, .. } => Some(server.ip),
            _ => case.settings.nameservers.first().copied(),
        },
        names: Vec::from_iter((!case.is_nameless).then(|| case.name.to_string())),
        evidence: trouble
            .facts
            .iter()
            .cloned()
            .chain(last_answer.as_ref().map(last_resolved))
            .collect(),
        last_answer,
        ..findings::of_experiment(kind, &case.place.node, client, case.reader)
    }
}

fn harm_in_words(case: &Case<'_>, trouble: &Trouble<'_>) -> String {
    let lookups = match (&trouble.site, case.is_nameless) {
        (site, false) if site.is_on_the_way() && trouble.query.transport != case.transport => {
            format!("Lookups with large answers, such as that of {},", case.name)
        }
        (site, _) if site.is_on_the_way() => "Lookups".into(),
        (Site::Upstream { .. }, true) => "Lookups of names outside the cluster".into(),
        (_, true) => "Lookups of Services".into(),
        (_, false) => format!("Lookups of {}", case.name),
    };
    let harm = match trouble.harm {
        Harm::Fails => "fail",
        Harm::SometimesFails => "sometimes fail",
        Harm::Stalls => "stall",
        Harm::WrongAddress => "get the wrong address",
    };
    let whose =
        if case.place.pod.is_some() { format!(" for {}", case.place) } else { String::new() };
    format!("{lookups} {harm}{whose}")
}

/// What is known when no cause is, and what would decide.
fn site_in_words(case: &Case<'_>, trouble: &Trouble<'_>) -> (String, String) {
    let query = &trouble.query;
    let in_the_pod = |file| match &case.place.pod {
        Some(pod) => format!(
            "`kubectl -n {} exec {} -- cat {file}`",
            quoted(&pod.namespace),
            quoted(&pod.name)
        ),
        None => format!("{file} on {}", case.place.node),
    };
    let log_of = |pod: Option<&str>| {
        format!(
            "`kubectl -n {} logs {}`",
            quoted(&case.settings.dns_namespace),
            pod.map_or("-l k8s-app=kube-dns".into(), quoted)
        )
    };
    if case.reader.question.is_unprivileged
        && let Some(seen) = handover::fault_of_the_cluster(trouble)
    {
        return (seen, handover::STEP.into());
    }
    let node = quoted(&case.place.node);
    let pods_here = format!("`kubectl get pods -A --field-selector spec.nodeName={node}`");
    match &trouble.site {
        Site::HostsFile => ("The pod's hosts file hides the Service's address".into(), format!("Take the name out of its `hostAliases`, or find what else writes that file: {}", in_the_pod("/etc/hosts"))),
        Site::NameSwitch => ("The pod's nsswitch.conf keeps its C library from asking DNS".into(), format!("Make that line `hosts: files dns` in the image: {}", in_the_pod("/etc/nsswitch.conf"))),
        Site::NoSearch => (format!("The pod's client does not search its way to {query}"), format!("Ask for `{}`", query.name)),
        Site::Nameserver(ip) => (format!("The pod asks {ip}, which is not cluster DNS and fails where cluster DNS works"), format!("Find what put it into resolv.conf: {}", in_the_pod("/etc/resolv.conf"))),
        Site::SearchList { last, .. } => (format!("The pod's search list leads to {last} and not to {query}"), format!("Ask for `{}`, with its final dot. That worked just now", query.name)),
        Site::Cache(ip) => (format!("The node's DNS cache at {ip} fails, and the DNS pods behind it work"), format!("Read the log of the cache's pod, which {pods_here} lists")),
        Site::Proxy(outcome) => (format!("A DNS proxy in or beside the pod gives {outcome} for {query}, and the DNS pods do not"), format!("Read the log of the pod's sidecar or of the CNI's agent, which {pods_here} lists")),
        Site::ServiceAddress(ip) => (format!("On {node} the DNS Service's address {ip} fails, and each of its pods works"), format!("Read the log of kube-proxy or of the CNI's agent, which {pods_here} lists")),
        Site::NoBackend => ("The DNS Service has no pod that serves".into(), format!("See why with `kubectl -n {} get pods,endpointslices`", quoted(&case.settings.dns_namespace))),
        Site::Path { backends, is_sporadic: true, .. } => (format!("The way from {} to {} loses or delays packets", case.place, listed(backends)), String::from("`whydns paths` shows which other nodes suffer. Then look for errors and full queues in `ip -s link` and `tc -s qdisc`, on both nodes and between them")),
        Site::LargeReply { backend, size } => (format!("The way from {backend} loses a reply of {size} bytes and passes small ones, as it does if an MTU on it is too small or set too high"), format!("Compare the MTU of the pods' interfaces with what the network between {} and {node} carries, less any tunnel's header", backend.host())),
        Site::Path { backends, .. } => (broken_way(case, trouble, backends), format!("`whydns trace --node {node} --failures` shows where each query ends")),
        Site::DnsPod(backend) => (format!("The DNS pod {backend} is itself failing"), format!("Read {}", log_of(backend.pod.as_deref()))),
        Site::Resolver { backend, outcome, is_certain: true, .. } => (format!("The DNS pod {backend} itself gives {outcome} for {query}"), format!("Read {}, and its configuration: {}", log_of(backend.pod.as_deref()), cluster_dns::edit_command(case.reader))),
        Site::Resolver { backend, outcome, .. } => (format!("The DNS pod {backend} or a server behind it gives {outcome} for {query}"), format!("Read {}", log_of(backend.pod.as_deref()))),
        Site::Upstream { server, outcome, .. } => (format!("The upstream {} gives {outcome} for {query}", server.ip), format!("The cluster's own DNS works. Give {}'s owner the evidence above", server.ip)),
        Site::Record { .. } if case.last_answer.is_some() => (format!("{query} used to resolve, and no longer has a record where the pod's DNS looks for it"), "Find out who removed its record, or the `forward` to the server that has its zone".into()),
        Site::Record { .. } => (format!("There is no record for {query} where the pod's DNS looks for it"), "If the name is right, it needs a record, or a `forward` to the server that has its zone".into()),
    }
}

fn broken_way(case: &Case<'_>, trouble: &Trouble<'_>, backends: &[&BackendRef]) -> String {
    let (near, far) = (&case.place.node, backends.first().map(|it| it.host()).unwrap_or_default());
    match trouble.loss() {
        Some(LossCause::PathBlocked) => format!(
            "The network between the nodes drops the queries: they leave {near} for {}, and never reach {far}",
            listed(backends)
        ),
        Some(LossCause::ReturnPathBlocked) => format!(
            "The network between the nodes drops the replies of {}: they leave {far}, and never reach {near}",
            listed(backends)
        ),
        _ => format!("The way from {} to {} is broken", case.place, listed(backends)),
    }
}

/// The stages that the experiments have shown to work.
fn cleared(case: &Case<'_>, site: &Site<'_>) -> Vec<WeighedCause> {
    const SEARCH: (Stage, &str) = (Stage::SearchList, "The pod's search list");
    const PATH: (Stage, &str) = (Stage::Network, "The way to cluster DNS");
    const PODS: (Stage, &str) = (Stage::Resolver, "The DNS pods");
    let asks_cluster_dns =
        case.settings.nameservers.first().is_some_and(|&ip| case.is_cluster_dns(ip));
    let stages: &[_] = match site {
        Site::Cache(_) | Site::Proxy(_) | Site::ServiceAddress(_) => &[SEARCH, PODS],
        Site::SearchList { .. } if asks_cluster_dns => &[PATH],
        Site::Resolver { .. } => &[SEARCH, PATH],
        Site::Upstream { route: Some(_), .. } | Site::Record { route: Some(_) } => {
            &[SEARCH, PATH, PODS]
        }
        _ => &[],
    };
    stages.iter().map(|(stage, message)| WeighedCause::new(&stage.to_string(), *message)).collect()
}
