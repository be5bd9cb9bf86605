//! Tells a slow network from a slow resolver, by how long the replies took on the resolver's node.

use std::time::Duration;

use whydns_core::diagnose::Cause;

use super::{merge::Merged, survey::Survey};

/// Marks each slow backend that answered quickly as far as its own node could see.
pub fn locate(survey: &Survey, findings: &mut [Merged]) {
    for merged in findings {
        merged.quick_at_home = quick_at_home(survey, merged);
    }
}

fn quick_at_home(survey: &Survey, merged: &Merged) -> Option<Duration> {
    let Some(Cause::SlowResolver(slow)) = merged.lead.cause() else { return None };
    let backend = merged.lead.record.backend.as_ref().filter(|_| slow.bottleneck.is_none())?;
    let report = survey.report_of(backend.node.as_deref()?)?;
    let latencies = &report.served.iter().find(|served| served.ip == backend.ip)?.latencies;
    // Its node must have watched all the while, and must have timed hardly any reply as that slow.
    let saw_them = report.covers_from <= merged.since && latencies.count() >= merged.queries;
    let slow_there_too = latencies.count_from(slow.mean_latency / 2);
    (saw_them && slow_there_too * 10 < merged.queries).then(|| latencies.quantile(0.99))?
}
