//! A query left the node still addressed to the DNS Service, because nothing translated it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::Cause;
use crate::{
    correlate::Exit,
    diagnose::{
        evidence::{Blamed, Evidence, Impact, Subject, Words},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Ended, Judged, Outcome},
    },
    facts::environment::ServiceProxy,
    wire::packet::Transport,
};

pub(crate) const REASON: &str = "untranslated";

/// Recognises such a query among those that got no reply.
pub(crate) fn judge(ended: &Ended<'_>) -> Option<Outcome> {
    let Ended { journey, facts, .. } = *ended;
    let to = journey.last_route().to.ip;
    // --cluster-dns can name a resolver's own address, which needs no translation.
    let is_a_resolver = facts.cluster.backend(to).is_some() || facts.is_cloud_resolver(to);
    let left_the_node = matches!(journey.exit, Some(Exit::Uplink(_)));
    let is_a_service =
        facts.is_cluster_dns(to) || facts.cluster.service_at(to, journey.sent).is_some();
    (left_the_node && is_a_service && !is_a_resolver).then_some(Outcome::ServiceNotProgrammed)
}

#[derive(Default)]
pub struct ServiceNotProgrammedRule;

impl Rule for ServiceNotProgrammedRule {
    type Reason = ();
    type Detail = ();

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        (judged.outcome == Outcome::ServiceNotProgrammed)
            .then(|| Clue::against(judged.journey.asked.to, ()))
    }

    /// The node's rules are the same for all of its pods, so any client can show the fix.
    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        brief.case.has_same_nameserver(judged)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let example = &brief.case.example;
        let rules_exist = brief.contrast.has_translated_among(brief.case);
        Cause::from(ServiceNotProgrammed {
            service: brief.blamed(),
            old_flows: rules_exist.then_some((example.transport, example.nameserver.ip)),
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ServiceNotProgrammed {
    service: Blamed,
    /// The transport and the Service's address, if other flows were translated at the same time.
    old_flows: Option<(Transport, IpAddr)>,
}

impl Evidence for ServiceNotProgrammed {
    const REASONS: &[&str] = &[REASON];

    fn reason(&self) -> Option<&'static str> {
        Some(REASON)
    }

    fn subject(record: &FindingRecord) -> Subject {
        Subject::of(record.nameserver)
    }

    fn variant(&self) -> &'static str {
        if self.old_flows.is_some() { "old_flows" } else { "" }
    }

    fn words(&self, impact: &Impact) -> Words {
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
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "one socket that stays untranslated beside new flows has an old conntrack entry",
            steps: &[Repeat(
                3,
                &[Ask(Queries { port: Some(4000), fate: Lost, ..direct(SERVICE) }), Ask(ONE)],
            )],
            verdicts: &[("ok", 3), ("service_not_programmed/untranslated", 3)],
            findings: &["+service_not_programmed/untranslated"],
        },
        Scenario {
            name: "untranslated queries are a fault until any pod is answered",
            steps: &[
                Ask(Queries { fate: Lost, count: 4, ..direct(SERVICE) }),
                Wait(6000),
                Ask(Queries { pod: 2, ..ONE }),
            ],
            verdicts: &[("ok", 1), ("service_not_programmed/untranslated", 4)],
            findings: &[
                "+service_not_programmed/untranslated",
                "-service_not_programmed/untranslated",
            ],
        },
        Scenario {
            name: "a Service that is translated beyond the node raises nothing",
            steps: &[Ask(direct(SERVICE))],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
        Scenario {
            name: "answers that were translated beyond the node say nothing of its conntrack table",
            steps: &[Repeat(
                3,
                &[Ask(Queries { fate: Lost, ..direct(SERVICE) }), Ask(direct(SERVICE))],
            )],
            verdicts: &[("ok", 3), ("service_not_programmed/untranslated", 3)],
            findings: &["+service_not_programmed/untranslated"],
        },
        Scenario {
            name: "the cloud's resolver needs no translation when it serves as cluster DNS",
            steps: &[
                Given(|facts, _| facts.settings.cluster_dns = vec![endpoint(VPC_RESOLVER).ip]),
                Ask(Queries { fate: Lost, ..direct(VPC_RESOLVER) }),
            ],
            verdicts: &[("lost_in_network/no_reply", 1)],
            findings: &["~lost_in_network/no_reply"],
        },
    ];
}
