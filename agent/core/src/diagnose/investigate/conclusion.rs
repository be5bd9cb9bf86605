//! Turns a located trouble into a finding, with its cause if something confirms one.

use super::client::{self, Located};
use crate::{
    diagnose::{
        case::{Case, Harm, Site, Trouble},
        causes, cluster_dns, findings,
        weight::{Confirmation, Weight},
    },
    facts::ClientRef,
    model::{Finding, Stage, UNKNOWN_CAUSE, WeighedCause},
    observe::rules::Kind,
    phrases::{listed, quoted},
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
        Located::Works { facts, .. } if case.is_nameless => {
            return Some(Conclusion::Works(format!("DNS works for {}", case.place), facts));
        }
        Located::Works { answer, facts } => {
            let works = format!("{} resolves for {}, to {answer}", case.name, case.place);
            let instead = case.service().and_then(|service| {
                causes::service_record::lack_of_endpoints(service, case.reader)
            });
            return Some(Conclusion::Works(
                instead.map_or(works.clone(), |why| format!("It is not DNS: {works}. {why}")),
                facts,
            ));
        }
        Located::Broken(trouble) => trouble,
    };
    Some(Conclusion::Broken(Box::new(explain(case, trouble, watched))))
}

/// The finding about the DNS pods' upstreams, if none of them answers.
pub fn upstreams_alone(case: &Case<'_>) -> Option<Finding> {
    super::resolver::behind_an_answer(case, &case.control(), &mut Vec::new())
        .map(|trouble| explain(case, trouble, |_| None))
}

fn explain(
    case: &Case<'_>,
    trouble: Trouble<'_>,
    watched: impl FnOnce(bool) -> Option<Finding>,
) -> Finding {
    let (where_it_lies, next_step) = site_in_words(case, &trouble);
    let mut finding =
        Finding { stage: trouble.site.stage().map(Into::into), next_step, ..blank(case, &trouble) };
    let mut headline = where_it_lies;
    if trouble.site.is_on_the_way()
        && let Some(seen) = watched(trouble.site.is_worth_capturing())
    {
        finding = Finding {
            evidence: finding.evidence,
            stage: finding.stage.or(seen.stage.clone()),
            message: String::new(),
            ..seen.clone()
        };
        if seen.root_cause.is_some() {
            headline = seen.evidence.join(". ");
            finding.stage = seen.stage.or(finding.stage);
        } else {
            if seen.kind == Kind::DroppedOnNode {
                headline = seen.evidence.join(". ");
            }
            finding.evidence.extend(seen.evidence);
        }
    }

    let mut is_confirmed = false;
    for (code, weight) in causes::examine_all(case, &trouble) {
        let weighed = |message| WeighedCause { cause: code.into(), message, is_likeliest: false };
        match weight {
            Weight::Confirmed(Confirmation { stage, message, next_step, .. }) if !is_confirmed => {
                is_confirmed = true;
                headline = message;
                finding.stage = stage.map(Into::into).or(finding.stage);
                finding.root_cause = Some(code.into());
                finding.next_step = next_step;
            }
            Weight::Confirmed(_) => {}
            Weight::Likely { message, .. } | Weight::Possible(message) => {
                finding.candidates.push(weighed(message))
            }
            Weight::RuledOut(message) => finding.ruled_out.push(weighed(message)),
        }
    }
    finding.candidates.iter_mut().for_each(|it| it.is_likeliest = false);
    if finding.root_cause.is_some() {
        finding.candidates.clear();
    } else if finding.candidates.is_empty() {
        finding.candidates.push(WeighedCause {
            cause: UNKNOWN_CAUSE.into(),
            message: "A cause that whydns does not know".into(),
            is_likeliest: false,
        });
    }
    finding.ruled_out.extend(cleared(case, &trouble.site));
    finding.message = format!("{headline}. {}", harm_in_words(case, &trouble));
    finding
}

