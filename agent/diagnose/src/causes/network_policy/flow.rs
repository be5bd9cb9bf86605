//! What every kind of policy is asked about, and the terms in which each answers.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use whydns_core::wire::packet::Transport;

use crate::model::{
    PolicySide,
    kubernetes::{Labels, Metadata, Pod},
};

/// The label that Kubernetes gives every namespace, with its name.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Whether a condition holds. The least of several is their "and", and the greatest their "or".
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fit {
    No,
    /// It depends on something that whydns does not evaluate.
    Maybe,
    Yes,
}

impl Fit {
    pub fn any(fits: impl IntoIterator<Item = Self>) -> Self {
        fits.into_iter().max().unwrap_or(Self::No)
    }

    pub fn all(fits: impl IntoIterator<Item = Self>) -> Self {
        fits.into_iter().min().unwrap_or(Self::Yes)
    }

    /// For a list that restricts nothing if it is empty.
    pub fn any_unless_empty(fits: impl IntoIterator<Item = Self>) -> Self {
        fits.into_iter().max().unwrap_or(Self::Yes)
    }

    pub fn maybe_if(is_possible: bool) -> Self {
        if is_possible { Self::Maybe } else { Self::No }
    }

    pub fn inverse(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }
}

impl From<bool> for Fit {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

/// One end of a query: a pod, or an address that is no pod's.
#[derive(Clone)]
pub struct Party<'a> {
    /// The pod, with its namespace's labels.
    pub pod: Option<(&'a Pod, &'a Labels)>,
    /// The addresses that a rule's ranges are compared with.
    pub addresses: Vec<IpAddr>,
    /// Whether it is a process of the client's node.
    pub is_the_node: bool,
}

impl<'a> Party<'a> {
    pub fn of(pod: &'a Pod, namespace: &'a Labels) -> Self {
        Self { pod: Some((pod, namespace)), addresses: pod.addresses(), is_the_node: false }
    }

    /// Whether it only stands for the DNS pods, whose labels and addresses could not be read.
    pub fn is_presumed(&self) -> bool {
        self.pod.is_some_and(|(pod, _)| pod.metadata.name.is_empty())
    }

    pub fn is_in(&self, cidr: &str) -> bool {
        let range = cidr.parse::<IpNet>().or_else(|_| cidr.parse::<IpAddr>().map(IpNet::from));
        range.is_ok_and(|range| self.addresses.iter().any(|ip| range.contains(ip)))
    }

    /// The port on which it serves DNS, with that port's name if it has one.
    pub fn dns_port(&self, transport: Transport) -> (i32, Option<&str>) {
        let containers = self.pod.iter().flat_map(|(pod, _)| &pod.spec.containers);
        let ports = containers.flat_map(|container| &container.ports).filter(|port| {
            let is_dns = port.container_port == 53
                || matches!(port.name.as_deref(), Some("dns" | "dns-tcp" | "dns-udp"));
            is_dns && port.protocol.as_deref().unwrap_or("TCP") == transport.name()
        });
        let port = ports.min_by_key(|port| port.container_port != 53);
        port.map_or((53, None), |port| (port.container_port, port.name.as_deref()))
    }
}

/// A query as one side's policies see it.
pub struct Flow<'a> {
    pub side: PolicySide,
    pub client: &'a Party<'a>,
    pub server: &'a Party<'a>,
    pub transport: Transport,
    /// Whether the engine is Cilium, whose ranges match neither pods nor nodes.
    pub is_under_cilium: bool,
}

impl<'a> Flow<'a> {
    /// The end that a policy must select.
    pub fn subject(&self) -> &'a Party<'a> {
        self.by_side(self.client, self.server)
    }

    pub fn peer(&self) -> &'a Party<'a> {
        self.by_side(self.server, self.client)
    }

    pub fn by_side<T>(&self, egress: T, ingress: T) -> T {
        if self.side == PolicySide::Egress { egress } else { ingress }
    }

    pub fn peer_is_in(&self, block: &IpBlock) -> Fit {
        let peer = self.peer();
        let is_inside =
            peer.is_in(&block.cidr) && !block.except.iter().any(|cidr| peer.is_in(cidr));
        match (self.is_under_cilium, peer.pod) {
            _ if peer.is_presumed() => Fit::Maybe,
            (true, Some(_)) => Fit::No,
            // Cilium does not count every address of a node as the node's.
            (true, None) if peer.is_the_node => Fit::maybe_if(is_inside),
            _ => is_inside.into(),
        }
    }

