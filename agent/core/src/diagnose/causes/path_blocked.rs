//! Every new flow to one backend is lost, as it is behind a security group or a network ACL.
//!
//! A blocked path begins as ordinary loss, so this kind has no rule of its own. The loss rule keeps
//! the case, and publishes it as this kind while the [`PathTable`] finds the path blocked.

use std::{net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    allowance_exceeded::exceeded_counter,
    lost_in_network::{LossRule, NetworkLoss},
};
use crate::{
    correlate::{Direction, Exit, Refusal},
    diagnose::{
        evidence::{Blamed, BlockScope, Confidence, Evidence, Impact, Particulars, Subject, Words},
        paths::{Block, PathTable},
        published::FindingRecord,
        rule::Brief,
        verdict::{Judged, Outcome},
    },
    facts::{BackendRef, Counter, Facts},
    phrases::{count, listed},
    time::Time,
    wire::packet::Transport,
};

/// Tells the table of paths how a query ended. The result is false for a loss that is explained
/// already, by a refusal, a slow backend or a block that has ended, and so must open no case.
pub(crate) fn follow(paths: &mut PathTable, judged: &Judged<'_>, now: Time, facts: &Facts) -> bool {
    let journey = judged.journey;
    let reply_was_dropped =
        journey.dropped.is_some_and(|dropped| dropped.direction == Direction::Reply);
    if journey.reply.is_some() || journey.partial_reply || reply_was_dropped {
        paths.answered(journey, facts);
    } else if let Some(Refusal::Closed | Refusal::Unreachable { from_backend: true }) =
        journey.refusal
    {
        paths.refused(journey, facts);
    }
    if judged.outcome != Outcome::LostInNetwork(NetworkLoss::NoReply) || journey.counted {
        return true;
    }
    // Nothing filters the cloud's own resolver. An exceeded conntrack allowance refuses new flows
    // just as a filter does. The packet allowance rules nothing out, because its counter includes
    // packets that were only queued.
    let could_be_filtered = !facts.is_cloud_resolver(judged.destination().ip)
        && !journey.partial_reply
        && exceeded_counter(judged, facts) != Some(Counter::ConntrackAllowance);
    paths.lost(journey, could_be_filtered, now, facts)
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PathBlocked {
    scope: BlockScope,
    server: Blamed,
    backend: BackendRef,
    transport: Transport,
    /// The source address that the network saw.
    source: IpAddr,
    /// The name of the interface that the queries left by.
    uplink: Arc<str>,
    /// If that is a tunnel, what a firewall between the nodes sees, such as "UDP 8472".
    tunnel: Option<String>,
    /// Whether only TCP is blocked, and the same backend answers over UDP.
    answers_over_udp: bool,
    /// The other backends of cluster DNS that answered meanwhile.
    answering: Vec<BackendRef>,
}

impl PathBlocked {
    pub(super) fn new(brief: &Brief<'_, LossRule>, block: &Block) -> Self {
        let Brief { case, facts, answering, .. } = *brief;
        let example = &case.example;
        let backend = example.destination();
        let uplink = match (block, example.exit) {
            (&Block::Uplink(uplink), _) | (_, Some(Exit::Uplink(uplink))) => {
                facts.uplinks.get(&uplink)
            }
            _ => None,
        };
        let mut others = answering.others(backend, case.since);
        // The backends of cluster DNS are no contrast to a server that has nothing to do with it.
        others.retain(|_| facts.is_cluster_dns(example.nameserver.ip));
        Self {
            scope: match block {
                Block::Node => BlockScope::Node,
                Block::Uplink(_) => BlockScope::Uplink,
                Block::Clients(_) => BlockScope::Pod,
            },
            server: brief.blamed(),
            backend: brief.destination(),
            transport: example.transport,
            source: example.outside,
            uplink: uplink.map(|uplink| uplink.name.clone()).unwrap_or_default(),
            tunnel: uplink.and_then(|uplink| uplink.outer.clone()),
            answers_over_udp: example.transport == Transport::Tcp
                && answering.since(case.since).any(|path| path == (backend, Transport::Udp)),
            answering: others.into_iter().map(|other| BackendRef::new(other, facts)).collect(),
        }
    }

    fn seen(&self, impact: &Impact) -> String {
        let Self { server, uplink, .. } = self;
        let node = impact.node();
        let who = impact.who();
        let transport = self.transport.name();
        let mut seen = match self.scope {
            BlockScope::Node => format!(
                "{} from {who} left {node} for {server} over {transport} and none was answered",
                count(impact.queries, "query")
            ),
            BlockScope::Uplink => format!(
                "No {transport} query from {who} that left {node} by {uplink} was answered by \
                 {server}, which answers over other uplinks"
            ),
            BlockScope::Pod => format!(
                "No {transport} query from {who} was answered by {server}, which answers other \
                 clients on {node}"
            ),
        };
        if self.answers_over_udp {
            seen += "; it answers over UDP, so only large answers fail";
        }
        if !self.answering.is_empty() {
            let verb = if self.answering.len() == 1 { "answers" } else { "answer" };
            seen += &format!("; {} {verb} normally", listed(&self.answering));
        }
        seen
    }

    fn next_step(&self, node: &str) -> String {
        let Self { source, uplink, .. } = self;
        let host = self.backend.host();
        let port = self.backend.port;
        let check = match &self.tunnel {
            Some(outer) => format!(
                "The queries travel inside {uplink}: check that the security groups and network \
                 ACLs between {node} and {host} allow {outer}, both ways"
            ),
            None => format!(
                "Check that the security groups and network ACLs of {host} allow UDP and TCP \
                 {port} from {source}, and that network ACLs let the replies back"
            ),
        };
        match self.scope {
            BlockScope::Node => check,
            BlockScope::Uplink => {
                format!("{check}. Start with the groups of the network interface behind {uplink}")
            }
            BlockScope::Pod => format!(
                "{check}. Start with what is these clients' own: a security group for pods, or a \
                 NetworkPolicy"
            ),
        }
    }
}

impl Evidence for PathBlocked {
    fn confidence(&self) -> Confidence {
        Confidence::Suspected
    }

    fn particulars(&self) -> Particulars {
        Particulars { scope: Some(self.scope), ..Particulars::default() }
    }

    fn subject(record: &FindingRecord) -> Subject {
        Subject::of((Subject::backend(record), &record.transport, &record.scope))
    }

    fn words(&self, impact: &Impact) -> Words {
        Words {
            seen: self.seen(impact),
            guess: Some("A security group or network ACL is the likely cause"),
            next_step: self.next_step(impact.node()),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const LOST: Queries = Queries { fate: Lost, ..ONE };
    const SECOND_UPLINK: Step = Given(|facts, _| {
        facts.uplinks.insert(UplinkId(3), Uplink { name: "eth1".into(), outer: None });
    });

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "one backend of two is blocked for the whole node, until it answers",
            steps: &[
                Given(kubernetes),
                Ask(Queries { count: 2, ..LOST }),
                Ask(Queries { pod: 2, ..LOST }),
                Ask(Queries { backend: OTHER_BACKEND, ..ONE }),
                Wait(6000),
                Ask(ONE),
            ],
            verdicts: &[("lost_in_network/no_reply", 3), ("ok", 2)],
            findings: &["+path_blocked", "-path_blocked"],
        },
        Scenario {
            name: "a block of TCP alone says that UDP works",
            steps: &[Ask(Queries { fate: HandshakeLost, count: 3, ..ONE }), Ask(ONE)],
            verdicts: &[("lost_in_network/no_reply", 3), ("ok", 1)],
            findings: &["+path_blocked"],
        },
        Scenario {
            name: "a block of one pod needs its neighbours to be answered meanwhile",
            steps: &[Repeat(
                6,
                &[Ask(LOST), Wait(20), Ask(Queries { pod: 2, count: 4, ..ONE }), Wait(20)],
            )],
            verdicts: &[("lost_in_network/no_reply", 6), ("ok", 24)],
            findings: &["+path_blocked"],
        },
        Scenario {
            name: "a block of one uplink names it",
            steps: &[
                SECOND_UPLINK,
                Repeat(
                    3,
                    &[Ask(Queries { uplink: 3, pod: 2, ..LOST }), Wait(20), Ask(ONE), Wait(20)],
                ),
            ],
            verdicts: &[("lost_in_network/no_reply", 3), ("ok", 3)],
            findings: &["+path_blocked"],
        },
        Scenario {
            name: "a block of a tunnel names its outer port",
            steps: &[
                Given(|facts, _| {
                    let tunnel =
                        Uplink { name: "flannel.1".into(), outer: Some("UDP 8472".into()) };
                    facts.uplinks.insert(UplinkId(2), tunnel);
                }),
                Ask(Queries { count: 3, ..LOST }),
            ],
            verdicts: &[("lost_in_network/no_reply", 3)],
            findings: &["+path_blocked"],
        },
        Scenario {
            name: "two lost flows are too few for a block",
            steps: &[Ask(Queries { count: 2, ..LOST })],
            verdicts: &[("lost_in_network/no_reply", 2)],
            findings: &["+lost_in_network/no_reply"],
        },
    ];
}
