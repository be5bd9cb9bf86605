//! A query left the node, and no whole reply came back.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{
    rule::{CaseState, CaseView, Event, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{Details, Server, SignalData},
};
use crate::{
    facts::{BackendRef, ClientRef, cloud::Cloud},
    observe::{
        cases::{Case, Comparison, CutOff, Hurt, Path, Population, Threshold},
        verdict::{ClientId, NetworkLoss, Outcome},
    },
    phrases::significant,
    wire::packet::Transport,
};

/// How long the next query of a client that may be blocked is waited for.
const NEXT_QUERY: Duration = Duration::from_secs(10);

/// Keeps a case for each path that loses queries which no block accounts for.
#[derive(Default)]
pub struct LossRule;

impl Rule for LossRule {
    type Reason = NetworkLoss;
    type Detail = Transport;
    type Signal = LostInNetwork;

    const OPTIONS: RuleOptions = RuleOptions {
        comparison: Some(Comparison::Failures { without: &[] }),
        ..RuleOptions::DEFAULT
    };

    fn threshold(reason: NetworkLoss, _: &Transport) -> Threshold {
        if reason == NetworkLoss::NoReply { Threshold::Silence } else { Threshold::Certain }
    }

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, _: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        let Event::Failure(judged) = event else { return None };
        let Outcome::LostInNetwork(reason) = judged.outcome else { return None };
        let server = Some(judged.destination());
        Some(RuleMatch::new(reason, server, judged.journey.transport))
    }

    /// Where queries are few, the first losses of a block are reported before the block is known.
    /// Its finding then takes the place of this one.
    fn state(view: &mut CaseView<'_, Self>) -> Option<CaseState> {
        let (Some(server), NetworkLoss::NoReply) = (view.server, view.reason) else { return None };
        let block = view.paths.get((server, *view.detail))?.block()?;
        let has_all_clients = match &block.cut_off {
            CutOff::Clients(cut_off) => view.case.clients.keys().all(|it| cut_off.contains(it)),
            CutOff::Node | CutOff::Uplink(_) => true,
        };
        let has_all_queries = block.since <= view.case.since && has_all_clients;
        // A case that also holds the odd loss of other clients hurts only for the blocked one's sake.
        let has_the_hurt_client = matches!(&block.cut_off, CutOff::Clients(cut_off)
            if hurt_client(view.case).is_some_and(|client| cut_off.contains(&client)));
        let is_part_of_it = block.is_closed && (has_all_queries || has_the_hurt_client);
        (is_part_of_it && view.excuse.is_none()).then_some(CaseState::Over)
    }

    /// A client that has had no answer since its losses may be blocked, which its next queries show.
    fn proof(view: &CaseView<'_, Self>) -> Proof {
        let CaseView { case, now, facts, .. } = *view;
        let path = view.paths.get(case.example.path());
        let is_suspect =
            path.zip(hurt_client(case)).is_some_and(|(path, it)| path.is_suspect_for(it));
        let traffic = view.traffic.path(case.example.path());
        let others_are_answered = traffic.is_some_and(|path| path.answered > case.last_bad);
        let may_be_blocked = is_suspect
            && others_are_answered
            && now < case.last_bad + facts.settings.timeout + NEXT_QUERY;
        if view.reason == NetworkLoss::NoReply && !view.is_published && !view.silence_has_settled()
        {
            Proof::Insufficient
        } else if may_be_blocked {
            Proof::Notice
        } else {
            Proof::Full
        }
    }

    fn signal(view: &CaseView<'_, Self>) -> LostInNetwork {
        let CaseView { case, facts, .. } = *view;
        let loss_rate = view.share_of_path().map(|share| share.rate(case.hurt.as_ref()));
        let workload_rate = hurt_workload(case)
            .and_then(|hurt| Some(view.share_of(hurt.population)?.rate(Some(&hurt))));
        let is_cloud_resolver = facts.is_cloud_resolver(case.example.destination().ip);
        LostInNetwork {
            reason: view.reason,
            server: view.named_server(),
            backend: view.destination(),
            loss_rate: loss_rate.map(|rate| significant(rate, 3)),
            workload_rate,
            partial_reply: view.reason == NetworkLoss::NoReply && case.example.partial_reply,
            cloud_talkers: is_cloud_resolver.then(|| TopTalkers::of(view)),
            cloud: facts.cloud_of_resolver(case.example.destination().ip),
        }
    }
}

/// The client for whose sake the case hurts: the one with most of its losses, or else the last of the
/// hurt workload to fail.
fn hurt_client(case: &Case) -> Option<ClientId> {
    case.hurt?;
    let with_most_losses = case.clients.iter().find(|(_, hit)| hit.queries * 2 > case.queries);
    let of_the_workload = || hurt_workload(case).and_then(|_| case.latest_client());
    with_most_losses.map(|(client, _)| *client).or_else(of_the_workload)
}

