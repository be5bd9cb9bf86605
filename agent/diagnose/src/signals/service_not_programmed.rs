//! Describes queries that left their node still addressed to the DNS Service.

use whydns_core::{
    facts::environment::ServiceProxy,
    observe::{Impact, rules::service_not_programmed::ServiceNotProgrammed},
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for ServiceNotProgrammed {
    fn describe(&self, impact: &Impact) -> Words {
        let node = impact.node();
        if let Some((transport, ip)) = self.old_flows {
            return Words {
                seen: format!(
                    "{} left {node} still addressed to the DNS Service, {}, while other flows to it \
                     were translated",
                    impact.queries(),
                    self.service
                ),
                guess: Some("Their conntrack entry is likely older than the Service's rule"),
                next_step: format!(
                    "On {node}: `conntrack -D -p {transport} --orig-dst {ip} --reply-src {ip}`"
                ),
            };
        }
        let proxy = match (impact.environment.services, impact.environment.cni) {
            (Some(ServiceProxy::Cni), Some(cni)) => {
                format!("{cni}, which stands in for kube-proxy here,")
            }
            _ => "kube-proxy, or the CNI that replaces it,".into(),
        };
        Words::new(
            format!(
                "{} left {node} still addressed to the DNS Service, {}: no rule on the node \
                 translated them to a backend",
                impact.queries(),
                self.service
            ),
            format!(
                "Check that {proxy} is running on {node} and can \
                 reach the API server; its log says why it wrote no rule"
            ),
        )
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        Some(Stage::Service)
    }
}
