//! What `status`, `paths`, `explain` and `check` conclude, and the text that they print.

use insta::assert_snapshot;
use serde_json::{Value, json};
use whydns_core::{
    health::Health, observe::rules::blind_spot::BlindCode, testing::scenario::prelude::*,
};
use whydns_diagnose::model::LossCause;

use super::{
    fleet::{Reception, THREE_LOST, VirtualFleet},
    text,
};
use crate::render::answer::Layout;

const HEALTHY: &[Step] = &[Ask(Queries { count: 4, ..ONE })];

#[tokio::test]
async fn status_calls_a_cluster_healthy_only_if_it_saw_everything() {
    let healthy = || VirtualFleet::default().node("node-a", HEALTHY);
    let mut texts = String::new();
    for (fleet, expected) in [
        (healthy().node("node-b", &[Blind(&[BlindCode::NoKprobes])]), Health::Healthy),
        (healthy().node("node-b", &[Blind(&[BlindCode::CaptureLoss])]), Health::Uncertain),
        (healthy().silent("node-b").silent("node-c"), Health::Uncertain),
        (VirtualFleet::default(), Health::Uncertain),
    ] {
        let status = fleet.status().await;
        assert_eq!(status.healthy, expected);
        texts += &(text(Layout::Status, &status) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn status_tells_of_a_fault_that_is_over_without_calling_dns_broken() {
    const OVER: &[Step] =
        &[Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE }), Wait(2000), Ask(ONE)];
    let status = VirtualFleet::default().node("node-a", OVER).status().await;
    assert_eq!(status.healthy, Health::Healthy);
    assert_snapshot!(text(Layout::Status, &status));
}

#[tokio::test]
async fn the_backends_agent_tells_four_look_alikes_apart() {
    let client = || VirtualFleet::default().node("node-a", THREE_LOST);
    let mut texts = String::new();
    for (fleet, cause, title) in [
        (client().node("node-b", &[]), LossCause::PathBlocked, "path_blocked"),
        (client().backend(Reception::Answers), LossCause::ReturnPathBlocked, "path_blocked"),
        (
            client().backend(Reception::Drops),
            LossCause::DroppedOnBackendNode,
            "dropped_on_node/netfilter",
        ),
        (
            client().backend(Reception::Ignores),
            LossCause::SilentResolver,
            "resolver_unavailable/silent",
        ),
    ] {
        let status = fleet.status().await;
        let found: Vec<_> = status
            .findings
            .iter()
            .map(|finding| (finding.spread.clone().unwrap().cause, finding.title()))
            .collect();
        assert_eq!(found, [(Some(cause.into()), title.into())]);
        texts += &(text(Layout::Status, &status) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn a_block_stays_a_guess_if_the_backends_agent_is_silent() {
    let fleet = VirtualFleet::default().node("node-a", THREE_LOST).silent("node-b");
    let status = fleet.status().await;
    assert_eq!(status.findings[0].spread.clone().unwrap().cause, None);
    assert_snapshot!(text(Layout::Status, &status));
}

#[tokio::test]
async fn dns_pods_that_are_not_ready_are_explained_from_the_api_alone() {
    let unready = json!([{"type": "Ready", "status": "False"}]);
    let container = |state: Value| {
        json!([{"name": "dns", "image": "", "imageID": "", "ready": false, "restartCount": 4, "state": state,
        "lastState": {"terminated": {"exitCode": 1}}}])
    };
    let mut texts = String::new();
    for status in [
        json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "no nodes available"}]}),
        json!({"conditions": unready, "containerStatuses": container(json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}))}),
        json!({"conditions": unready, "containerStatuses": container(json!({"running": {}}))}),
        json!({"conditions": unready, "containerStatuses": container(json!({"waiting": {"reason": "CrashLoopBackOff"}}))}),
        json!({"conditions": unready, "phase": "Succeeded", "containerStatuses": container(json!({"terminated": {"exitCode": 0}}))}),
    ] {
        let mut fleet = VirtualFleet::default();
        fleet.objects.set_dns_pods(&[status.clone(), status]);
        let status = fleet.status().await;
        assert_eq!(status.healthy, Health::Failing);
        texts += &(text(Layout::Status, &status) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn one_ready_dns_pod_is_no_outage() {
    let mut fleet = VirtualFleet::default().node("node-a", HEALTHY);
    let with_readiness = |ready| json!({"conditions": [{"type": "Ready", "status": ready}]});
    fleet.objects.set_dns_pods(&[with_readiness("False"), with_readiness("True")]);
    assert_eq!(fleet.status().await.healthy, Health::Healthy);
}

#[tokio::test]
async fn paths_has_a_row_for_each_backend_and_a_column_for_each_group() {
    const BLOCKED: &[Step] = &[
        Ask(Queries { fate: Lost, count: 3, ..ONE }),
        Ask(Queries { fate: HandshakeLost, ..ONE }),
        Ask(Queries { backend: OTHER_BACKEND, count: 200, ..ONE }),
        Ask(Queries { backend: OTHER_BACKEND, fate: Answered(2), ..ONE }),
        Ask(Queries { backend: SERVICE, fate: QueryDropped(NETFILTER), ..ONE }),
    ];
    let fleet = VirtualFleet::default()
        .node("node-a", BLOCKED)
        .node("node-b", HEALTHY)
        .node("node-c", HEALTHY)
        .group("apps", &["node-a"])
        .group("system", &["node-b", "node-c"]);
    let matrix = fleet.status().await;
    assert_snapshot!(text(Layout::Paths, &matrix));
}

#[tokio::test]
async fn explain_follows_a_pod_hop_by_hop() {
    const OUT_OF_SIGHT: &[Step] = &[Ask(Queries { fate: Lost, ..ONE }), Stop];
    let only = |steps| VirtualFleet::default().node("node-a", steps);
    let mut texts = String::new();
    for (fleet, expected) in [
        (only(HEALTHY), Health::Healthy),
        (only(&[]), Health::Idle),
        (only(OUT_OF_SIGHT), Health::Uncertain),
        (only(THREE_LOST).backend(Reception::Answers), Health::Failing),
    ] {
        let explanation = fleet.explain().await;
        assert_eq!(explanation.healthy, expected);
        texts += &(text(Layout::Explain, &explanation) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn the_json_of_explain_has_its_released_fields() {
    let fleet = VirtualFleet::default().node("node-a", THREE_LOST).node("node-b", &[]);
    assert_snapshot!(
        serde_json::to_string_pretty(&super::json_of(Layout::Explain, &fleet.explain().await))
            .unwrap()
    );
}

#[tokio::test]
async fn check_lists_its_items_then_its_blind_spots_and_findings() {
    let steps =
        [Given(|facts, _| resolv_conf(facts, "10.100.0.10:53")), Blind(&[BlindCode::NoKprobes])];
    assert_snapshot!(text(
        Layout::Check,
        &VirtualFleet::default().node("node-a", &steps).check().await
    ));
}
