//! What `explain` and `resolve` say about one pod: its failing names, its paths hop by hop, and its settings.

use std::cmp::Reverse;

use whydns_core::{
    counts::Row,
    facts::BackendRef,
    history::{Arrivals, LookupFailure, MissedName, NodeReport, ResolvConfReport},
    observe::{
        Verdict,
        lookups::{LookupEnd, LookupOutcome, Miss},
        rules::Kind,
    },
    phrases::listed,
    versions::Word,
};

use super::{
    cluster::{self, NodeRow},
    configuration, held,
};
use crate::{
    causes::{
        cloud_rule,
        network_policy::{self, Judgement, Nameserver},
        service_record::{DeniedName, ServiceVerdict},
    },
    loss,
    model::{
        Check, CloudVerdict, Diagnosis, FailedLookup, Finding, Grade, Percentiles, PodDiagnosis,
        PodRoute, PodTarget, PolicyDenial, PolicySide, Reading, RouteHops, WeighedCause, Witness,
        kubernetes::{Pod, Scope},
    },
    reader::Reader,
    signals::Words,
    signals::{last_resolved, miss_words_after},
    survey::{NodeView, Survey},
};

/// Adds the pod's part, if its node is known. It returns false if none of the pod's queries was seen to end.
pub fn add(
    diagnosis: &mut Diagnosis,
    target: &PodTarget,
    survey: &Survey<'_>,
    reader: &Reader<'_>,
) -> bool {
    let Some(node) = survey.pod_node else { return false };
    let view = survey.asked.first();
    let report = view.map(|view| view.report);
    let own_rows = report.map_or(&[][..], |report| &report.pod_paths);
    let rows: Vec<_> =
        own_rows.iter().map(|row| NodeRow { node, role: None, row: row.clone() }).collect();
    diagnosis.traffic =
        cluster::totals(&rows, survey.span().unwrap_or(reader.question.window.span()));

    let mut answer = PodDiagnosis {
        pod: target.label(),
        node: node.into(),
        paths: routes(survey, reader),
        samples: report.map(|report| report.samples.clone()).unwrap_or_default(),
        answers: report.map(|report| held::as_watched(target, report, reader)).unwrap_or_default(),
        ..PodDiagnosis::default()
    };
    // How a pod was set up can no longer be read once it has gone.
    let pod = target.node.as_ref().and_then(|_| {
        reader.get::<Pod>(Scope::Namespace(target.namespace.clone()), &target.pod).ok()?
    });
    let mut unread_services = None;
    answer.lookups = report.and_then(|report| report.lookups.as_ref()).map(|names| {
        let each = names.iter().map(|missed| {
            let mut lookup = failed_lookup(missed, &diagnosis.findings);
            if let Some(pod) = &pod {
                unread_services = compare_with_services(&mut lookup, missed, pod, reader)
                    .err()
                    .or(unread_services.take());
            }
            lookup
        });
        each.collect()
    });
    if let Some(pod) = &pod {
        let resolv_conf = resolv_conf(node, report, reader);
        diagnosis.checks = configuration::of_pod(pod, resolv_conf);
        diagnosis.checks.extend(unread_services.map(|why| Check::skipped("services", why)));
        let policies = judge_policies(pod, resolv_conf, report, &diagnosis.findings, reader);
        diagnosis.checks.extend(policies.check);
        answer.policies = policies.denials;
        diagnosis.checks.extend(configuration::of_cluster_dns(
            resolv_conf,
            &diagnosis.findings,
            reader,
        ));
    }
    if reader.question.may_ask_aws {
        answer.aws = Some(cloud_verdicts(&answer, &diagnosis.findings, reader));
    }
    diagnosis.pod = Some(answer);
    own_rows.is_empty() || own_rows.iter().any(|row| row.counts.asked > row.counts.unknown)
}

fn resolv_conf<'a>(
    node: &str,
    report: Option<&'a NodeReport>,
    reader: &Reader<'a>,
) -> Option<&'a ResolvConfReport> {
    if reader.question.sends_queries() {
        return reader.experiment(node).ok()?.report.walk.as_ref()?.resolv_conf.as_ref();
    }
    report?.resolv_conf.as_ref()
}

