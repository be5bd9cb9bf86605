//! Tests the agent through stalls, restarts, an outage of the API server, and its own removal.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{scrape, steps};
use crate::{
    cluster::{Cluster, KubeNode, plane, workloads::NAME},
    lab::{
        metrics,
        pattern::assert_fits,
        sandbox, wait_until,
        whydns::{Trace, binary},
        with_cleanup,
    },
    process::Run,
};

steps! {
    a_stalled_reader_loses_only_its_own_records: Nothing;
    an_agent_restart_is_reported_as_a_gap: Nothing, quick;
    capture_outlasts_an_api_server_outage: Nothing;
    uninstall_leaves_nothing: Nothing, quick;
}

fn a_stalled_reader_loses_only_its_own_records(cluster: &Cluster) {
    const QUERIES: usize = 60_000;
    let api = cluster.client("api");
    let mut stalled = cluster.trace("-n shop --pod api");
    let attentive = cluster.trace("-n shop --pod api");
    stalled.process.pause();
    // These queries make more records than all the buffers between the agent and the reader can
    // hold.
    let names = sandbox::file("names", format!("{NAME} TXT\n"));
    let report = api.run(&format!(
        "dnsperf -s {} -d {} -n {QUERIES} -Q 3000 -q 20",
        cluster.service,
        names.display()
    ));
    assert!(report.contains(&format!("Queries completed:    {QUERIES}")), "{report}");
    attentive.healthy(QUERIES);
    println!("        measured: {}", usage(cluster));
    stalled.process.resume();
    stalled.process.expect(json!({"type": "gap", "reason": "slow_reader"}));
    let count = |pattern: Value, field: &str| {
        let records = stalled.process.seen(&pattern);
        records.iter().map(|record| record[field].as_u64().unwrap()).sum::<u64>() as usize
    };
    let reported_lost = || count(json!({"type": "gap"}), "records_lost");
    wait_until("every record to be printed or counted", || {
        reported_lost() + count(json!({"type": "query"}), "attempts") == QUERIES
    });
    let lost = reported_lost();
    stalled.process.signal(Signal::SIGINT);
    stalled.process.wait();
    assert_fits(
        &stalled.process.expect(json!({"type": "summary"})),
        json!({"queries": QUERIES, "records_lost": lost, "events_lost": 0}),
    );
}

/// Describes the memory that the agent on the near node uses, as the kubelet accounts for it.
fn usage(cluster: &Cluster) -> String {
    let url = "https://127.0.0.1:10250/stats/summary?only_cpu_and_memory=true";
    let summary = cluster.near.run(&format!("curl --silent --insecure {url}"));
    let summary: Value = serde_json::from_str(&summary).unwrap();
    let pods = summary["pods"].as_array().unwrap();
    let agent = pods.iter().find(|pod| pod["podRef"]["namespace"] == "whydns").unwrap();
    format!(
        "the agent's working set is {} MiB with two traces, one of them stalled",
        agent["memory"]["workingSetBytes"].as_u64().unwrap() >> 20
    )
}

fn an_agent_restart_is_reported_as_a_gap(cluster: &Cluster) {
    let api = cluster.client("api");
    let trace = cluster.trace("-n shop --pod api");
    assert!(cluster.resolves(&api, NAME));
    trace.queries(2, json!({}));
    cluster.restart_agents();
    trace.process.expect(json!({"type": "gap", "reason": "reconnected", "message": "~restarted"}));
    assert!(cluster.resolves(&api, NAME));
    trace.queries(4, json!({"client": {"pod": "api"}}));
    assert_eq!(trace.process.seen(&json!({"type": "ready"})).len(), 1);
    trace.healthy(4);
}