fn hurt_workload(case: &Case) -> Option<Hurt> {
    case.hurt.filter(|hurt| matches!(hurt.population, Population::Workload(_)))
}

/// The clients that have sent the most queries on a path, each with its count.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TopTalkers(pub Vec<(ClientRef, u64)>);

impl TopTalkers {
    /// Those on the path that the case's latest query took.
    pub(super) fn of<R: Rule>(view: &CaseView<'_, R>) -> Self {
        let example = &view.case.example;
        let path = example.backend.and_then(|backend| view.paths.get((backend, example.transport)));
        let talkers = path.map(Path::top_talkers).unwrap_or_default().into_iter();
        let named = talkers.map(|(client_id, ip, queries)| {
            (ClientRef::new(ip, client_id.pod(), view.facts), queries)
        });
        Self(named.collect())
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LostInNetwork {
    pub reason: NetworkLoss,
    pub server: Server,
    pub backend: BackendRef,
    /// The share of the path's queries that were lost.
    pub loss_rate: Option<f64>,
    /// The share of one workload's queries, if the loss is a fault for that workload's sake.
    pub workload_rate: Option<f64>,
    /// Whether the first fragment of the latest reply did come back.
    pub partial_reply: bool,
    /// Who asks most, if the server may be the cloud's resolver, which limits the rate of queries.
    pub cloud_talkers: Option<TopTalkers>,
    /// The cloud whose resolver it is, if that is known.
    #[serde(default)]
    pub cloud: Option<Cloud>,
}

impl SignalData for LostInNetwork {
    const REASONS: &[&str] = NetworkLoss::VARIANTS;

    fn reason(&self) -> Option<&str> {
        Some(self.reason.into())
    }

    fn details(&self) -> Details {
        Details { loss_rate: self.loss_rate, ..Details::default() }
    }

    fn variant(&self) -> &'static str {
        if self.partial_reply { "partial_reply" } else { "" }
    }
}

impl LostInNetwork {
    /// Whether nothing came back, not even an ICMP error or a fragment that points to a cause.
    pub fn is_plain_silence(&self) -> bool {
        self.reason == NetworkLoss::NoReply && !self.partial_reply
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
    use crate::{facts::cloud::Cloud, testing::scenario::prelude::*};

    const AZURE: Queries = Queries { pod: RESOLVER_POD, ..direct("168.63.129.16:53") };
    const UPSTREAM: Queries = Queries { pod: RESOLVER_POD, ..direct(VPC_RESOLVER) };
    const UPSTREAM_LOSS: Step =
        Repeat(5, &[Ask(Queries { fate: Lost, ..UPSTREAM }), Ask(UPSTREAM)]);

    const fn from_port(port: u16, fate: Fate) -> Step {
        Ask(Queries { port: Some(port), fate, ..ONE })
    }

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "loss that only low source ports suffer points to a network ACL",
            steps: &[
                Repeat(
                    15,
                    &[
                        from_port(600, Lost),
                        from_port(40000, ONE.fate),
                        from_port(900, Lost),
                        from_port(2000, ONE.fate),
                    ],
                ),
                Wait(10_000),
            ],
            verdicts: &[("lost_in_network/no_reply", 30), ("ok", 30)],
            findings: &["~lost_in_network/no_reply", "+lost_in_network/no_reply"],
        },
        Scenario {
            name: "partial loss gives its rate, and resolves once the path has been clean for a while",
            steps: &[
                Given(kubernetes),
                Repeat(5, &[Ask(Queries { fate: Lost, ..ONE }), Ask(Queries { count: 3, ..ONE })]),
                Wait(7000),
                Ask(Queries { count: 25, ..ONE }),
            ],
            verdicts: &[("lost_in_network/no_reply", 5), ("ok", 40)],
            findings: &["+lost_in_network/no_reply", "-lost_in_network/no_reply"],
        },
        Scenario {
            name: "one lost query in two thousand is one notice, with the real rate",
            steps: &[
                Given(kubernetes),
                Repeat(
                    5,
                    &[Repeat(1999, &[Ask(ONE), Wait(10)]), Ask(Queries { fate: Lost, ..ONE })],
                ),
            ],
            verdicts: &[("lost_in_network/no_reply", 5), ("ok", 9995)],
            findings: &["~lost_in_network/no_reply"],
        },
        Scenario {
            name: "a quiet workload that loses a fifth of its queries is hurt, although its path is not",
            steps: &[Repeat(
                6,
                &[
                    Ask(Queries { fate: Lost, ..ONE }),
                    Ask(Queries { count: 4, ..ONE }),
                    Ask(Queries { pod: 2, count: 500, ..ONE }),
                    Wait(250),
                ],
            )],
            verdicts: &[("lost_in_network/no_reply", 6), ("ok", 3024)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "a pod whose own DNS works may be kept from a public resolver",
            steps: &[
                Given(|facts, _| resolv_conf(facts, SERVICE)),
                Ask(Queries { fate: Lost, count: 6, ..direct("8.8.8.8:53") }),
            ],
            verdicts: &[("lost_in_network/no_reply", 6)],
            findings: &["~lost_in_network/no_reply"],
        },
        Scenario {
            name: "partial loss to the VPC resolver points to EC2's limit on an EC2 instance",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| facts.node.environment.cloud = Some(Cloud::Aws)),
                UPSTREAM_LOSS,
            ],
            verdicts: &[("lost_in_network/no_reply", 5), ("ok", 5)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "partial loss to Azure's resolver gives its limits",
            steps: &[
                Given(kubernetes),
                Repeat(5, &[Ask(Queries { fate: Lost, ..AZURE }), Ask(AZURE)]),
            ],
            verdicts: &[("lost_in_network/no_reply", 5), ("ok", 5)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "total loss to it names the one rule that can filter it",
            steps: &[Given(kubernetes), Ask(Queries { fate: Lost, count: 6, ..AZURE })],
            verdicts: &[("lost_in_network/no_reply", 6)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "on any other node it names no limit of EC2",
            steps: &[Given(kubernetes), UPSTREAM_LOSS],
            verdicts: &[("lost_in_network/no_reply", 5), ("ok", 5)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "a router's ICMP error is not taken for a block",
            steps: &[Ask(Queries { fate: HostUnreachable, count: 4, ..ONE })],
            verdicts: &[("lost_in_network/icmp_unreachable", 4)],
            findings: &["+lost_in_network/icmp_unreachable"],
        },
        Scenario {
            name: "a reply's first fragment proves the path open, and points to fragment filtering",
            steps: &[Ask(Queries { fate: OnlyFirstFragment, count: 4, ..ONE })],
            verdicts: &[("lost_in_network/no_reply", 4)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "the advice about fragments stays when only one type's replies are large",
            steps: &[Repeat(
                30,
                &[
                    Ask(Queries { fate: OnlyFirstFragment, qtype: Qtype::AAAA, ..ONE }),
                    Ask(ONE),
                    Wait(200),
                ],
            )],
            verdicts: &[("lost_in_network/no_reply", 30), ("ok", 30)],
            findings: &["+lost_in_network/no_reply", "+lost_in_network/no_reply"],
        },
        Scenario {
            name: "total loss to the cloud's resolver is not blamed on a filter",
            steps: &[
                Given(kubernetes),
                Given(|facts, _| facts.node.environment.cloud = Some(Cloud::Aws)),
                Ask(Queries { fate: Lost, count: 6, ..UPSTREAM }),
            ],
            verdicts: &[("lost_in_network/no_reply", 6)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "outside a cloud, a resolver at the same address can be behind a firewall",
            steps: &[Given(kubernetes), Ask(Queries { fate: Lost, count: 6, ..UPSTREAM })],
            verdicts: &[("lost_in_network/no_reply", 6)],
            findings: &["+path_blocked"],
        },
        Scenario {
            name: "a query whose resend is answered was lost all the same, as under musl",
            steps: &[
                Repeat(
                    10,
                    &[
                        Ask(Queries { resent_after: Some(2500), ..ONE }),
                        Repeat(8, &[Wait(30), Ask(ONE)]),
                    ],
                ),
                Wait(2000),
            ],
            verdicts: &[("lost_in_network/no_reply", 10), ("ok", 90)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "a resend at the very timeout, as under glibc, makes no slow resolver",
            steps: &[
                Repeat(
                    10,
                    &[
                        Ask(Queries { resent_after: Some(4995), ..ONE }),
                        Repeat(8, &[Wait(30), Ask(ONE)]),
                    ],
                ),
                Wait(2000),
            ],
            verdicts: &[("lost_in_network/no_reply", 10), ("ok", 90)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "heavy loss of one domain's queries is loss, while that domain is answered",
            steps: &[
                Given(kubernetes),
                Repeat(
                    10,
                    &[
                        Repeat(
                            3,
                            &[
                                Ask(Queries { name: "example.com", fate: Lost, ..UPSTREAM }),
                                Wait(50),
                            ],
                        ),
                        Ask(Queries { name: "example.com", ..UPSTREAM }),
                        Wait(50),
                    ],
                ),
                Wait(4000),
            ],
            verdicts: &[("lost_in_network/no_reply", 30), ("ok", 10)],
            findings: &["~lost_in_network/no_reply", "+lost_in_network/no_reply"],
        },
        Scenario {
            name: "a reply that takes four seconds is no loss",
            steps: &[Ask(Queries { delay: 4000, ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
