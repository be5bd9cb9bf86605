//! Something that whydns cannot see, and what would let it.
//!
//! This kind has no rule, because it rests on no queries: capture reports its own blind spots.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr, VariantNames};

use crate::{
    diagnose::{
        evidence::{Evidence, Impact, Severity, Subject, Words},
        finding::Finding,
        published::FindingRecord,
    },
    facts::Facts,
    versions::Word,
};

/// What is missing from whydns's view.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, EnumIter, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum BlindCode {
    ClusterDnsUnknown,
    NoKprobes,
    NoDropReasons,
    NoDropTracing,
    PodsUnreadable,
    PodSideHidden,
    InterfaceUnattached,
    Netkit,
    CaptureLoss,
    ApiUnreachable,
    CaptureFile,
    DnsProxied,
}

impl BlindCode {
    /// Whether queries can fail unnoticed, and do not merely lack a detail.
    pub fn hides_outcomes(self) -> bool {
        match self {
            Self::NoDropTracing
            | Self::PodSideHidden
            | Self::InterfaceUnattached
            | Self::Netkit
            | Self::CaptureLoss => true,
            Self::ClusterDnsUnknown
            | Self::NoKprobes
            | Self::NoDropReasons
            | Self::PodsUnreadable
            | Self::ApiUnreachable
            | Self::CaptureFile
            | Self::DnsProxied => false,
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::ClusterDnsUnknown => {
                "Pass --cluster-dns with the DNS Service's address, or --node-name to read it from \
                 Kubernetes"
            }
            Self::NoKprobes => "Use a kernel built with CONFIG_KPROBE_EVENTS and BTF",
            Self::NoDropReasons => "Use Linux 5.17 or later",
            Self::NoDropTracing => {
                "Use a kernel built with CONFIG_DEBUG_INFO_BTF and CONFIG_BPF_EVENTS, and at most lockdown=integrity"
            }
            Self::PodsUnreadable | Self::PodSideHidden => {
                "Run whydns as root in the node's PID namespace (hostPID: true)"
            }
            Self::InterfaceUnattached => {
                "Check --interface and --uplink, and what holds the TC hooks: tc filter show, \
                 bpftool net"
            }
            Self::Netkit => "Use the CNI's veth datapath, or its own tools for these pods",
            Self::CaptureLoss => "Give whydns more CPU, or find the client that floods it",
            Self::ApiUnreachable => {
                "Run whydns check on this node; --api-server bypasses broken Service rules"
            }
            Self::CaptureFile => "Run whydns trace on the node itself",
            Self::DnsProxied => {
                "Read the proxy's log. A name that only the mesh knows, and that is seen here all \
                 the same, has skipped the redirect to it, as a reused source port can"
            }
        }
    }
}

/// One blind spot, as an agent reports it, perhaps with a newer code.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct BlindSpot {
    pub code: Word<BlindCode>,
    pub message: String,
}

impl BlindSpot {
    pub fn new(code: BlindCode, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into() }
    }

    /// Whether queries can fail unnoticed. For all this version knows, an unknown code allows that.
    pub fn hides_outcomes(&self) -> bool {
        self.code.known().is_none_or(BlindCode::hides_outcomes)
    }

    /// What would let whydns see, if this version knows.
    pub fn remedy(&self) -> Option<&'static str> {
        self.code.known().map(BlindCode::remedy)
    }

    pub(crate) fn into_finding(self, time: Timestamp, facts: &Facts) -> Finding {
        let impact = Impact { node: facts.node.name.clone(), since: time, ..Impact::default() };
        Finding::open(time, self.into(), impact)
    }
}

impl Evidence for BlindSpot {
    const SEVERITY: Severity = Severity::Advice;
    const REASONS: &[&str] = BlindCode::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        self.code.known().map(Into::into)
    }

    fn subject(_: &FindingRecord) -> Subject {
        Subject::default()
    }

    fn words(&self, _: &Impact) -> Words {
        Words::new(&self.message, self.remedy().unwrap_or_default())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::BlindCode::*;
    use crate::testing::scenario::prelude::*;

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a blind spot is told when it comes and when it goes, and not in between",
            steps: &[Blind(&[CaptureLoss]), Wait(1000), Blind(&[CaptureLoss]), Blind(&[])],
            verdicts: &[],
            findings: &["+blind_spot/capture_loss", "-blind_spot/capture_loss"],
        },
        Scenario {
            name: "every blind spot has a remedy",
            steps: &[Blind(&[
                ClusterDnsUnknown,
                NoKprobes,
                NoDropReasons,
                NoDropTracing,
                PodsUnreadable,
                PodSideHidden,
                InterfaceUnattached,
                Netkit,
                ApiUnreachable,
                CaptureFile,
                DnsProxied,
            ])],
            verdicts: &[],
            findings: &[
                "+blind_spot/cluster_dns_unknown",
                "+blind_spot/no_kprobes",
                "+blind_spot/no_drop_reasons",
                "+blind_spot/no_drop_tracing",
                "+blind_spot/pods_unreadable",
                "+blind_spot/pod_side_hidden",
                "+blind_spot/interface_unattached",
                "+blind_spot/netkit",
                "+blind_spot/api_unreachable",
                "+blind_spot/capture_file",
                "+blind_spot/dns_proxied",
            ],
        },
    ];
}
