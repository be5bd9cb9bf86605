//! Tests what is made of what used to resolve, and of what has changed.

use std::time::Duration;

use serde_json::json;
use whydns_core::{
    health::Health,
    history::{ChangeKind, RecordedChange, ReportRequest},
    testing::{build, scenario::prelude::*},
    time::{Calendar, Time},
    wire::dns::Name,
};
use whydns_diagnose::model::{Diagnosis, Question, Topic};

use super::{
    fleet::{VirtualFleet, each},
    text,
};
use crate::render::{answer::Layout, page::Page};

const PG: &str = "pg.corp.example";
const PRIVATE: Fate = Replied(build::private_reply);
const FAILED_OVER: Fate = Replied(|query| build::reply_with(query, [10, 9, 0, 2]));

/// One lookup of [`PG`], one of a name that works, and a pause of three seconds.
const fn round(fate: Fate) -> [Step; 3] {
    [
        Ask(Queries { name: PG, fate, ..ONE }),
        Ask(Queries { name: "www.example.com", ..ONE }),
        Wait(3000),
    ]
}
const WORKS: Step = Repeat(10, &round(PRIVATE));
const FAILS: Step = Repeat(10, &round(Answered(2)));

/// A change so many seconds after the nodes' first step.
fn change(kind: ChangeKind, second: u64, before: &str, after: &str) -> RecordedChange {
    let lines = |text: &str| Vec::from_iter(text.lines().map(String::from));
    let time = Calendar::default().date(Time(0) + Duration::from_secs(1000 + second));
    RecordedChange {
        before: Some(lines(before)),
        after: lines(after),
        ..RecordedChange::new(kind, time)
    }
}

fn first_line(layout: Layout, diagnosis: &Diagnosis) -> String {
    text(layout, diagnosis).lines().next().unwrap().into()
}

#[tokio::test]
async fn a_dead_forwarder_is_a_fault_with_the_zone_the_server_and_the_workloads() {
    const UPSTREAM: Queries =
        Queries { pod: RESOLVER_POD, name: PG, fate: Answered(2), ..direct("10.0.0.53:53") };
    const ROUND: &[Step] = &[Ask(UPSTREAM), Repeat(1, &round(Answered(2)))];
    let forwards =
        Given(|facts, _| facts.node.forwarded_zones = vec![Name::parse("corp.example").unwrap()]);
    let status = VirtualFleet::default()
        .node("node-a", &[Given(resolver_listens), forwards, Repeat(8, ROUND)])
        .status()
        .await;
    assert_eq!(status.healthy, Health::Failing);
    assert!(
        first_line(Layout::Status, &status).starts_with(
            "It is DNS: lookups of names in corp.example keep failing for shop/api, since "
        ),
        "{}",
        text(Layout::Status, &status)
    );
    assert!(status.findings[0].message.contains("10.0.0.53"));
}

#[tokio::test]
async fn a_private_zone_that_fails_is_a_fault_only_if_it_used_to_resolve() {
    let status = VirtualFleet::default().node("node-a", &[WORKS, FAILS]).status().await;
    assert_eq!(status.healthy, Health::Failing, "{}", text(Layout::Status, &status));
    insta::assert_snapshot!(text(Layout::Status, &status));

    let never = VirtualFleet::default().node("node-a", &[FAILS]).status().await;
    assert_eq!(never.healthy, Health::Healthy);
    assert!(
        first_line(Layout::Status, &never).starts_with("Cluster DNS works, but lookups of"),
        "{}",
        text(Layout::Status, &never)
    );
}

#[tokio::test]
async fn a_deleted_record_is_told_with_its_last_answer_and_not_as_a_typo() {
    const DELETED: Step = Repeat(10, &round(Replied(|query| build::denial(query, 2))));
    let fleet = VirtualFleet::default().node("node-a", &[WORKS, DELETED]);
    let status = fleet.status().await;
    assert_eq!(status.healthy, Health::Healthy);
    for told in [text(Layout::Status, &status), text(Layout::Explain, &fleet.explain().await)] {
        let words = Vec::from_iter(told.split_whitespace()).join(" ");
        assert!(
            words.contains("last resolved at 1970-01-01 00:17:07 UTC, to 10.9.0.1")
                && !told.contains("spelling"),
            "{told}"
        );
    }
}

#[tokio::test]
async fn a_pod_that_keeps_an_old_address_is_told_so_and_one_that_has_let_go_is_not() {
    let steps = [
        Ask(Queries { name: PG, fate: PRIVATE, ..ONE }),
        Wait(300_000),
        Ask(Queries { pod: 2, name: PG, fate: FAILED_OVER, ..ONE }),
    ];
    let connected = VirtualFleet::default().agent("node-a", &steps, |report| {
        each(report, "told").for_each(|it| it["connected"] = json!(["10.9.0.1"]))
    });
    insta::assert_snapshot!(text(Layout::Explain, &connected.explain().await));
    let moved_on = VirtualFleet::default().node("node-a", &steps);
    assert!(
        first_line(Layout::Explain, &moved_on.explain().await).starts_with("DNS is healthy now")
    );

    let request = ReportRequest { name: Some("*.corp.example".into()), ..moved_on.request() };
    let dependants = moved_on.ask_about(Topic::Names { nodes: Vec::new() }, request).await;
    assert_eq!(dependants.names.as_ref().unwrap().dependants.as_ref().unwrap().len(), 2);
    assert!(text(Layout::Names, &dependants).contains("pg.corp.example  shop/api  10.9.0.2"));
}

