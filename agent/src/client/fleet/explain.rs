//! Gathers the answer of `explain`: one pod's failing names, its paths hop by hop, and the causes.

use std::cmp::Reverse;

use anyhow::Result;
use whydns_core::{
    diagnose::{Kind, causes::dropped_on_node::Dropper},
    history::{Arrivals, Claim, MissedName, PathCount, PodPath, ReportRequest, ResolvConfReport},
    record::Query,
};

use super::{
    Fleet, NodeGroups,
    corroborate::{corroborate, cross_check, include_backends},
    coverage,
    dns_pods::explain_outage,
    link::add_causes,
    merge::{Merged, merge},
    relay, slowness,
    survey::Survey,
    traffic,
};
use crate::protocol::{
    answers::{
        CloudVerdict, Coverage, Explanation, Percentiles, PodRoute, PolicyDenial, RouteHops,
        TrafficSeen, Witness,
    },
    audit::Item,
};

/// The evidence about one pod. The cloud's rules can be added to it before it becomes an answer.
pub struct PodInquiry {
    pod: String,
    pub node: String,
    coverage: Coverage,
    traffic: TrafficSeen,
    saw_everything: bool,
    pub configuration: Vec<Item>,
    policies: Vec<PolicyDenial>,
    pub resolv_conf: Option<ResolvConfReport>,
    pub lookups: Option<Vec<MissedName>>,
    pub paths: Vec<PodRoute>,
    pub findings: Vec<Merged>,
    pub samples: Vec<Query>,
    pub cloud: Option<Vec<CloudVerdict>>,
}

impl PodInquiry {
    /// Asks about the pod `namespace/name`, which runs on `node`.
    pub async fn gather(
        fleet: &impl Fleet,
        node: String,
        (namespace, name): (&str, &str),
        host_network: bool,
        window: ReportRequest,
    ) -> Result<Self> {
        let pod = Some((namespace.into(), name.into()));
        let request = ReportRequest { pod, host_network, ..window };
        let survey = Survey::take(fleet, vec![node.clone()], &request).await?;
        Self::of_survey(fleet, survey, node, &request).await
    }

    /// Starts from a `survey` that has only the answer of `node` to `request`, which names a pod.
    pub async fn of_survey(
        fleet: &impl Fleet,
        mut survey: Survey,
        node: String,
        request: &ReportRequest,
    ) -> Result<Self> {
        let (namespace, name) = request.pod.clone().unwrap_or_default();
        let onward = relay::follow(fleet, &mut survey, &node, request).await?;
        // These four are about the pod's own node, so they come before any other node is asked.
        let coverage = coverage::of(&survey, 1, &[], request);
        let span = survey.span().unwrap_or(request.span());
        let node_saw_everything = survey.saw_everything();
        let mut findings = merge(survey.findings(), &NodeGroups::new());

        let of_all_pods = request.for_all_clients();
        include_backends(fleet, &mut survey, &of_all_pods).await?;
        corroborate(fleet, &survey, &mut findings).await;
        slowness::locate(&survey, &mut findings);
        if request.until.is_none() && survey.needs_dns_service() {
            let (dns_service, dns_pods) = tokio::join!(fleet.dns_service(), fleet.dns_pods());
            explain_outage(&dns_service, &dns_pods?, &mut findings);
        }
        if !findings.is_empty() {
            let own_node = Survey::take(fleet, vec![node.clone()], &of_all_pods).await?;
            let elsewhere = survey.findings().filter(|it| it.record.node.as_deref() != Some(&node));
            add_causes(&mut findings, own_node.findings().chain(elsewhere));
        }

        let report = survey.report_of(&node);
        let pod_paths = report.map_or(&[][..], |report| &report.pod_paths);
        let mut paths = Vec::new();
        for path in pod_paths {
            paths.push(route(path, witness(fleet, &survey, &node, path).await));
        }
        if let Some(onward) = &onward {
            for path in &onward.paths {
                let route = route(path, witness(fleet, &survey, &node, path).await);
                paths.push(PodRoute { via: Some(onward.cache), ..route });
            }
        }
        paths.sort_by_key(|path| (path.via, Reverse((path.failed, path.hops.asked))));
        let ended_out_of_sight = |path: &PodPath| path.hops.asked <= path.hops.unknown;
        let saw_no_end = !pod_paths.is_empty() && pod_paths.iter().all(ended_out_of_sight);
        let lookups = report.and_then(|report| report.lookups.clone());
        let counts = pod_paths.iter().map(|path| (node.clone(), PathCount::from(path))).collect();
        Ok(Self {
            traffic: traffic::summarise(&counts, span),
            pod: format!("{namespace}/{name}"),
            coverage,
            saw_everything: node_saw_everything && !saw_no_end,
            configuration: Vec::new(),
            policies: Vec::new(),
            resolv_conf: report.and_then(|report| report.resolv_conf.clone()),
            lookups,
            paths,
            findings,
            samples: report.map(|report| report.samples.clone()).unwrap_or_default(),
            cloud: None,
            node,
        })
    }

