//! What `status` and `explain` make of noise, of silence, and of one cause that several nodes feel.

use insta::assert_snapshot;
use whydns_core::{health::Health, testing::scenario::prelude::*};
use whydns_diagnose::model::Finding;

use super::{
    fleet::{Reception, VirtualFleet},
    text,
};
use crate::render::answer::Layout;

const HEALTHY: &[Step] = &[Ask(Queries { count: 4, ..ONE })];

/// Each finding's title, with a final ` <` if it is a symptom of the first.
fn outline(findings: &[Finding]) -> Vec<String> {
    let line = |finding: &Finding| match &finding.caused_by {
        Some(cause) if *cause == findings[0].id => format!("{} <", finding.title()),
        Some(other) => panic!("{other} is not the first finding"),
        None => finding.title(),
    };
    findings.iter().map(line).collect()
}

#[tokio::test]
async fn notices_are_brief_and_leave_dns_healthy() {
    const NOISE: &[Step] = &[
        Given(|facts, _| resolv_conf(facts, SERVICE)),
        Ask(Queries { count: 100, ..ONE }),
        Ask(Queries { name: "api.dead.example", fate: Answered(2), count: 9, ..ONE }),
        Ask(Queries { fate: Lost, count: 3, ..direct("8.8.8.8:53") }),
    ];
    let status = VirtualFleet::default().node("node-a", NOISE).status().await;
    assert_eq!(status.healthy, Health::Healthy);
    assert_snapshot!(text(Layout::Status, &status));
}

#[tokio::test]
async fn the_first_line_says_when_nothing_was_seen() {
    let idle = || VirtualFleet::default().node("node-a", &[]);
    let mut without_endpoints = idle();
    without_endpoints.objects.set_dns_pods(&[]);
    let mut without_permission = idle();
    without_permission.objects.forbidden = vec!["endpointslices"];
    let with_fargate =
        VirtualFleet::default().node("node-a", HEALTHY).unsupported("fargate-1", "no DaemonSet");
    let mut texts = String::new();
    for (fleet, expected) in [
        (idle(), Health::Idle),
        (without_endpoints, Health::Failing),
        (without_permission, Health::Idle),
        (with_fargate, Health::Healthy),
    ] {
        let status = fleet.status().await;
        assert_eq!(status.healthy, expected);

        texts += &(text(Layout::Status, &status) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn a_cut_upstream_on_one_node_explains_the_errors_on_another() {
    const FAILING: Queries = Queries { backend: LOCAL_BACKEND, fate: Answered(2), count: 3, ..ONE };
    const CLIENT: &[Step] = &[
        Ask(Queries { name: "a.example", ..FAILING }),
        Ask(Queries { name: "b.example", ..FAILING }),
        Ask(Queries { name: "c.example", ..FAILING }),
    ];
    const RESOLVER: &[Step] = &[
        Ask(Queries {
            pod: RESOLVER_POD,
            name: "a.example",
            fate: Lost,
            count: 9,
            ..direct(VPC_RESOLVER)
        }),
        Wait(2000),
    ];
    let fleet = VirtualFleet::default().node("node-a", CLIENT).node("node-b", RESOLVER);
    let status = fleet.status().await;
    assert_eq!(outline(&status.findings), ["path_blocked", "error_answer/servfail <"]);
    assert_snapshot!(text(Layout::Status, &status));
}

#[tokio::test]
async fn explain_names_a_cause_that_has_none_of_the_pods_own_queries() {
    const FAILING: Queries = Queries { name: "a.example", count: 9, ..ONE };
    const STEPS: &[Step] = &[
        Ask(Queries {
            pod: RESOLVER_POD,
            fate: Lost,
            nameserver: VPC_RESOLVER,
            backend: VPC_RESOLVER,
            ..FAILING
        }),
        Ask(Queries { backend: LOCAL_BACKEND, fate: Answered(2), ..FAILING }),
        Ask(Queries { pod: 2, fate: QueryDropped(NETFILTER), ..ONE }),
        Wait(2000),
    ];
    let explanation = VirtualFleet::default().node("node-a", STEPS).explain().await;
    assert_eq!(outline(&explanation.findings), ["path_blocked", "error_answer/servfail <"]);
}

#[tokio::test]
async fn a_query_that_both_ends_saw_counts_once() {
    const ERRORS: &[Step] = &[Ask(Queries { fate: Answered(2), count: 3, ..ONE })];
    let status =
        VirtualFleet::default().node("node-a", ERRORS).backend(Reception::Fails).status().await;
    let [finding] = &status.findings[..] else { panic!("{:#?}", status.findings) };
    assert_eq!((finding.queries, finding.clients, finding.affected.len()), (3, 1, 1));
    assert_eq!(finding.nodes(), ["node-a", "node-b"]);
}

#[tokio::test]
async fn slowness_is_the_networks_only_if_the_backends_node_timed_quick_replies() {
    const SLOW: &[Step] = &[Ask(Queries { delay: 4000, count: 3, ..ONE })];
    let client = || VirtualFleet::default().node("node-a", SLOW);
    assert_eq!(outline(&client().node("node-b", &[]).status().await.findings), ["slow_resolver"]);
    let status = client().backend(Reception::Answers).status().await;
    assert_eq!(outline(&status.findings), ["slow_resolver/network"]);
    assert_snapshot!(text(Layout::Status, &status));
}
