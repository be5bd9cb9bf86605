//! Evaluates Kubernetes' NetworkPolicies for the way from one pod to its nameserver.
//!
//! A pod that no policy selects for a direction is open in it. Once one does, a packet passes only
//! if some rule of some such policy allows it. Both the client's egress and the DNS pod's ingress
//! must do so.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use ipnet::IpNet;
use k8s_openapi::{
    api::{
        core::v1::{Namespace, Pod, Service},
        networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort},
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::{
    Api, ResourceExt,
    api::ListParams,
    core::{Selector, SelectorExt},
};
use whydns_core::{
    history::ResolvConfReport,
    phrases::{listed, quoted},
    wire::packet::Transport,
};

use super::{
    list,
    settings::{policy_of, why_not_cluster_dns},
};
use crate::{
    client::remote::{ApiServer, ask},
    protocol::{
        answers::{PolicyDenial, PolicySide},
        dns_service::addresses,
        kubernetes::is_on_host_network,
    },
};

type Labels = BTreeMap<String, String>;

/// The label that Kubernetes gives every namespace, with its name.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// One end of a query: a pod, or an address that is no pod's.
struct Party<'a> {
    /// The pod, with its namespace's labels.
    pod: Option<(&'a Pod, &'a Labels)>,
    addresses: Vec<IpAddr>,
}

impl<'a> Party<'a> {
    fn of(pod: &'a Pod, namespace: &'a Labels) -> Self {
        let reported = pod.status.iter().flat_map(|status| status.pod_ips.iter().flatten());
        Self { pod: Some((pod, namespace)), addresses: addresses(reported.map(|it| &it.ip)) }
    }

    /// The port on which it serves DNS, with that port's name if it has one.
    fn dns_port(&self, transport: Transport) -> (i32, Option<&str>) {
        let containers =
            self.pod.iter().flat_map(|(pod, _)| &pod.spec).flat_map(|it| &it.containers);
        let mut ports = containers.flat_map(|container| container.ports.iter().flatten());
        let port = ports.find(|port| {
            let is_dns =
                port.container_port == 53 || port.name.iter().any(|it| it.starts_with("dns"));
            is_dns && port.protocol.as_deref().unwrap_or("TCP") == transport.name()
        });
        port.map_or((53, None), |port| (port.container_port, port.name.as_deref()))
    }
}

/// Finds what keeps `pod` from its nameserver.
pub async fn read(
    cluster: &ApiServer,
    pod: &Pod,
    resolv_conf: Option<&ResolvConfReport>,
) -> Result<Vec<PolicyDenial>> {
    // What a policy does to a pod on the node's own network is left to each CNI, and most do nothing.
    if is_on_host_network(pod) {
        return Ok(Vec::new());
    }
    let home = pod.namespace().unwrap_or_default();
    let mut policies: Vec<NetworkPolicy> = list(cluster, &home, ListParams::default()).await?;
    let dns = cluster.dns_home().await;
    if home != dns.namespace {
        policies.extend(list(cluster, &dns.namespace, ListParams::default()).await?);
    }
    if policies.is_empty() {
        return Ok(Vec::new());
    }
    let namespaces = Api::<Namespace>::all(cluster.client.clone());
    let labels_of = async |name: &str| {
        let act = format!("get the namespace {name}");
        anyhow::Ok(ask(&act, namespaces.get_metadata(name)).await?.labels().clone())
    };
    let (own_labels, dns_labels, dns_pods) = tokio::try_join!(
        labels_of(&home),
        labels_of(&dns.namespace),
        list::<Pod>(cluster, &dns.namespace, dns.pods()),
    )?;
    let nameserver = resolv_conf.and_then(|file| file.nameservers.first().copied());
    let is_own_choice = match nameserver {
        Some(ip) if policy_of(pod) == "None" => {
            let services: Vec<Service> = list(cluster, &dns.namespace, dns.services()).await?;
            let specs = services.iter().flat_map(|service| &service.spec);
            !addresses(specs.flat_map(|spec| spec.cluster_ips.iter().flatten())).contains(&ip)
        }
        _ => why_not_cluster_dns(pod).is_some(),
    };
    let dns_pods = dns_pods.iter().map(|it| Party::of(it, &dns_labels)).collect();
    let servers = servers(nameserver, is_own_choice, dns_pods);
    Ok(denials(&policies, &Party::of(pod, &own_labels), &servers))
}

