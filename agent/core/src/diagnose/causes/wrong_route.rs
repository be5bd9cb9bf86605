//! A route or an address on the node keeps the queries from their server.
//!
//! A route that leads to no uplink confirms it, and so does the server's address on the node itself. A
//! route by another uplink than the usual one may well be meant.

use crate::model::Stage;
use crate::{
    diagnose::weight::{Symptom, Weight},
    observe::Detour,
    phrases::quoted,
};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    Some(match symptom.impact.detour.as_ref()? {
        Detour::OwnAddress { ip, device } => {
            let next_step = format!(
                "If a node-local cache or kube-proxy should serve it, see why that does not. If the address \
                 is left over, remove it: `ip addr flush to {ip} dev {}`",
                quoted(device)
            );
            Weight::confirmed(Stage::Node, ip.to_string(), "", next_step)
        }
        Detour::DeadEnd { route, .. } => Weight::confirmed(
            Stage::Node,
            route,
            "",
            "Remove that route, or move what made it, such as a Docker network or a VPN, to a range that \
             does not overlap the server's",
        ),
        Detour::SideRoute { route, .. } => {
            Weight::Possible(format!("The route `{route}`, unless it is meant"))
        }
        Detour::Translated { .. } | Detour::OldUpstream { .. } => return None,
    })
}
