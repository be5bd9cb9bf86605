//! Tests the shipped alerts and dashboard, and `--prometheus`, against a real Prometheus.

use std::{thread, time::Duration};

use serde_json::{Value, json};

use super::steps;
use crate::{
    cluster::{
        Cluster, family,
        workloads::{NAME, pod},
    },
    lab::{
        noise::{PUBLIC_RESOLVER, with_noise},
        pattern::{OTHERS, assert_fits},
        prometheus::{Prometheus, dashboard_queries, shipped},
        wait_until, with_cleanup,
    },
};

steps! {
    alerts_and_the_dashboard_work_with_prometheus: Nothing;
    prometheus_fills_in_for_a_node_that_has_gone: Nothing;
    ten_minutes_of_noise_fire_no_alert_and_a_cut_upstream_fires_one: Time;
}

const FIRING: &str = "ALERTS{alertstate='firing'}";

/// Starts Prometheus with the shipped rules, and waits until it has scraped both agents.
fn start<'a>(cluster: &'a Cluster, other_targets: &[std::net::IpAddr]) -> Prometheus<'a> {
    let addresses = [&[cluster.near.ip, cluster.far.ip], other_targets].concat();
    let targets: Vec<_> = addresses.iter().map(|ip| format!("{ip}:9653")).collect();
    let prometheus = Prometheus::start(&cluster.router, &shipped("alerts.yaml"), &targets);
    wait_until("Prometheus to scrape both agents", || {
        prometheus.value("count(whydns_node_info)") == Some(2.0)
    });
    prometheus
}

fn prometheus_fills_in_for_a_node_that_has_gone(cluster: &Cluster) {
    cluster.restart_agents();
    let prometheus = start(cluster, &[]);
    let api = cluster.client("api");
    let began = jiff::Timestamp::now();
    cluster.block();
    assert_eq!(api.ask(cluster.service, 30), 0);
    wait_until("Prometheus to have the fault", || {
        prometheus.value("sum(whydns_path_queries_total{verdict='lost_in_network'})") == Some(30.0)
            && prometheus.value("count(whydns_findings{kind='path_blocked'})").is_some()
    });
    let without_the_node = || {
        cluster.near.stop_kubelet();
        cluster.kubectl("delete node node-a");
        cluster.near.firewall("input", "tcp dport 9653 reject");
        wait_until("its metrics to go stale", || {
            prometheus.value("count(whydns_node_info)") == Some(1.0)
        });
        let finding = json!({"kind": "path_blocked", "nodes": ["node-a"], "message": "~has left the cluster"});
        let expected = json!({"nodes_total": 1, "findings": [finding], "traffic": {"failed": 30}});
        let (_, answer) = cluster.expect_answer("status --prometheus localhost:9090", expected);
        let since: jiff::Timestamp =
            answer["findings"][0]["since"].as_str().unwrap().parse().unwrap();
        assert!((began..jiff::Timestamp::now()).contains(&since), "{answer}");
    };
    with_cleanup(without_the_node, || {
        cluster.near.open_firewall();
        cluster.near.start_kubelet(&[cluster.service.to_string()]);
        wait_until("the node to come back", || cluster.list("nodes").len() == 2);
        cluster.restart_agents();
    });
}

