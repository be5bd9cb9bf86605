//! Every new flow to one backend is lost, as it is behind a security group or a network ACL.
//!
//! The [`PathTable`] decides which losses are part of a block. The rule here counts those, and those
//! that may turn out to be.

use std::{net::IpAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Cause, allowance_exceeded::exceeded_counter};
use crate::{
    correlate::{Exit, Refusal},
    diagnose::{
        case::Asker,
        contrast::{Comparison, Property},
        evidence::{Blamed, BlockScope, Confidence, Evidence, Impact, Particulars, Subject, Words},
        paths::{Block, CutOff, PathTable},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Standing},
        triage::OUTSIDE_GRACE,
        verdict::Judged,
    },
    facts::{BackendRef, Counter, Facts, cloud::CloudFilters},
    phrases::{count, listed},
    time::Time,
    wire::packet::Transport,
};

/// How long after a query over UDP its client asks again over TCP, if the reply was truncated.
const FALLBACK: Duration = Duration::from_millis(200);

/// Tells the table of paths about a query for which something came back.
pub(crate) fn follow(paths: &mut PathTable, judged: &Judged<'_>, facts: &Facts) {
    let journey = judged.journey;
    if journey.reply.is_some() || journey.partial_reply || journey.reply_was_dropped() {
        paths.answered(journey, facts);
    } else if let Some(Refusal::Closed | Refusal::Unreachable { from_backend: true }) =
        journey.refusal
    {
        paths.refused(journey, facts);
    }
}

/// Whether a filter may be what lost this query.
///
/// Nothing filters the cloud's own resolver. An exceeded conntrack allowance refuses new flows just
/// as a filter does. The packet allowance rules nothing out, because its counter includes packets
/// that were only queued.
pub(crate) fn could_be_filtered(judged: &Judged<'_>, facts: &Facts) -> bool {
    !facts.is_cloud_resolver(judged.destination().ip)
        && !judged.journey.partial_reply
        && exceeded_counter(judged, facts) != Some(Counter::ConntrackAllowance)
}

/// The clue for a loss that is part of a block, or may be.
pub(crate) fn clue(judged: &Judged<'_>) -> Clue<PathBlockedRule> {
    let (server, transport) = judged.path();
    Clue { reason: (), server: Some(server), detail: transport, amount: 0 }
}

#[derive(Default)]
pub struct PathBlockedRule;

impl Rule for PathBlockedRule {
    type Reason = ();
    type Detail = Transport;

    const COMPARISON: Option<Comparison> = Some(Comparison::Failures {
        without: &[Property::Uplink, Property::Workload, Property::Client],
    });

    /// A blocked path holds for as long as the table of paths says so, whatever the case's counts.
    fn overrule(brief: &mut Brief<'_, Self>) -> Option<Standing> {
        let Brief { case, now, facts, is_published, server, .. } = *brief;
        let was_replaced = brief.server_was_replaced();
        let Some(path) = brief.paths.get_mut(case.example.path()) else {
            return Some(Standing::Over);
        };
        let Some(block) = path.block() else {
            return match (is_published, server) {
                // A case that many servers share is not disproved by one of them.
                (true, None) => None,
                (false, _) if path.is_suspect() && !case.is_idle(now) => Some(Standing::Unproven),
                _ => Some(Standing::Over),
            };
        };
        let has_lifted = case.has_recovered(now, facts) && (!block.is_closed || was_replaced);
        if is_published && (has_lifted || case.is_idle(now)) {
            path.forget_losses();
            return Some(Standing::Over);
        }
        Some(Standing::Holds)
    }

    /// A resolver that waits for its upstream looks just the same, until it gives up and says so.
    fn is_only_a_notice(brief: &Brief<'_, Self>) -> bool {
        let case = brief.case;
        case.is_outside() && brief.now < case.since + brief.facts.settings.timeout + OUTSIDE_GRACE
    }

    fn is_ripening(brief: &Brief<'_, Self>) -> bool {
        Self::is_only_a_notice(brief)
    }

