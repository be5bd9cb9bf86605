//! AdminNetworkPolicy, its baseline, and the two kinds called ClusterNetworkPolicy that have succeeded them.
//! They isolate nothing, and the first rule that fits decides.

use serde::{Deserialize, Serialize};

use super::flow::{
    Action, Fit, Flow, IpBlock, OtherFields, Party, Policy, Port, Selector, Stance, Tier,
};
use crate::model::kubernetes::{ApiObject, Metadata};

pub const ADMIN: usize = 0;
pub const BASELINE: usize = 1;
pub const CLUSTER: usize = 2;
pub const OF_EKS: usize = 3;

/// Each kind's resource, name, and name for kubectl.
const KINDS: [(&str, &str, &str); 4] = [
    (
        "policy.networking.k8s.io/v1alpha1/adminnetworkpolicies",
        "AdminNetworkPolicy",
        "adminnetworkpolicy",
    ),
    (
        "policy.networking.k8s.io/v1alpha1/baselineadminnetworkpolicies",
        "BaselineAdminNetworkPolicy",
        "baselineadminnetworkpolicy",
    ),
    (
        "policy.networking.k8s.io/v1alpha2/clusternetworkpolicies",
        "ClusterNetworkPolicy",
        "clusternetworkpolicy.policy.networking.k8s.io",
    ),
    (
        "networking.k8s.aws/v1alpha1/clusternetworkpolicies",
        "ClusterNetworkPolicy",
        "clusternetworkpolicy.networking.k8s.aws",
    ),
];

#[derive(Deserialize, Serialize)]
pub struct ClusterPolicy<const KIND: usize> {
    metadata: Metadata,
    spec: Spec,
}

impl<const KIND: usize> ApiObject for ClusterPolicy<KIND> {
    const RESOURCE: &str = KINDS[KIND].0;
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Spec {
    tier: Tier,
    priority: i32,
    subject: Peer,
    egress: Vec<Rule>,
    ingress: Vec<Rule>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Rule {
    action: Action,
    #[serde(alias = "to", alias = "from")]
    peers: Vec<Peer>,
    #[serde(alias = "protocols")]
    ports: Vec<Ports>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Peer {
    namespaces: Option<Selector>,
    pods: Option<Pods>,
    networks: Vec<String>,
    /// These are nodes or domain names.
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Pods {
    namespace_selector: Selector,
    pod_selector: Selector,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Ports {
    #[serde(alias = "portNumber", alias = "portRange")]
    numbers: Option<Numbers>,
    #[serde(alias = "destinationNamedPort")]
    named_port: Option<Port>,
    udp: Option<OfProtocol>,
    tcp: Option<OfProtocol>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct OfProtocol {
    destination_port: Option<Numbers>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Numbers {
    protocol: Option<String>,
    #[serde(alias = "port", alias = "number")]
    start: i32,
    end: Option<i32>,
    range: Option<Box<Numbers>>,
}

impl Numbers {
    fn fit(&self, flow: &Flow<'_>) -> bool {
        let Self { start, end, .. } = self.range.as_deref().unwrap_or(self);
        flow.goes_to(&Port::Number(*start), *end)
    }
}

impl Ports {
    fn fit(&self, flow: &Flow<'_>) -> Fit {
        let protocol = flow.transport.name();
        let of_protocol = if protocol == "UDP" { &self.udp } else { &self.tcp };
        let fits = self
            .numbers
            .iter()
            .any(|it| it.protocol.as_deref().unwrap_or("TCP") == protocol && it.fit(flow))
            || self.named_port.iter().any(|port| flow.goes_to(port, None))
            || of_protocol
                .iter()
                .any(|it| it.destination_port.as_ref().is_none_or(|it| it.fit(flow)));
        fits.into()
    }
}

impl Peer {
    fn fit(&self, party: &Party<'_>) -> Fit {
        let Some((pod, namespace)) = party.pod else {
            return Fit::maybe_if(!self.others.is_empty());
        };
        let is_one = |it: &Pods| {
            it.namespace_selector.matches(namespace)
                && it.pod_selector.matches(&pod.metadata.labels)
        };
        (self.namespaces.iter().any(|it| it.matches(namespace)) || self.pods.iter().any(is_one))
            .into()
    }
}

impl<const KIND: usize> Policy for ClusterPolicy<KIND> {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn stances(&self, flow: &Flow<'_>) -> Vec<Stance<'_>> {
        let Self { metadata, spec } = self;
        let selects = spec.subject.fit(flow.subject());
        let in_range =
            |cidr: &String| flow.peer_is_in(&IpBlock { cidr: cidr.clone(), except: Vec::new() });
        let rules = flow.by_side(&spec.egress, &spec.ingress).iter().map(
            |Rule { action, peers, ports }| {
                let peer =
                    Fit::any(peers.iter().map(|it| {
                        it.fit(flow.peer()).max(Fit::any(it.networks.iter().map(in_range)))
                    }));
                (
                    Fit::all([
                        selects,
                        peer,
                        Fit::any_unless_empty(ports.iter().map(|it| it.fit(flow))),
                    ]),
                    *action,
                )
            },
        );
        vec![Stance {
            kind: (KINDS[KIND].1, KINDS[KIND].2),
            metadata,
            tier: if KIND == BASELINE { Tier::Baseline } else { spec.tier },
            order: spec.priority.into(),
            isolates: Fit::No,
            rules: rules.collect(),
        }]
    }
}
