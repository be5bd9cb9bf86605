//! A query left the node, and no whole reply came back.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::{Cause, path_blocked::PathBlocked};
use crate::{
    correlate::Exit,
    diagnose::{
        case::Asker,
        evidence::{Blamed, Evidence, Impact, Particulars, Subject, Words},
        paths::{Block, Path, PathKey},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene, Standing},
        verdict::{Ended, Judged, Outcome},
    },
    facts::{BackendRef, ClientRef},
    phrases::{count, listed},
    wire::packet::Transport,
};

/// How long loss waits before it is published, in case it turns out to be a blocked path.
pub(super) const LOSS_GRACE: Duration = Duration::from_millis(1500);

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

/// Keeps a case for each path that loses queries. It becomes `path_blocked` if the path is blocked.
#[derive(Default)]
pub struct LossRule;

impl Rule for LossRule {
    type Reason = NetworkLoss;
    type Detail = Transport;

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::LostInNetwork(reason) = judged.outcome else { return None };
        let server = Some(judged.destination());
        Some(Clue { reason, server, detail: judged.journey.transport, amount: 0 })
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        brief.reason == NetworkLoss::IcmpUnreachable || brief.now >= brief.case.noticed + LOSS_GRACE
    }

    /// A blocked path holds for as long as the table of paths says so, whatever the case's counts.
    fn overrule(brief: &mut Brief<'_, Self>) -> Option<Standing> {
        let Brief { case, now, facts, .. } = *brief;
        let was_replaced = case.has_recovered(now, facts) && brief.server_was_replaced();
        let path = brief.paths.get_mut(silent_path(brief)?)?;
        if case.is_idle(now) || was_replaced {
            path.forget_losses();
            return Some(Standing::Over);
        }
        let was_blocked = path.block().is_some();
        path.assess(now, facts);
        if path.block().is_some() {
            Some(Standing::Holds)
        } else {
            (was_blocked || path.explains(case.last_bad, now)).then_some(Standing::Over)
        }
    }

    /// If only some clients are cut off, the others' stray losses are not part of the finding.
    fn involves(brief: &Brief<'_, Self>, asker: Asker) -> bool {
        match path_of(brief).and_then(Path::block) {
            Some(Block::Clients(cut_off)) => cut_off.contains(&asker),
            _ => true,
        }
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let path = path_of(brief);
        if let Some(block) = path.and_then(Path::block) {
            return PathBlocked::new(brief, block).into();
        }
        let case = brief.case;
        let loss_rate = path.map(|path| path.loss_rate(case.since, case.last_bad));
        let is_cloud_resolver = brief.facts.is_cloud_resolver(case.example.destination().ip);
        Cause::from(LostInNetwork {
            reason: brief.reason,
            server: brief.blamed(),
            backend: brief.destination(),
            loss_rate: loss_rate.map(|rate| (rate * 1000.0).round() / 1000.0),
            partial_reply: brief.reason == NetworkLoss::NoReply && case.example.partial_reply,
            cloud_talkers: is_cloud_resolver.then(|| TopTalkers::of(brief)),
        })
    }
}

/// The path that a case is about, if it is about one server from which nothing came back.
fn silent_path(brief: &Brief<'_, LossRule>) -> Option<PathKey> {
    let server = brief.server.filter(|_| brief.reason == NetworkLoss::NoReply)?;
    Some((server, *brief.detail))
}

fn path_of<'a>(brief: &'a Brief<'_, LossRule>) -> Option<&'a Path> {
    brief.paths.get(silent_path(brief)?)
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
    /// Whether the first fragment of the latest reply did come back.
    partial_reply: bool,
    /// Who asks most, if the server may be the cloud's resolver, which limits the rate of queries.
    cloud_talkers: Option<TopTalkers>,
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
        let rate =
            self.loss_rate.map(|rate| format!(" ({:.0}% of those sent there)", rate * 100.0));
        let rate = rate.unwrap_or_default();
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
                let next_step = match &self.cloud_talkers {
                    Some(talkers) => format!(
                        "If this is the VPC resolver, no filter applies but each interface may \
                         send it 1,024 packets a second: check linklocal_allowance_exceeded in \
                         `ethtool -S` on {node}. {talkers}"
                    ),
                    None => format!(
                        "Trace on {} to see whether they arrive: if so the resolver is likely \
                         overloaded, if not the network loses them",
                        self.backend.host()
                    ),
                };
                Words::new(format!("{left} and got no reply{rate}"), next_step)
            }
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "partial loss gives its rate, and resolves once the path has been clean for a while",
            steps: &[
                Given(kubernetes),
                Repeat(5, &[Ask(Queries { count: 3, ..ONE }), Ask(Queries { fate: Lost, ..ONE })]),
                Wait(7000),
                Ask(ONE),
            ],
            verdicts: &[("lost_in_network/no_reply", 5), ("ok", 16)],
            findings: &["+lost_in_network/no_reply", "-lost_in_network/no_reply"],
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
            steps: &[Ask(Queries { fate: Lost, ..ONE }), Wait(4000), AnswerTheLost],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
