//! What `audit` looks for: settings that have not broken DNS yet, or have done so unnoticed.
//!
//! Each check reads what it needs through the `Reader`. So one that lacks a permission finds nothing, and the
//! answer says what it could not read.

mod cloud;
mod corefile;
mod headroom;
mod kube_dns;
mod kubelets;
mod objects;
mod replicas;
mod rights;
mod services;
mod workloads;

use std::cmp::Reverse;

use whydns_core::health::Health;

use super::reader::Reader;
use crate::model::{Check, Diagnosis, Level, Reading, Risk, RiskSearch};

pub struct Audit<'a> {
    reader: &'a Reader<'a>,
    search: &'a RiskSearch,
    risks: Vec<Risk>,
    /// Figures that are worth knowing although they are no risk.
    checks: Vec<Check>,
}

/// What a check can be run on.
#[derive(PartialEq)]
enum Needs {
    Cluster,
    ClusterOrFiles,
}

type Checker = fn(&mut Audit<'_>) -> Reading<()>;

/// Each check with the codes of its risks.
const CHECKS: [(Checker, Needs, &str); 15] = [
    (replicas::placement, Needs::Cluster, "no_dns_pod one_replica one_node one_zone"),
    (replicas::disruption_budget, Needs::Cluster, "no_disruption_budget"),
    (replicas::priority, Needs::ClusterOrFiles, "no_priority_class"),
    (replicas::limits, Needs::ClusterOrFiles, "tight_limit"),
    (
        corefile::contents,
        Needs::ClusterOrFiles,
        "invalid_corefile unknown_directive shadowed_zone no_upstream forwarding_loop ignored_import no_lameduck no_ready no_cache no_loop corefile_not_loaded",
    ),
    (kube_dns::settings, Needs::ClusterOrFiles, "kube_dns_config"),
    (rights::of_coredns, Needs::Cluster, "missing_rights"),
    (kubelets::settings, Needs::Cluster, "kubelet_dns"),
    (
        workloads::settings,
        Needs::ClusterOrFiles,
        "host_network too_many_nameservers too_many_suffixes",
    ),
    (workloads::policies, Needs::ClusterOrFiles, "policy_blocks_dns policy_blocks_tcp"),
    (services::aliases, Needs::ClusterOrFiles, "dead_external_name"),
    (services::stateful_sets, Needs::ClusterOrFiles, "stateful_set_service"),
    (cloud::vpc, Needs::Cluster, "vpc_dns"),
    (cloud::paths, Needs::Cluster, "blocked_node_group"),
    (headroom::of_the_peak, Needs::Cluster, "no_headroom cloud_limit"),
];

pub fn risk_codes() -> impl Iterator<Item = &'static str> {
    CHECKS.iter().flat_map(|(.., codes)| codes.split(' '))
}

pub fn find(search: &RiskSearch, reader: &Reader<'_>) -> Diagnosis {
    let is_wanted = |code: &str| !search.ignored.iter().any(|it| it == code);
    let mut audit = Audit { reader, search, risks: Vec::new(), checks: Vec::new() };
    for (check, needs, codes) in CHECKS {
        if codes.split(' ').any(is_wanted)
            && !(search.is_of_files && needs == Needs::Cluster)
            && let Err(why) = check(&mut audit)
        {
            reader.note_unread(why.error);
        }
    }
    let Audit { mut risks, checks, .. } = audit;
    risks.retain(|risk| is_wanted(risk.code));
    risks
        .sort_by_key(|risk| (Reverse(risk.level), risk_codes().position(|code| code == risk.code)));
    let not_checked = reader.not_checked();
    let healthy =
        Health::judge(risks.iter().any(|it| it.level == Level::High), not_checked.is_empty());
    Diagnosis { healthy, risks, checks, not_checked, ..Diagnosis::default() }
}

impl Audit<'_> {
    fn add(
        &mut self,
        code: &'static str,
        level: Level,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.risks.push(Risk::new(code, level, message, fix));
    }
}
