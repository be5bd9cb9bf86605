//! Queries keep getting no answer, and whydns cannot see where they end.

use serde::{Deserialize, Serialize};

use super::Cause;
use crate::{
    correlate::{Exit, Journey, Origin},
    diagnose::{
        degree::Gravity,
        evidence::{Blamed, Evidence, Impact, Words},
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Judged, NoVerdict, Outcome},
    },
    facts::Facts,
};

const REASON: &str = "no_visibility";

/// The fewest queries that make a finding.
const MIN_QUERIES: u64 = 3;

/// The part of a query's way that is out of sight.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unseen {
    /// The query was not seen leaving the node, and was not seen being dropped.
    Exit,
    /// It was handed to a resolver on this node, where a drop would not be seen.
    Resolver,
    /// A reply could have reached the client unseen.
    Client,
}

/// Whether a reply can reach this query's client without passing any of whydns's hooks.
pub(crate) fn client_is_hidden(journey: &Journey, facts: &Facts) -> bool {
    match journey.origin {
        Origin::Pod(pod) => facts.pods.get(&pod).is_none_or(|pod| journey.sent < pod.hidden_until),
        Origin::Unseen | Origin::File => true,
        Origin::Node | Origin::Network => false,
    }
}

#[derive(Default)]
pub struct UnansweredRule;

impl Rule for UnansweredRule {
    type Reason = ();
    type Detail = Unseen;

    /// A client that may have had its replies is not known to be hurt.
    fn gravity((): (), unseen: &Unseen) -> Gravity {
        if *unseen == Unseen::Client { Gravity::Minor } else { Gravity::Silence }
    }

    fn observe_other(&mut self, judged: &Judged<'_>, scene: &Scene<'_>) -> Option<Clue<Self>> {
        let journey = judged.journey;
        // A capture file has a blind spot of its own, which covers every query in it.
        if judged.outcome != Outcome::Unanswered(NoVerdict::NoVisibility)
            || journey.origin == Origin::File
        {
            return None;
        }
        let server = judged.destination();
        let detail = if client_is_hidden(journey, scene.facts) {
            Unseen::Client
        } else if matches!(journey.exit, Some(Exit::Pod(_))) || scene.facts.is_local(server.ip) {
            Unseen::Resolver
        } else {
            Unseen::Exit
        };
        Some(Clue { reason: (), server: Some(server), detail, amount: 0 })
    }