const GOOD: &str = ".:53 {\n    cache\n}\ncorp.example:53 {\n    forward . 10.0.0.4\n}";
const BAD: &str = ".:53 {\n    cache\n}\ncorp.example:53 {\n    forward . 10.0.0.3\n}";

#[tokio::test]
async fn a_change_is_listed_at_its_stage_and_is_the_cause_only_once_its_revert_has_helped() {
    let open = VirtualFleet::default().node("node-a", &[WORKS, FAILS]);
    open.record("node-a", change(ChangeKind::Corefile, 28, GOOD, BAD));
    open.record(
        "node-a",
        change(
            ChangeKind::Sysctls,
            29,
            "net.ipv4.conf.all.rp_filter = 0",
            "net.ipv4.conf.all.rp_filter = 2",
        ),
    );
    let finding = open.status().await.findings.remove(0);
    let [listed] = &finding.changes[..] else { panic!("{:?}", finding.changes) };
    assert_eq!(
        listed.diff,
        ["  corp.example:53 {", "-     forward . 10.0.0.4", "+     forward . 10.0.0.3"]
    );
    assert!(!listed.is_cause && finding.root_cause.is_none());

    // The same edit and revert, once around the outage and once before it.
    for (edited, reverted, is_cause) in [(28, 59, true), (2, 10, false)] {
        let over = VirtualFleet::default().node("node-a", &[WORKS, FAILS, WORKS]);
        over.record("node-a", change(ChangeKind::Corefile, edited, GOOD, BAD));
        over.record("node-a", change(ChangeKind::Corefile, reverted, BAD, GOOD));
        let finding = over.status().await.findings.into_iter().find(|it| it.is_fault()).unwrap();
        assert_eq!(
            finding.root_cause.as_deref() == Some("reverted_change"),
            is_cause,
            "{finding:?}"
        );
    }
}

#[tokio::test]
async fn a_route_a_rule_and_a_policy_are_listed_only_if_they_are_on_the_way() {
    const BLOCKED: &[Step] =
        &[Ask(ONE), Wait(30_000), Ask(Queries { fate: Lost, count: 3, ..ONE })];
    let policy = |namespace: &str| RecordedChange {
        namespace: Some(namespace.into()),
        name: Some("wall".into()),
        ..change(ChangeKind::Policy, 20, "", "podSelector: {}")
    };
    for (node, change, is_listed) in [
        ("node-a", change(ChangeKind::Routes, 20, "10.0.2.0/24 via 10.0.101.1", ""), true),
        ("node-a", change(ChangeKind::Routes, 20, "10.7.0.0/24 via 10.0.101.1", ""), false),
        ("node-a", change(ChangeKind::Firewall, 20, "", "inet filter out: dport 53 drop"), true),
        ("node-d", change(ChangeKind::Firewall, 20, "", "inet filter out: dport 53 drop"), false),
        ("node-a", change(ChangeKind::Firewall, 40, "", "inet filter out: dport 53 drop"), false),
        ("node-a", change(ChangeKind::Corefile, 20, GOOD, BAD), false),
        ("node-a", policy("shop"), true),
        ("node-a", policy("elsewhere"), false),
    ] {
        let fleet = VirtualFleet::default().node("node-a", BLOCKED).node("node-d", &[Wait(30_000)]);
        fleet.record(node, change.clone());
        assert_eq!(
            fleet.status().await.findings[0].changes.len(),
            usize::from(is_listed),
            "{change:?} on {node}"
        );
    }
}

#[tokio::test]
async fn the_post_mortem_has_the_incidents_in_order_and_no_unrelated_rollout() {
    const BUSY: Step = Repeat(60, &[Ask(Queries { count: 20, ..ONE }), Wait(1000)]);
    const OUTAGE: Step = Repeat(10, &[Ask(Queries { fate: Lost, ..ONE }), Wait(6000)]);
    let mut fleet = VirtualFleet::default().node(
        "node-a",
        &[WORKS, FAILS, WORKS, BUSY, BUSY, BUSY, Wait(50_000), OUTAGE, Wait(30_000), BUSY, BUSY],
    );
    fleet.record("node-a", change(ChangeKind::Corefile, 28, GOOD, BAD));
    fleet.record("node-a", change(ChangeKind::Corefile, 59, BAD, GOOD));
    fleet.record(
        "node-a",
        change(
            ChangeKind::Firewall,
            311,
            "",
            "iptables-nft filter FORWARD: protocol udp dport 53 drop",
        ),
    );
    let owner =
        json!([{"apiVersion": "apps/v1", "kind": "Deployment", "name": "cart", "uid": "1"}]);
    fleet.objects.add("replicasets", json!({"metadata": {"name": "cart-1", "namespace": "shop", "creationTimestamp": "1970-01-01T00:17:05Z", "ownerReferences": owner}}));
    let now = fleet.request().asked_at;
    let window = ReportRequest {
        since: now - Duration::from_secs(560),
        step: Some(Duration::from_secs(60)),
        ..fleet.request()
    };
    let mut gathered = fleet.gather(Question::new(Topic::Report, window)).await;
    gathered.evidence.cluster = Some("prod-eu".into());
    assert_eq!(gathered.evidence.changes.iter().flatten().flatten().flatten().count(), 1);
    let page = Page::of_cluster(&gathered.question, gathered.diagnose());
    assert!(!page.html().contains("cart"));
    insta::assert_snapshot!(page.markdown().replace(crate::VERSION, "VERSION"));
}
