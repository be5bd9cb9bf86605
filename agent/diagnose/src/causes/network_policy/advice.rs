//! Says which policies stop a query, and which rule would let it through.

use ipnet::IpNet;
use whydns_core::{
    phrases::{listed, quoted},
    wire::packet::Transport,
};

use super::{
    calico, cilium,
    evaluate::Refusal,
    flow::{Flow, NAME_LABEL},
    kubernetes,
};
use crate::model::{PolicyDenial, kubernetes::Metadata};

fn label(Metadata { namespace, name, .. }: &Metadata) -> String {
    if namespace.is_empty() { name.clone() } else { format!("{namespace}/{name}") }
}

/// Such as "NetworkPolicy shop/out".
fn in_words(Refusal { by, .. }: &Refusal<'_>) -> String {
    let ((kind, _), _) = by[0];
    let names = listed(by.iter().map(|(_, policy)| label(policy)));
    match by.len() {
        1 => format!("{kind} {names}"),
        _ if by.iter().all(|((other, _), _)| *other == kind) => {
            format!("{}ies {names}", kind.trim_end_matches('y'))
        }
        _ => format!("policies {names}"),
    }
}

fn edit_command(resource: &str, Metadata { namespace, name, .. }: &Metadata) -> String {
    let scope =
        if namespace.is_empty() { String::new() } else { format!(" -n {}", quoted(namespace)) };
    format!("`kubectl{scope} edit {resource} {}`", quoted(name))
}

/// A policy that sends a pod's queries through a DNS proxy.
pub struct ProxyPolicy {
    /// With its kind.
    pub name: String,
    pub edit_command: String,
}

pub fn proxy_policy(((kind, resource), policy): ((&str, &str), &Metadata)) -> ProxyPolicy {
    ProxyPolicy {
        name: format!("{kind} {}", label(policy)),
        edit_command: edit_command(resource, policy),
    }
}

pub fn doubt(refusal: &Refusal<'_>) -> String {
    format!("whydns cannot tell whether this node lets DNS past the {}", in_words(refusal))
}

pub fn denial(refusal: &Refusal<'_>, flow: &Flow<'_>, transports: Vec<Transport>) -> PolicyDenial {
    let side = flow.side;
    let client = flow.client.pod.map(|(pod, _)| label(&pod.metadata)).unwrap_or_default();
    let over = Vec::from_iter(transports.iter().map(|it| it.name())).join(" or ");
    let policies = in_words(refusal);
    let (kind, first) =
        *refusal.by.iter().find(|(kind, _)| *kind == kubernetes::KIND).unwrap_or(&refusal.by[0]);
    let edit = edit_command(kind.1, first);
    let (message, next_step, rule) = match refusal.rule {
        Some(number) => (
            format!(
                "The {policies} keeps {client} from its nameserver over {over}, by its {side} rule {number}"
            ),
            format!("Leave DNS out of that rule with {edit}"),
            Vec::new(),
        ),
        None => {
            let verb = if refusal.by.len() == 1 { "selects" } else { "select" };
            let effect = flow.by_side(
                format!("{client} for egress, and no rule lets it reach its nameserver"),
                format!("the DNS pods for ingress, and no rule lets {client} reach them"),
            );
            let rule = if cilium::KINDS.contains(&kind) {
                cilium_rule(flow)
            } else if calico::KINDS.contains(&kind) {
                calico_rule(flow)
            } else {
                kubernetes_rule(flow)
            };
            (
                format!("The {policies} {verb} {effect} over {over}"),
                format!("Add a rule for DNS to its {side} with {edit}"),
                rule,
            )
        }
    };
    let policies = refusal.by.iter().map(|(_, policy)| label(policy)).collect();
    PolicyDenial { side, policies, transports, message, next_step, rule }
}

fn ports(flow: &Flow<'_>) -> [(&'static str, i32); 2] {
    [Transport::Udp, Transport::Tcp].map(|it| (it.name(), flow.server.dns_port(it).0))
}

fn kubernetes_rule(flow: &Flow<'_>) -> Vec<String> {
    let mut lines = vec![flow.by_side("- to:", "- from:").to_owned()];
    let peer = flow.peer();
    if let Some((pod, _)) = peer.pod {
        let Metadata { namespace, labels, .. } = &pod.metadata;
        lines.push(format!(
            "  - namespaceSelector: {{matchLabels: {{{NAME_LABEL}: {namespace:?}}}}}"
        ));
        if let Some(app) = flow.by_side(labels.get("k8s-app"), None) {
            lines.push(format!("    podSelector: {{matchLabels: {{k8s-app: {app:?}}}}}"));
        }
    } else if let Some(&ip) = peer.addresses.first() {
        lines.push(format!("  - ipBlock: {{cidr: \"{}\"}}", IpNet::from(ip)));
    }
    let ports =
        ports(flow).map(|(protocol, port)| format!("{{protocol: {protocol}, port: {port}}}"));
    lines.push(format!("  ports: [{}]", ports.join(", ")));
    lines
}

fn cilium_rule(flow: &Flow<'_>) -> Vec<String> {
    let way = flow.by_side("to", "from");
    let peer = flow.peer();
    let peers = match (peer.pod, peer.addresses.first()) {
        (Some((pod, _)), _) => {
            format!(
                "- {way}Endpoints: [{{matchLabels: {{io.kubernetes.pod.namespace: {:?}}}}}]",
                pod.metadata.namespace
            )
        }
        (None, Some(&ip)) if !peer.is_the_node => format!("- {way}CIDR: [\"{}\"]", IpNet::from(ip)),
        _ => format!("- {way}Entities: [host, world]"),
    };
    let ports =
        ports(flow).map(|(protocol, port)| format!("{{protocol: {protocol}, port: \"{port}\"}}"));
    vec![peers, format!("  toPorts: [{{ports: [{}]}}]", ports.join(", "))]
}

fn calico_rule(flow: &Flow<'_>) -> Vec<String> {
    let each = ports(flow).map(|(protocol, port)| {
        format!("- {{action: Allow, protocol: {protocol}, destination: {{ports: [{port}]}}}}")
    });
    each.into()
}
