//! The agent under load: what a real Prometheus scrapes from it, and what it uses.

use std::{
    fs,
    time::{Duration, Instant},
};

use nix::{time::ClockId, unistd::Pid};
use serde_json::{Value, json};

use super::scenarios;
use crate::lab::{
    Lab,
    clients::query,
    sandbox,
    servers::DB,
    wait_until,
    whydns::{Process, binary, fits},
};

scenarios! {
    metrics_agree_with_dnsperf: V4, Quiet;
    bench_agent_resources: V4, Long;
}

fn metrics_agree_with_dnsperf(lab: &Lab) {
    let mut command = lab.node.command(&format!("{} agent", binary()));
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
    let names = sandbox::file(
        "names",
        (0..10_000).map(|n| format!("private-{n}.load.svc.cluster.local A\n")).collect::<String>(),
    );
    let report =
        lab.pod.run(&format!("dnsperf -s {} -d {} -n 1 -c 4", lab.service, names.display()));
    assert!(report.contains("Queries completed:    10000 "), "{report}");
    let names: std::collections::BTreeSet<_> =
        trace.healthy(10_000).iter().map(|query| query["name"].to_string()).collect();
    assert_eq!(names.len(), 10_000);

    lab.node.firewall("forward", "udp dport 53 drop");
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
                fits(&answer, &json!({"data": {"result": [{"value": [value]}]}}))
            })
        });
    }
    assert!(!get("127.0.0.1:9653/metrics").contains("private-"));
    println!(
        "measured: {}",
        report.lines().find(|line| line.contains("per second")).unwrap_or_default().trim()
    );
}

/// The figures behind the chart's requests and limits.
fn bench_agent_resources(lab: &Lab) {
    // With a reader, the agent keeps its history, although here it finds no API server.
    let flags = format!("--cluster-dns {} --node-name node-a --reader whydns/reader", lab.service);
    let agent = Process::spawn(
        lab.node.command(&format!("{} agent {flags}", binary())).env("HOME", sandbox::SCRATCH),
    );
    agent.expect(json!("~is capturing"));
    let read = |path: &str| {
        fs::read_to_string(format!("/proc/{}/{path}", agent.pid())).unwrap_or_default()
    };
    let number = |text: &str| {
        text.split_whitespace().next().and_then(|word| word.parse::<u64>().ok()).unwrap_or(0)
    };
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(agent.pid().cast_signed())).unwrap();
    let cpu = || Duration::from(clock.now().unwrap());
    let measure = |what: &str, work: &dyn Fn() -> u64| {
        let (started, before) = (Instant::now(), cpu());
        let sent = work();
        let share = (cpu() - before).as_secs_f64() / started.elapsed().as_secs_f64();
        let resident = number(read("status").split("VmRSS:").nth(1).unwrap()) >> 10;
        println!(
            "measured: {what} ({sent} sent): {:.2}% of a core, {resident} MiB resident",
            share * 100.0
        );
        resident
    };
    let names = sandbox::file(
        "names",
        (0..10_000).map(|n| format!("{n}.load.svc.cluster.local A\n")).collect::<String>(),
    );
    let dnsperf = |flags: &str| {
        let report = lab.pod.run(&format!(
            "dnsperf -s {} -d {} -c 4 -l 10 {flags}",
            lab.service,
            names.display()
        ));
        number(report.split("Queries sent:").nth(1).unwrap())
    };
    // Start-up is still reading the kernel's symbols.
    dnsperf("-Q 100 -l 1");
    measure("idle", &|| {
        std::thread::sleep(Duration::from_secs(5));
        0
    });
    measure("100 queries a second", &|| dnsperf("-Q 100"));
    measure("10,000 queries a second", &|| dnsperf("-Q 10000"));
    lab.router.nft("add rule inet filter acls udp dport 53 drop");
    let flooded = measure("a flood, all lost", &|| {
        let mut packet = query(0, DB);
        for _ in 0..500 {
            let socket = lab.pod.socket(lab.service);
            for id in 0..1000_u16 {
                packet[..2].copy_from_slice(&id.to_be_bytes());
                socket.send_to(&packet, (lab.service, 53)).unwrap();
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        500_000
    });
    agent.expect(json!("~kind=path_blocked"));
    assert!(flooded < 100);
}
