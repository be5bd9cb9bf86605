//! The DNS pods run, but the kubelet's readiness probe cannot get through, so the Service has no endpoint.
//!
//! The same connection from the node confirms it, together with a firewall rule that drops it or a Corefile
//! that opens no such port.

use whydns_core::{
    correlate::Direction,
    wire::packet::{Endpoint, Transport},
};

use super::firewall_rule;
use crate::{
    case::{Case, Site, Trouble},
    cluster_dns,
    model::{Ending, Manner, Place, Stage, firewall::FlowPacket, kubernetes::PodTrouble},
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::NoBackend = trouble.site else { return None };
    let pod = case
        .reader
        .dns_pods()
        .ok()?
        .iter()
        .find(|pod| matches!(pod.trouble(), Some(PodTrouble::Unready(None))))?;
    let mut probes = pod
        .spec
        .containers
        .iter()
        .filter_map(|it| it.readiness_probe.as_ref()?.http_get.as_ref()?.port.as_u64());
    let server = Endpoint { ip: *pod.addresses().first()?, port: probes.next()?.try_into().ok()? };
    let node = Place::node(pod.spec.node_name.as_deref()?);
    let outcome = case.trials.ask_in(
        Manner::Connect,
        "the readiness probe's port",
        &node,
        server,
        &case.control().over(Transport::Tcp),
    )?;
    let client = outcome.0.failure.as_ref()?.client;

    let traces = [Direction::Query, Direction::Reply].map(|direction| {
        case.trials.firewall(
            &node,
            FlowPacket { client, asked: server, server, transport: Transport::Tcp, direction },
        )
    });
    let unready = format!(
        "No DNS pod is ready, because the kubelet's probe cannot reach port {} of {}",
        server.port, pod.metadata.name
    );
    if let Some(rule) =
        traces.into_iter().flatten().filter(|it| it.is_blocked).find_map(firewall_rule::culprit)
    {
        return Some(Weight::confirmed(
            Stage::Node,
            firewall_rule::in_words(rule),
            format!(
                "{unready}. The firewall on {node} drops that: {}",
                firewall_rule::in_words(rule)
            ),
            format!(
                "Let each node and its own pods reach each other. `{}` on {node} shows the rule",
                firewall_rule::listing(rule)
            ),
        ));
    }
    let plugin = if server.port == 8181 { "ready" } else { "health" };
    let file = cluster_dns::corefile(case.reader).ok()??;
    let lacks_it =
        file.of_plugin(plugin).next().is_none() && file.of_plugin("import").next().is_none();
    Some(if lacks_it && *outcome.ending() == Ending::PortClosed {
        Weight::confirmed(
            Stage::Resolver,
            plugin,
            format!("{unready}. The Corefile has no `{plugin}`, which would open it"),
            format!(
                "Add `{plugin}` to the server block: {}",
                cluster_dns::edit_command(case.reader)
            ),
        )
    } else {
        Weight::Possible(format!("The readiness probe, which gets {outcome} from {node}"))
    })
}
