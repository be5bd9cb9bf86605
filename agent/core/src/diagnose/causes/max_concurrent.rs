//! CoreDNS refuses queries because too many are waiting for its upstream. Its log confirms that.

use crate::model::Stage;
use crate::{
    diagnose::{
        cluster_dns,
        weight::{Symptom, Weight},
    },
    model::LogEvent,
    observe::ErrorCode,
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
    Some(Weight::confirmed(
        Stage::Resolver,
        "max_concurrent",
        format!(
            "{pod} has more queries waiting for its upstream than max_concurrent allows. Its log has: {}",
            line.quote
        ),
        format!(
            "See why the upstream is slow, or raise max_concurrent: {}",
            cluster_dns::edit_command(symptom.reader)
        ),
    ))
}