    /// Whether the query goes to `port`, or to one from there up to `last`.
    pub fn goes_to(&self, port: &Port, last: Option<i32>) -> bool {
        let (number, name) = self.server.dns_port(self.transport);
        match port {
            Port::Number(first) => (*first..=last.unwrap_or(*first).max(*first)).contains(&number),
            Port::Range(first, last) => (*first..=*last).contains(&number),
            Port::Name(wanted) => name == Some(wanted),
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct IpBlock {
    pub cidr: String,
    pub except: Vec<String>,
}

/// Numbers that are written as text are read here, so that redaction does not take them for names.
#[derive(Deserialize, Serialize)]
#[serde(untagged, from = "WrittenPort")]
pub enum Port {
    Number(i32),
    Range(i32, i32),
    Name(String),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum WrittenPort {
    Number(i32),
    Range(i32, i32),
    Text(String),
}

impl From<WrittenPort> for Port {
    fn from(port: WrittenPort) -> Self {
        match port {
            WrittenPort::Number(number) => Self::Number(number),
            WrittenPort::Range(first, last) => Self::Range(first, last),
            WrittenPort::Text(text) => {
                let (first, last) = text.split_once(':').unwrap_or((&text, &text));
                match (first.parse(), last.parse()) {
                    (Ok(first), Ok(last)) if first == last => Self::Number(first),
                    (Ok(first), Ok(last)) => Self::Range(first, last),
                    _ => Self::Name(text),
                }
            }
        }
    }
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    pub match_labels: Labels,
    pub match_expressions: Vec<Requirement>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    pub values: Vec<String>,
}

impl Requirement {
    pub fn new(key: &str, operator: &str, values: Vec<String>) -> Self {
        Self { key: key.into(), operator: operator.into(), values }
    }

    pub fn is_met_by(&self, labels: &Labels) -> bool {
        match (self.operator.as_str(), labels.get(&self.key)) {
            ("In", value) => value.is_some_and(|value| self.values.contains(value)),
            ("NotIn", value) => value.is_none_or(|value| !self.values.contains(value)),
            ("Exists", value) => value.is_some(),
            (_, value) => value.is_none(),
        }
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|it| it.is_met_by(labels))
    }
}

/// The fields of a rule that whydns does not evaluate. Only their names are kept.
pub type OtherFields = std::collections::BTreeMap<String, Unevaluated>;

#[derive(Serialize)]
pub struct Unevaluated;

impl<'de> Deserialize<'de> for Unevaluated {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        serde::de::IgnoredAny::deserialize(deserializer).map(|_| Self)
    }
}

#[derive(Clone, Copy, Default, Deserialize, Eq, PartialEq, Serialize)]
pub enum Action {
    #[serde(alias = "Accept")]
    Allow,
    Deny,
    /// The next tier decides.
    Pass,
    #[default]
    #[serde(other)]
    Log,
}

/// Policies are evaluated tier by tier.
#[derive(Clone, Copy, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Tier {
    #[default]
    Admin,
    Namespace,
    Baseline,
}

/// The place of a NetworkPolicy in its tier, which is Calico's choice.
pub const USUAL_ORDER: f64 = 1000.0;

/// What one policy makes of a flow.
pub struct Stance<'a> {
    /// Its kind, and its name for kubectl.
    pub kind: (&'static str, &'static str),
    pub metadata: &'a Metadata,
    pub tier: Tier,
    /// The lowest comes first.
    pub order: f64,
    /// Whether it denies what no rule of its tier allows.
    pub isolates: Fit,
    pub rules: Vec<(Fit, Action)>,
}

pub trait Policy {
    fn metadata(&self) -> &Metadata;

    fn stances(&self, flow: &Flow<'_>) -> Vec<Stance<'_>>;

    /// Its kind and name, if it sends the queries of `client` through a DNS proxy.
    fn proxy_for(&self, _client: &Party<'_>) -> Option<((&'static str, &'static str), &Metadata)> {
        None
    }
}