fn capture_outlasts_an_api_server_outage(cluster: &Cluster) {
    let api = cluster.client("api");
    let trace = cluster.trace("-n shop --pod api");
    let metric = |words| metrics::sum(&scrape(&cluster.near), words);
    let counted = || metric(r#"whydns_queries_total namespace="shop",verdict="ok""#);
    let out_of_touch = || metric("whydns_findings api_unreachable") == 1;
    let before = counted();
    cluster.router.stop_daemon("apiserver");
    let during_the_outage = || {
        wait_until("the agent to miss the API server", out_of_touch);
        assert_eq!(api.ask(cluster.service, 50), 50);
        wait_until("the queries to be counted under their namespace", || counted() == before + 50);
        // A whydns that starts now captures all the same.
        let mut local = cluster.near.whydns("trace --node-name node-a -o json");
        let local = Trace::of(local.env("KUBECONFIG", plane::kubeconfig("admin")));
        assert_eq!(api.ask(cluster.service, 1), 1);
        local.finding(json!({"kind": "blind_spot", "reason": "api_unreachable", "message": "~cannot reach the API server"}));
        local.query(json!({"verdict": "ok", "client": {"pod": null}}));
    };
    with_cleanup(during_the_outage, || plane::start_api_server(&cluster.router));

    let away = trace.finding(
        json!({"reason": "api_unreachable", "message": "~the view of pods and endpoints is"}),
    );
    trace.resolves(&away, || ());
    trace.queries(51, json!({"client": {"pod": "api"}, "backend": {"node": "node-b"}}));
    assert_eq!(trace.process.seen(&json!({"type": "gap"})), [] as [Value; 0]);
    trace.healthy(51);
}

fn uninstall_leaves_nothing(cluster: &Cluster) {
    cluster.client("api");
    // A deleted pod's veth outlives the pod for a moment, and must not vanish while it is inspected.
    wait_until("the veths of earlier steps' pods to go", || {
        let has_veth = |pod: &&Value| {
            pod["spec"]["hostNetwork"] != true && pod["status"]["phase"] == "Running"
        };
        let veths = |node: &&KubeNode| node.run("ip -oneline link").matches(": veth").count();
        let present: usize = [&cluster.near, &cluster.far].iter().map(veths).sum();
        present == cluster.list("pods -A").iter().filter(has_veth).count()
    });
    let leftovers = || {
        let of_node = |node: &&KubeNode| {
            let links: Vec<Value> = serde_json::from_str(&node.run("ip -json link")).unwrap();
            let programs = |link: &Value| node.all_programs(link["ifname"].as_str().unwrap());
            links.iter().map(programs).sum::<usize>()
                + node.clsact_qdiscs()
                + node.run("ss -ltn").matches(":965").count()
        };
        [&cluster.near, &cluster.far].iter().map(of_node).sum::<usize>()
    };
    let agents = || sandbox::processes("comm", "whydns\n").count();
    let assert_gone = || {
        wait_until("the agents to go", || agents() == 0);
        assert_eq!(leftovers(), 0);
        let kinds =
            "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts,daemonsets";
        let objects = cluster.list(&format!("{kinds} -A -l app.kubernetes.io/name=whydns"));
        assert_eq!(objects.len(), 0);
    };
    assert!(leftovers() > 0 && agents() == 2);
    cluster.command("helm uninstall --namespace whydns whydns").must_read();
    assert_gone();

    // The test is repeated with the plain manifest, and with clsact as on older kernels.
    let manifest = crate::root().join("deploy/whydns.yaml");
    cluster.kubectl(&format!("apply -f '{}'", manifest.display()));
    cluster.kubectl("-n whydns set env daemonset whydns WHYDNS_DISABLE=tcx");
    cluster.restart_agents();
    assert!(cluster.near.clsact_qdiscs() > 0);
    let audit = cluster.command(&format!("{} check --node node-a", binary())).output().unwrap();
    assert!(audit.status.success(), "{audit:?}");
    cluster.kubectl(&format!("delete --wait=false -f '{}'", manifest.display()));
    assert_gone();
}
