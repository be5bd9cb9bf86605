//! CiliumNetworkPolicy and its cluster-wide twin. A rule that denies comes before every rule that allows.

use serde::{Deserialize, Serialize};

use super::flow::{
    Action, Fit, Flow, IpBlock, NAME_LABEL, OtherFields, Party, Policy, Port, Requirement,
    Selector, Stance, Tier, USUAL_ORDER,
};
use crate::model::kubernetes::{ApiObject, Metadata};

pub const KINDS: [(&str, &str); 2] = [
    ("CiliumNetworkPolicy", "ciliumnetworkpolicy"),
    ("CiliumClusterwideNetworkPolicy", "ciliumclusterwidenetworkpolicy"),
];

#[derive(Deserialize, Serialize)]
pub struct CiliumPolicy<const IS_CLUSTER_WIDE: bool> {
    metadata: Metadata,
    spec: Option<Spec>,
    #[serde(default)]
    specs: Vec<Spec>,
}

impl<const IS_CLUSTER_WIDE: bool> ApiObject for CiliumPolicy<IS_CLUSTER_WIDE> {
    const RESOURCE: &str = if IS_CLUSTER_WIDE {
        "cilium.io/v2/ciliumclusterwidenetworkpolicies"
    } else {
        "cilium.io/v2/ciliumnetworkpolicies"
    };
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    /// A policy for nodes has none.
    endpoint_selector: Option<Endpoints>,
    egress: Vec<Rule>,
    egress_deny: Vec<Rule>,
    ingress: Vec<Rule>,
    ingress_deny: Vec<Rule>,
    enable_default_deny: DefaultDeny,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct DefaultDeny {
    egress: Option<bool>,
    ingress: Option<bool>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    #[serde(alias = "toEndpoints", alias = "fromEndpoints")]
    endpoints: Option<Vec<Endpoints>>,
    #[serde(alias = "toEntities", alias = "fromEntities")]
    entities: Option<Vec<Entity>>,
    #[serde(alias = "toCIDR", alias = "fromCIDR")]
    ranges: Option<Vec<String>>,
    #[serde(alias = "toCIDRSet", alias = "fromCIDRSet")]
    blocks: Option<Vec<IpBlock>>,
    to_ports: Vec<PortRule>,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
enum Entity {
    #[serde(alias = "all")]
    All,
    #[serde(alias = "cluster")]
    Cluster,
    #[serde(alias = "host")]
    Host,
    #[serde(alias = "world")]
    World,
    #[serde(other)]
    Other,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct PortRule {
    ports: Vec<Ports>,
    rules: ProxyRules,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct ProxyRules {
    dns: Vec<AllowedNames>,
}

/// The proxy itself is asked what it allows, so the names are not kept.
#[derive(Deserialize, Serialize)]
struct AllowedNames {}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Ports {
    port: Option<Port>,
    end_port: Option<i32>,
    protocol: Option<String>,
}

/// A selector, with Cilium's special labels sorted out as it is read.
#[derive(Default, Deserialize, Serialize)]
#[serde(from = "WrittenEndpoints")]
struct Endpoints {
    pod: Vec<Requirement>,
    namespace: Vec<Requirement>,
    has_other_labels: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WrittenEndpoints {
    #[serde(flatten)]
    selector: Selector,
    pod: Vec<Requirement>,
    namespace: Vec<Requirement>,
    has_other_labels: bool,
}

impl From<WrittenEndpoints> for Endpoints {
    fn from(
        WrittenEndpoints { selector, pod, namespace, has_other_labels }: WrittenEndpoints,
    ) -> Self {
        let mut endpoints = Self { pod, namespace, has_other_labels };
        let labels = selector
            .match_labels
            .into_iter()
            .map(|(key, value)| Requirement::new(&key, "In", vec![value]));
        for Requirement { key, operator, values } in labels.chain(selector.match_expressions) {
            let key = key.trim_start_matches("k8s:").trim_start_matches("any:");
            let on = |key| Requirement::new(key, &operator, values);
            if key == "io.kubernetes.pod.namespace" {
                endpoints.namespace.push(on(NAME_LABEL));
            } else if let Some(key) = key.strip_prefix("io.cilium.k8s.namespace.labels.") {
                endpoints.namespace.push(on(key));
            } else if key.starts_with("io.cilium.") || key.contains(':') {
                endpoints.has_other_labels = true;
            } else {
                endpoints.pod.push(on(key));
            }
        }
        endpoints
    }
}

impl Endpoints {
    /// `home` is the policy's namespace, which counts unless the selector says something about namespaces.
    fn fit(&self, party: &Party<'_>, home: &str) -> Fit {
        let Some((pod, namespace)) = party.pod else { return Fit::maybe_if(self.has_other_labels) };
        let matches =
            (home.is_empty() || !self.namespace.is_empty() || home == pod.metadata.namespace)
                && self.namespace.iter().all(|it| it.is_met_by(namespace))
                && self.pod.iter().all(|it| it.is_met_by(&pod.metadata.labels));
        if self.has_other_labels { Fit::maybe_if(matches) } else { matches.into() }
    }
}

impl Entity {
    fn fit(self, party: &Party<'_>) -> Fit {
        match (self, party.pod, party.is_the_node) {
            (Self::All, ..)
            | (Self::Cluster, Some(_), _)
            | (Self::Cluster | Self::Host, _, true)
            | (Self::World, None, false) => Fit::Yes,
            (_, Some(_), _) => Fit::No,
            (_, None, _) => Fit::Maybe,
        }
    }
}

impl Rule {
    fn fit(&self, flow: &Flow<'_>, home: &str) -> Fit {
        let peer = flow.peer();
        let in_range =
            |cidr: &String| flow.peer_is_in(&IpBlock { cidr: cidr.clone(), except: Vec::new() });
        let others = self.others.keys().filter_map(|field| match &**field {
            "authentication" => None,
            "icmps" => Some(Fit::No),
            "toFQDNs" | "toGroups" | "toNodes" | "fromNodes" => {
                Some(Fit::maybe_if(peer.pod.is_none()))
            }
            _ => Some(Fit::Maybe),
        });
        let known = [
            self.endpoints.as_ref().map(|all| Fit::any(all.iter().map(|it| it.fit(peer, home)))),
            self.entities.as_ref().map(|all| Fit::any(all.iter().map(|it| it.fit(peer)))),
            self.ranges.as_ref().map(|all| Fit::any(all.iter().map(in_range))),
            self.blocks.as_ref().map(|all| Fit::any(all.iter().map(|it| flow.peer_is_in(it)))),
        ];
        // Ports alone stand for every peer, and a rule that is empty for none.
        let peer = known
            .into_iter()
            .flatten()
            .chain(others)
            .max()
            .unwrap_or((!self.to_ports.is_empty()).into());
        let ports = self
            .to_ports
            .iter()
            .map(|rule| Fit::any_unless_empty(rule.ports.iter().map(|it| it.fit(flow))));
        peer.min(Fit::any_unless_empty(ports))
    }
}

impl Ports {
    fn fit(&self, flow: &Flow<'_>) -> Fit {
        let is_that_port = self.port.as_ref().is_none_or(|port| {
            matches!(port, Port::Number(0)) || flow.goes_to(port, self.end_port)
        });
        let protocol = self.protocol.as_deref().filter(|it| !matches!(*it, "" | "ANY"));
        (is_that_port && protocol.is_none_or(|it| it == flow.transport.name())).into()
    }
}

impl<const IS_CLUSTER_WIDE: bool> Policy for CiliumPolicy<IS_CLUSTER_WIDE> {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn proxy_for(&self, client: &Party<'_>) -> Option<((&'static str, &'static str), &Metadata)> {
        let home = &*self.metadata.namespace;
        let proxies = |spec: &Spec| {
            spec.endpoint_selector.as_ref().is_some_and(|it| it.fit(client, home) == Fit::Yes)
                && spec.egress.iter().flat_map(|it| &it.to_ports).any(|it| !it.rules.dns.is_empty())
        };
        let is_here = IS_CLUSTER_WIDE || client.pod?.0.metadata.namespace == home;
        (is_here && self.spec.iter().chain(&self.specs).any(proxies))
            .then_some((KINDS[usize::from(IS_CLUSTER_WIDE)], &self.metadata))
    }

    fn stances(&self, flow: &Flow<'_>) -> Vec<Stance<'_>> {
        let home = &*self.metadata.namespace;
        let subject = flow.subject();
        let is_here =
            subject.pod.is_some_and(|(pod, _)| IS_CLUSTER_WIDE || pod.metadata.namespace == home);
        let mut stances = Vec::new();
        for spec in self.spec.iter().chain(&self.specs).filter(|_| is_here) {
            let selects =
                spec.endpoint_selector.as_ref().map_or(Fit::No, |it| it.fit(subject, home));
            let by_default =
                flow.by_side(spec.enable_default_deny.egress, spec.enable_default_deny.ingress);
            for (rules, action, order) in [
                (flow.by_side(&spec.egress_deny, &spec.ingress_deny), Action::Deny, f64::MIN),
                (flow.by_side(&spec.egress, &spec.ingress), Action::Allow, USUAL_ORDER),
            ] {
                stances.push(Stance {
                    kind: KINDS[usize::from(IS_CLUSTER_WIDE)],
                    metadata: &self.metadata,
                    tier: Tier::Namespace,
                    order,
                    isolates: selects.min((!rules.is_empty() && by_default != Some(false)).into()),
                    rules: rules
                        .iter()
                        .map(|rule| (selects.min(rule.fit(flow, home)), action))
                        .collect(),
                });
            }
        }
        stances
    }
}
