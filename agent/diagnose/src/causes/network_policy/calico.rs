//! Calico's NetworkPolicy and GlobalNetworkPolicy. The first rule that fits decides, in the policies' order.

use serde::{Deserialize, Serialize};
use whydns_core::wire::packet::Transport;

use super::{
    calico_selector::Expression,
    flow::{Action, Fit, Flow, OtherFields, Party, Policy, Port, Stance, Tier},
};
use crate::model::kubernetes::{ApiObject, Metadata};

pub const KINDS: [(&str, &str); 2] = [
    ("Calico NetworkPolicy", "networkpolicy.crd.projectcalico.org"),
    ("GlobalNetworkPolicy", "globalnetworkpolicy.crd.projectcalico.org"),
];

#[derive(Deserialize, Serialize)]
pub struct CalicoPolicy<const IS_GLOBAL: bool> {
    metadata: Metadata,
    spec: Spec,
}

impl<const IS_GLOBAL: bool> ApiObject for CalicoPolicy<IS_GLOBAL> {
    const RESOURCE: &str = if IS_GLOBAL {
        "crd.projectcalico.org/v1/globalnetworkpolicies"
    } else {
        "crd.projectcalico.org/v1/networkpolicies"
    };
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    tier: Option<String>,
    order: Option<f64>,
    selector: Option<Expression>,
    namespace_selector: Option<Expression>,
    service_account_selector: Option<Expression>,
    types: Vec<String>,
    /// Either makes it a policy for nodes.
    do_not_track: bool,
    #[serde(rename = "preDNAT")]
    pre_dnat: bool,
    egress: Vec<Rule>,
    ingress: Vec<Rule>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Rule {
    action: Action,
    /// A name or a number, as a port is.
    protocol: Option<Port>,
    source: End,
    destination: End,
    #[serde(flatten)]
    others: OtherFields,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct End {
    nets: Vec<String>,
    not_nets: Vec<String>,
    selector: Option<Expression>,
    namespace_selector: Option<Expression>,
    ports: Vec<Port>,
    not_ports: Vec<Port>,
    #[serde(flatten)]
    others: OtherFields,
}

impl End {
    fn fit(&self, party: &Party<'_>, home: &str) -> Fit {
        let selected = match (party.pod, &self.selector, &self.namespace_selector) {
            (_, None, None) => Fit::Yes,
            // Network sets and host endpoints have labels too.
            (None, ..) => Fit::Maybe,
            (Some((pod, labels)), selector, namespaces) => {
                let is_at_home = home.is_empty() || home == pod.metadata.namespace;
                let is_there =
                    namespaces.as_ref().map_or(is_at_home.into(), |it| it.fit(labels, labels));
                is_there
                    .min(Fit::all(selector.iter().map(|it| it.fit(&pod.metadata.labels, labels))))
            }
        };
        Fit::all([
            selected,
            Fit::any_unless_empty(self.nets.iter().map(|net| party.is_in(net).into())),
            (!self.not_nets.iter().any(|net| party.is_in(net))).into(),
            Fit::all(self.others.keys().map(|_| Fit::Maybe)),
        ])
    }
}

impl Rule {
    fn fit(&self, flow: &Flow<'_>, home: &str) -> Fit {
        let Self { protocol, source, destination, others, .. } = self;
        let is_that_protocol = match protocol {
            None => true,
            Some(Port::Name(name)) => name == flow.transport.name(),
            Some(number) => matches!(
                (number, flow.transport),
                (Port::Number(17), Transport::Udp) | (Port::Number(6), Transport::Tcp)
            ),
        };
        Fit::all([
            is_that_protocol.into(),
            source.fit(flow.client, home),
            destination.fit(flow.server, home),
            Fit::any_unless_empty(
                destination.ports.iter().map(|port| flow.goes_to(port, None).into()),
            ),
            (!destination.not_ports.iter().any(|port| flow.goes_to(port, None))).into(),
            Fit::all(source.ports.iter().chain(&source.not_ports).map(|_| Fit::Maybe)),
            Fit::all(others.keys().filter(|field| *field != "metadata").map(|_| Fit::Maybe)),
        ])
    }
}

impl<const IS_GLOBAL: bool> Policy for CalicoPolicy<IS_GLOBAL> {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn stances(&self, flow: &Flow<'_>) -> Vec<Stance<'_>> {
        let Self { metadata, spec } = self;
        let Some((pod, namespace)) = flow.subject().pod else { return Vec::new() };
        let is_for_this_side = if spec.types.is_empty() {
            flow.by_side(
                !spec.egress.is_empty(),
                !spec.ingress.is_empty() || spec.egress.is_empty(),
            )
        } else {
            spec.types.iter().any(|it| it.eq_ignore_ascii_case(flow.side.into()))
        };
        let is_here = IS_GLOBAL || metadata.namespace == pod.metadata.namespace;
        // The order of tiers, and what each does at its end, are in other objects.
        let is_in_another_tier =
            spec.tier.as_deref().is_some_and(|tier| !matches!(tier, "" | "default"));
        let selects = Fit::all([
            (is_for_this_side && is_here && !spec.do_not_track && !spec.pre_dnat).into(),
            Fit::all(spec.selector.iter().map(|it| it.fit(&pod.metadata.labels, namespace))),
            Fit::all(spec.namespace_selector.iter().map(|it| it.fit(namespace, namespace))),
            if is_in_another_tier || spec.service_account_selector.is_some() {
                Fit::Maybe
            } else {
                Fit::Yes
            },
        ]);
        let rules = flow.by_side(&spec.egress, &spec.ingress).iter();
        vec![Stance {
            kind: KINDS[usize::from(IS_GLOBAL)],
            metadata,
            tier: if is_in_another_tier { Tier::Admin } else { Tier::Namespace },
            order: spec.order.unwrap_or(f64::MAX),
            isolates: selects,
            rules: rules
                .map(|rule| (selects.min(rule.fit(flow, &metadata.namespace)), rule.action))
                .collect(),
        }]
    }
}
