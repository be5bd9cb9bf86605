//! Describes queries that ended out of sight.

use whydns_core::observe::{
    Impact,
    rules::unanswered::{Unanswered, Unseen},
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for Unanswered {
    fn describe(&self, impact: &Impact) -> Words {
        let Self { server, address, .. } = self;
        let node = impact.node();
        let opening = format!("No reply was seen to {} to {server}", impact.queries());
        let trace_drops = "a kernel with BTF and drop tracing, which `whydns check` tests for";
        match self.unseen {
            Unseen::Exit if impact.environment.has_open_vswitch() => Words {
                seen: format!("{opening}. They were not seen leaving {node}"),
                guess: Some("A flow of Open vSwitch likely drops them, as for a NetworkPolicy"),
                next_step: format!(
                    "Look for actions:drop in `ovs-appctl dpctl/dump-flows` on {node}, and follow a \
                     query with `ovs-appctl ofproto/trace`"
                ),
            },
            Unseen::Exit if impact.hints.is_relayed => Words {
                seen: format!("{opening}. They were not seen leaving {node}"),
                guess: Some("Cilium's DNS proxy likely took them"),
                next_step: format!(
                    "Read the log of Cilium's agent on {node}, and `cilium-dbg monitor --type l7`"
                ),
            },
            Unseen::Exit if self.sees_drops => Words::new(
                format!("{opening}. They were not seen leaving {node}, and no drop was seen there"),
                format!(
                    "They likely leave by an interface that whydns does not watch. Find it with \
                     `ip route get {address}` on {node}, and add it with --uplink"
                ),
            ),
            Unseen::Exit => Words::new(
                format!("{opening}. They were not seen leaving {node}, whose drops cannot be seen"),
                format!(
                    "Look for a firewall rule or a missing route on {node}, and check that --uplink \
                     covers the interface in `ip route get {address}`. To see drops, whydns needs \
                     {trace_drops}"
                ),
            ),
            Unseen::Resolver => Words::new(
                format!(
                    "{opening} on {node}. They were dropped on their way in, or never answered"
                ),
                format!(
                    "Read that resolver's log. To tell the two apart, whydns needs the node's PID \
                     namespace (hostPID: true) and {trace_drops}"
                ),
            ),
            Unseen::File => Words::new(
                format!("{server} did not answer {} in this capture", impact.queries()),
                format!(
                    "Check that {address} is up, and that no firewall blocks its port. A capture there \
                     shows whether the queries arrive. If this one holds only outgoing packets, capture both ways"
                ),
            ),
            Unseen::Client => Words::new(
                format!("{opening}, but a reply could have reached these clients unseen"),
                "Check that --interface covers their interfaces, and run whydns as root in the \
                 node's PID namespace (hostPID: true)",
            ),
        }
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        None
    }

    fn is_cause(&self) -> bool {
        false
    }
}
