//! A DNS pod is held back by its CPU limit.
//!
//! Its cgroup confirms it, by being throttled while the pod is slow.

use crate::{
    case::{Case, Site, Trouble},
    cluster_dns,
    model::{CpuUse, Stage},
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::DnsPod(backend) = trouble.site else { return None };
    let CpuUse { limit_millicores, periods, throttled } =
        case.trials.cpu_use(&case.place_of(backend)?)?;
    let (Some(limit), 1..) = (limit_millicores, throttled) else {
        return Some(Weight::RuledOut("Its CPU limit".into()));
    };
    let load = cluster_dns::whose_load(case.reader, "all queries", |it| it.queries);
    Some(Weight::confirmed(
        Stage::Resolver,
        "cpu",
        format!(
            "The DNS pod {backend} has a CPU limit of {limit}m, and was throttled in {throttled} of the last {periods} periods{load}"
        ),
        format!(
            "Raise or remove the CPU limit of the DNS pods in {}. `whydns names` shows which queries are needless",
            case.settings.dns_namespace
        ),
    ))
}
