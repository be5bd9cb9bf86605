//! Tests the risks that `audit` finds in the agents' counts, each beside its harmless look-alike.

use std::time::Duration;

use serde_json::json;
use whydns_core::{facts::cloud::Cloud, history::ReportRequest, testing::scenario::prelude::*};
use whydns_diagnose::model::{Level, Risk, RiskSearch, Topic};

use super::fleet::VirtualFleet;

const NODES: [&str; 4] = ["node-a", "node-b", "node-c", "node-d"];
const ON_AWS: Step = Given(|facts, _| facts.node.environment.cloud = Some(Cloud::Aws));
const OUTSIDE: Queries = Queries { name: "www.example.com", ..ONE };

/// As many `queries` as make this `rate` a second over one minute.
fn minute_of(rate: u32, queries: Queries) -> Vec<Step> {
    [Ask(Queries { count: 60, ..queries }), Wait(10)].repeat(rate as usize)
}

/// Makes `replicas` DNS pods with a limit of 10m of CPU, spread evenly over so many `nodes`.
fn spread(fleet: &mut VirtualFleet, replicas: usize, nodes: usize) {
    let pods = fleet.objects.by_plural.get_mut("pods").unwrap();
    let mut pod = pods[0].clone();
    pod["spec"]["containers"] = json!([{"name": "dns", "resources": {"limits": {"cpu": "10m"}}}]);
    pods.clear();
    for number in 0..replicas {
        pod["metadata"]["name"] = json!(format!("coredns-{number}"));
        pod["spec"]["nodeName"] = json!(NODES[number % nodes]);
        pods.push(pod.clone());
    }
}

/// A fleet of so many `nodes`, on the first of which `steps` have happened.
fn fleet_of(nodes: usize, steps: &[Step]) -> VirtualFleet {
    let busy = VirtualFleet::default().node(NODES[0], steps);
    NODES[1..nodes].iter().fold(busy, |fleet, name| fleet.node(name, &[]))
}

async fn find(fleet: &VirtualFleet, code: &str) -> Option<Risk> {
    let search = RiskSearch { ignored: Vec::new(), is_of_files: false, has_agents: Ok(true) };
    let window = ReportRequest { step: Some(Duration::from_secs(60)), ..fleet.request() };
    let diagnosis = fleet.ask_about(Topic::Risks(search), window).await;
    assert!(diagnosis.not_checked.is_empty(), "{:?}", diagnosis.not_checked);
    diagnosis.risks.into_iter().find(|risk| risk.code == code)
}

#[tokio::test]
async fn the_advised_replicas_are_the_fewest_that_carry_the_peak_without_one_node() {
    for nodes in 2..=NODES.len() {
        // Each pod serves 67 queries a second, so the peak takes three.
        let mut fleet = fleet_of(nodes, &minute_of(150, ONE));
        spread(&mut fleet, 2, nodes);
        let risk = find(&fleet, "no_headroom").await.unwrap();
        assert!(risk.message.contains("got 150 queries a second"), "{}", risk.message);
        let advised = risk.fix.rsplit(' ').next().unwrap().trim_end_matches('`').parse().unwrap();
        spread(&mut fleet, advised, nodes);
        assert!(find(&fleet, "no_headroom").await.is_none(), "{advised} on {nodes} nodes");
        spread(&mut fleet, advised - 1, nodes);
        assert!(find(&fleet, "no_headroom").await.is_some(), "{advised} on {nodes} nodes");
    }
}

#[tokio::test]
async fn the_clouds_limit_is_near_only_for_outside_names_through_few_nodes() {
    let level = async |cloud: &[Step], queries, nodes| {
        let mut fleet = fleet_of(2, &[cloud, &minute_of(600, queries)].concat());
        spread(&mut fleet, 2, nodes);
        find(&fleet, "cloud_limit").await.map(|risk| risk.level)
    };
    assert_eq!(level(&[ON_AWS], OUTSIDE, 1).await, Some(Level::Low));
    assert_eq!(level(&[ON_AWS], OUTSIDE, 2).await, None);
    assert_eq!(level(&[ON_AWS], ONE, 1).await, None);
    assert_eq!(level(&[], OUTSIDE, 1).await, None);
}

#[tokio::test]
async fn a_node_that_lost_queries_to_the_clouds_limit_is_named_and_other_loss_is_not() {
    const OVER: Step = Given(|facts, now| rising(facts, now, Counter::LinkLocalAllowance));
    const LOST: Step =
        Ask(Queries { pod: RESOLVER_POD, fate: Lost, count: 12, ..direct(VPC_RESOLVER) });
    let risk = find(&fleet_of(2, &[ON_AWS, OVER, LOST]), "cloud_limit").await.unwrap();
    assert_eq!(risk.level, Level::Medium);
    assert!(risk.message.starts_with("node-a went over"), "{}", risk.message);
    assert!(find(&fleet_of(2, &[ON_AWS, LOST]), "cloud_limit").await.is_none());
}
