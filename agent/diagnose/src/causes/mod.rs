//! The causes that lie behind what an agent sees, with one file for each.
//!
//! A file says what confirms its cause and what refutes it, reads what it needs for that, and has its
//! words and its tests. It has one or more of these functions, and each returns `None` for what the cause
//! could not produce:
//!
//! ```text
//! pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight>                      // what an agent has seen
//! pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight>   // what experiments have located
//! pub fn detect(survey: &Survey<'_>, reader: &Reader<'_>) -> …               // a fault before any query fails
//! ```
//!
//! The file's name is the cause's code, and `docs/contributing.md` shows how to add one.

use whydns_core::observe::Observation;

use super::{
    reader::Reader,
    survey::Survey,
    weight::{Symptom, Weighing},
};
use crate::case::{Case, Trouble};

macro_rules! causes {
    ($($file:ident { $(watched: $weigh:ident $(+ $detect:ident)?)? $(,)? $(tried: $examine:ident)? },)*) => {
        $(pub mod $file;)*

        /// The causes in the order in which they lead.
        pub const CODES: &[&str] = &[$(stringify!($file),)*];

        /// What each cause that could produce the symptom makes of it.
        pub fn weigh_all(symptom: &Symptom<'_>) -> Weighing {
            let mut weights = Vec::new();
            $($(weights.extend($file::$weigh(symptom).map(|weight| (stringify!($file), weight)));)?)*
            Weighing::from_iter(weights)
        }

        /// What each cause that could lie at the trouble's site makes of it.
        pub fn examine_all(case: &Case<'_>, trouble: &Trouble<'_>) -> Weighing {
            let mut weights = Vec::new();
            $($(weights.extend($file::$examine(case, trouble).map(|weight| (stringify!($file), weight)));)?)*
            Weighing::from_iter(weights)
        }

        /// The faults that the evidence shows without any query.
        pub fn detect_all(survey: &Survey<'_>, reader: &Reader<'_>) -> Vec<Observation> {
            let mut observations = Vec::new();
            if reader.question.is_about_now() {
                $($($(observations.extend($file::$detect(survey, reader));)?)?)*
            }
            observations
        }
    };
}

// Of two causes that are both confirmed, or both likely, the one that is listed first leads.
causes! {
    stray_query { watched: weigh },
    dns_rollout { watched: weigh },
    dns_proxy_policy { watched: weigh, tried: examine },
    node_daemon { tried: examine },
    pod_settings { tried: examine },
    edited_resolv_conf { tried: examine },
    kubelet_dns { tried: examine },
    own_hostname { tried: examine },
    search_suffix { tried: examine },
    cache_upstream { tried: examine },
    invalid_corefile { watched: weigh + detect, tried: examine },
    forwarding_loop { watched: weigh, tried: examine },
    resolver_api_access { watched: weigh, tried: examine },
    readiness_probe { tried: examine },
    dns_pods_down { watched: weigh + detect },
    no_upstream { watched: weigh },
    max_concurrent { watched: weigh, tried: examine },
    cluster_domain { watched: weigh, tried: examine },
    corefile_rule { tried: examine },
    stale_cache { tried: examine },
    cpu_limit { tried: examine },
    known_to_the_node { tried: examine },
    aaaa_template { watched: weigh },
    dead_domain { watched: weigh },
    near_name { tried: examine },
    service_record { watched: weigh, tried: examine },
    forwarding_off { watched: weigh + detect },
    conntrack_full { watched: weigh + detect },
    node_resolver { watched: weigh + detect },
    wrong_nat { watched: weigh, tried: examine },
    old_resolv_conf { watched: weigh, tried: examine },
    wrong_route { watched: weigh, tried: examine },
    pod_range { watched: weigh, tried: examine },
    network_policy { watched: weigh, tried: examine },
    firewall_rule { watched: weigh, tried: examine },
    missing_route { tried: examine },
    selective_filter { watched: weigh, tried: examine },
    cloud_rule { watched: weigh },
    broken_tunnel { tried: examine },
    port_filter { tried: examine },
    upstream_ceiling { tried: examine },
    no_masquerade { tried: examine },
    upstream_fault { tried: examine },
    network_path { watched: weigh },
}
