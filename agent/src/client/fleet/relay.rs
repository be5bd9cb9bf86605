//! Follows a pod's queries beyond a cache on its node. The path that crosses nodes is then the cache's.

use std::net::IpAddr;

use anyhow::Result;
use whydns_core::history::{NodeReport, PodPath, ReportRequest};

use super::{Fleet, survey::Survey};

/// The paths by which a cache asks cluster DNS on behalf of all the node's pods.
pub struct OnwardPaths {
    pub cache: IpAddr,
    pub paths: Vec<PodPath>,
}

/// If the pod that `request` names has asked a cache on `node`, this returns the cache's paths. It adds
/// their findings and claims to the pod's report in `survey`, so that those are checked like its own.
pub async fn follow(
    fleet: &impl Fleet,
    survey: &mut Survey,
    node: &str,
    request: &ReportRequest,
) -> Result<Option<OnwardPaths>> {
    let Some(ours) = survey.reports.get_mut(node).map(|reported| &mut reported.report) else {
        return Ok(None);
    };
    let Some(cache) = cache_in(ours).filter(|_| !request.host_network) else { return Ok(None) };
    let of_the_node = ReportRequest { host_network: true, ..request.clone() };
    let mut asked = Survey::take(fleet, vec![node.into()], &of_the_node).await?;
    let Some(reported) = asked.reports.remove(node) else { return Ok(None) };
    let NodeReport { mut findings, claims, pod_paths: mut paths, .. } = reported.report;

    // The node's other queries, as to its own resolver, have nothing to do with the pod.
    paths.retain(|path| path.backend.as_ref().is_some_and(|backend| backend.pod.is_some()));
    findings.retain(|theirs| {
        theirs.ties().is_cluster_dns
            && ours.findings.iter().all(|it| it.record.id != theirs.record.id)
    });
    ours.findings.extend(findings);
    ours.claims.extend(claims);
    Ok(Some(OnwardPaths { cache, paths }))
}

fn cache_in(report: &NodeReport) -> Option<IpAddr> {
    let local = &report.environment.local_nameservers;
    report.pod_paths.iter().filter_map(|path| path.nameserver).find(|ip| local.contains(ip))
}