    /// Takes in the NetworkPolicies that keep the pod from its nameserver, and gives each to the
    /// findings that it can explain.
    pub fn add_policy_denials(&mut self, denials: Vec<PolicyDenial>) {
        for merged in self.findings.iter_mut().filter(|it| it.lead.ties().is_cluster_dns) {
            let record = &merged.lead.record;
            let is_filtered = match record.kind.known() {
                Some(Kind::PathBlocked | Kind::LostInNetwork | Kind::Unanswered) => true,
                _ => record.has_reason(Dropper::Netfilter) || record.has_reason(Dropper::Tc),
            };
            let covers_it = |denial: &&PolicyDenial| {
                denial.transports.iter().any(|&it| record.transport == Some(it.into()))
            };
            let denial = denials.iter().find(covers_it).filter(|_| is_filtered && record.is_open());
            merged.policy = denial.cloned();
        }
        self.policies = denials;
    }

    pub fn into_answer(self) -> Explanation {
        let findings: Vec<_> = self.findings.iter().map(Merged::in_words).collect();
        Explanation {
            pod: self.pod,
            node: self.node,
            healthy: self
                .coverage
                .judge(&findings, self.saw_everything)
                .given_queries(self.traffic.queries),
            traffic: self.traffic,
            coverage: self.coverage,
            configuration: self.configuration,
            policies: self.policies,
            lookups: self.lookups,
            paths: self.paths,
            findings,
            samples: self.samples,
            aws: self.cloud,
        }
    }
}

/// The node whose agent remembers most of the pod that `request` names. If none does, the error
/// begins with `gone`.
pub async fn former_node(
    fleet: &impl Fleet,
    request: &ReportRequest,
    gone: &impl std::fmt::Display,
) -> Result<String> {
    let survey = Survey::take(fleet, fleet.nodes().keys().cloned().collect(), request).await?;
    let remembered = survey.reports.into_iter().map(|(node, reported)| {
        let queries: u64 = reported.report.pod_paths.iter().map(|path| path.hops.asked).sum();
        ((queries, reported.report.findings.len()), node)
    });
    match (remembered.max(), survey.silent.len()) {
        (Some((memory, node)), _) if memory != (0, 0) => Ok(node),
        (None, _) => anyhow::bail!("{gone}, and no agent could be asked whether there was one"),
        (_, 0) => anyhow::bail!(
            "{gone} in that time, as far as any agent remembers; --since looks further back"
        ),
        (_, silent) => anyhow::bail!(
            "{gone} in that time, as far as is known: {silent} of {} nodes did not answer",
            fleet.nodes().len()
        ),
    }
}

/// What the backend's agent saw of the queries that `node` lost on this path, if it lost any.
async fn witness(
    fleet: &impl Fleet,
    survey: &Survey,
    node: &str,
    path: &PodPath,
) -> Option<Witness> {
    let backend = path.backend.as_ref()?;
    let is_about_it =
        |claim: &&Claim| claim.backend == backend.ip && claim.transport == path.transport;
    let claim = survey.report_of(node)?.claims.iter().find(is_about_it)?;
    let seen = cross_check(fleet, survey, node, backend.node.as_deref()?, claim).await?;
    Some(Witness { claim: claim.clone(), seen })
}

fn route(path: &PodPath, witness: Option<Witness>) -> PodRoute {
    let counts = path.hops;
    let hops = RouteHops {
        asked: counts.asked,
        translated: counts.translated,
        left: counts.left,
        arrived: far_hop(path, witness.as_ref(), |seen| seen.arrived),
        answered: far_hop(path, witness.as_ref(), |seen| seen.answered),
        returned: counts.returned,
    };
    let percentiles = Percentiles::of(&path.latencies);
    let PodPath { nameserver, backend, transport, source, .. } = path.clone();
    PodRoute {
        via: None,
        nameserver,
        backend,
        transport,
        source,
        hops,
        failed: counts.failed,
        percentiles,
        witness,
    }
}

/// How many of a path's queries passed a hop that their own node cannot see. `count` picks that
/// hop from what the backend's agent saw.
fn far_hop(path: &PodPath, witness: Option<&Witness>, count: fn(&Arrivals) -> u64) -> Option<u64> {
    let hops = path.hops;
    // A reply proves that its query arrived and was answered.
    if hops.came_back == hops.left {
        return Some(hops.came_back);
    }
    let stayed_on_the_node = path.source.is_none() && path.backend.is_some();
    let Witness { claim, seen } = witness.filter(|_| !stayed_on_the_node)?;
    if !seen.complete || !seen.exact {
        return None;
    }
    // The witness speaks only of the latest losses, so only "none" or "all" carries over to the rest.
    match count(seen).saturating_sub(claim.sent.saturating_sub(claim.lost)) {
        0 => Some(hops.came_back),
        of_the_lost if of_the_lost >= claim.lost => Some(hops.left),
        _ => None,
    }
}
