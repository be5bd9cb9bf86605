//! Which findings of different nodes become one, and which must stay apart.

use whydns_core::{history::ReportRequest, testing::scenario::prelude::*};
use whydns_diagnose::model::Topic;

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

#[tokio::test]
async fn one_rule_or_one_intermittent_block_is_one_fault_however_many_backends_it_hits() {
    const fn to_both(fate: Fate) -> [Step; 3] {
        [
            Ask(Queries { fate, ..direct(BACKEND) }),
            Ask(Queries { fate, pod: 2, ..direct(OTHER_BACKEND) }),
            Wait(200),
        ]
    }
    const DROPPED: &[Step] = &[Given(cilium), Repeat(10, &to_both(QueryDropped(NETFILTER)))];
    const ON_AND_OFF: &[Step] =
        &[Given(cilium), Repeat(10, &[Repeat(15, &to_both(Lost)), Repeat(15, &to_both(ONE.fate))])];
    for steps in [DROPPED, ON_AND_OFF] {
        let status = VirtualFleet::default().node("node-a", steps).status().await;
        let faults = status.findings.iter().filter(|it| it.is_fault() && it.caused_by.is_none());
        assert_eq!(faults.count(), 1, "{}", text(Layout::Status, &status));
    }
}

#[tokio::test]
async fn two_short_faults_that_are_minutes_apart_stay_two() {
    const FAULT: Step =
        Repeat(8, &[Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE }), Wait(1000)]);
    const CALM: Step = Repeat(180, &[Ask(ONE), Wait(2000)]);
    let status = VirtualFleet::default().node("node-a", &[FAULT, CALM, FAULT, CALM]).status().await;
    let lasted =
        status.findings.iter().map(|it| it.last_seen.unwrap().duration_since(it.since).as_secs());
    assert_eq!(Vec::from_iter(lasted), [7, 7]);
}

#[tokio::test]
async fn a_blocked_node_needs_its_whole_range_allowed_and_no_deleted_pod_is_said_to_answer() {
    let steps = [
        Ask(Queries { count: 3, ..LOST }),
        Ask(Queries { backend: OTHER_BACKEND, ..ONE }),
        Given(|facts, now| endpoints(facts, now, &[BACKEND])),
    ];
    let mut fleet = VirtualFleet::default().node("node-a", &steps);
    fleet.objects.add(
        "nodes",
        serde_json::json!({"metadata": {"name": "node-a"}, "spec": {"podCIDRs": ["10.0.1.0/24"]}}),
    );
    let finding = &fleet.status().await.findings[0];
    assert!(
        finding.next_step.contains("from 10.0.1.0/24") && !finding.message.contains("normally"),
        "{finding:?}"
    );
}

#[tokio::test]
async fn an_answer_about_one_namespace_names_no_workload_of_another() {
    let steps = [
        Given(|facts, _| {
            let identity = PodIdentity {
                namespace: "bank".into(),
                name: "vault-0".into(),
                workload: "vault".into(),
                ..PodIdentity::default()
            };
            facts.pods.get_mut(&whydns_core::facts::PodId(2)).unwrap().identity =
                Some(identity.into());
        }),
        Repeat(3, &[Ask(LOST), Ask(Queries { pod: 2, ..LOST })]),
    ];
    let fleet = VirtualFleet::default().node("node-a", &steps);
    assert!(text(Layout::Status, &fleet.status().await).contains("vault"));
    let of_shop = ReportRequest { namespace: Some("shop".into()), ..fleet.request() };
    let words = text(Layout::Status, &fleet.ask_about(Topic::Cluster, of_shop).await);
    assert!(words.contains("shop/api") && !words.contains("vault"), "{words}");
}

#[tokio::test]
async fn optional_records_do_not_hide_the_address_that_is_missing() {
    let ask = |name: &'static str, qtype, count| {
        Ask(Queries { name, qtype, count, fate: NXDOMAIN, ..ONE })
    };
    let mut steps = Vec::from_iter(
        (0..20).map(|it| ask(format!("_grpc_config.s{it}.example").leak(), Qtype(16), 5)),
    );
    steps.insert(10, ask("ledger.example", Qtype::A, 1));
    let explained = VirtualFleet::default().node("node-a", &steps).explain().await;
    assert_eq!(explained.pod.unwrap().lookups.unwrap()[0].name, "ledger.example");
}
