//! A pod looks up its own host name, which only its hosts file could give. That file lacking it confirms it.

use crate::{
    case::{Case, Harm, Trouble},
    model::Stage,
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let pod = case.pod.as_ref()?;
    let own = match (&pod.spec.hostname, &pod.spec.node_name) {
        (_, Some(node)) if pod.spec.host_network => node,
        (Some(hostname), _) => hostname,
        _ => &pod.metadata.name,
    };
    if case.name.itself().typed() != *own
        || trouble.harm != Harm::Fails
        || trouble.site.is_on_the_way()
    {
        return None;
    }
    let next_step = if pod.spec.host_network {
        format!("Add {own} to the node's /etc/hosts, or to the pod's `hostAliases`")
    } else {
        "The kubelet writes it there, so find what replaces that file: a volume mounted over it, or the container's entrypoint".into()
    };
    Some(Weight::confirmed(
        Stage::Pod,
        own,
        format!("{own} is the pod's own host name, and its /etc/hosts lacks that"),
        next_step,
    ))
}