fn alerts_and_the_dashboard_work_with_prometheus(cluster: &Cluster) {
    // The third target is an agent that has gone.
    let prometheus = start(cluster, &[family().vpc_resolver()]);
    let via_prometheus = |command: &str| format!("{command} --prometheus localhost:9090");

    let api = cluster.client("api");
    cluster.scale_dns(1, 1);
    assert_eq!(api.ask(cluster.service, 4), 4);
    let unscraped = [json!({"healthy": null, "findings": []})];
    let healthy = json!({"healthy": true, "nodes_reporting": 2});
    assert_eq!(cluster.await_change(&via_prometheus("status"), &unscraped, healthy).0, 0);
    cluster.block();
    // A query to a public resolver makes a notice, for the panel that shows those.
    let _stray = api.send(PUBLIC_RESOLVER, 1);
    let mut lost = 0;
    wait_until("the alert to fire", || {
        lost += 20 - api.ask(cluster.service, 20);
        !prometheus.alerts(FIRING).is_empty()
    });
    assert_eq!(prometheus.alerts(FIRING), ["WhydnsPathBlocked"]);
    let alert = json!({"labels": {"alertname": "WhydnsPathBlocked"}, "annotations": {"description": "~Seen on 1 of the nodes"}});
    assert_fits(&prometheus.await_page(), json!({"status": "firing", "alerts": [alert]}));
    assert_fits(
        &prometheus.query("ALERTS").into(),
        json!([
            {"metric": {"alertname": "WhydnsBlind", "reason": "agent_absent"}}, {"metric": {"alertname": "WhydnsPathBlocked"}},
            {"metric": {"alertname": "WhydnsWorkloadsAffected", "namespace": "shop"}}, OTHERS,
        ]),
    );
    for (title, query) in dashboard_queries(15) {
        let has_value = |series: &Value| series["value"][1] != "NaN";
        assert!(prometheus.query(&query).iter().any(has_value), "no data for {title}");
    }

    let mut blocked = json!({"group": "spot", "backend": {"node": "node-b"}, "transport": "udp"});
    let healthy = json!({"backend": {"node": "node-a"}, "failed": 0});
    let partly_scraped = [json!({"paths": [blocked, healthy, OTHERS]})];
    blocked["failed"] = lost.into();
    let scraped = json!({"paths": [blocked, healthy, OTHERS]});
    assert_eq!(cluster.await_change(&via_prometheus("paths"), &partly_scraped, scraped).0, 1);
    cluster.expect_status(
        1,
        &via_prometheus("status"),
        json!({"findings": [{"kind": "path_blocked", "confidence": "corroborated"}, {"nameserver": PUBLIC_RESOLVER, "severity": "notice"}]}),
    );
    drop(prometheus);
    cluster.refuses(&via_prometheus("status"), "cannot query Prometheus");
}

fn ten_minutes_of_noise_fire_no_alert_and_a_cut_upstream_fires_one(cluster: &Cluster) {
    let steady = cluster.client("steady");
    let careless = cluster.client("careless");
    cluster.scale_dns(1, 2);
    let prometheus = start(cluster, &[]);
    cluster.router.nft("add rule inet filter acls udp dport 53 numgen inc mod 2000 1999 drop");
    let churn = |beat| match beat % 10 {
        _ if beat == 40 => _ = cluster.kubectl("-n kube-system rollout restart deployment coredns"),
        _ if beat == 100 => cluster.restart_agents(),
        0 => cluster.apply([pod(
            "job",
            &format!("while true; do getent hosts {NAME}; sleep 0.2; done"),
            json!({}),
        )]),
        5 => _ = cluster.kubectl("-n shop delete pod job --ignore-not-found"),
        _ => {}
    };
    let ever_fired = || prometheus.alerts(&format!("max_over_time({FIRING}[1h])"));
    // This sleep is how long the noise or the fault is tested for, and it waits for nothing.
    let go_on_for = |minutes: u64| thread::sleep(Duration::from_secs(minutes * 60));
    let watch = || {
        go_on_for(10);
        assert_eq!(ever_fired(), [] as [String; 0]);
        // The agents are away for a moment while they restart, which rightly starts that alert's clock.
        let ever_pending = r#"max_over_time(ALERTS{alertname!="WhydnsBlind"}[1h])"#;
        assert_eq!(prometheus.alerts(ever_pending), [] as [String; 0]);
        let (status, answer) = cluster.answer("status");
        assert_eq!(status, 0, "{answer}");
        assert_fits(
            &answer,
            json!({"findings": [{"kind": "error_answer", "severity": "notice"}, OTHERS]}),
        );
        println!(
            "        measured: no alert fired, and none for a fault was pending, in ten minutes; lately {}",
            answer["traffic"]
        );

        cluster.router.nft("add rule inet filter input th dport 53 drop");
        // That is long enough for the slowest of the symptoms' alerts to have fired too.
        go_on_for(3);
        assert_eq!(ever_fired(), ["WhydnsLostInNetwork", "WhydnsWorkloadsAffected"]);
        for command in ["status", "explain shop/steady"] {
            let (status, answer) = cluster.answer(command);
            let is_cause = |it: &&Value| it["severity"] == "fault" && it["caused_by"].is_null();
            let causes: Vec<_> =
                answer["findings"].as_array().unwrap().iter().filter(is_cause).collect();
            assert!(status == 1 && causes.len() == 1, "{answer}");
            assert_fits(
                causes[0],
                json!({"leg": "upstream", "nameserver": family().vpc_resolver()}),
            );
        }
        print!("{}", String::from_utf8_lossy(&cluster.whydns("status").output().unwrap().stdout));
    };
    with_cleanup(
        || with_noise(cluster.service, [&steady, &careless], churn, watch),
        || cluster.router.nft("flush chain inet filter input"),
    );
}
