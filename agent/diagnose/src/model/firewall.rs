//! What a firewall's rules do with one packet, as an agent works it out from the ruleset.

use serde::{Deserialize, Serialize};
use whydns_core::{
    correlate::Direction,
    wire::packet::{Endpoint, Transport},
};

/// The first query of a flow, or its reply.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct FlowPacket {
    pub client: Endpoint,
    pub asked: Endpoint,
    /// Where NAT sends the query, which is `asked` if it is not translated.
    pub server: Endpoint,
    pub transport: Transport,
    pub direction: Direction,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct FirewallTrace {
    /// The rules that the packet can meet and that end or translate it, in the order in which it would.
    pub rules: Vec<FirewallRule>,
    /// Whether it is dropped however the rules turn out that cannot be evaluated.
    pub is_blocked: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct FirewallRule {
    pub tool: FirewallTool,
    pub table: String,
    /// The chain that is attached to a hook, and the one that has the rule.
    pub base_chain: String,
    pub chain: String,
    /// Whether connection tracking has seen the packet by then.
    pub is_after_conntrack: bool,
    /// Its position in its chain, from 1. A chain's policy has none.
    pub number: Option<usize>,
    pub handle: Option<u64>,
    pub comment: Option<String>,
    pub owner: Option<FirewallOwner>,
    pub action: RuleAction,
    pub fit: RuleFit,
    /// How many packets it has matched, if it has a counter.
    pub packets: Option<u64>,
}

/// The command that shows and changes a table.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "kebab-case")]
pub enum FirewallTool {
    #[strum(to_string = "inet")]
    NftInet,
    #[strum(to_string = "ip")]
    NftIp,
    #[strum(to_string = "ip6")]
    NftIp6,
    IptablesNft,
    #[strum(to_string = "ip6tables-nft")]
    Ip6tablesNft,
    IptablesLegacy,
    #[strum(to_string = "ip6tables-legacy")]
    Ip6tablesLegacy,
}

impl FirewallTool {
    /// These are displayed as their table's family, and the others as their command.
    pub fn is_nft(self) -> bool {
        matches!(self, Self::NftInet | Self::NftIp | Self::NftIp6)
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleAction {
    Drop,
    Reject,
    /// A program decides, or a map whose key is not known.
    Delegate,
    /// It changes the destination.
    Translate,
    /// It changes the source.
    Masquerade,
}

impl RuleAction {
    pub fn is_nat(self) -> bool {
        matches!(self, Self::Translate | Self::Masquerade)
    }
}

/// How surely a rule matches a packet. A later variant is less sure.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleFit {
    Always,
    /// It goes by chance or by rate.
    Sometimes,
    /// It has a condition that whydns cannot evaluate.
    Unknown,
    Never,
}

/// The program that wrote a rule.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "kebab-case")]
pub enum FirewallOwner {
    Firewalld,
    Ufw,
    #[strum(to_string = "Docker")]
    Docker,
    #[strum(to_string = "Tailscale")]
    Tailscale,
    #[strum(to_string = "Istio")]
    Istio,
    #[strum(to_string = "a pod's hostPort")]
    HostPort,
    KubeProxy,
    #[strum(to_string = "Calico")]
    Calico,
    #[strum(to_string = "Cilium")]
    Cilium,
    KubeRouter,
    #[strum(to_string = "Weave Net")]
    Weave,
}

impl FirewallOwner {
    /// Goes by the names that each program gives its tables and chains.
    pub fn of(table: &str, chain: &str) -> Option<Self> {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|it| chain.starts_with(it));
        Some(match table {
            "firewalld" => Self::Firewalld,
            "kube-proxy" => Self::KubeProxy,
            "calico" => Self::Calico,
            "cni_hostport" => Self::HostPort,
            _ if starts(&["FWD_", "FWDI_", "FORWARD_ZONES", "FORWARD_IN_ZONES", "INPUT_ZONES"]) => {
                Self::Firewalld
            }
            _ if starts(&["ufw-", "ufw6-"]) => Self::Ufw,
            _ if starts(&["DOCKER"]) => Self::Docker,
            _ if starts(&["ts-"]) => Self::Tailscale,
            _ if starts(&["ISTIO_"]) => Self::Istio,
            _ if starts(&["CNI-HOSTPORT", "CNI-DN-"]) => Self::HostPort,
            _ if starts(&["cali-"]) => Self::Calico,
            _ if starts(&["CILIUM_"]) => Self::Cilium,
            _ if starts(&["KUBE-ROUTER-", "KUBE-POD-FW-", "KUBE-NWPLCY-"]) => Self::KubeRouter,
            _ if starts(&["WEAVE"]) => Self::Weave,
            _ if starts(&["KUBE-SERVICES", "KUBE-SVC-", "KUBE-SEP-", "KUBE-FORWARD"]) => {
                Self::KubeProxy
            }
            _ => return None,
        })
    }

    /// Whether it manages whole built-in chains, with their policies and last rules.
    pub fn is_a_host_firewall(self) -> bool {
        matches!(self, Self::Firewalld | Self::Ufw)
    }
}
