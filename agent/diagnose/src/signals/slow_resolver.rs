//! Describes a server that answers slowly.

use whydns_core::{
    observe::{
        Impact, Leg, QUICK,
        rules::slow_resolver::{Bottleneck, SlowResolver},
    },
    phrases::{latency, listed},
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for SlowResolver {
    fn describe(&self, impact: &Impact) -> Words {
        let node = impact.node();
        let host = self.backend.host();
        let mut seen = format!(
            "{} took {} on average to answer {}",
            self.server,
            latency(self.mean_latency),
            impact.queries()
        );
        if !self.quick.is_empty() {
            seen += &format!("; {} answered in under {}", listed(&self.quick), latency(QUICK));
        }
        let (bottleneck, next_step) = match (self.bottleneck, impact.leg) {
            (Some(Bottleneck::Resolver), _) => (
                Some(if impact.hints.is_outside {
                    "The resolver itself is slow: it was not waiting for an upstream"
                } else {
                    "The resolver itself is slow: these names need no upstream, and the network is quick"
                }),
                "Look for CPU throttling of that resolver, and give it more CPU or more replicas"
                    .into(),
            ),
            (Some(Bottleneck::Upstream), Some(Leg::Upstream)) => (
                Some("The resolver's upstream is slow"),
                format!(
                    "Time it from {node} with `dig @{}`. If it is slow there too, forward to \
                     another upstream, or cache for longer",
                    self.backend.ip
                ),
            ),
            (Some(Bottleneck::Upstream), _) if let Some(upstream) = self.upstream => (
                Some("It spent most of that time waiting for an upstream"),
                format!(
                    "Time each of its upstreams from {node}. The last that it asked was {upstream}"
                ),
            ),
            (Some(Bottleneck::Upstream), _) => (
                Some(
                    "It answers the cluster's own names quickly, so the time goes to its upstream",
                ),
                format!("Trace on {host}, where the upstream leg shows which upstream is slow"),
            ),
            (Some(Bottleneck::Network), _) => (
                Some("A TCP handshake takes nearly as long, so the time goes to the network"),
                format!(
                    "Look for a full link or queue between {node} and {host}: `tc -s qdisc` on both"
                ),
            ),
            (None, _) => (
                None,
                format!(
                    "Trace on {host}. If the replies are quick there, the time goes to the network; \
                     if not, to that resolver or its upstream"
                ),
            ),
        };
        Words::new(
            Vec::from_iter([seen.as_str()].into_iter().chain(bottleneck)).join(". "),
            next_step,
        )
    }

    fn stage(&self, impact: &Impact) -> Option<Stage> {
        Some(match self.bottleneck? {
            Bottleneck::Resolver => impact.server_stage(),
            Bottleneck::Upstream => Stage::Upstream,
            Bottleneck::Network => Stage::Network,
        })
    }

    fn is_cause(&self) -> bool {
        false
    }
}
