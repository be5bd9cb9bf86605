//! What whydns cannot see, and what would let it.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

use super::finding::{Finding, Kind};

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, Display, EnumIter, IntoStaticStr)]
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
}

impl BlindCode {
    /// Whether queries can fail unnoticed, rather than only lack a detail.
    pub fn hides_outcomes(self) -> bool {
        matches!(
            self,
            Self::NoDropTracing
                | Self::PodSideHidden
                | Self::InterfaceUnattached
                | Self::Netkit
                | Self::CaptureLoss
        )
    }

    /// What would let whydns see it.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::ClusterDnsUnknown => {
                "Pass --cluster-dns with the DNS Service's address, or --node-name to read it from Kubernetes"
            }
            Self::NoKprobes => "Use a kernel built with CONFIG_KPROBE_EVENTS and BTF",
            Self::NoDropReasons => "Use Linux 5.17 or later",
            Self::NoDropTracing => {
                "Use a kernel built with CONFIG_DEBUG_INFO_BTF and CONFIG_BPF_EVENTS"
            }
            Self::PodsUnreadable | Self::PodSideHidden => {
                "Run whydns as root in the node's PID namespace (hostPID: true)"
            }
            Self::InterfaceUnattached => {
                "Check --interface and --uplink, and what holds the TC hooks: tc filter show, bpftool net"
            }
            Self::Netkit => "Use the CNI's veth datapath, or its own tools for these pods",
            Self::CaptureLoss => "Give whydns more CPU, or find the client that floods it",
            Self::ApiUnreachable => {
                "Run whydns check on this node; --api-server bypasses broken Service rules"
            }
            Self::CaptureFile => "Run whydns trace on the node itself",
        }
    }
}

/// Something that whydns cannot see here.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct BlindSpot {
    pub code: BlindCode,
    pub message: String,
}

impl BlindSpot {
    pub fn new(code: BlindCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    pub fn finding(&self, time: Timestamp, node: Option<Arc<str>>) -> Finding {
        let bare = Finding::bare(
            time,
            Kind::BlindSpot,
            Some(self.code.into()),
            self.message.clone(),
            self.code.remedy().into(),
        );
        Finding { node, ..bare }.identified()
    }
}
