//! Kubernetes' own NetworkPolicy. Once one selects a pod for a direction, a packet passes only if some rule of
//! some such policy allows it.

use serde::{Deserialize, Serialize};

use super::flow::{
    Action, Fit, Flow, IpBlock, NAME_LABEL, Policy, Port, Selector, Stance, Tier, USUAL_ORDER,
};
use crate::model::kubernetes::{ApiObject, Metadata};

pub const KIND: (&str, &str) = ("NetworkPolicy", "networkpolicy");

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct NetworkPolicy {
    metadata: Metadata,
    spec: Spec,
}

impl ApiObject for NetworkPolicy {
    const RESOURCE: &str = "networking.k8s.io/v1/networkpolicies";
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    pod_selector: Selector,
    /// The API server fills these in for a policy that states none.
    policy_types: Vec<String>,
    ingress: Vec<Rule>,
    egress: Vec<Rule>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Rule {
    #[serde(alias = "from", alias = "to")]
    peers: Vec<Peer>,
    ports: Vec<Ports>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Peer {
    ip_block: Option<IpBlock>,
    namespace_selector: Option<Selector>,
    pod_selector: Option<Selector>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Ports {
    protocol: Option<String>,
    port: Option<Port>,
    end_port: Option<i32>,
}

impl Policy for NetworkPolicy {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn stances(&self, flow: &Flow<'_>) -> Vec<Stance<'_>> {
        let Self { metadata, spec } = self;
        let selects = flow.subject().pod.is_some_and(|(pod, _)| {
            spec.policy_types.iter().any(|it| it.eq_ignore_ascii_case(flow.side.into()))
                && metadata.namespace == pod.metadata.namespace
                && spec.pod_selector.matches(&pod.metadata.labels)
        });
        let rules =
            flow.by_side(&spec.egress, &spec.ingress).iter().map(|Rule { peers, ports }| {
                let peer =
                    Fit::any_unless_empty(peers.iter().map(|it| it.fit(flow, &metadata.namespace)));
                (
                    peer.min(Fit::any_unless_empty(ports.iter().map(|it| it.fit(flow)))),
                    Action::Allow,
                )
            });
        Vec::from_iter(selects.then(|| Stance {
            kind: KIND,
            metadata,
            tier: Tier::Namespace,
            order: USUAL_ORDER,
            isolates: Fit::Yes,
            rules: rules.collect(),
        }))
    }
}

impl Peer {
    /// `home` is the policy's namespace.
    fn fit(&self, flow: &Flow<'_>, home: &str) -> Fit {
        if let Some(block) = &self.ip_block {
            return flow.peer_is_in(block);
        }
        let Some((pod, namespace)) = flow.peer().pod else { return Fit::No };
        let is_there = self
            .namespace_selector
            .as_ref()
            .map_or(pod.metadata.namespace == home, |it| it.matches(namespace));
        let fits = is_there
            && self.pod_selector.as_ref().is_none_or(|it| it.matches(&pod.metadata.labels));
        let could_be_of_dns = |selector: &Selector| {
            selector
                .match_labels
                .get(NAME_LABEL)
                .is_none_or(|name| name == "kube-system" || name.contains("dns"))
        };
        let could_fit = flow.peer().is_presumed()
            && self.namespace_selector.as_ref().is_some_and(could_be_of_dns);
        Fit::from(fits).max(Fit::maybe_if(could_fit))
    }
}

impl Ports {
    fn fit(&self, flow: &Flow<'_>) -> Fit {
        let is_that_port = self.port.as_ref().is_none_or(|port| flow.goes_to(port, self.end_port));
        // OpenShift's DNS pods listen on 5353.
        let could_be = flow.server.is_presumed()
            && matches!(self.port, Some(Port::Number(5353) | Port::Name(_)));
        let is_that_protocol = self.protocol.as_deref().unwrap_or("TCP") == flow.transport.name();
        Fit::from(is_that_port).max(Fit::maybe_if(could_be)).min(is_that_protocol.into())
    }
}