/// The pod's ways, and then those of its node's cache. Those that failed most come first.
fn routes(survey: &Survey<'_>, reader: &Reader<'_>) -> Vec<PodRoute> {
    let mut routes = Vec::new();
    for view in &survey.asked {
        routes.extend(view.report.pod_paths.iter().map(|row| route(row, view, reader)));
    }
    if let Some((cache, view)) = &survey.cache {
        // The node's other queries, as to its own resolver, have nothing to do with the pod.
        let to_dns_pods = view
            .report
            .pod_paths
            .iter()
            .filter(|row| row.backend.as_ref().is_some_and(|it| it.pod.is_some()));
        routes.extend(
            to_dns_pods.map(|row| PodRoute { via: Some(*cache), ..route(row, view, reader) }),
        );
    }
    routes.sort_by_key(|route| (route.via.is_some(), Reverse((route.failed, route.hops.asked))));
    routes
}

fn route(row: &Row, view: &NodeView<'_>, reader: &Reader<'_>) -> PodRoute {
    let witness = witness(row, view, reader);
    let Row { nameserver, backend, transport, source, counts, .. } = row.clone();
    let hops = RouteHops {
        asked: counts.asked,
        translated: counts.translated,
        left: counts.left,
        arrived: far_hop(row, witness.as_ref(), |seen| seen.arrived),
        answered: far_hop(row, witness.as_ref(), |seen| seen.answered),
        returned: counts.returned,
    };
    PodRoute {
        via: None,
        nameserver,
        backend,
        transport,
        source,
        hops,
        failed: counts.failed,
        percentiles: Percentiles::of(&row.latencies),
        witness,
    }
}

/// What the backend's agent saw of the queries that were lost on this path, if any were.
fn witness(row: &Row, view: &NodeView<'_>, reader: &Reader<'_>) -> Option<Witness> {
    let backend = row.backend.as_ref()?;
    let server = backend.node.as_deref()?;
    let claim = view
        .report
        .claims
        .iter()
        .find(|it| it.backend == backend.ip && Some(&it.transport) == row.transport.as_ref())?;
    let (seen, _) = loss::arrivals(claim, view, server, reader)?;
    Some(Witness { claim: claim.clone(), seen: seen.clone() })
}

/// How many of a path's queries passed a hop that their own node cannot see. `count` picks that hop from
/// what the backend's agent saw.
fn far_hop(row: &Row, witness: Option<&Witness>, count: fn(&Arrivals) -> u64) -> Option<u64> {
    let counts = row.counts;
    // A reply proves that its query arrived and was answered.
    if counts.came_back == counts.left {
        return Some(counts.came_back);
    }
    let Witness { claim, seen } = witness?;
    let stayed_on_the_node = row.source.is_none() && row.backend.is_some();
    if stayed_on_the_node || !seen.complete || !seen.exact {
        return None;
    }
    // The witness speaks only of the latest losses, so only "none" or "all" carries over to the rest.
    match count(seen).saturating_sub(claim.sent.saturating_sub(claim.lost)) {
        0 => Some(counts.came_back),
        of_the_lost if of_the_lost >= claim.lost => Some(counts.left),
        _ => None,
    }
}

/// Why a name did not resolve, as far as its own node and the findings know.
fn failed_lookup(missed: &MissedName, findings: &[Finding]) -> FailedLookup {
    let mut finding = None;
    let (outcome, cause, words) = match &missed.failure {
        LookupFailure::Missed(miss) => (
            LookupEnd::Missed(miss.clone()).outcome().into(),
            Some(<&str>::from(miss.reason()).into()),
            miss_words_after(miss, missed.last_answer.as_ref()),
        ),
        LookupFailure::Query { verdict, server, rcode } => {
            let mut words = failed_query(*verdict, server.as_ref(), rcode.as_deref());
            if let Some(cause) = finding_for(*verdict, server.as_ref(), findings) {
                words.next_step.clone_from(&cause.next_step);
                finding = Some(cause.id.clone());
            }
            (LookupOutcome::Failed.into(), Some(verdict.to_string()), words)
        }
        LookupFailure::StoredText { outcome, cause, message, next_step } => {
            (outcome.clone(), cause.clone(), Words::new(message, next_step))
        }
        LookupFailure::Unknown => (
            LookupOutcome::Failed.into(),
            None,
            Words::new("Only a newer whydns can say why", "Upgrade this command"),
        ),
    };
    FailedLookup {
        name: missed.name.clone(),
        qtype: missed.qtype.clone(),
        outcome,
        count: missed.count,
        cause,
        message: words.seen,
        next_step: words.next_step,
        last_seen: missed.last_seen,
        tried: missed.tried.clone(),
        was_denied_first: missed.was_denied_first,
        has_since_resolved: missed.has_since_resolved,
        last_answer: missed.last_answer.clone(),
        finding,
    }
}

