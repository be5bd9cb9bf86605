//! The causes that lie behind what an agent sees, with one file for each.
//!
//! A file says what confirms its cause and what refutes it, reads what it needs for that, and has its
//! words and its tests. It has this function, which returns `None` for a symptom that the cause could
//! not produce:
//!
//! ```text
//! pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight>
//! ```
//!
//! A cause that can be found before any query fails also has `detect`. The file's name is the cause's
//! code, and `docs/contributing.md` shows how to add one.

use super::{
    reader::Reader,
    survey::Survey,
    weight::{Symptom, Weight},
};
use crate::observe::Observation;

macro_rules! causes {
    ($($file:ident $(+ $detect:ident)?,)*) => {
        $(pub mod $file;)*

        #[cfg(test)]
        pub const CODES: &[&str] = &[$(stringify!($file),)*];

        /// What each cause that could produce the symptom makes of it.
        pub fn weigh_all(symptom: &Symptom<'_>) -> Vec<(&'static str, Weight)> {
            let mut weights = Vec::new();
            $(weights.extend($file::weigh(symptom).map(|weight| (stringify!($file), weight)));)*
            weights
        }

        /// The faults that the evidence shows without any query.
        pub fn detect_all(survey: &Survey<'_>, reader: &Reader<'_>) -> Vec<Observation> {
            let mut observations = Vec::new();
            if reader.question.is_about_now() {
                $($(observations.extend($file::$detect(survey, reader));)?)*
            }
            observations
        }
    };
}

// Of two causes that are both confirmed, or both likely, the one that is listed first leads.
causes! {
    stray_query,
    dns_rollout,
    dns_proxy_policy,
    invalid_corefile + detect,
    forwarding_loop,
    dns_pods_down + detect,
    no_upstream,
    resolver_api_access,
    max_concurrent,
    cluster_domain,
    aaaa_template,
    dead_domain,
    service_record,
    forwarding_off + detect,
    conntrack_full + detect,
    node_resolver + detect,
    wrong_nat,
    old_resolv_conf,
    wrong_route,
    pod_range,
    network_policy,
    selective_filter,
    cloud_rule,
    firewall_rule,
    network_path,
}
