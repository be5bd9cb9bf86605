//! The node sent a query on to a DNS pod that had left the Service some time before.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::Cause;
use crate::{
    diagnose::{
        evidence::{Blamed, Evidence, Impact, Words},
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Ended, Judged, Outcome},
    },
    wire::packet::Transport,
};

pub(crate) const REASON: &str = "endpoint_gone";

/// How long kube-proxy may take to stop using an endpoint.
const ENDPOINT_GRACE: Duration = Duration::from_secs(5);

pub(crate) fn judge(ended: &Ended<'_>) -> Option<Outcome> {
    ended.service_that_did_not_answer()?;
    let (left, _) =
        ended.facts.cluster.former(ended.backend.unwrap_or(ended.journey.asked.to).ip)?;
    (*left + ENDPOINT_GRACE < ended.journey.sent).then_some(Outcome::StaleBackend)
}

#[derive(Default)]
pub struct StaleBackendRule;

impl Rule for StaleBackendRule {
    type Reason = ();
    type Detail = ();

    const EACH_CLIENT_MUST_RECOVER: bool = true;

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        (judged.outcome == Outcome::StaleBackend).then(|| Clue::against(judged.destination(), ()))
    }

    /// The stale conntrack entry is one client's, so other clients' answers show nothing.
    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        let example = &brief.case.example;
        // Under socket load balancing, a client that has recovered seems to ask another nameserver.
        let was_balanced = example.nameserver == example.destination();
        brief.is_same_client_and_nameserver(judged)
            || (was_balanced && brief.case.has_same_client(judged, brief.facts))
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let example = &brief.case.example;
        Cause::from(StaleBackend {
            server: brief.blamed(),
            service: example.nameserver.ip,
            backend: example.destination().ip,
            transport: example.transport,
            is_by_ipvs: brief.facts.is_served_by_ipvs(example.nameserver.ip),
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StaleBackend {
    server: Blamed,
    /// These three fields identify the conntrack entries to delete.
    service: IpAddr,
    backend: IpAddr,
    transport: Transport,
    /// Whether IPVS chose the backend, which keeps a table of its own.
    #[serde(default)]
    is_by_ipvs: bool,
}

/// The step that ends the flows which IPVS keeps for a backend that has gone.
pub(super) fn ipvs_step(node: &str) -> String {
    format!(
        "On {node}: `sysctl -w net.ipv4.vs.expire_nodest_conn=1` makes IPVS forget the flows of a \
         removed backend. `ipvsadm -Lnc` lists them, and `ipvsadm -d` removes a backend that \
         kube-proxy has kept with weight 0. Deleting conntrack entries does not help"
    )
}

impl Evidence for StaleBackend {
    const REASONS: &[&str] = &[REASON];

    fn reason(&self) -> Option<&'static str> {
        Some(REASON)
    }

    fn variant(&self) -> &'static str {
        match self.is_by_ipvs {
            true => "ipvs",
            false if self.service == self.backend => "socket",
            false => "",
        }
    }

    fn words(&self, impact: &Impact) -> Words {
        let Self { server, service, backend, transport, is_by_ipvs } = self;
        let node = impact.node();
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
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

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
