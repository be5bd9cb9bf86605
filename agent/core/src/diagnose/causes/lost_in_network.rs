//! A query left the node, and no whole reply came back.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    correlate::Exit,
    diagnose::{
        case::{Asker, Case},
        contrast::Comparison,
        degree::{Gravity, Hurt},
        evidence::{Blamed, Evidence, Impact, Particulars, Subject, Words},
        paths::{CutOff, Path},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene, Standing},
        traffic::Population,
        verdict::{Ended, Judged, Outcome},
    },
    facts::{BackendRef, ClientRef, cloud::Cloud},
    phrases::{count, listed, percent, significant},
    wire::packet::Transport,
};

/// From this share on, loss is too complete to be put down to a limit on the rate of queries.
const NEARLY_ALL: f64 = 0.9;
/// How long the next query of a client that may be blocked is waited for.
const NEXT_QUERY: Duration = Duration::from_secs(10);

/// What came back in place of a reply.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NetworkLoss {
    /// Nothing came, or only a part of the reply.
    NoReply,
    /// An ICMP error came.
    IcmpUnreachable,
}

/// Recognises such a query among those that got no reply.
pub(crate) fn judge(ended: &Ended<'_>) -> Option<Outcome> {
    let journey = ended.journey;
    let reason =
        if journey.refusal.is_some() { NetworkLoss::IcmpUnreachable } else { NetworkLoss::NoReply };
    matches!(journey.exit, Some(Exit::Uplink(_))).then_some(Outcome::LostInNetwork(reason))
}

/// Keeps a case for each path that loses queries which no block accounts for.
#[derive(Default)]
pub struct LossRule;

impl Rule for LossRule {
    type Reason = NetworkLoss;
    type Detail = Transport;

    const COMPARISON: Option<Comparison> = Some(Comparison::Failures { without: &[] });

    fn gravity(reason: NetworkLoss, _: &Transport) -> Gravity {
        if reason == NetworkLoss::NoReply { Gravity::Silence } else { Gravity::Certain }
    }

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::LostInNetwork(reason) = judged.outcome else { return None };
        let server = Some(judged.destination());
        Some(Clue { reason, server, detail: judged.journey.transport, amount: 0 })
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        brief.reason == NetworkLoss::IcmpUnreachable || brief.silence_has_settled()
    }

    /// Where queries are few, the first losses of a block are reported before the block is known.
    /// Its finding then takes the place of this one.
    fn overrule(brief: &mut Brief<'_, Self>) -> Option<Standing> {
        let server = brief.server.filter(|_| brief.reason == NetworkLoss::NoReply)?;
        let block = brief.paths.get((server, *brief.detail))?.block()?;
        let has_all_clients = match &block.cut_off {
            CutOff::Clients(cut_off) => brief.case.clients.keys().all(|it| cut_off.contains(it)),
            CutOff::Node | CutOff::Uplink(_) => true,
        };
        let has_all_queries = block.since <= brief.case.since && has_all_clients;
        // A case that also holds the odd loss of other clients hurts only for the blocked one's sake.
        let has_the_hurt_client = matches!(&block.cut_off, CutOff::Clients(cut_off)
            if hurt_client(brief.case).is_some_and(|client| cut_off.contains(&client)));
        let is_part_of_it = block.is_closed && (has_all_queries || has_the_hurt_client);
        (is_part_of_it && brief.excuse.is_none()).then_some(Standing::Over)
    }

    /// A client that has had no answer since its losses may be blocked, which its next queries show.
    fn is_only_a_notice(brief: &Brief<'_, Self>) -> bool {
        let Brief { case, now, facts, .. } = *brief;
        let path = brief.paths.get(case.example.path());
        let is_suspect =
            path.zip(hurt_client(case)).is_some_and(|(path, it)| path.is_suspect_for(it));
        let traffic = brief.traffic.path(case.example.path());
        let others_are_answered = traffic.is_some_and(|path| path.answered > case.last_bad);
        is_suspect
            && others_are_answered
            && now < case.last_bad + facts.settings.timeout + NEXT_QUERY
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let Brief { case, facts, .. } = *brief;
        let loss_rate = brief.share_of_path().map(|share| share.rate(case.hurt.as_ref()));
        let workload_rate = hurt_workload(case)
            .and_then(|hurt| Some(brief.share_of(hurt.population)?.rate(Some(&hurt))));
        let is_cloud_resolver = facts.is_cloud_resolver(case.example.destination().ip);
        Cause::from(LostInNetwork {
            reason: brief.reason,
            server: brief.blamed(),
            backend: brief.destination(),
            loss_rate: loss_rate.map(|rate| significant(rate, 3)),
            workload_rate,
            partial_reply: brief.reason == NetworkLoss::NoReply && case.example.partial_reply,
            cloud_talkers: is_cloud_resolver.then(|| TopTalkers::of(brief)),
            cloud: facts.cloud_of_resolver(case.example.destination().ip),
        })
    }
}

/// The client that failed last, if the case hurts for its sake or for its workload's.
fn hurt_client(case: &Case) -> Option<Asker> {
    let client = case.hurt.and_then(|_| case.latest_client())?;
    let has_most_losses = case.clients[&client].queries * 2 > case.queries;
    (has_most_losses || hurt_workload(case).is_some()).then_some(client)
}

