//! The query got as far as it could, but no resolver was there to answer it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    correlate::{Direction, DropCause, Exit, Refusal},
    diagnose::{
        case::least_quiet,
        degree::Gravity,
        evidence::{Blamed, Evidence, Impact, Subject, Words},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene, Standing},
        verdict::{Ended, Judged, Outcome},
    },
    phrases::quoted,
    time::Time,
};

/// How long the DNS Service must be without endpoints for that to be a finding while nobody asks.
/// Its slices can be empty for a moment while they are replaced.
const EMPTY_FOR: Duration = Duration::from_secs(5);

/// The way in which a resolver was unavailable.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Unavailability {
    /// The DNS Service had no ready endpoint.
    NoEndpoints,
    /// No socket was bound to the backend's port.
    NotListening,
    /// The resolver's receive buffer was full.
    Overloaded,
    /// The resolver took the query and never answered.
    Silent,
}

/// Recognises a query that was sent to the DNS Service while that had no endpoints.
pub(crate) fn judge_endpoints(ended: &Ended<'_>) -> Option<Outcome> {
    let had_none = ended.service_that_did_not_answer()?.had_no_endpoints(ended.journey.sent);
    had_none.then_some(Outcome::ResolverUnavailable(Unavailability::NoEndpoints))
}

/// Recognises a query that found no socket, or no room in one.
pub(crate) fn judge_socket(ended: &Ended<'_>) -> Option<Outcome> {
    let journey = ended.journey;
    let was_refused = journey.reply.is_none() && journey.refusal == Some(Refusal::Closed);
    let reason = match journey.dropped.map(|dropped| (dropped.by.cause, dropped.direction)) {
        Some((DropCause::NoSocket, _)) => Unavailability::NotListening,
        Some((DropCause::BufferFull, Direction::Query)) => Unavailability::Overloaded,
        None if was_refused => Unavailability::NotListening,
        _ => return None,
    };
    Some(Outcome::ResolverUnavailable(reason))
}

/// Recognises a query without a reply that was delivered to a resolver on this node.
pub(crate) fn judge_silence(ended: &Ended<'_>) -> Option<Outcome> {
    let Ended { journey, facts, .. } = *ended;
    // Unless drops can be seen there, a query that was dropped on its way in looks the same.
    let is_in_sight = match journey.exit {
        Some(Exit::Pod(pod)) => facts.pods.get(&pod).is_some_and(|pod| pod.entered),
        Some(Exit::Uplink(_)) => false,
        None => facts.is_local(journey.last_route().to.ip),
    };
    (is_in_sight && facts.node.sees_drops)
        .then_some(Outcome::ResolverUnavailable(Unavailability::Silent))
}

#[derive(Default)]
pub struct ResolverUnavailableRule;

impl Rule for ResolverUnavailableRule {
    type Reason = Unavailability;
    type Detail = ();

