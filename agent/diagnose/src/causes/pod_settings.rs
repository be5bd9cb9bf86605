//! The pod's own `dnsPolicy` or `dnsConfig` keeps it from cluster DNS or from the cluster's search list.
//!
//! A lookup that cluster DNS can answer confirms it, together with a spec that asks for something else.

use crate::{
    case::{Case, Site, Trouble},
    model::Stage,
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let pod = case.pod.as_ref().filter(|_| case.settings.is_edited != Some(true))?;
    let given = pod.spec.dns_config.iter().flat_map(|config| &config.nameservers);
    let is_given = |ip: &std::net::IpAddr| given.clone().any(|it| it.parse() == Ok(*ip));
    let lacks_the_search = case.is_in_cluster(&trouble.query)
        && !case.settings.search.iter().any(|it| it.starts_with("svc."));
    let (message, next_step) = match (&trouble.site, pod.why_not_cluster_dns()) {
        (Site::Nameserver(ip), _) if is_given(ip) => (
            format!(
                "The pod's dnsConfig gives it the nameserver {ip}, which fails where cluster DNS works"
            ),
            "Set `dnsPolicy: ClusterFirst`, and take that nameserver out of `dnsConfig`".into(),
        ),
        (Site::Nameserver(ip), Some((reason, policy))) => (
            format!("The pod {reason}, so it asks {ip} and not cluster DNS"),
            format!("Set `dnsPolicy: {policy}`"),
        ),
        (Site::SearchList { .. }, _) if pod.dns_policy() == "None" && lacks_the_search => (
            "The pod has dnsPolicy None, and its dnsConfig lacks the cluster's search list".into(),
            format!(
                "Set `dnsPolicy: ClusterFirst`, or ask for `{}`, which worked just now",
                trouble.query.name
            ),
        ),
        (Site::Record { .. } | Site::Upstream { .. }, _) => {
            let mut later = case
                .nameservers()
                .skip(1)
                .filter_map(|it| Some((it.ip, case.ask("nothing", it, &trouble.query)?)));
            let (ip, _) = later.find(|(ip, outcome)| is_given(ip) && outcome.has_data())?;
            (
                format!(
                    "The nameserver {ip} from the pod's dnsConfig has {}, but it is not the first, and a client asks no other after an NXDOMAIN",
                    trouble.query
                ),
                format!(
                    "Forward that zone to {ip} in the Corefile, or make it the pod's first nameserver with `dnsPolicy: None`"
                ),
            )
        }
        _ => return None,
    };
    Some(Weight::confirmed(Stage::Pod, "dnsConfig", message, next_step))
}
