//! Something that whydns cannot see, and what would let it.
//!
//! This kind has no rule, because it rests on no queries: capture reports its own blind spots.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr, VariantNames};

use super::signal::{Severity, SignalData, Subject};
use crate::{facts::Facts, observe::impact::Impact, versions::Word};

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
    HookDisplaced,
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
            | Self::HookDisplaced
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

    /// The impact of a blind spot that appeared at `time`.
    pub fn impact(time: Timestamp, facts: &Facts) -> Impact {
        Impact { node: facts.node.name.clone(), since: time, ..Impact::default() }
    }
}

impl SignalData for BlindSpot {
    const SEVERITY: Severity = Severity::Advice;
    const REASONS: &[&str] = BlindCode::VARIANTS;

    fn reason(&self) -> Option<&str> {
        self.code.known().map(<&str>::from)
    }

    fn subject(&self, _: &Impact) -> Subject {
        Subject::Cluster
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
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
                HookDisplaced,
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
                "+blind_spot/hook_displaced",
                "+blind_spot/api_unreachable",
                "+blind_spot/capture_file",
                "+blind_spot/dns_proxied",
            ],
        },
    ];
}
