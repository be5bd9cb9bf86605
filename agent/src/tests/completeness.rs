//! An answer says up to when its evidence is complete, and a command waits for that to reach the present.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use whydns_core::{
    health::Health,
    history::{History, ReportRequest},
    testing::{
        rig::Rig,
        scenario::{prelude::*, take},
    },
    time::Time,
};
use whydns_diagnose::model::{Diagnosis, LossCause, Topic};

use super::{
    fleet::{THREE_LOST, VirtualFleet},
    text,
};
use crate::{api::MAX_WAIT, render::answer::Layout};

async fn status_of(fleet: &VirtualFleet, wait: bool) -> Diagnosis {
    fleet.ask_about(Topic::Cluster, ReportRequest { wait, ..fleet.request() }).await
}

#[tokio::test]
async fn a_command_that_is_run_just_after_a_failure_waits_for_it() {
    let steps = [Ask(ONE), Wait(200), THREE_LOST[0], Wait(100)];
    let fleet = VirtualFleet::default().busy_node("node-a", &steps).busy_node("node-c", &[]);
    let asked_at = fleet.request().asked_at;

    let early = status_of(&fleet, false).await;
    assert_eq!((early.healthy, early.traffic.queries), (Health::Healthy, 1));
    assert!(early.coverage.complete_until < Some(asked_at));

    let status = status_of(&fleet, true).await;
    assert_eq!((status.healthy, status.traffic.failed), (Health::Failing, 3));
    assert!(status.coverage.complete_until >= Some(asked_at));
    assert!(!text(Layout::Status, &status).contains("had not ended"));
}

#[tokio::test]
async fn only_a_node_with_open_queries_is_asked_again_and_its_loss_is_then_corroborated() {
    let fleet = VirtualFleet::default().busy_node("node-a", &[THREE_LOST[0], Wait(100)]);
    let request = ReportRequest { wait: true, ..fleet.request() };
    // Each node has a clock of its own, and these two must agree once node-a has waited.
    let fleet = fleet.busy_node("node-b", &[Wait(7000)]).node("node-c", &[Ask(ONE)]);
    let status = fleet.ask_about(Topic::Cluster, request).await;
    assert_eq!(
        status.findings[0].spread.clone().unwrap().cause,
        Some(LossCause::PathBlocked.into())
    );
    assert_eq!([fleet.requests_to("node-a"), fleet.requests_to("node-c")], [2, 1]);
}

#[tokio::test]
async fn an_answer_says_so_if_the_wait_was_too_short() {
    let patient = Given(|facts, _| facts.settings.timeout = Duration::from_secs(60));
    let fleet = VirtualFleet::default().busy_node("node-a", &[patient, THREE_LOST[0], Wait(100)]);
    let said = text(Layout::Status, &status_of(&fleet, true).await);
    assert!(said.contains("some queries sent since 00:16:40 UTC had not ended yet"), "{said}");
}

/// The parts of a report that rest on queries alone.
fn evidence_in(rig: &Rig) -> Value {
    let request =
        ReportRequest { pod: Some(("shop".into(), "api-1".into())), ..Default::default() };
    let report = rig.heard.history.as_ref().unwrap().report(&request, rig.now, &rig.engine);
    let findings =
        report.observations.iter().map(|it| (it.title(), it.severity, it.impact.queries));
    let paths = report.pod_paths.iter().map(|path| (&path.backend, path.counts));
    json!({
        "findings": BTreeSet::from_iter(findings),
        "paths": Vec::from_iter(paths),
        "lookups": report.lookups,
        "claims": report.claims,
    })
}

#[test]
fn evidence_that_is_called_complete_comes_within_the_wait_and_changes_no_more() {
    let unroutable = ReplyDropped(kernel_drop(DropCause::Routing, &"IP_INNOROUTES"));
    let fates = [
        unroutable,
        Vanishes,
        ONE.fate,
        NXDOMAIN,
        Answered(2),
        Lost,
        QueryDropped(NETFILTER),
        PortUnreachable,
    ];
    let names = [ONE.name, "www.example.com", "api.example.org"];
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::default();
        kubernetes(&mut rig.engine.facts, rig.now);
        rig.heard.history = Some(History::new(Time(0), &rig.engine.facts));
        for _ in 0..random.usize(1..6) {
            let queries = Queries {
                count: random.u32(1..5),
                name: random.choice(names).unwrap(),
                fate: random.choice(fates).unwrap(),
                backend: random.choice([BACKEND, OTHER_BACKEND, LOCAL_BACKEND]).unwrap(),
                delay: random.choice([0, 40, 2000]).unwrap(),
                ..ONE
            };
            take(&mut rig, &[Ask(queries), Wait(random.u64(1..1500))]);
        }

        let asked = rig.now;
        let asked_at = rig.engine.facts.calendar.date(asked);
        while rig.heard.history.as_ref().unwrap().complete_until(&rig.engine) < asked_at {
            assert!(rig.now < asked + MAX_WAIT, "seed {seed} is still incomplete");
            rig.wait(ms(20));
        }
        let when_complete = evidence_in(&rig);
        rig.wait(ms(8000));
        assert_eq!(when_complete, evidence_in(&rig), "seed {seed}");
    }
}
