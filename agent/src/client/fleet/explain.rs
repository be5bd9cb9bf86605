//! Gathers the answer of `explain`: one pod's DNS path hop by hop, the cause, and the next step.

use std::{cmp::Reverse, time::Duration};

use anyhow::Result;
use whydns_core::{
    health::Health,
    history::{Arrivals, Claim, PodPath, ReportRequest},
    record::Query,
};

use super::{
    Fleet, NodeGroups,
    corroborate::{corroborate, cross_check, include_backends},
    coverage,
    dns_pods::explain_outage,
    merge::{Merged, merge},
    survey::Survey,
};
use crate::protocol::answers::{
    CloudVerdict, Coverage, Explanation, FleetFinding, PodRoute, RouteHops, Witness,
};

/// The evidence about one pod. The cloud's rules can be added to it before it becomes an answer.
pub struct PodInquiry {
    pod: String,
    pub node: String,
    coverage: Coverage,
    saw_everything: bool,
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
        since: Duration,
    ) -> Result<Self> {
        let request = ReportRequest { since, pod: Some((namespace.into(), name.into())) };
        let mut survey = Survey::take(fleet, vec![node.clone()], &request).await?;
        // These three are about the pod's own node, so they come before any other node is asked.
        let coverage = coverage::of(&survey, 1, since);
        let node_saw_everything = survey.saw_everything();
        let mut findings = merge(survey.findings(), &NodeGroups::new());

        include_backends(fleet, &mut survey, &ReportRequest { since, pod: None }).await?;
        corroborate(fleet, &survey, &mut findings).await;
        explain_outage(&fleet.dns_pods().await?, &mut findings);

        let report = survey.report_of(&node);
        let pod_paths = report.map_or(&[][..], |report| &report.pod_paths);
        let mut paths = Vec::new();
        for path in pod_paths {
            paths.push(route(path, witness(fleet, &survey, &node, path).await));
        }
        paths.sort_by_key(|path| Reverse((path.failed, path.hops.asked)));
        let ended_out_of_sight =
            |path: &PodPath| path.hops.counts.asked <= path.hops.counts.unknown;
        let saw_no_end = !pod_paths.is_empty() && pod_paths.iter().all(ended_out_of_sight);
        Ok(Self {
            pod: format!("{namespace}/{name}"),
            coverage,
            saw_everything: node_saw_everything && !saw_no_end,
            paths,
            findings,
            samples: report.map(|report| report.samples.clone()).unwrap_or_default(),
            cloud: None,
            node,
        })
    }

    pub fn into_answer(self) -> Explanation {
        let findings: Vec<_> = self.findings.iter().map(Merged::in_words).collect();
        let fault_is_open = findings.iter().any(FleetFinding::is_open_fault);
        Explanation {
            pod: self.pod,
            node: self.node,
            healthy: Health::judge(fault_is_open, self.saw_everything),
            coverage: self.coverage,
            paths: self.paths,
            findings,
            samples: self.samples,
            aws: self.cloud,
        }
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
    let counts = path.hops.counts;
    let hops = RouteHops {
        asked: counts.asked,
        translated: counts.translated,
        left: counts.left,
        arrived: far_hop(path, witness.as_ref(), |seen| seen.arrived),
        answered: far_hop(path, witness.as_ref(), |seen| seen.answered),
        returned: counts.returned,
        extra: path.hops.extra.clone(),
    };
    let PodPath { nameserver, backend, transport, source, extra, .. } = path.clone();
    PodRoute { nameserver, backend, transport, source, hops, failed: counts.failed, witness, extra }
}

/// How many of a path's queries passed a hop that their own node cannot see. `count` picks that
/// hop from what the backend's agent saw.
fn far_hop(path: &PodPath, witness: Option<&Witness>, count: fn(&Arrivals) -> u64) -> Option<u64> {
    let hops = path.hops.counts;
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
