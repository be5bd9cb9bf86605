//! Every new flow to one backend is lost, as it is behind a security group or a network ACL.
//!
//! The [`PathTable`] decides which losses are part of a block. The rule here counts those, and those
//! that may turn out to be.
//!
//! It is never raised for a link-local address, or for the own resolver of a cloud that whydns recognises.

use std::{net::IpAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    allowance_exceeded::exceeded_counter,
    rule::{CaseState, CaseView, Event, Extent, Proof, Rule, RuleContext, RuleMatch, RuleOptions},
    signal::{BlockScope, Confidence, Details, Server, SignalData},
};
use crate::{
    correlate::{Exit, Refusal},
    facts::{BackendRef, Counter, Facts},
    observe::{
        cases::{Block, Comparison, CutOff, OUTSIDE_GRACE, PathTable, Property},
        verdict::Judged,
    },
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
    !facts.is_beyond_filters(judged.destination().ip)
        && !judged.journey.partial_reply
        && !matches!(
            exceeded_counter(judged, facts),
            Some(Counter::ConntrackAllowance | Counter::LinkLocalAllowance)
        )
}

/// The match for a loss that is part of a block, or may be.
pub(crate) fn match_of(judged: &Judged<'_>) -> RuleMatch<PathBlockedRule> {
    let (server, transport) = judged.path();
    RuleMatch::new((), Some(server), transport)
}

#[derive(Default)]
pub struct PathBlockedRule;

impl Rule for PathBlockedRule {
    type Reason = ();
    type Detail = Transport;
    type Signal = PathBlocked;

    const OPTIONS: RuleOptions = RuleOptions {
        comparison: Some(Comparison::Failures {
            without: &[Property::Uplink, Property::Workload, Property::Client],
        }),
        ..RuleOptions::DEFAULT
    };

    /// The tracker adds the losses that the table of paths has put down to a block.
    #[inline(always)]
    fn observe(&mut self, _: Event<'_>, _: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        None
    }

    /// A blocked path holds for as long as the table of paths says so, whatever the case's counts.
    fn state(view: &mut CaseView<'_, Self>) -> Option<CaseState> {
        let CaseView { case, now, facts, is_published, server, .. } = *view;
        let was_replaced = view.server_was_replaced();
        let Some(path) = view.paths.get_mut(case.example.path()) else {
            return Some(CaseState::Over);
        };
        let Some(block) = path.block() else {
            return match (is_published, server) {
                // A case that many servers share is not disproved by one of them.
                (true, None) => None,
                (false, _) if path.is_suspect() && !case.is_idle(now) => Some(CaseState::Unproven),
                _ => Some(CaseState::Over),
            };
        };
        let has_lifted = case.has_recovered(now, facts) && (!block.is_closed || was_replaced);
        if is_published && (has_lifted || case.is_idle(now)) {
            path.forget_losses();
            return Some(CaseState::Over);
        }
        Some(CaseState::Holds)
    }

    /// A resolver that waits for its upstream looks just the same, until it gives up and says so.
    fn proof(view: &CaseView<'_, Self>) -> Proof {
        let case = view.case;
        let may_be_waiting = case.is_outside()
            && view.now < case.since + view.facts.settings.timeout + OUTSIDE_GRACE;
        if may_be_waiting { Proof::Pending } else { Proof::Full }
    }

    /// If only some clients are cut off, the others' stray losses are no part of the block.
    fn extent(view: &CaseView<'_, Self>) -> Extent {
        let Some(block) = block_of(view) else { return Extent::default() };
        let clients = match &block.cut_off {
            CutOff::Clients(cut_off) => Some(cut_off.to_vec()),
            CutOff::Node | CutOff::Uplink(_) => None,
        };
        Extent { since: Some(block.since), clients }
    }

    /// An answer to a client that was never cut off shows nothing about those that are.
    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        let spares_nobody = || block_of(view).is_none_or(|block| block.cut_off == CutOff::Node);
        view.is_answer_on_same_path(judged)
            && (view.case.has_same_client(judged, view.facts)
                || (spares_nobody() && judged.leg == view.case.example.leg))
    }

    fn signal(view: &CaseView<'_, Self>) -> PathBlocked {
        PathBlocked::new(view)
    }
}

fn block_of<'a>(view: &'a CaseView<'_, PathBlockedRule>) -> Option<&'a Block> {
    view.paths.get(view.case.example.path())?.block()
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct PathBlocked {
    pub scope: BlockScope,
    pub server: Server,
    pub backend: BackendRef,
    pub transport: Transport,
    /// The source address that the network saw.
    pub source: IpAddr,
    /// The name of the interface that the queries left by.
    pub uplink: Arc<str>,
    /// If that is a tunnel, what a firewall between the nodes sees, such as "UDP 8472".
    pub tunnel: Option<String>,
    /// Whether only TCP is blocked, and the same backend answers over UDP.
    pub answers_over_udp: bool,
    /// Whether the path has opened and closed again.
    pub is_intermittent: bool,
    /// The other backends of cluster DNS that answered meanwhile, and how many are blocked too.
    pub answering: Vec<BackendRef>,
    pub also_blocked: usize,
}

impl PathBlocked {
    fn new(view: &CaseView<'_, PathBlockedRule>) -> Self {
        let CaseView { case, facts, traffic, .. } = *view;
        let example = &case.example;
        let (backend, transport) = example.path();
        let block = block_of(view);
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
            |other| view.paths.get((other, transport)).is_some_and(|it| it.block().is_some());
        let others = traffic.answering(case.since, facts).map(|(other, _)| other);
        let mut answering: Vec<_> = others
            .filter(|&other| is_cluster_dns && other != backend && !is_blocked(other))
            .collect();
        answering.sort();
        answering.dedup();
        let udp = (backend, Transport::Udp);
        let udp_is_open = view.paths.get(udp).is_none_or(|it| it.block().is_none());
        let over_udp = if udp_is_open { traffic.path(udp) } else { None };
        Self {
            scope: match cut_off {
                CutOff::Node => BlockScope::Node,
                CutOff::Uplink(_) => BlockScope::Uplink,
                CutOff::Clients(_) => BlockScope::Pod,
            },
            server: view.named_server(),
            backend: view.destination(),
            transport,
            source: example.outside,
            uplink: uplink.map(|uplink| uplink.name.clone()).unwrap_or_default(),
            tunnel: uplink.and_then(|uplink| uplink.outer.clone()),
            answers_over_udp: transport == Transport::Tcp
                && over_udp.is_some_and(|path| path.answered + FALLBACK >= case.since),
            is_intermittent: block.is_some_and(|block| block.is_intermittent),
            answering: answering.into_iter().map(|other| BackendRef::new(other, facts)).collect(),
            also_blocked: if is_cluster_dns {
                view.paths.blocked_backends(transport).saturating_sub(1)
            } else {
                0
            },
        }
    }
}

impl SignalData for PathBlocked {
    fn confidence(&self) -> Confidence {
        Confidence::Suspected
    }

    fn details(&self) -> Details {
        Details { scope: Some(self.scope), ..Details::default() }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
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