    fn began(brief: &Brief<'_, Self>) -> Option<Time> {
        Some(block_of(brief)?.since)
    }

    /// An answer to a client that was never cut off shows nothing about those that are.
    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        let spares_nobody = || block_of(brief).is_none_or(|block| block.cut_off == CutOff::Node);
        brief.is_answer_on_same_path(judged)
            && (brief.case.has_same_client(judged, brief.facts)
                || (spares_nobody() && judged.leg == brief.case.example.leg))
    }

    /// If only some clients are cut off, the others' stray losses are not part of the finding.
    fn involves(brief: &Brief<'_, Self>, asker: Asker) -> bool {
        match block_of(brief).map(|block| &block.cut_off) {
            Some(CutOff::Clients(cut_off)) => cut_off.contains(&asker),
            _ => true,
        }
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        PathBlocked::new(brief).into()
    }
}

fn block_of<'a>(brief: &'a Brief<'_, PathBlockedRule>) -> Option<&'a Block> {
    brief.paths.get(brief.case.example.path())?.block()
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
    /// Whether the path has opened and closed again.
    is_intermittent: bool,
    /// The other backends of cluster DNS that answered meanwhile, and how many are blocked too.
    answering: Vec<BackendRef>,
    also_blocked: usize,
}

impl PathBlocked {
    fn new(brief: &Brief<'_, PathBlockedRule>) -> Self {
        let Brief { case, facts, traffic, .. } = *brief;
        let example = &case.example;
        let (backend, transport) = example.path();
        let block = block_of(brief);
        let cut_off = block.map_or(&CutOff::Node, |block| &block.cut_off);
        let uplink = match (cut_off, example.exit) {
            (&CutOff::Uplink(uplink), _) | (_, Some(Exit::Uplink(uplink))) => {
                facts.uplinks.get(&uplink)
            }
            _ => None,
        };
        // The backends of cluster DNS are no contrast to a server that has nothing to do with it.
        let is_cluster_dns = facts.is_cluster_dns(example.nameserver.ip);
        let is_blocked =
            |other| brief.paths.get((other, transport)).is_some_and(|it| it.block().is_some());
        let others = traffic.answering(case.since).map(|(other, _)| other);
        let mut answering: Vec<_> = others
            .filter(|&other| is_cluster_dns && other != backend && !is_blocked(other))
            .collect();
        answering.sort();
        answering.dedup();
        let udp = (backend, Transport::Udp);
        let udp_is_open = brief.paths.get(udp).is_none_or(|it| it.block().is_none());
        let over_udp = traffic.path(udp).filter(|_| udp_is_open);
        Self {
            scope: match cut_off {
                CutOff::Node => BlockScope::Node,
                CutOff::Uplink(_) => BlockScope::Uplink,
                CutOff::Clients(_) => BlockScope::Pod,
            },
            server: brief.blamed(),
            backend: brief.destination(),
            transport,
            source: example.outside,
            uplink: uplink.map(|uplink| uplink.name.clone()).unwrap_or_default(),
            tunnel: uplink.and_then(|uplink| uplink.outer.clone()),
            answers_over_udp: transport == Transport::Tcp
                && over_udp.is_some_and(|path| path.answered + FALLBACK >= case.since),
            is_intermittent: block.is_some_and(|block| block.is_intermittent),
            answering: answering.into_iter().map(|other| BackendRef::new(other, facts)).collect(),
            also_blocked: if is_cluster_dns {
                brief.paths.blocked_backends(transport).saturating_sub(1)
            } else {
                0
            },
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
        if self.is_intermittent {
            seen += "; the path opens and closes again";
        }
        if self.also_blocked > 0 {
            let verb = if self.also_blocked == 1 { "is" } else { "are" };
            seen += &format!("; {} {verb} blocked too", count(self.also_blocked, "other backend"));
        }
        if self.answers_over_udp {
            seen += "; it answers over UDP, so only large answers fail";
        }
        if !self.answering.is_empty() {
            let verb = if self.answering.len() == 1 { "answers" } else { "answer" };
            seen += &format!("; {} {verb} normally", listed(&self.answering));
        }
        seen
    }

    fn next_step(&self, node: &str, filters: &CloudFilters) -> String {
        let Self { source, uplink, .. } = self;
        let CloudFilters { name, of_an_uplink, of_a_pod, .. } = filters;
        let host = self.backend.host();
        let port = self.backend.port;
        let replies = if filters.can_block_replies {
            ", and that network ACLs let the replies back"
        } else {
            ""
        };
        let mut step = match &self.tunnel {
            Some(outer) => format!(
                "The queries travel inside {uplink}: check that the {name} between {node} and \
                 {host} allow {outer}, both ways"
            ),
            None => format!(
                "Check that the {name} of {host} allow UDP and TCP {port} from {source}{replies}"
            ),
        };
        if let Some(listing) = filters.listing {
            step += &format!(": `{listing}`");
        }
        match self.scope {
            BlockScope::Node => step,
            BlockScope::Uplink => {
                format!(
                    "{step}. Start with {of_an_uplink} of the network interface behind {uplink}"
                )
            }
            BlockScope::Pod => format!("{step}. Start with what is these clients' own: {of_a_pod}"),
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
        let filters = CloudFilters::of(impact.environment.cloud);
        Words {
            seen: self.seen(impact),
            guess: Some(filters.guess),
            next_step: self.next_step(impact.node(), &filters),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const LOST: Queries = Queries { fate: Lost, ..ONE };
    const SECOND_UPLINK: Step = Given(|facts, _| {
        facts.uplinks.insert(UplinkId(3), Uplink { name: "eth1".into(), ..Uplink::default() });
    });

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "queries that are lost since they stopped being masqueraded point to that rule",
            steps: &[
                Ask(Queries { is_masqueraded: true, count: 20, ..ONE }),
                Wait(100),
                Repeat(
                    20,
                    &[
                        Ask(Queries { fate: Lost, ..ONE }),
                        Ask(Queries { pod: 2, is_masqueraded: true, ..ONE }),
                    ],
                ),
            ],
            verdicts: &[("lost_in_network/no_reply", 20), ("ok", 40)],
            findings: &["+path_blocked"],
        },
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
            name: "so does one that only follows a query over UDP, as after truncation",
            steps: &[Ask(ONE), Wait(20), Ask(Queries { fate: HandshakeLost, count: 3, ..ONE })],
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
                    let outer = Some("UDP 8472".into());
                    let tunnel = Uplink { name: "flannel.1".into(), outer, ..Uplink::default() };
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
            findings: &["~lost_in_network/no_reply"],
        },
        Scenario {
            name: "a block takes the place of the loss that it began as",
            steps: &[Repeat(3, &[Ask(LOST), Wait(8000)])],
            verdicts: &[("lost_in_network/no_reply", 3)],
            findings: &["~lost_in_network/no_reply", "-lost_in_network/no_reply", "+path_blocked"],
        },
        Scenario {
            name: "a backend that goes silent with a blocked one is its symptom, and one that has answered since is not",
            steps: &[
                Given(kubernetes),
                Ask(Queries { count: 3, ..LOST }),
                Ask(Queries { backend: OTHER_BACKEND, ..LOST }),
                Wait(8000),
                Ask(Queries { backend: OTHER_BACKEND, ..ONE }),
                Ask(Queries { backend: OTHER_BACKEND, ..LOST }),
                Wait(2000),
            ],
            verdicts: &[("lost_in_network/no_reply", 5), ("ok", 1)],
            findings: &[
                "+path_blocked",
                "~lost_in_network/no_reply <",
                "-lost_in_network/no_reply",
                "~lost_in_network/no_reply",
            ],
        },
        Scenario {
            name: "two blocked backends are one cause",
            steps: &[
                Given(kubernetes),
                Repeat(3, &[Ask(LOST), Ask(Queries { backend: OTHER_BACKEND, ..LOST })]),
            ],
            verdicts: &[("lost_in_network/no_reply", 6)],
            findings: &["+path_blocked", "+path_blocked <"],
        },
    ];
}