fn hurt_workload(case: &Case) -> Option<Hurt> {
    case.hurt.filter(|hurt| matches!(hurt.population, Population::Workload(_)))
}

/// The clients that have sent the most queries on a path, each with its count.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct TopTalkers(Vec<(ClientRef, u64)>);

impl TopTalkers {
    /// Those on the path that the case's latest query took.
    pub(super) fn of<R: Rule>(brief: &Brief<'_, R>) -> Self {
        let example = &brief.case.example;
        let path =
            example.backend.and_then(|backend| brief.paths.get((backend, example.transport)));
        let talkers = path.map(Path::top_talkers).unwrap_or_default().into_iter();
        let named = talkers
            .map(|(asker, ip, queries)| (ClientRef::new(ip, asker.pod(), brief.facts), queries));
        Self(named.collect())
    }
}

impl fmt::Display for TopTalkers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let talkers = self
            .0
            .iter()
            .map(|(client, queries)| format!("{client} ({})", count(*queries, "query")));
        write!(f, "Top talkers: {}", listed(talkers))
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LostInNetwork {
    reason: NetworkLoss,
    server: Blamed,
    backend: BackendRef,
    /// The share of the path's queries that were lost.
    loss_rate: Option<f64>,
    /// The share of one workload's queries, if the loss is a fault for that workload's sake.
    workload_rate: Option<f64>,
    /// Whether the first fragment of the latest reply did come back.
    partial_reply: bool,
    /// Who asks most, if the server may be the cloud's resolver, which limits the rate of queries.
    cloud_talkers: Option<TopTalkers>,
    /// The cloud whose resolver it is, if that is known.
    #[serde(default)]
    cloud: Option<Cloud>,
}

impl Evidence for LostInNetwork {
    const REASONS: &[&str] = NetworkLoss::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        Some(self.reason.into())
    }

    fn particulars(&self) -> Particulars {
        Particulars { loss_rate: self.loss_rate, ..Particulars::default() }
    }

    fn subject(record: &FindingRecord) -> Subject {
        Subject::of((Subject::backend(record), &record.transport))
    }

    fn variant(&self) -> &'static str {
        if self.partial_reply { "partial_reply" } else { "" }
    }

    fn words(&self, impact: &Impact) -> Words {
        let node = impact.node();
        let to = self.backend.ip;
        let left = format!("{} left {node} for {}", impact.queries(), self.server);
        let rate = match (self.loss_rate, self.workload_rate) {
            (Some(path), Some(workload)) if workload > path => format!(
                " ({} of those sent there, and {} of one workload's queries)",
                percent(path),
                percent(workload)
            ),
            (Some(path), _) => format!(" ({} of those sent there)", percent(path)),
            (None, _) => String::new(),
        };
        match self.reason {
            NetworkLoss::IcmpUnreachable => Words::new(
                format!("{left}, and an ICMP error came back instead of a reply"),
                format!(
                    "A router or firewall on the way has no route to {to} or rejects it: check \
                     the route tables, and see which hop objects with `traceroute {to}`"
                ),
            ),
            NetworkLoss::NoReply if self.partial_reply => Words::new(
                format!("{left}, and only part of the fragmented reply came back{rate}"),
                "Something on the way likely drops IP fragments: allow them, or lower the \
                 resolver's EDNS size to 1232 (CoreDNS: bufsize 1232)",
            ),
            NetworkLoss::NoReply => {
                Words::new(format!("{left} and got no reply{rate}"), self.silence_step(impact))
            }
        }
    }
}

impl LostInNetwork {
    /// Whether nothing came back, not even an ICMP error or a fragment that points to a cause.
    pub fn is_plain_silence(&self) -> bool {
        self.reason == NetworkLoss::NoReply && !self.partial_reply
    }

    fn silence_step(&self, impact: &Impact) -> String {
        let node = impact.node();
        let to = self.backend.ip;
        let is_partial = self.loss_rate.is_some_and(|rate| rate < NEARLY_ALL);
        let of_the_cloud = self.cloud.and_then(|cloud| cloud.resolver_step(!is_partial, node));
        match &self.cloud_talkers {
            Some(talkers) if let Some(step) = of_the_cloud => format!("{step}. {talkers}"),
            Some(talkers) if is_partial => format!(
                "If this is a cloud's own resolver, it limits how many queries a node may send: \
                 cache on the node, or ask less. {talkers}"
            ),
            _ if impact.ties.is_cluster_dns => format!(
                "Trace on {} to see whether they arrive: if so the resolver is likely overloaded, \
                 if not the network loses them",
                self.backend.host()
            ),
            _ => format!(
                "Ask it from {node} itself with `dig @{to}`. If that fails too, check that server \
                 and the route to it; if not, look at what treats these clients differently, such \
                 as source NAT"
            ),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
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
                Ask(Queries { pod: RESOLVER_POD, fate: Lost, count: 6, ..direct(VPC_RESOLVER) }),
            ],
            verdicts: &[("lost_in_network/no_reply", 6)],
            findings: &["+lost_in_network/no_reply"],
        },
        Scenario {
            name: "a reply that takes four seconds is no loss",
            steps: &[Ask(Queries { delay: 4000, ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
