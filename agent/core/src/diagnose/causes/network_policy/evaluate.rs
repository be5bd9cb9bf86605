//! Evaluates Kubernetes' NetworkPolicies for the way from one pod to its nameserver.
//!
//! A pod that no policy selects for a direction is open in it. Once one does, a packet passes only if
//! some rule of some such policy allows it. Both the client's egress and the DNS pod's ingress must do so.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    diagnose::reader::Reader,
    model::{
        PolicyDenial, PolicySide, Reading,
        kubernetes::{ApiObject, Labels, Metadata, ObjectFilter, Pod, Scope},
    },
    phrases::{listed, quoted},
    wire::packet::Transport,
};

/// The label that Kubernetes gives every namespace, with its name.
const NAME_LABEL: &str = "kubernetes.io/metadata.name";

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Namespace {
    metadata: Metadata,
}

impl ApiObject for Namespace {
    const RESOURCE: &str = "v1/namespaces";
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct NetworkPolicy {
    metadata: Metadata,
    spec: PolicySpec,
}

impl ApiObject for NetworkPolicy {
    const RESOURCE: &str = "networking.k8s.io/v1/networkpolicies";
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct PolicySpec {
    pod_selector: Selector,
    /// The API server fills these in for a policy that states none.
    policy_types: Vec<String>,
    ingress: Vec<PolicyRule>,
    egress: Vec<PolicyRule>,
}

/// A list that is empty restricts nothing.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct PolicyRule {
    #[serde(alias = "from", alias = "to")]
    peers: Vec<PolicyPeer>,
    ports: Vec<PolicyPort>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct PolicyPeer {
    ip_block: Option<IpBlock>,
    namespace_selector: Option<Selector>,
    pod_selector: Option<Selector>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct IpBlock {
    cidr: String,
    except: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct PolicyPort {
    protocol: Option<String>,
    port: Option<PortOrName>,
    end_port: Option<i32>,
}

#[derive(Deserialize, Serialize)]
#[serde(untagged)]
enum PortOrName {
    Number(i32),
    Name(String),
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Selector {
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Selector {
    fn matches(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|Requirement { key, operator, values }| {
                match (operator.as_str(), labels.get(key)) {
                    ("In", value) => value.is_some_and(|value| values.contains(value)),
                    ("NotIn", value) => value.is_none_or(|value| !values.contains(value)),
                    ("Exists", value) => value.is_some(),
                    (_, value) => value.is_none(),
                }
            })
    }
}

/// The server that a pod asks.
#[derive(Clone, Copy)]
pub enum Nameserver {
    /// Cluster DNS, by this address if that is known.
    ClusterDns(Option<IpAddr>),
    Other(IpAddr),
}

/// One end of a query: a pod, or an address that is no pod's.
struct Party<'a> {
    /// The pod, with its namespace's labels.
    pod: Option<(&'a Pod, &'a Labels)>,
    addresses: Vec<IpAddr>,
}

impl<'a> Party<'a> {
    fn of(pod: &'a Pod, namespace: &'a Labels) -> Self {
        Self { pod: Some((pod, namespace)), addresses: pod.addresses() }
    }

    /// The port on which it serves DNS, with that port's name if it has one.
    fn dns_port(&self, transport: Transport) -> (i32, Option<&str>) {
        let mut ports = self
            .pod
            .iter()
            .flat_map(|(pod, _)| &pod.spec.containers)
            .flat_map(|container| &container.ports);
        let port = ports.find(|port| {
            let is_dns = port.container_port == 53
                || matches!(port.name.as_deref(), Some("dns" | "dns-tcp" | "dns-udp"));
            is_dns && port.protocol.as_deref().unwrap_or("TCP") == transport.name()
        });
        port.map_or((53, None), |port| (port.container_port, port.name.as_deref()))
    }
}

/// What keeps `pod` from its nameserver, with at most one denial for each side.
pub fn denials_of(
    pod: &Pod,
    nameserver: Nameserver,
    reader: &Reader<'_>,
) -> Reading<Vec<PolicyDenial>> {
    let home = &pod.metadata.namespace;
    let own = reader.list::<NetworkPolicy>(Scope::Namespace(home.clone()), ObjectFilter::All);
    let of_dns = reader.list::<NetworkPolicy>(Scope::ClusterDns, ObjectFilter::All);
    let dns_pods = reader.dns_pods()?;
    let mut policies = own?;
    policies.extend(of_dns?.into_iter().filter(|policy| policy.metadata.namespace != *home));
    if policies.is_empty() {
        return Ok(Vec::new());
    }

    let labels_of = |name: &str| {
        Ok(reader.get::<Namespace>(Scope::Cluster, name)?.unwrap_or_default().metadata.labels)
    };
    let own_labels: Reading<Labels> = labels_of(home);
    let dns_labels =
        dns_pods.first().map_or(Ok(Labels::new()), |pod| labels_of(&pod.metadata.namespace))?;
    let servers =
        servers(nameserver, dns_pods.iter().map(|pod| Party::of(pod, &dns_labels)).collect());
    Ok(denials(&policies, &Party::of(pod, &own_labels?), &servers))
}

/// Those that a pod's queries go to.
fn servers(nameserver: Nameserver, mut dns_pods: Vec<Party<'_>>) -> Vec<Party<'_>> {
    let ip = match nameserver {
        // A node-local cache is reached by its address, and is no pod.
        Nameserver::ClusterDns(Some(IpAddr::V4(ip))) if ip.is_link_local() => ip.into(),
        Nameserver::Other(ip) => ip,
        Nameserver::ClusterDns(_) => {
            // A pod that has no address yet gets no queries.
            dns_pods.retain(|party| !party.addresses.is_empty());
            return dns_pods;
        }
    };
    let named = dns_pods.into_iter().find(|party| party.addresses.contains(&ip));
    vec![named.unwrap_or(Party { pod: None, addresses: vec![ip] })]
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
    let (subject, peer) =
        if side == PolicySide::Egress { (client, server) } else { (server, client) };
    let (pod, _) = subject.pod?;
    let selecting: Vec<_> = policies.iter().filter(|policy| policy.isolates(pod, side)).collect();
    let first = &selecting.first()?.metadata;
    let mut transports = vec![Transport::Udp, Transport::Tcp];
    transports.retain(|&transport| {
        !selecting.iter().any(|policy| policy.allows(side, peer, server, transport))
    });
    if transports.is_empty() {
        return None;
    }

    let names: Vec<_> =
        selecting.iter().map(|it| format!("{}/{}", first.namespace, it.metadata.name)).collect();
    let (noun, verb) = if names.len() == 1 {
        ("The NetworkPolicy", "selects")
    } else {
        ("The NetworkPolicies", "select")
    };
    let client = client.pod.map(|(pod, _)| &pod.metadata)?;
    let client = format!("{}/{}", client.namespace, client.name);
    let effect = match side {
        PolicySide::Egress => {
            format!("{client} for egress, and no rule lets it reach its nameserver")
        }
        PolicySide::Ingress => {
            format!("the DNS pods for ingress, and no rule lets {client} reach them")
        }
    };
    let over = Vec::from_iter(transports.iter().map(|it| it.name())).join(" or ");
    Some(PolicyDenial {
        message: format!("{noun} {} {verb} {effect} over {over}", listed(&names)),
        next_step: format!(
            "Add a rule for DNS to its {side} with `kubectl -n {} edit networkpolicy {}`",
            quoted(&first.namespace),
            quoted(&first.name)
        ),
        rule: rule_to_add(side, peer, server),
        side,
        policies: names,
        transports,
    })
}

impl NetworkPolicy {
    /// Whether it selects `pod` for that side.
    fn isolates(&self, pod: &Pod, side: PolicySide) -> bool {
        self.spec.policy_types.iter().any(|it| it.eq_ignore_ascii_case(side.into()))
            && self.metadata.namespace == pod.metadata.namespace
            && self.spec.pod_selector.matches(&pod.metadata.labels)
    }

    /// Whether one of its rules lets DNS pass between the pod that it selects and `peer`.
    fn allows(
        &self,
        side: PolicySide,
        peer: &Party<'_>,
        server: &Party<'_>,
        transport: Transport,
    ) -> bool {
        let rules = if side == PolicySide::Egress { &self.spec.egress } else { &self.spec.ingress };
        rules.iter().any(|PolicyRule { peers, ports }| {
            (peers.is_empty() || peers.iter().any(|it| it.is(peer, &self.metadata.namespace)))
                && (ports.is_empty() || ports.iter().any(|it| it.is(server, transport)))
        })
    }
}

impl PolicyPeer {
    /// Whether it stands for `party`, in a policy of the namespace `home`.
    fn is(&self, party: &Party<'_>, home: &str) -> bool {
        if let Some(block) = &self.ip_block {
            let has = |cidr: &String, ip| cidr.parse::<IpNet>().is_ok_and(|net| net.contains(ip));
            return party
                .addresses
                .iter()
                .any(|ip| has(&block.cidr, ip) && !block.except.iter().any(|cidr| has(cidr, ip)));
        }
        let Some((pod, namespace)) = party.pod else { return false };
        self.namespace_selector
            .as_ref()
            .map_or(pod.metadata.namespace == home, |it| it.matches(namespace))
            && self.pod_selector.as_ref().is_none_or(|it| it.matches(&pod.metadata.labels))
    }
}

impl PolicyPort {
    fn is(&self, server: &Party<'_>, transport: Transport) -> bool {
        let (number, name) = server.dns_port(transport);
        let is_that_port = match &self.port {
            None => true,
            Some(PortOrName::Number(first)) => {
                (*first..=self.end_port.unwrap_or(*first)).contains(&number)
            }
            Some(PortOrName::Name(wanted)) => name == Some(wanted),
        };
        is_that_port && self.protocol.as_deref().unwrap_or("TCP") == transport.name()
    }
}

/// The lines of YAML for a rule that lets DNS pass to or from `peer`.
fn rule_to_add(side: PolicySide, peer: &Party<'_>, server: &Party<'_>) -> Vec<String> {
    let mut lines = vec![if side == PolicySide::Egress { "- to:" } else { "- from:" }.to_owned()];
    if let Some((Pod { metadata, .. }, _)) = peer.pod {
        lines.push(format!(
            "  - namespaceSelector: {{matchLabels: {{{NAME_LABEL}: {:?}}}}}",
            metadata.namespace
        ));
        if let Some(app) = metadata.labels.get("k8s-app")
            && side == PolicySide::Egress
        {
            lines.push(format!("    podSelector: {{matchLabels: {{k8s-app: {app:?}}}}}"));
        }
    } else if let Some(&ip) = peer.addresses.first() {
        lines.push(format!("  - ipBlock: {{cidr: \"{}\"}}", IpNet::from(ip)));
    }
    let (udp, _) = server.dns_port(Transport::Udp);
    let (tcp, _) = server.dns_port(Transport::Tcp);
    lines
        .push(format!("  ports: [{{protocol: UDP, port: {udp}}}, {{protocol: TCP, port: {tcp}}}]"));
    lines
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;

    fn object<K: DeserializeOwned>(json: Value) -> K {
        serde_json::from_value(json).unwrap()
    }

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
            "metadata": {"namespace": "shop", "name": "api-1", "labels": {"app": "api"}},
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
            let found = servers(
                if is_own_choice {
                    Nameserver::Other(nameserver.parse().unwrap())
                } else {
                    Nameserver::ClusterDns(nameserver.parse().ok())
                },
                dns_pods,
            );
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