/// What became of one query, and what to do if no finding is about it.
pub fn failed_query(verdict: Verdict, server: Option<&BackendRef>, rcode: Option<&str>) -> Words {
    let name = server.map_or("its nameserver".into(), ToString::to_string);
    let seen = match verdict {
        Verdict::ErrorAnswer => {
            format!("A query to {name} was answered with {}", rcode.unwrap_or("an error"))
        }
        Verdict::WrongNameserver => {
            format!("The pod asked {name}, which it should not have been given")
        }
        Verdict::ResolverUnavailable => format!("A query to {name} found no resolver that answers"),
        Verdict::StaleBackend => format!("A query went to {name}, which had left the DNS Service"),
        Verdict::DroppedOnNode => format!("The pod's node dropped a query to {name}, or its reply"),
        Verdict::BadReply => format!("The reply to a query to {name} was of no use to the client"),
        Verdict::ServiceNotProgrammed => format!("A query left the node still addressed to {name}"),
        Verdict::LostInNetwork => format!("A query to {name} left the node and got no reply"),
        Verdict::Ok | Verdict::Unanswered => format!("No reply was seen to a query to {name}"),
    };
    let next_step = match verdict {
        Verdict::ErrorAnswer => {
            "The path works, so read that resolver's log. If other names resolve, look at this name's own servers"
        }
        _ => "It did not happen often enough to be a finding. `whydns probe` tests every path",
    };
    Words::new(seen, next_step)
}

/// The finding that accounts for a query with this verdict, or that finding's cause.
fn finding_for<'a>(
    verdict: Verdict,
    server: Option<&BackendRef>,
    findings: &'a [Finding],
) -> Option<&'a Finding> {
    let is_of_that_kind = |finding: &&Finding| {
        let was_lost = finding.kind == Kind::PathBlocked
            || finding.kind == Kind::AllowanceExceeded
            || finding.spread.as_ref().is_some_and(|it| it.cause.is_some());
        finding.kind == Word::parse(verdict.into())
            || (verdict == Verdict::LostInNetwork && was_lost)
    };
    let has_that_server = |finding: &Finding| {
        finding.spread.iter().flat_map(|it| &it.backends).any(|it| Some(it) == server)
    };
    let finding = findings.iter().filter(is_of_that_kind).min_by_key(|it| !has_that_server(it))?;
    Some(findings.iter().find(|it| Some(&it.id) == finding.caused_by.as_ref()).unwrap_or(finding))
}

/// Gives a name that was meant for a Service the cause that only the API server knows.
fn compare_with_services(
    lookup: &mut FailedLookup,
    missed: &MissedName,
    pod: &Pod,
    reader: &Reader<'_>,
) -> Reading<()> {
    let exists = match missed.failure {
        _ if missed.qtype != "A" => return Ok(()),
        LookupFailure::Missed(Miss::NoSuchName) => false,
        LookupFailure::Missed(Miss::NoSuchRecord) => true,
        // A name of one label often fails outside the cluster, after the cluster has denied it under
        // every search domain.
        LookupFailure::Query { verdict: Verdict::ErrorAnswer, .. }
            if missed.was_denied_first && !missed.name.contains('.') =>
        {
            false
        }
        _ => return Ok(()),
    };
    let denied = DeniedName {
        name: &missed.name,
        namespace: &pod.metadata.namespace,
        exists,
        used_to_resolve: missed.last_answer.is_some(),
        missed: Some(missed),
    };
    if let Some(ServiceVerdict { cause, words }) = denied.judge(|| Some(pod.clone()), reader)? {
        lookup.cause = cause.map(Into::into).or(lookup.cause.take());
        lookup.message = words.seen;
        lookup
            .message
            .extend(missed.last_answer.as_ref().map(|last| format!(". {}", last_resolved(last))));
        lookup.next_step = words.next_step;
        lookup.finding = None;
    }
    Ok(())
}

