//! Describes queries that found no resolver to answer them.

use whydns_core::{
    observe::{Impact, Unavailability, rules::resolver_unavailable::ResolverUnavailable},
    phrases::quoted,
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for ResolverUnavailable {
    fn describe(&self, impact: &Impact) -> Words {
        let Self { server, service_namespace, service_name, .. } = self;
        let queries = impact.queries();
        let were = impact.were();
        let service = match service_name.as_str() {
            "" => "The DNS Service".into(),
            name => format!("The DNS Service {service_namespace}/{name}"),
        };
        match self.reason {
            Unavailability::NoEndpoints => Words::new(
                match impact.queries {
                    0 => format!("{service} has no ready endpoint"),
                    _ => format!("{service} had no ready endpoint for {queries}"),
                },
                format!(
                    "See why its pods are not ready: \
                     `kubectl -n {} describe pods{}`",
                    quoted(service_namespace),
                    if service_namespace == "kube-system" { " -l k8s-app=kube-dns" } else { "" }
                ),
            ),
            Unavailability::NotListening => Words::new(
                format!("Nothing listens at {server}: {queries} reached it and {were} turned away"),
                "The resolver there has stopped, or listens on another port or address: check its \
                 restarts and its log, and the Service's targetPort. A firewall on the way that rejects in \
                 its name looks the same, and `whydns diagnose` tells them apart",
            ),
            Unavailability::Overloaded => Words::new(
                format!("{server} is not keeping up: its receive buffer was full for {queries}"),
                "Give the resolver more CPU or more replicas (look for CPU throttling), or raise \
                 net.core.rmem_default",
            ),
            Unavailability::Silent => Words::new(
                format!(
                    "{queries} {were} delivered to {server} on {} and never answered",
                    impact.node()
                ),
                "The network is not at fault. Read that resolver's log: it is stuck, or waiting \
                 for an upstream that does not answer",
            ),
        }
    }

    fn stage(&self, impact: &Impact) -> Option<Stage> {
        Some(if self.reason == Unavailability::NoEndpoints {
            Stage::Service
        } else {
            impact.server_stage()
        })
    }

    fn is_cause(&self) -> bool {
        self.reason == Unavailability::Overloaded
    }
}
