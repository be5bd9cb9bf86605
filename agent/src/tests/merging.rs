//! Which findings of different nodes become one, and which must stay apart.

use whydns_core::testing::scenario::prelude::*;

use super::{
    fleet::{Reception, THREE_LOST, VirtualFleet, each},
    text,
};
use crate::render::answer::Layout;

/// Two causes that give findings of the same kind and reason.
struct LookAlikes {
    title: &'static str,
    first: &'static [Step],
    second: &'static [Step],
}

const fn routing_drop(name: &'static &'static str) -> Step {
    Ask(Queries { fate: QueryDropped(kernel_drop(DropCause::Routing, name)), ..ONE })
}

const fn upstream_servfail(upstream: &'static str) -> Step {
    Ask(Queries { pod: RESOLVER_POD, fate: Answered(2), count: 5, ..direct(upstream) })
}

const LOST: Queries = Queries { fate: Lost, ..ONE };
/// Enough loss to be a fault, on a path that is not blocked.
const HALF_LOST: Step = Repeat(6, &[Ask(LOST), Wait(20), Ask(ONE), Wait(20)]);

const LOOK_ALIKES: &[LookAlikes] = &[
    LookAlikes {
        title: "dropped_on_node/routing",
        first: &[routing_drop(&"IP_RPFILTER")],
        second: &[routing_drop(&"IP_INNOROUTES")],
    },
    LookAlikes {
        title: "dropped_on_node/netfilter",
        first: &[Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE })],
        second: &[Ask(Queries { fate: DroppedInClient(NETFILTER), ..ONE })],
    },
    LookAlikes {
        title: "error_answer/servfail",
        first: &[upstream_servfail(VPC_RESOLVER)],
        second: &[upstream_servfail("192.0.2.53:53")],
    },
    LookAlikes {
        title: "allowance_exceeded",
        first: &[
            Given(|facts, now| rising(facts, now, Counter::ConntrackAllowance)),
            Ask(Queries { count: 5, ..LOST }),
        ],
        second: &[Given(|facts, now| rising(facts, now, Counter::PacketAllowance)), HALF_LOST],
    },
    LookAlikes {
        title: "path_blocked",
        first: &[Ask(Queries { count: 3, ..LOST })],
        second: &[Repeat(
            6,
            &[Ask(LOST), Wait(20), Ask(Queries { pod: 2, count: 4, ..ONE }), Wait(20)],
        )],
    },
    LookAlikes {
        title: "lost_in_network/no_reply",
        first: &[HALF_LOST],
        second: &[Ask(Queries { fate: OnlyFirstFragment, count: 5, ..ONE })],
    },
    LookAlikes {
        title: "bad_reply/wrong_source",
        first: &[Ask(Queries { fate: AnsweredFrom(BACKEND), ..ONE })],
        second: &[Ask(Queries { fate: AnsweredFrom("10.0.2.99:53"), ..ONE })],
    },
    LookAlikes {
        title: "wrong_nameserver/not_cluster_dns",
        first: &[Ask(direct("10.100.0.10:53"))],
        second: &[Ask(direct("10.96.0.10:53"))],
    },
];

/// The nodes of each merged finding that has this title, sorted.
async fn nodes_by_finding(fleet: VirtualFleet, title: &str) -> Vec<String> {
    let findings = fleet.status().await.findings.into_iter();
    let titled = findings.filter(|finding| finding.title() == title);
    let mut nodes: Vec<_> = titled.map(|finding| finding.nodes().join(" ")).collect();
    nodes.sort();
    nodes
}

#[tokio::test]
async fn findings_are_merged_if_and_only_if_they_have_the_same_cause() {
    for LookAlikes { title, first, second } in LOOK_ALIKES {
        let fleet =
            VirtualFleet::default().node("one", first).node("other", second).node("two", first);
        assert_eq!(nodes_by_finding(fleet, title).await, ["one two", "other"], "{title}");
    }
}

#[tokio::test]
async fn errors_are_merged_by_their_backend_whichever_address_was_asked() {
    const SERVFAIL: Queries = Queries { fate: Answered(2), ..ONE };
    let fleet = VirtualFleet::default()
        .node("one", &[Ask(SERVFAIL)])
        .node("other", &[Ask(Queries { backend: OTHER_BACKEND, ..SERVFAIL })])
        .node("two", &[Ask(Queries { nameserver: BACKEND, ..SERVFAIL })]);
    assert_eq!(nodes_by_finding(fleet, "error_answer/servfail").await, ["one two", "other"]);
}

#[tokio::test]
async fn a_merged_finding_adds_up_its_nodes_and_says_what_they_share() {
    const WRONG: Queries = direct("10.100.0.10:53");
    let fleet = VirtualFleet::default()
        .node("node-a", &[Ask(Queries { count: 2, ..WRONG })])
        .node("node-b", &[Ask(ONE)])
        .node(
            "node-c",
            &[Ask(Queries { pod: 2, count: 4, ..WRONG }), Ask(Queries { pod: 3, ..WRONG })],
        )
        .group("apps", &["node-a", "node-c"])
        .group("system", &["node-b"]);
    let status = fleet.status().await;
    let finding = &status.findings[0];
    assert_eq!((finding.queries, finding.clients), (7, 3));
    assert_eq!(finding.nodes(), ["node-c", "node-a"]);
    insta::assert_snapshot!(text(Layout::Status, &status));
}

#[tokio::test]
async fn blocks_of_different_scopes_are_one_finding_if_the_backends_node_drops_them_all() {
    let fleet = VirtualFleet::default()
        .node("node-a", THREE_LOST)
        .agent("node-c", THREE_LOST, |answer| {
            each(answer, "observations")
                .for_each(|finding| finding["signal"]["path_blocked"]["scope"] = "pod".into());
        })
        .backend(Reception::Drops);
    assert_eq!(nodes_by_finding(fleet, "dropped_on_node/netfilter").await, ["node-a node-c"]);
}
