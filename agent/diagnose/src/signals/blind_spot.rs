//! Describes something that whydns cannot see, and what would let it.

use whydns_core::observe::{
    Impact,
    rules::blind_spot::{BlindCode, BlindSpot},
};

use super::{Describe, Words};
use crate::model::Stage;

impl Describe for BlindSpot {
    fn describe(&self, _: &Impact) -> Words {
        Words::new(&self.message, remedy(self).unwrap_or_default())
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        None
    }
}

fn remedy_for(code: BlindCode) -> &'static str {
    match code {
        BlindCode::ClusterDnsUnknown => {
            "Pass --cluster-dns with the DNS Service's address, or --node-name to read it from \
             Kubernetes"
        }
        BlindCode::NoKprobes => "Use a kernel built with CONFIG_KPROBE_EVENTS and BTF",
        BlindCode::NoDropReasons => "Use Linux 5.17 or later",
        BlindCode::NoDropTracing => {
            "Use a kernel built with CONFIG_DEBUG_INFO_BTF and CONFIG_BPF_EVENTS, and at most lockdown=integrity"
        }
        BlindCode::PodsUnreadable | BlindCode::PodSideHidden => {
            "Run whydns as root in the node's PID namespace (hostPID: true)"
        }
        BlindCode::InterfaceUnattached => {
            "Check --interface and --uplink, and what holds the TC hooks: tc filter show, \
             bpftool net"
        }
        BlindCode::HookDisplaced => {
            "Nothing, if the CNI's agent has just restarted: the hook is back. From Linux 6.6 on, hooks stay in place"
        }
        BlindCode::CaptureLoss => "Give whydns more CPU, or find the client that floods it",
        BlindCode::ApiUnreachable => {
            "Run whydns check on this node; --api-server bypasses broken Service rules"
        }
        BlindCode::CaptureFile => "Run whydns trace on the node itself",
        BlindCode::DnsProxied => {
            "Read the proxy's log. To follow queries inside a pod, whydns needs a kernel with BTF"
        }
    }
}

/// What would let whydns see, if this version knows.
pub fn remedy(spot: &BlindSpot) -> Option<&'static str> {
    spot.code.known().map(remedy_for)
}
