//! Something in the container has rewritten resolv.conf since the kubelet made it.
//!
//! The file's times confirm it. Without those, the kubelet's own `clusterDNS` remains as likely.

use whydns_core::phrases::quoted;

use crate::{
    case::{Case, Site, Trouble},
    model::Stage,
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let flaw = match &trouble.site {
        Site::Nameserver(ip) => format!("it names {ip}, which fails where cluster DNS works"),
        Site::SearchList { last, .. } if !case.candidates().contains(&trouble.query.name) => {
            format!("its search list ends at {last}")
        }
        _ => return None,
    };
    let pod = case.place.pod.as_ref()?;
    Some(match case.settings.is_edited {
        Some(true) => Weight::confirmed(
            Stage::Pod,
            "resolv.conf",
            format!(
                "The container's /etc/resolv.conf was rewritten after the pod started, and {flaw}"
            ),
            format!(
                "Find what writes to it, such as an entrypoint, a VPN client or an agent. A new pod gets the right file: `kubectl -n {} delete pod {}`",
                quoted(&pod.namespace),
                quoted(&pod.name)
            ),
        ),
        Some(false) => Weight::RuledOut("A resolv.conf that was rewritten in the container".into()),
        None => {
            Weight::Possible("Something in the container has rewritten /etc/resolv.conf".into())
        }
    })
}
