//! The query got as far as it could, but no resolver was there to answer it.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{
    rule::{CaseState, CaseView, Event, Proof, Rule, RuleContext, RuleMatch},
    signal::{Server, SignalData, Subject},
};
use crate::{
    facts::Facts,
    observe::{
        cases::{Threshold, least_quiet},
        impact::Impact,
        verdict::{Judged, Outcome, Unavailability},
    },
    time::Time,
};

/// How long the DNS Service must be without endpoints for that to be a finding while nobody asks.
/// Its slices can be empty for a moment while they are replaced.
const EMPTY_FOR: Duration = Duration::from_secs(5);

/// Since when the DNS Service has had no endpoints, if that has lasted and this node's pods use it.
fn empty_since(now: Time, facts: &Facts) -> Option<Time> {
    let service = facts.cluster.service_as_of(now)?;
    let since = service.empty.since()?;
    let is_a_fault = now >= since + EMPTY_FOR
        && service.addresses.iter().any(|ip| facts.is_cluster_dns(*ip))
        && facts.needs_dns_service();
    is_a_fault.then_some(since)
}

#[derive(Default)]
pub struct ResolverUnavailableRule;

impl Rule for ResolverUnavailableRule {
    type Reason = Unavailability;
    type Detail = ();
    type Signal = ResolverUnavailable;

    fn threshold(reason: Unavailability, (): &()) -> Threshold {
        match reason {
            Unavailability::NoEndpoints | Unavailability::NotListening => Threshold::Certain,
            Unavailability::Overloaded => Threshold::Degree,
            Unavailability::Silent => Threshold::Silence,
        }
    }

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, context: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        match event {
            Event::Failure(judged) if let Outcome::ResolverUnavailable(reason) = judged.outcome => {
                let server = (reason != Unavailability::NoEndpoints).then(|| judged.destination());
                Some(RuleMatch::new(reason, server, ()))
            }
            // A DNS Service without endpoints is a fault whether or not anyone happens to ask it.
            Event::Review => {
                let since = Some(empty_since(context.now, context.facts)?);
                Some(RuleMatch { since, ..RuleMatch::new(Unavailability::NoEndpoints, None, ()) })
            }
            _ => None,
        }
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        Proof::full_if(view.reason != Unavailability::Silent || view.silence_has_settled())
    }

    /// The API says when a Service has endpoints again, so that needs no query to show it.
    fn state(view: &mut CaseView<'_, Self>) -> Option<CaseState> {
        let CaseView { reason, now, facts, is_published, .. } = *view;
        if reason != Unavailability::NoEndpoints {
            return None;
        }
        let service = facts.cluster.service_as_of(now)?;
        let quiet = least_quiet(facts);
        let holds = !is_published || service.empty.overlap(now.before(quiet), now);
        Some(if holds { CaseState::Holds } else { CaseState::Over })
    }

    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        match view.reason {
            Unavailability::NoEndpoints => view.case.has_same_nameserver(judged),
            _ => view.is_answer_on_same_path(judged),
        }
    }

    fn signal(view: &CaseView<'_, Self>) -> ResolverUnavailable {
        let service = view.facts.cluster.service.as_ref();
        ResolverUnavailable {
            reason: view.reason,
            server: view.named_server(),
            service_namespace: service.map(|service| service.namespace.clone()).unwrap_or_default(),
            service_name: service.map(|service| service.name.clone()).unwrap_or_default(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ResolverUnavailable {
    pub reason: Unavailability,
    pub server: Server,
    pub service_namespace: String,
    pub service_name: String,
}

impl SignalData for ResolverUnavailable {
    const REASONS: &[&str] = Unavailability::VARIANTS;

    fn reason(&self) -> Option<&str> {
        Some(self.reason.into())
    }

    fn subject(&self, impact: &Impact) -> Subject {
        // A cluster has one DNS Service, whichever of its addresses was asked.
        if self.reason == Unavailability::NoEndpoints {
            Subject::Cluster
        } else {
            Subject::backend(impact)
        }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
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
            name: "a DNS pod may turn queries away just before the API says that it is being removed",
            steps: &[
                Given(kubernetes),
                Ask(Queries { fate: PortUnreachable, ..ONE }),
                Wait(1000),
                Given(|facts, now| endpoints(facts, now, &[OTHER_BACKEND])),
            ],
            verdicts: &[("resolver_unavailable/not_listening", 1)],
            findings: &["~resolver_unavailable/not_listening"],
        },
        Scenario {
            name: "a replaced DNS pod's successor ends its fault, also where the Service's address is not seen",
            steps: &[
                Given(kubernetes),
                Ask(Queries { fate: PortUnreachable, ..direct(BACKEND) }),
                Wait(3000),
                Given(|facts, now| endpoints(facts, now, &[OTHER_BACKEND])),
                Ask(direct(OTHER_BACKEND)),
                Wait(8000),
            ],
            verdicts: &[("ok", 1), ("resolver_unavailable/not_listening", 1)],
            findings: &[
                "+resolver_unavailable/not_listening",
                "-resolver_unavailable/not_listening",
            ],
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
