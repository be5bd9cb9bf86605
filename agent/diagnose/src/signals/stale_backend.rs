//! Describes queries that were sent to a DNS pod which had left the Service.

use whydns_core::observe::{Impact, rules::stale_backend::StaleBackend};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for StaleBackend {
    fn describe(&self, impact: &Impact) -> Words {
        let Self { server, service, backend, transport, is_by_ipvs, is_disconnected } = self;
        let node = impact.node();
        if *is_disconnected {
            return Words::new(
                format!(
                    "{} could not be sent. The CNI disconnected their sockets from {server} when that left, and the clients still use them",
                    impact.queries()
                ),
                "Restart the clients. They should open a new socket after the error EDESTADDRREQ",
            );
        }
        if service == backend {
            return Words {
                seen: format!(
                    "{} {} addressed to {server}, which has left the DNS Service",
                    impact.queries(),
                    impact.were()
                ),
                guess: Some(
                    "The CNI's socket load balancer likely chose it when their socket connected, and the socket has kept it",
                ),
                next_step: "Restart the clients, or have them open a new socket after a timeout. Cilium \
                            closes such sockets from version 1.16, if the kernel has CONFIG_INET_DIAG_DESTROY"
                    .into(),
            };
        }
        let (table, next_step) = if *is_by_ipvs {
            ("IPVS", ipvs_step(node))
        } else {
            let step = format!(
                "On {node}: `conntrack -D -p {transport} --orig-dst {service} --reply-src {backend}`. \
                 If it comes back, kube-proxy there is not syncing"
            );
            ("conntrack", step)
        };
        Words::new(
            format!(
                "{} to {service} {} sent on to {server}, which has left the DNS Service; an old \
                 {table} entry likely still points there",
                impact.queries(),
                impact.were()
            ),
            next_step,
        )
    }

    fn stage(&self, _: &Impact) -> Option<Stage> {
        Some(Stage::Service)
    }
}

/// The step that ends the flows which IPVS keeps for a backend that has gone.
pub(super) fn ipvs_step(node: &str) -> String {
    format!(
        "On {node}: `sysctl -w net.ipv4.vs.expire_nodest_conn=1` makes IPVS forget the flows of a \
         removed backend. `ipvsadm -Lnc` lists them, and `ipvsadm -d` removes a backend that \
         kube-proxy has kept with weight 0. Deleting conntrack entries does not help"
    )
}