fn blank(case: &Case<'_>, trouble: &Trouble<'_>) -> Finding {
    let kind = match trouble.harm {
        Harm::Fails => Kind::LookupFailed,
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
    Finding {
        nameserver: case.settings.nameservers.first().copied(),
        names: Vec::from_iter((!case.is_nameless).then(|| case.name.to_string())),
        evidence: trouble.facts.clone(),
        ..findings::of_experiment(kind, &case.place.node, client, case.reader)
    }
}

fn harm_in_words(case: &Case<'_>, trouble: &Trouble<'_>) -> String {
    let lookups = match (&trouble.site, case.is_nameless) {
        (site, _) if site.is_on_the_way() => "Lookups".into(),
        (Site::Upstream { .. }, true) => "Lookups of names outside the cluster".into(),
        (_, true) => "Lookups of Services".into(),
        (_, false) => format!("Lookups of {}", case.name),
    };
    let harm = match trouble.harm {
        Harm::Fails => "fail",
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
    let node = quoted(&case.place.node);
    let pods_here = format!("`kubectl get pods -A --field-selector spec.nodeName={node}`");
    match &trouble.site {
        Site::HostsFile => ("The pod's hosts file hides the Service's address".into(), format!("Take the name out of its `hostAliases`, or find what else writes that file: {}", in_the_pod("/etc/hosts"))),
        Site::Nameserver(ip) => (format!("The pod asks {ip}, which is not cluster DNS and fails where cluster DNS works"), format!("Find what put it into resolv.conf: {}", in_the_pod("/etc/resolv.conf"))),
        Site::SearchList { last, .. } => (format!("The pod's search list leads to {last} and not to {query}"), format!("Ask for `{}`, with its final dot. That worked just now", query.name)),
        Site::Cache(ip) => (format!("The node's DNS cache at {ip} fails, and the DNS pods behind it work"), format!("Read the log of the cache's pod, which {pods_here} lists")),
        Site::ServiceAddress(ip) => (format!("On {node} the DNS Service's address {ip} fails, and each of its pods works"), format!("Read the log of kube-proxy or of the CNI's agent, which {pods_here} lists")),
        Site::NoBackend => ("The DNS Service has no pod that serves".into(), format!("See why with `kubectl -n {} get pods,endpointslices`", quoted(&case.settings.dns_namespace))),
        Site::Path { backends, .. } => (format!("The way from {} to {} is broken", case.place, listed(backends)), format!("`whydns trace --node {node} --failures` shows where each query ends")),
        Site::DnsPod(backend) => (format!("The DNS pod {backend} is itself failing"), format!("Read {}", log_of(backend.pod.as_deref()))),
        Site::Resolver { backend, outcome, is_certain: true, .. } => (format!("The DNS pod {backend} itself gives {outcome} for {query}"), format!("Read {}, and its configuration: {}", log_of(backend.pod.as_deref()), cluster_dns::edit_command(case.reader))),
        Site::Resolver { backend, outcome, .. } => (format!("The DNS pod {backend} or a server behind it gives {outcome} for {query}"), format!("Read {}", log_of(backend.pod.as_deref()))),
        Site::Upstream { server, outcome, .. } => (format!("The upstream {} gives {outcome} for {query}", server.ip), format!("The cluster's own DNS works. Give {}'s owner the evidence above", server.ip)),
        Site::Record { .. } => (format!("There is no record for {query} where the pod's DNS looks for it"), "If the name is right, it needs a record, or a `forward` to the server that has its zone".into()),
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
        Site::Cache(_) | Site::ServiceAddress(_) => &[SEARCH, PODS],
        Site::SearchList { .. } if asks_cluster_dns => &[PATH],
        Site::Resolver { .. } => &[SEARCH, PATH],
        Site::Upstream { route: Some(_), .. } | Site::Record { route: Some(_) } => {
            &[SEARCH, PATH, PODS]
        }
        _ => &[],
    };
    stages
        .iter()
        .map(|(stage, message)| WeighedCause {
            cause: stage.to_string(),
            message: (*message).into(),
            is_likeliest: false,
        })
        .collect()
}
