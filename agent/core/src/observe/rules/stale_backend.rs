//! The node sent a query on to a DNS pod that had left the Service some time before.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Server, SignalData},
};
use crate::{
    correlate::Unsent,
    observe::verdict::{ENDPOINT_GONE, Judged, Outcome},
    wire::packet::Transport,
};

/// How often one client must send on sockets that have been disconnected.
const MIN_FAILED_SENDS: u64 = 5;

#[derive(Default)]
pub struct StaleBackendRule;

impl Rule for StaleBackendRule {
    type Reason = ();
    /// Whether the clients' sockets were disconnected from the backend.
    type Detail = bool;
    type Signal = StaleBackend;

    const OPTIONS: RuleOptions =
        RuleOptions { each_client_must_recover: true, ..RuleOptions::DEFAULT };

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, _: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Failure(judged) = event else { return None };
        (judged.outcome == Outcome::StaleBackend).then(|| {
            RuleMatch::new(
                (),
                Some(judged.destination()),
                judged.journey.unsent == Some(Unsent::Disconnected),
            )
        })
    }

    /// A client that opens a new socket after the error has one failed send, and that is how it should be.
    fn proof(view: &CaseView<'_, Self>) -> Proof {
        Proof::full_if(
            !*view.detail || view.case.clients.values().any(|hit| hit.queries >= MIN_FAILED_SENDS),
        )
    }

    /// The stale conntrack entry is one client's, so other clients' answers show nothing.
    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        let example = &view.case.example;
        // Under socket load balancing, a client that has recovered seems to ask another nameserver.
        let was_balanced = example.nameserver == example.destination();
        view.is_same_client_and_nameserver(judged)
            || (was_balanced && view.case.has_same_client(judged, view.facts))
    }

    fn signal(view: &CaseView<'_, Self>) -> StaleBackend {
        let example = &view.case.example;
        StaleBackend {
            server: view.named_server(),
            service: example.nameserver.ip,
            backend: example.destination().ip,
            transport: example.transport,
            is_by_ipvs: view.facts.is_served_by_ipvs(example.nameserver.ip),
            is_disconnected: *view.detail,
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StaleBackend {
    pub server: Server,
    /// These three fields identify the conntrack entries to delete.
    pub service: IpAddr,
    pub backend: IpAddr,
    pub transport: Transport,
    /// Whether IPVS chose the backend, which keeps a table of its own.
    #[serde(default)]
    pub is_by_ipvs: bool,
    #[serde(default)]
    pub is_disconnected: bool,
}

impl SignalData for StaleBackend {
    const REASONS: &[&str] = &[ENDPOINT_GONE];

    fn reason(&self) -> Option<&str> {
        Some(ENDPOINT_GONE)
    }

    fn variant(&self) -> &'static str {
        match self.is_by_ipvs {
            _ if self.is_disconnected => "disconnected",
            true => "ipvs",
            false if self.service == self.backend => "socket",
            false => "",
        }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::testing::scenario::prelude::*;

    const DISCONNECTED: Queries =
        Queries { fate: SendFails(crate::correlate::Unsent::Disconnected), ..direct(BACKEND) };
    const REPLACE_THE_BACKEND: Step = Given(|facts, now| endpoints(facts, now, &[OTHER_BACKEND]));

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a backend that left long ago is stale until the same pod is answered",
            steps: &[
                Given(kubernetes),
                REPLACE_THE_BACKEND,
                Wait(6000),
                Ask(Queries { fate: Lost, count: 2, ..ONE }),
                Wait(6000),
                Ask(Queries { backend: OTHER_BACKEND, ..ONE }),
            ],
            verdicts: &[("ok", 1), ("stale_backend/endpoint_gone", 2)],
            findings: &["+stale_backend/endpoint_gone", "-stale_backend/endpoint_gone"],
        },
        Scenario {
            name: "under IPVS the advice is for its table, and not for conntrack's",
            steps: &[
                Given(kubernetes),
                Given(ipvs),
                REPLACE_THE_BACKEND,
                Wait(6000),
                Ask(Queries { fate: Lost, ..ONE }),
            ],
            verdicts: &[("stale_backend/endpoint_gone", 1)],
            findings: &["+stale_backend/endpoint_gone"],
        },
        Scenario {
            name: "a socket that Cilium connected to a backend keeps it, until its pod opens another",
            steps: &[
                Given(kubernetes),
                Given(cilium),
                REPLACE_THE_BACKEND,
                Given(|facts, _| search_list(facts, "")),
                Wait(6000),
                Ask(Queries { fate: Lost, count: 2, ..direct(BACKEND) }),
                Wait(6000),
                Ask(direct(OTHER_BACKEND)),
            ],
            verdicts: &[("ok", 1), ("stale_backend/endpoint_gone", 2)],
            findings: &["+stale_backend/endpoint_gone", "-stale_backend/endpoint_gone"],
        },
        Scenario {
            name: "a client that goes on sending on a socket that Cilium has disconnected is stuck",
            steps: &[
                Given(kubernetes),
                Given(cilium),
                REPLACE_THE_BACKEND,
                Repeat(6, &[Ask(DISCONNECTED), Wait(500)]),
            ],
            verdicts: &[("stale_backend/endpoint_gone", 6)],
            findings: &["+stale_backend/endpoint_gone"],
        },
        Scenario {
            name: "one that opens a new socket is not",
            steps: &[
                Given(kubernetes),
                Given(cilium),
                REPLACE_THE_BACKEND,
                Ask(DISCONNECTED),
                Ask(direct(OTHER_BACKEND)),
            ],
            verdicts: &[("ok", 1), ("stale_backend/endpoint_gone", 1)],
            findings: &[],
        },
        Scenario {
            name: "nor is a cache whose pooled connection led to a pod that has gone, however long its kernel retransmits",
            steps: &[
                Given(kubernetes),
                REPLACE_THE_BACKEND,
                Wait(20_000),
                Ask(Queries { is_the_nodes: true, fate: RetransmittedOverTcp, ..ONE }),
                Wait(400_000),
            ],
            verdicts: &[("lost_in_network/no_reply", 1)],
            findings: &["~lost_in_network/no_reply", "-lost_in_network/no_reply"],
        },
        Scenario {
            name: "a backend that has only just left is not stale",
            steps: &[Given(kubernetes), REPLACE_THE_BACKEND, Ask(Queries { fate: Lost, ..ONE })],
            verdicts: &[("lost_in_network/no_reply", 1)],
            findings: &["~lost_in_network/no_reply"],
        },
        Scenario {
            name: "a backend that has left is not blamed for a reply that capture may have lost",
            steps: &[
                Given(kubernetes),
                REPLACE_THE_BACKEND,
                Wait(6000),
                Ask(Queries { fate: Lost, ..ONE }),
                Given(|facts, now| facts.losses.add(now, now + ms(10))),
            ],
            verdicts: &[("unanswered/capture_loss", 1)],
            findings: &[],
        },
        Scenario {
            name: "a backend that has left but still answers raises nothing",
            steps: &[Given(kubernetes), REPLACE_THE_BACKEND, Wait(6000), Ask(ONE)],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