/// Those that a pod's queries go to. `is_own_choice` says that its first `nameserver` is not the
/// DNS Service, by the pod's own settings.
fn servers(
    nameserver: Option<IpAddr>,
    is_own_choice: bool,
    mut dns_pods: Vec<Party<'_>>,
) -> Vec<Party<'_>> {
    // A node-local cache, or the node's own resolver, is reached by its address and is no pod.
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V4(ip) if ip.is_link_local());
    if let Some(ip) = nameserver.filter(|ip| is_own_choice || is_link_local(ip)) {
        let named = dns_pods.into_iter().find(|it| it.addresses.contains(&ip));
        return vec![named.unwrap_or(Party { pod: None, addresses: vec![ip] })];
    }
    // A pod that has no address yet gets no queries.
    dns_pods.retain(|it| !it.addresses.is_empty());
    dns_pods
}

/// For each side, the first of the `servers` that the policies keep `client` from.
fn denials(
    policies: &[NetworkPolicy],
    client: &Party<'_>,
    servers: &[Party<'_>],
) -> Vec<PolicyDenial> {
    let on_side = |side| servers.iter().find_map(|server| denial(policies, side, client, server));
    [PolicySide::Egress, PolicySide::Ingress].into_iter().filter_map(on_side).collect()
}

fn denial(
    policies: &[NetworkPolicy],
    side: PolicySide,
    client: &Party<'_>,
    server: &Party<'_>,
) -> Option<PolicyDenial> {
    let subject = if side == PolicySide::Egress { client } else { server };
    let peer = if side == PolicySide::Egress { server } else { client };
    let (pod, _) = subject.pod?;
    let selecting: Vec<_> = policies.iter().filter(|policy| isolates(policy, pod, side)).collect();
    let first = selecting.first()?;
    let is_denied = |&transport: &Transport| {
        !selecting.iter().any(|policy| allows(policy, side, peer, server, transport))
    };
    let transports: Vec<_> =
        [Transport::Udp, Transport::Tcp].into_iter().filter(is_denied).collect();
    transports.first()?;

    let namespace = first.namespace().unwrap_or_default();
    let names: Vec<_> =
        selecting.iter().map(|it| format!("{namespace}/{}", it.name_any())).collect();
    let (noun, verb) = match names.len() {
        1 => ("The NetworkPolicy", "selects"),
        _ => ("The NetworkPolicies", "select"),
    };
    let effect = match side {
        PolicySide::Egress => "this pod for egress, and no rule lets it reach its nameserver",
        PolicySide::Ingress => "the DNS pods for ingress, and no rule lets this pod reach them",
    };
    let over = transports.iter().map(|it| it.name()).collect::<Vec<_>>().join(" or ");
    Some(PolicyDenial {
        message: format!("{noun} {} {verb} {effect} over {over}", listed(&names)),
        next_step: format!(
            "Add a rule for DNS to its {side} with `kubectl -n {} edit networkpolicy {}`",
            quoted(&namespace),
            quoted(&first.name_any())
        ),
        rule: rule_to_add(side, peer, server),
        side,
        policies: names,
        transports,
    })
}

fn selects(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    selector.is_none_or(|it| Selector::try_from(it.clone()).is_ok_and(|it| it.matches(labels)))
}

/// Whether `policy` selects `pod` for that side.
fn isolates(policy: &NetworkPolicy, pod: &Pod, side: PolicySide) -> bool {
    let Some(spec) = &policy.spec else { return false };
    // The API server fills in the types of a policy that states none.
    let has_side =
        spec.policy_types.iter().flatten().any(|it| it.eq_ignore_ascii_case(side.into()));
    has_side
        && policy.namespace() == pod.namespace()
        && selects(spec.pod_selector.as_ref(), pod.labels())
}

/// Whether a rule of `policy` lets DNS pass between the pod that it selects and `peer`.
fn allows(
    policy: &NetworkPolicy,
    side: PolicySide,
    peer: &Party<'_>,
    server: &Party<'_>,
    transport: Transport,
) -> bool {
    let fits = |peers: &Option<Vec<NetworkPolicyPeer>>, ports: &Option<Vec<NetworkPolicyPort>>| {
        any_or_none(peers, |it| is_peer(it, policy, peer))
            && any_or_none(ports, |it| is_port(it, server, transport))
    };
    policy.spec.iter().any(|spec| match side {
        PolicySide::Egress => spec.egress.iter().flatten().any(|rule| fits(&rule.to, &rule.ports)),
        PolicySide::Ingress => {
            spec.ingress.iter().flatten().any(|rule| fits(&rule.from, &rule.ports))
        }
    })
}

/// A list in a rule that is missing or empty restricts nothing.
fn any_or_none<T>(items: &Option<Vec<T>>, fits: impl Fn(&T) -> bool) -> bool {
    items.as_ref().is_none_or(|items| items.is_empty() || items.iter().any(fits))
}

fn is_peer(wanted: &NetworkPolicyPeer, policy: &NetworkPolicy, party: &Party<'_>) -> bool {
    if let Some(block) = &wanted.ip_block {
        let has = |cidr: &String, ip| cidr.parse::<IpNet>().is_ok_and(|net| net.contains(ip));
        let is_excepted = |ip| block.except.iter().flatten().any(|cidr| has(cidr, ip));
        return party.addresses.iter().any(|ip| has(&block.cidr, ip) && !is_excepted(ip));
    }
    party.pod.is_some_and(|(pod, namespace)| {
        let is_in_namespace = match &wanted.namespace_selector {
            Some(selector) => selects(Some(selector), namespace),
            None => pod.namespace() == policy.namespace(),
        };
        is_in_namespace && selects(wanted.pod_selector.as_ref(), pod.labels())
    })
}

fn is_port(wanted: &NetworkPolicyPort, server: &Party<'_>, transport: Transport) -> bool {
    let (number, name) = server.dns_port(transport);
    let is_that_port = match &wanted.port {
        None => true,
        Some(IntOrString::Int(first)) => {
            (*first..=wanted.end_port.unwrap_or(*first)).contains(&number)
        }
        Some(IntOrString::String(wanted)) => name == Some(wanted),
    };
    is_that_port && wanted.protocol.as_deref().unwrap_or("TCP") == transport.name()
}

/// The lines of YAML for a rule that lets DNS pass to or from `peer`.
fn rule_to_add(side: PolicySide, peer: &Party<'_>, server: &Party<'_>) -> Vec<String> {
    let mut lines = vec![if side == PolicySide::Egress { "- to:" } else { "- from:" }.to_owned()];
    match (peer.pod, peer.addresses.first()) {
        (Some((pod, _)), _) => {
            let namespace = pod.namespace().unwrap_or_default();
            lines.push(format!(
                "  - namespaceSelector: {{matchLabels: {{{NAME_LABEL}: {namespace:?}}}}}"
            ));
            let app = pod.labels().get("k8s-app").filter(|_| side == PolicySide::Egress);
            lines.extend(
                app.map(|app| format!("    podSelector: {{matchLabels: {{k8s-app: {app:?}}}}}")),
            );
        }
        (None, ip) => {
            lines.extend(ip.map(|&ip| format!("  - ipBlock: {{cidr: \"{}\"}}", IpNet::from(ip))))
        }
    }
    let (udp, _) = server.dns_port(Transport::Udp);
    let (tcp, _) = server.dns_port(Transport::Tcp);
    lines
        .push(format!("  ports: [{{protocol: UDP, port: {udp}}}, {{protocol: TCP, port: {tcp}}}]"));
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::client::config::object;

    fn policy(namespace: &str, name: &str, spec: Value) -> NetworkPolicy {
        object(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec}))
    }

    fn egress(rules: Value) -> NetworkPolicy {
        policy(
            "shop",
            "out",
            json!({"podSelector": {}, "policyTypes": ["Egress"], "egress": rules}),
        )
    }

    fn judge(policies: &[NetworkPolicy]) -> Vec<PolicyDenial> {
        let client = object(json!({
            "metadata": {"namespace": "shop", "labels": {"app": "api"}},
            "status": {"podIPs": [{"ip": "10.0.1.4"}]},
        }));
        let ports = json!([
            {"name": "dns", "containerPort": 53, "protocol": "UDP"},
            {"name": "dns-tcp", "containerPort": 53},
        ]);
        let server = object(json!({
            "metadata": {"namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}},
            "spec": {"containers": [{"name": "coredns", "ports": ports}]},
            "status": {"podIPs": [{"ip": "10.0.2.4"}]},
        }));
        let labels = |name: &str| Labels::from([(NAME_LABEL.into(), name.into())]);
        let dns_labels = labels("kube-system");
        denials(policies, &Party::of(&client, &labels("shop")), &[Party::of(&server, &dns_labels)])
    }

    #[test]
    fn policies_are_judged_only_for_the_servers_that_the_pod_can_ask() {
        let pods: [Pod; 2] =
            [object(json!({"status": {"podIPs": [{"ip": "10.0.2.4"}]}})), object(json!({}))];
        let labels = Labels::new();
        for (nameserver, is_own_choice, expected, is_a_pod) in [
            ("172.20.0.10", false, "10.0.2.4", true),
            ("10.0.2.4", true, "10.0.2.4", true),
            ("192.0.2.8", true, "192.0.2.8", false),
        ] {
            let dns_pods = pods.iter().map(|it| Party::of(it, &labels)).collect();
            let found = servers(nameserver.parse().ok(), is_own_choice, dns_pods);
            assert_eq!(found.len(), 1, "{nameserver}");
            assert_eq!(found[0].addresses, [expected.parse::<IpAddr>().unwrap()]);
            assert_eq!(found[0].pod.is_some(), is_a_pod);
        }
    }

    #[test]
    fn each_kind_of_peer_and_port_means_what_it_does_to_kubernetes() {
        let system = json!({"matchLabels": {NAME_LABEL: "kube-system"}});
        let dns = json!({"matchExpressions": [{"key": "k8s-app", "operator": "In", "values": ["kube-dns"]}]});
        let block = |cidr, except| json!([{"to": [{"ipBlock": {"cidr": cidr, "except": except}}]}]);
        for (rules, denied) in [
            (json!([]), "UDP TCP"),
            (json!([{}]), ""),
            (json!([{"to": [], "ports": []}]), ""),
            (json!([{"to": [{"namespaceSelector": {}}]}]), ""),
            (json!([{"to": [{"namespaceSelector": system, "podSelector": dns}]}]), ""),
            // A pod selector by itself looks only in the policy's own namespace.
            (json!([{"to": [{"podSelector": dns}]}]), "UDP TCP"),
            (
                json!([{"to": [{"namespaceSelector": {"matchLabels": {"name": "kube-system"}}}]}]),
                "UDP TCP",
            ),
            // A port is TCP unless it says otherwise.
            (json!([{"ports": [{"port": 53}]}]), "UDP"),
            (json!([{"ports": [{"port": "dns", "protocol": "UDP"}]}]), "TCP"),
            (json!([{"ports": [{"port": 1, "endPort": 99}, {"protocol": "UDP"}]}]), ""),
            (json!([{"ports": [{"port": 443}]}, {"to": [{"podSelector": {}}]}]), "UDP TCP"),
            (block("0.0.0.0/0", json!([])), ""),
            (block("0.0.0.0/0", json!(["10.0.0.0/8"])), "UDP TCP"),
            // A policy sees the packet after its translation, so the Service's address is of no use.
            (block("172.20.0.10/32", json!([])), "UDP TCP"),
        ] {
            let denials = judge(&[egress(rules.clone())]);
            let transports = denials.iter().flat_map(|it| &it.transports).map(|it| it.name());
            assert_eq!(Vec::from_iter(transports).join(" "), denied, "{rules}");
        }
    }

    #[test]
    fn only_the_policies_that_select_the_pod_for_that_side_are_named() {
        let for_egress = |selector| json!({"podSelector": selector, "policyTypes": ["Egress"]});
        let mut policies = vec![
            policy("shop", "others", for_egress(json!({"matchLabels": {"app": "db"}}))),
            policy("shop", "in", json!({"podSelector": {}, "policyTypes": ["Ingress"]})),
            policy("kube-system", "theirs", for_egress(json!({}))),
        ];
        assert!(judge(&policies).is_empty());
        policies.push(egress(json!([])));
        policies.push(policy(
            "kube-system",
            "closed",
            json!({"podSelector": {}, "policyTypes": ["Ingress"]}),
        ));
        insta::assert_snapshot!(serde_json::to_string_pretty(&judge(&policies)).unwrap());
        // Policies only ever add to what is allowed.
        policies.push(egress(json!([{}])));
        assert_eq!(
            Vec::from_iter(judge(&policies).iter().map(|it| it.side)),
            [PolicySide::Ingress]
        );
    }
}
