//! A query left the node still addressed to the DNS Service, because nothing translated it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{
    rule::{CaseView, Event, Rule, RuleContext, RuleMatch},
    signal::{Server, SignalData, Subject},
};
use crate::{
    observe::{
        impact::Impact,
        verdict::{Judged, Outcome, UNTRANSLATED},
    },
    wire::packet::Transport,
};

#[derive(Default)]
pub struct ServiceNotProgrammedRule;

impl Rule for ServiceNotProgrammedRule {
    type Reason = ();
    type Detail = ();
    type Signal = ServiceNotProgrammed;

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, _: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Failure(judged) = event else { return None };
        (judged.outcome == Outcome::ServiceNotProgrammed)
            .then(|| RuleMatch::against(judged.journey.asked.to, ()))
    }

    /// The node's rules are the same for all of its pods, so any client can show the fix.
    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        view.case.has_same_nameserver(judged)
    }

    fn signal(view: &CaseView<'_, Self>) -> ServiceNotProgrammed {
        let example = &view.case.example;
        let rules_exist = view.contrast.has_translated_among(view.case);
        ServiceNotProgrammed {
            service: view.named_server(),
            old_flows: rules_exist.then_some((example.transport, example.nameserver.ip)),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ServiceNotProgrammed {
    pub service: Server,
    /// The transport and the Service's address, if other flows were translated at the same time.
    pub old_flows: Option<(Transport, IpAddr)>,
}

impl SignalData for ServiceNotProgrammed {
    const REASONS: &[&str] = &[UNTRANSLATED];

    fn reason(&self) -> Option<&str> {
        Some(UNTRANSLATED)
    }

    fn subject(&self, impact: &Impact) -> Subject {
        Subject::Nameserver(impact.nameserver)
    }

    fn variant(&self) -> &'static str {
        if self.old_flows.is_some() { "old_flows" } else { "" }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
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
            name: "the odd loss there is the network's, and no fault of kube-proxy",
            steps: &[
                Repeat(1599, &[Ask(direct(SERVICE)), Wait(10)]),
                Ask(Queries { fate: Lost, ..direct(SERVICE) }),
            ],
            verdicts: &[("lost_in_network/no_reply", 1), ("ok", 1599)],
            findings: &["~lost_in_network/no_reply"],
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
