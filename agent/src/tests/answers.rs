//! What `status`, `paths`, `explain` and `check` conclude, and the text that they print.

use insta::assert_snapshot;
use serde_json::{Value, json};
use whydns_core::{
    diagnose::{
        BlindCode, BlindSpot,
        causes::wrong_nameserver::{Misdirection, misconfigured},
    },
    health::Health,
    testing::{rig, scenario::prelude::*},
    time::Time,
    wire::packet::Transport,
};

use super::{
    fleet::{Reception, THREE_LOST, VirtualFleet, service_with},
    text,
};
use crate::{
    client::fleet::{dns_pods::describe, paths},
    protocol::{
        answers::{CloudVerdict, Denial, DnsPod, LossCause},
        audit::{Audit, Grade, Item},
    },
    render,
};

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
        texts += &(text(render::status::print, &status) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn status_tells_of_a_fault_that_is_over_without_calling_dns_broken() {
    const OVER: &[Step] =
        &[Ask(Queries { fate: QueryDropped(NETFILTER), ..ONE }), Wait(2000), Ask(ONE)];
    let status = VirtualFleet::default().node("node-a", OVER).status().await;
    assert_eq!(status.healthy, Health::Healthy);
    assert_snapshot!(text(render::status::print, &status));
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
        let found: Vec<_> =
            status.findings.iter().map(|finding| (finding.cause, finding.record.title())).collect();
        assert_eq!(found, [(Some(cause), title.into())]);
        texts += &(text(render::status::print, &status) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn a_block_stays_a_guess_if_the_backends_agent_is_silent() {
    let fleet = VirtualFleet::default().node("node-a", THREE_LOST).silent("node-b");
    let status = fleet.status().await;
    assert_eq!(status.findings[0].cause, None);
    assert_snapshot!(text(render::status::print, &status));
}

/// A DNS pod with this status, whose conditions last changed at noon.
fn dns_pod(name: &str, mut status: Value) -> DnsPod {
    status["conditions"][0]["lastTransitionTime"] = json!("2026-01-01T12:00:00Z");
    describe(
        &serde_json::from_value(
            json!({"metadata": {"name": name, "namespace": "kube-system"}, "status": status}),
        )
        .unwrap(),
    )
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
        fleet.dns_service = Some(service_with(0));
        fleet.dns_pods = vec![dns_pod("coredns-a", status.clone()), dns_pod("coredns-b", status)];
        let status = fleet.status().await;
        assert_eq!(status.healthy, Health::Failing);
        texts += &(text(render::status::print, &status) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn one_ready_dns_pod_is_no_outage() {
    let mut fleet = VirtualFleet::default().node("node-a", HEALTHY);
    let with_readiness = |ready| json!({"conditions": [{"type": "Ready", "status": ready}]});
    fleet.dns_pods = vec![
        dns_pod("coredns-a", with_readiness("False")),
        dns_pod("coredns-b", with_readiness("True")),
    ];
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
    let matrix = paths::gather(&fleet, fleet.request(), None).await.unwrap();
    assert_snapshot!(text(render::paths::print, &matrix));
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
        let explanation = fleet.inquiry().await.into_answer();
        assert_eq!(explanation.healthy, expected);
        texts += &(text(render::explain::print, &explanation) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn the_clouds_rules_replace_the_guess_only_if_they_deny_the_path() {
    let denial = Denial {
        id: "sg-1".into(),
        message: "sg-1 has no rule that lets UDP 53 in".into(),
        command: "aws ec2 authorize-security-group-ingress --group-id sg-1".into(),
    };
    let denied = CloudVerdict {
        source: rig::client(POD.0, 0).ip,
        backend: endpoint(BACKEND).ip,
        transport: Transport::Udp,
        allowed: Some(false),
        message: denial.message.clone(),
        denials: vec![denial],
        confirms_a_finding: true,
    };
    let allowed = CloudVerdict {
        allowed: Some(true),
        message: "The rules allow the path".into(),
        denials: Vec::new(),
        confirms_a_finding: false,
        ..denied.clone()
    };
    let fleet = VirtualFleet::default().node("node-a", THREE_LOST);
    let mut texts = String::new();
    for (verdict, confidence) in [(denied, "confirmed"), (allowed, "suspected")] {
        let mut inquiry = fleet.inquiry().await;
        inquiry.findings[0].cloud.push(verdict.clone());
        inquiry.cloud = Some(vec![verdict]);
        let explanation = inquiry.into_answer();
        assert_eq!(explanation.findings[0].record.confidence.to_string(), confidence);
        texts += &(text(render::explain::print, &explanation) + "\n");
    }
    assert_snapshot!(texts);
}

#[tokio::test]
async fn the_json_of_explain_has_its_released_fields_and_no_evidence() {
    let fleet = VirtualFleet::default().node("node-a", THREE_LOST).node("node-b", &[]);
    assert_snapshot!(serde_json::to_string_pretty(&fleet.inquiry().await.into_answer()).unwrap());
}

/// An audit with one item of each grade, a blind spot and a finding.
pub fn audit() -> Audit {
    let nameserver = [10, 100, 0, 10].into();
    let finding =
        misconfigured(nameserver, Misdirection::NotClusterDns, &[POD], Time(0), &rig::facts());
    Audit {
        node: Some("node-a".into()),
        healthy: Health::Failing,
        checks: vec![
            Item::new("kubernetes", Grade::Skipped, "not asked"),
            Item::new("cluster_dns", Grade::Ok, "172.20.0.10"),
            Item::new("pod_nameservers", Grade::Fault, "some name 10.100.0.10"),
            Item::new("conntrack", Grade::Note, "nearly full"),
        ],
        findings: vec![finding.record()],
        blind_spots: vec![BlindSpot::new(BlindCode::NoKprobes, "process names are unknown")],
        uplink_counters: Default::default(),
    }
}

#[test]
fn check_lists_its_items_then_its_blind_spots_and_findings() {
    assert_snapshot!(text(render::audit::print, &audit()));
}