#[derive(Default)]
struct PolicyVerdict {
    check: Option<Check>,
    denials: Vec<PolicyDenial>,
}

fn judge_policies(
    pod: &Pod,
    resolv_conf: Option<&ResolvConfReport>,
    report: Option<&NodeReport>,
    findings: &[Finding],
    reader: &Reader<'_>,
) -> PolicyVerdict {
    const NAME: &str = "network_policy";
    let only = |check| PolicyVerdict { check: Some(check), denials: Vec::new() };
    if pod.spec.host_network {
        return only(Check::skipped(
            NAME,
            "each CNI decides what a policy does to a pod with hostNetwork",
        ));
    }
    let first = resolv_conf.and_then(|file| file.nameservers.first().copied());
    let is_the_service =
        |ip| reader.dns_service().is_ok_and(|service| service.addresses.contains(&ip));
    let environment = report.map(|report| &report.environment);
    let nameserver = match first {
        Some(ip) if environment.is_some_and(|it| it.local_nameservers.contains(&ip)) => {
            Nameserver::OnTheNode(ip)
        }
        Some(ip)
            if pod.why_not_cluster_dns().is_some()
                || (pod.dns_policy() == "None" && !is_the_service(ip)) =>
        {
            Nameserver::Other(ip)
        }
        _ => Nameserver::ClusterDns(first),
    };
    let cni = environment.and_then(|it| it.policy_engine);
    let Judgement { mut denials, doubt, .. } =
        match network_policy::judge(pod, nameserver, cni, reader) {
            Ok(judgement) => judgement,
            Err(why) => return only(Check::skipped(NAME, why)),
        };

    let rows = report.map_or(&[][..], |report| &report.pod_paths);
    let unenforced: Vec<_> =
        denials.extract_if(.., |denial| !is_in_force(denial, rows, findings)).collect();

    let check = match (unenforced.first(), &denials[..]) {
        (Some(denial), _) => Some(Check::new(
            NAME,
            Grade::Note,
            format!(
                "{} would deny DNS, but this pod's queries got past it. Nothing enforces it, or it is newer than they are",
                listed(&denial.policies)
            ),
        )),
        (None, []) if let Some(doubt) = doubt => Some(Check::skipped(NAME, doubt)),
        (None, []) => Some(Check::new(NAME, Grade::Ok, "none keeps this pod from its nameserver")),
        (None, _) => None,
    };
    PolicyVerdict { check, denials }
}

/// Whether a denial may be what stops the pod's queries, for all that the findings and its paths show.
fn is_in_force(denial: &PolicyDenial, rows: &[Row], findings: &[Finding]) -> bool {
    let is_about_policy =
        |causes: &[WeighedCause]| causes.iter().any(|it| it.cause == network_policy::CODE);
    let open = || findings.iter().filter(|finding| finding.is_open());
    if open().any(|it| {
        it.root_cause.as_deref() == Some(network_policy::CODE) || is_about_policy(&it.candidates)
    }) {
        return true;
    }
    let mut denied = rows
        .iter()
        .filter(|row| denial.transports.iter().any(|&it| row.transport == Some(it.into())));
    let got_past = denied.any(|row| {
        if denial.side == PolicySide::Egress {
            row.counts.left > 0
        } else {
            row.counts.came_back > 0
        }
    });
    !got_past && !open().any(|it| is_about_policy(&it.ruled_out))
}

/// What AWS's rules say of each of the pod's paths to a DNS pod on another node.
fn cloud_verdicts(
    pod: &PodDiagnosis,
    findings: &[Finding],
    reader: &Reader<'_>,
) -> Vec<CloudVerdict> {
    let each = pod.paths.iter().filter_map(|route| {
        let backend = route.backend.as_ref()?;
        let transport = route.transport.as_ref()?.known()?;
        let mut verdict =
            cloud_rule::verdict(&pod.node, route.source?, backend, transport, reader)?;
        verdict.confirms_a_finding = verdict.allowed == Some(false)
            && findings.iter().any(|it| {
                it.root_cause.as_deref() == Some(cloud_rule::CODE)
                    && it.spread.as_ref().is_some_and(|it| it.backends.contains(backend))
            });
        Some(verdict)
    });
    each.collect()
}