    fn is_proven(brief: &Brief<'_, Self>) -> bool {
        brief.case.queries >= MIN_QUERIES && brief.silence_has_settled()
    }

    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        brief.is_same_client_and_nameserver(judged)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        Cause::from(Unanswered {
            unseen: *brief.detail,
            server: brief.blamed(),
            address: brief.case.example.destination().ip,
            sees_drops: brief.facts.node.sees_drops,
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Unanswered {
    unseen: Unseen,
    server: Blamed,
    address: std::net::IpAddr,
    sees_drops: bool,
}

impl Evidence for Unanswered {
    const REASONS: &[&str] = &[REASON];

    fn reason(&self) -> Option<&'static str> {
        Some(REASON)
    }

    fn variant(&self) -> &'static str {
        match self.unseen {
            Unseen::Exit => "exit",
            Unseen::Resolver => "resolver",
            Unseen::Client => "client",
        }
    }

    fn words(&self, impact: &Impact) -> Words {
        let Self { server, address, .. } = self;
        let node = impact.node();
        let opening = format!("No reply was seen to {} to {server}", impact.queries());
        let trace_drops = "a kernel with BTF and drop tracing, which `whydns check` tests for";
        match self.unseen {
            Unseen::Exit if impact.environment.has_open_vswitch() => Words {
                seen: format!("{opening}. They were not seen leaving {node}"),
                guess: Some("A flow of Open vSwitch likely drops them, as for a NetworkPolicy"),
                next_step: format!(
                    "Look for actions:drop in `ovs-appctl dpctl/dump-flows` on {node}, and follow a \
                     query with `ovs-appctl ofproto/trace`"
                ),
            },
            Unseen::Exit if impact.ties.is_relayed => Words {
                seen: format!("{opening}. They were not seen leaving {node}"),
                guess: Some("Cilium's DNS proxy likely took them"),
                next_step: format!(
                    "Read the log of Cilium's agent on {node}, and `cilium-dbg monitor --type l7`"
                ),
            },
            Unseen::Exit if self.sees_drops => Words::new(
                format!("{opening}. They were not seen leaving {node}, and no drop was seen there"),
                format!(
                    "They likely leave by an interface that whydns does not watch. Find it with \
                     `ip route get {address}` on {node}, and add it with --uplink"
                ),
            ),
            Unseen::Exit => Words::new(
                format!("{opening}. They were not seen leaving {node}, whose drops cannot be seen"),
                format!(
                    "Look for a firewall rule or a missing route on {node}, and check that --uplink \
                     covers the interface in `ip route get {address}`. To see drops, whydns needs \
                     {trace_drops}"
                ),
            ),
            Unseen::Resolver => Words::new(
                format!(
                    "{opening} on {node}. They were dropped on their way in, or never answered"
                ),
                format!(
                    "Read that resolver's log. To tell the two apart, whydns needs the node's PID \
                     namespace (hostPID: true) and {trace_drops}"
                ),
            ),
            Unseen::Client => Words::new(
                format!("{opening}, but a reply could have reached these clients unseen"),
                "Check that --interface covers their interfaces, and run whydns as root in the \
                 node's PID namespace (hostPID: true)",
            ),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::{testing::scenario::prelude::*, time::Time};

    const OUT_OF_SIGHT: Queries = Queries { fate: Vanishes, count: 3, ..ONE };
    const NO_DROPS: Step = Given(|facts, _| facts.node.sees_drops = false);

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "queries that leave unseen and get no answer are a fault, until one gets one",
            steps: &[Ask(OUT_OF_SIGHT), Wait(7000), Ask(ONE), Wait(3000)],
            verdicts: &[("ok", 1), ("unanswered/no_visibility", 3)],
            findings: &["+unanswered/no_visibility", "-unanswered/no_visibility"],
        },
        Scenario {
            name: "the odd such query among many that are answered is a notice",
            steps: &[Repeat(
                6,
                &[Ask(Queries { count: 1, ..OUT_OF_SIGHT }), Repeat(100, &[Ask(ONE), Wait(10)])],
            )],
            verdicts: &[("ok", 600), ("unanswered/no_visibility", 6)],
            findings: &["~unanswered/no_visibility"],
        },
        Scenario {
            name: "two such queries are no finding",
            steps: &[Ask(Queries { count: 2, ..OUT_OF_SIGHT })],
            verdicts: &[("unanswered/no_visibility", 2)],
            findings: &[],
        },
        Scenario {
            name: "where drops cannot be seen, such queries may have been dropped",
            steps: &[NO_DROPS, Ask(OUT_OF_SIGHT)],
            verdicts: &[("unanswered/no_visibility", 3)],
            findings: &["+unanswered/no_visibility"],
        },
        Scenario {
            name: "where drops cannot be seen, a resolver on this node may never have had them",
            steps: &[NO_DROPS, Ask(Queries { fate: Lost, backend: LOCAL_BACKEND, ..OUT_OF_SIGHT })],
            verdicts: &[("unanswered/no_visibility", 3)],
            findings: &["+unanswered/no_visibility"],
        },
        Scenario {
            name: "a pod whose replies can pass unseen is only a notice",
            steps: &[
                Given(|facts, _| facts.pods.entry(POD).or_default().hidden_until = Time::NEVER),
                Ask(Queries { fate: Lost, count: 30, ..ONE }),
            ],
            verdicts: &[("unanswered/no_visibility", 30)],
            findings: &["~unanswered/no_visibility"],
        },
    ];
}
