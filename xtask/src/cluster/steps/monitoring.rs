//! Tests the shipped alerts and dashboard, and `--prometheus`, against a real Prometheus.

use serde_json::{Value, json};

use super::steps;
use crate::{
    cluster::{Cluster, FAMILY, path},
    lab::{
        sandbox, wait_until,
        whydns::{assert_fits, fits},
    },
    root,
};

steps! {
    alerts_and_the_dashboard_work_with_prometheus: Iptables;
}

fn alerts_and_the_dashboard_work_with_prometheus(cluster: &Cluster) {
    let files = root().join("deploy/chart/files");
    // The third target is an agent that has gone.
    let targets =
        [cluster.near.ip, cluster.far.ip, FAMILY.vpc_resolver()].map(|ip| format!("{ip}:9653"));
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": [files.join("alerts.yaml")],
        "scrape_configs": [{"job_name": "whydns", "static_configs": [{"targets": targets}]}],
    });
    let config = sandbox::file("prometheus.yml", config.to_string());
    cluster.router.daemon(
        "prometheus",
        &format!(
            "prometheus --config.file={} --storage.tsdb.path={}",
            config.display(),
            path("metrics").display()
        ),
    );
    let query = |expression: &str| {
        let mut curl =
            cluster.router.command("curl --silent 127.0.0.1:9090/api/v1/query --data-urlencode");
        let output = curl.arg(format!("query={expression}")).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()["data"]["result"].take()
    };
    let via_prometheus = |command: &str| format!("{command} --prometheus localhost:9090");

    let api = cluster.client("api");
    cluster.scale_dns(1, 1);
    wait_until("Prometheus to scrape both agents", || {
        fits(&query("count(whydns_node_info)"), &json!([{"value": ["2"]}]))
    });
    cluster.await_status(
        0,
        &via_prometheus("status"),
        json!({"healthy": true, "nodes_reporting": 2}),
    );
    cluster.block();
    let mut lost = 0;
    wait_until("the alert to fire", || {
        lost += 20 - api.ask(cluster.service, 20);
        fits(
            &query("ALERTS{alertstate='firing'}"),
            &json!([{"metric": {"alertname": "WhydnsPathBlocked", "severity": "critical"}}]),
        )
    });
    assert_eq!(query("ALERTS{alertstate='firing'}").as_array().unwrap().len(), 1);
    assert_fits(
        &query("ALERTS"),
        json!([{"metric": {"alertname": "WhydnsBlind", "reason": "agent_absent"}}]),
    );

    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(files.join("dashboard.json")).unwrap()).unwrap();
    for panel in dashboard["panels"].as_array().unwrap() {
        let expression = panel["targets"][0]["expr"].as_str().unwrap();
        let result = query(&expression.replace("$__rate_interval", "15s"));
        let has_value = |series: &Value| series["value"][1] != "NaN";
        let has_data = result.as_array().is_some_and(|all| all.iter().any(has_value));
        assert!(has_data, "no data for {}", panel["title"]);
    }

    let blocked =
        json!({"group": "spot", "backend": {"node": "node-b"}, "transport": "udp", "failed": lost});
    cluster.await_status(
        1,
        &via_prometheus("paths"),
        json!({"paths": [blocked, {"backend": {"node": "node-a"}, "failed": 0}]}),
    );
    cluster.await_status(
        1,
        &via_prometheus("status"),
        json!({"findings": [{"kind": "path_blocked", "confidence": "corroborated"}]}),
    );
    cluster.router.stop_daemon("prometheus");
    cluster.refuses(&via_prometheus("status"), "cannot query Prometheus");
}