    fn gravity(reason: Unavailability, (): &()) -> Gravity {
        match reason {
            Unavailability::NoEndpoints | Unavailability::NotListening => Gravity::Certain,
            Unavailability::Overloaded => Gravity::Degree,
            Unavailability::Silent => Gravity::Silence,
        }
    }

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::ResolverUnavailable(reason) = judged.outcome else { return None };
        let server = (reason != Unavailability::NoEndpoints).then(|| judged.destination());
        Some(Clue { reason, server, detail: (), amount: 0 })
    }

    /// A DNS Service without endpoints is a fault whether or not anyone happens to ask it.
    fn observe_facts(&mut self, scene: &Scene<'_>) -> Option<(Clue<Self>, Time)> {
        let service = scene.facts.cluster.service_as_of(scene.now)?;
        let is_in_use = || {
            service.addresses.iter().any(|ip| scene.facts.is_cluster_dns(*ip))
                && scene.facts.needs_dns_service()
        };
        let since =
            service.empty.since().filter(|since| scene.now >= *since + EMPTY_FOR && is_in_use())?;
        let clue =
            Clue { reason: Unavailability::NoEndpoints, server: None, detail: (), amount: 0 };
        Some((clue, since))
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        brief.reason != Unavailability::Silent || brief.silence_has_settled()
    }

    /// The API says when a Service has endpoints again, so that needs no query to show it.
    fn overrule(brief: &mut Brief<'_, Self>) -> Option<Standing> {
        let Brief { reason, now, facts, is_published, .. } = *brief;
        let service =
            facts.cluster.service_as_of(now).filter(|_| reason == Unavailability::NoEndpoints)?;
        let quiet = least_quiet(facts);
        let holds = !is_published || service.empty.overlap(now.before(quiet), now);
        Some(if holds { Standing::Holds } else { Standing::Over })
    }

    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        match brief.reason {
            Unavailability::NoEndpoints => brief.case.has_same_nameserver(judged),
            _ => brief.is_answer_on_same_path(judged),
        }
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let service = brief.facts.cluster.service.as_ref();
        Cause::from(ResolverUnavailable {
            reason: brief.reason,
            server: brief.blamed(),
            service_namespace: service.map(|service| service.namespace.clone()).unwrap_or_default(),
            service_name: service.map(|service| service.name.clone()).unwrap_or_default(),
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ResolverUnavailable {
    reason: Unavailability,
    server: Blamed,
    service_namespace: String,
    service_name: String,
}

impl Evidence for ResolverUnavailable {
    const REASONS: &[&str] = Unavailability::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        Some(self.reason.into())
    }

    fn subject(record: &FindingRecord) -> Subject {
        // A cluster has one DNS Service, whichever of its addresses was asked.
        if record.has_reason(Unavailability::NoEndpoints) {
            Subject::default()
        } else {
            Subject::backend(record)
        }
    }

    fn words(&self, impact: &Impact) -> Words {
        let Self { server, service_namespace, service_name, .. } = self;
        let queries = impact.queries();
        let were = impact.were();
        let service = format!("The DNS Service {service_namespace}/{service_name}");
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
                 restarts and its log, and the Service's targetPort",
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
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const LOCAL: Queries = Queries { backend: LOCAL_BACKEND, ..ONE };
    const NO_ENDPOINTS: Step = Given(|facts, now| endpoints(facts, now, &[]));

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a Service without endpoints is blamed, and not the rule that rejects for it",
            steps: &[
                Given(kubernetes),
                NO_ENDPOINTS,
                Ask(Queries { backend: SERVICE, fate: QueryDropped(NETFILTER), count: 2, ..ONE }),
                Wait(1000),
                Given(kubernetes),
                Wait(100),
                Ask(ONE),
                Wait(8000),
            ],
            verdicts: &[("ok", 1), ("resolver_unavailable/no_endpoints", 2)],
            findings: &["+resolver_unavailable/no_endpoints", "-resolver_unavailable/no_endpoints"],
        },
        Scenario {
            name: "a Service without endpoints is a fault although nobody asks",
            steps: &[Given(kubernetes), NO_ENDPOINTS, Wait(600_000), Given(kubernetes), Wait(2000)],
            verdicts: &[],
            findings: &["+resolver_unavailable/no_endpoints", "-resolver_unavailable/no_endpoints"],
        },
        Scenario {
            name: "a Service that is empty for a moment in which nobody asks is no finding",
            steps: &[Given(kubernetes), NO_ENDPOINTS, Wait(2000), Given(kubernetes)],
            verdicts: &[],
            findings: &[],
        },
        Scenario {
            name: "a DNS pod that is being removed may turn queries away",
            steps: &[
                Given(kubernetes),
                Given(|facts, now| endpoints(facts, now, &[OTHER_BACKEND])),
                Ask(Queries { fate: PortUnreachable, count: 3, ..ONE }),
            ],
            verdicts: &[("resolver_unavailable/not_listening", 3)],
            findings: &["~resolver_unavailable/not_listening"],
        },
        Scenario {
            name: "a resolver on this node has no socket",
            steps: &[
                Given(kubernetes),
                Ask(Queries { fate: DroppedInBackend(NO_SOCKET), ..LOCAL }),
            ],
            verdicts: &[("resolver_unavailable/not_listening", 1)],
            findings: &["+resolver_unavailable/not_listening"],
        },
        Scenario {
            name: "one ICMP error from a closed port explains the silence that follows it",
            steps: &[
                Ask(Queries { fate: PortUnreachable, ..ONE }),
                Wait(200),
                Ask(Queries { fate: Lost, count: 5, ..ONE }),
            ],
            verdicts: &[("lost_in_network/no_reply", 5), ("resolver_unavailable/not_listening", 1)],
            findings: &["+resolver_unavailable/not_listening"],
        },
        Scenario {
            name: "a full receive buffer is overload",
            steps: &[Ask(Queries { fate: DroppedInBackend(BUFFER_FULL), count: 5, ..LOCAL })],
            verdicts: &[("resolver_unavailable/overloaded", 5)],
            findings: &["+resolver_unavailable/overloaded"],
        },
        Scenario {
            name: "a resolver on this node that never answers is silent",
            steps: &[Given(kubernetes), Ask(Queries { fate: Lost, count: 3, ..LOCAL })],
            verdicts: &[("resolver_unavailable/silent", 3)],
            findings: &["+resolver_unavailable/silent"],
        },
        Scenario {
            name: "a resolver is not called silent where drops cannot be seen",
            steps: &[
                Given(|facts, _| facts.node.sees_drops = false),
                Ask(Queries { fate: Lost, ..LOCAL }),
            ],
            verdicts: &[("unanswered/no_visibility", 1)],
            findings: &[],
        },
        Scenario {
            name: "a resolver on this node that answers raises nothing",
            steps: &[Given(kubernetes), Ask(Queries { count: 3, ..LOCAL })],
            verdicts: &[("ok", 3)],
            findings: &[],
        },
    ];
}
