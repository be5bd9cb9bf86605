//! CoreDNS refuses queries because too many are waiting for its upstream. Its log or its metrics confirm that.

use whydns_core::{observe::ErrorCode, phrases::count};

use crate::{
    case::{Case, Site, Trouble},
    cluster_dns,
    model::{LogEvent, Stage},
    reader::Reader,
    weight::{Symptom, Weight},
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    if cluster_dns::error_of(symptom)?.reason != ErrorCode::Refused
        || !symptom.impact.hints.is_outside
    {
        return None;
    }
    let _ = cluster_dns::read_logs(symptom.reader);
    let (pod, line) =
        cluster_dns::logged(symptom.reader, |event| event == LogEvent::MaxConcurrent)?;
    Some(confirm(&pod, &format!("Its log has: {}", line.quote), symptom.reader))
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Resolver { backend, route: Some(route), outcome, .. } = trouble.site else {
        return None;
    };
    if route.handler.as_ref()?.keyword != "forward" || outcome.rcode() != Some("REFUSED") {
        return None;
    }
    let load =
        cluster_dns::whose_load(case.reader, "the queries for outside names", |it| it.outside);
    let _ = cluster_dns::read_logs(case.reader);
    let sign = match case.metrics_of(backend).map(|it| it.over_max_concurrent) {
        Some(refused @ 1..) => format!("Its metrics count {} for that", count(refused, "refusal")),
        _ => format!(
            "Its log has: {}",
            cluster_dns::logged(case.reader, |event| event == LogEvent::MaxConcurrent)?.1.quote
        ),
    };
    Some(confirm(&backend.to_string(), &(sign + &load), case.reader))
}

fn confirm(pod: &str, sign: &str, reader: &Reader<'_>) -> Weight {
    Weight::confirmed(
        Stage::Resolver,
        "max_concurrent",
        format!(
            "{pod} has more queries waiting for its upstream than max_concurrent allows. {sign}"
        ),
        format!(
            "See why the upstream is slow, or raise max_concurrent: {}",
            cluster_dns::edit_command(reader)
        ),
    )
}
