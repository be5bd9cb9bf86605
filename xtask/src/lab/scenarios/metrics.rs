//! Tests what a real Prometheus scrapes from an agent under load.

use serde_json::{Value, json};

use super::scenarios;
use crate::lab::{
    Lab,
    pattern::{OTHERS, fits},
    sandbox, wait_until,
    whydns::Process,
};

scenarios! {
    metrics_agree_with_dnsperf: V4, Quiet;
}

fn metrics_agree_with_dnsperf(lab: &Lab) {
    let mut command = lab.node.whydns("agent");
    let agent = Process::spawn(command.env("WHYDNS_CLUSTER_DNS", lab.service.to_string()));
    agent.expect(json!("~is capturing"));
    let get = |url: &str| {
        String::from_utf8(lab.node.attempt(&format!("curl --silent --fail --globoff {url}")).stdout)
            .unwrap()
    };
    assert_eq!([get("127.0.0.1:9653/healthz"), get("127.0.0.1:9653/readyz")], ["ok\n", "ok\n"]);
    let config = json!({"scrape_configs": [{"job_name": "whydns", "scrape_interval": "500ms", "static_configs": [{"targets": ["127.0.0.1:9653"]}]}]});
    let config = sandbox::file("prometheus.yml", config.to_string());
    lab.node.start(&format!(
        "prometheus --log.level=error --config.file={} --storage.tsdb.path={}/data",
        config.display(),
        sandbox::SCRATCH
    ));

    let trace = lab.trace_with("--query-timeout 5s");
    assert_eq!(lab.dnsperf("-n 1 -c 4").answered, 10_000);
    let names: std::collections::BTreeSet<_> =
        trace.healthy(10_000).iter().map(|query| query["name"].to_string()).collect();
    assert_eq!(names.len(), 10_000);

    lab.node.drop_forwarded_queries();
    assert_eq!(lab.pod.ask(lab.service, 1), 0);
    agent.expect(json!("~kind=dropped_on_node/netfilter"));
    let backend = lab.dns.ip;
    for (expression, value) in [
        (r#"whydns_queries_total{leg="client",verdict="ok"}"#.to_owned(), "10000"),
        (r#"sum(whydns_queries_total{leg="client"})"#.into(), "10001"),
        (r#"whydns_replies_total{leg="client",qtype="A",rcode="NOERROR"}"#.into(), "10000"),
        (r#"whydns_query_duration_seconds_bucket{leg="client",le="+Inf"}"#.into(), "10000"),
        (
            format!(
                r#"whydns_path_queries_total{{backend="{backend}",transport="udp",verdict="ok"}}"#
            ),
            "10000",
        ),
        (r#"whydns_findings{kind="dropped_on_node",reason="netfilter"}"#.into(), "1"),
        (r#"sum(whydns_events_lost_total)"#.into(), "0"),
        (r#"whydns_interfaces{role="pod",state="attached"}"#.into(), "1"),
        (r#"whydns_node_info{node="node-a"}*on()whydns_build_info"#.into(), "1"),
    ] {
        wait_until(&format!("{expression} to be {value}"), || {
            let answer =
                get(&format!("127.0.0.1:9090/api/v1/query --data-urlencode 'query={expression}'"));
            serde_json::from_str::<Value>(&answer).is_ok_and(|answer| {
                fits(&answer, &json!({"data": {"result": [{"value": [value, OTHERS]}]}}))
            })
        });
    }
    assert!(!get("127.0.0.1:9653/metrics").contains("private-"));
}
