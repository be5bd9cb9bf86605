//! Causes faults on a real cluster. A remote `trace` must name each one, with the pods' names and
//! without any flag that describes the cluster.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::steps;
use crate::{
    cluster::{Cluster, family, plane, workloads::NAME},
    lab::{
        clients::{answered, exchange},
        pattern::assert_fits,
        scenarios::containing,
        wait_for, wait_until,
        whydns::answer_with_status,
        with_cleanup,
    },
};

steps! {
    a_misconfigured_kubelet_is_named: BothModes, quick;
    one_blocked_backend_is_named: BothModes;
    a_tainted_node_without_dns_is_diagnosed: BothModes;
    a_firewall_on_the_node_is_named: BothModes, quick;
    missing_service_rules_are_named: BothModes;
    a_stale_conntrack_entry_is_named: BothModes;
    a_service_without_endpoints_is_named: BothModes;
    a_port_where_nothing_listens_is_named: Nothing;
}

/// Returns a pattern for the client `pod` in the namespace `shop`.
fn shop_pod(pod: &str) -> Value {
    json!({"namespace": "shop", "pod": pod, "workload": pod})
}

fn a_misconfigured_kubelet_is_named(cluster: &Cluster) {
    let client_with_cluster_dns = |name: &str, setting: &str| {
        cluster.near.start_kubelet(&[setting.into()]);
        cluster.client(name)
    };
    let wrong = family().pick("10.100.0.10", "fd00:100::a");
    let typo = client_with_cluster_dns("typo", wrong);
    let joined = client_with_cluster_dns("joined", &format!("169.254.20.10,{}", cluster.service));
    // Pods keep their resolv.conf when the kubelet is put right.
    cluster.near.start_kubelet(&[cluster.service.to_string()]);
    let fixed = cluster.client("fixed");
    let audit = answer_with_status(&mut cluster.whydns("check --node node-a -o json"), 1);
    let expected =
        json!({"findings": [{"reason": "not_cluster_dns"}, {"reason": "node_resolver_fallback"}]});
    assert_fits(&audit, expected);

    let trace = cluster.trace("--node node-a");
    assert!(!cluster.resolves(&typo, NAME) && !cluster.resolves(&joined, NAME));
    assert!(cluster.resolves(&joined, "www.example.com") && cluster.resolves(&fixed, NAME));
    trace.finding(json!({"reason": "not_cluster_dns", "message": containing(format!("shop/typo asked {wrong}, but cluster DNS is {}", cluster.service))}));
    trace.finding(json!({"reason": "node_resolver_fallback", "confidence": "observed", "affected": [shop_pod("joined")]}));
    trace.query(json!({"verdict": "wrong_nameserver", "client": shop_pod("typo")}));
    trace.query(json!({"verdict": "ok", "client": shop_pod("fixed")}));
    trace.found_only(&["wrong_nameserver"]);
    for object in ["-n shop pod typo", "node node-a"] {
        wait_until("the Event", || {
            cluster.kubectl(&format!("describe {object}")).contains("DNSWrongNameserver")
        });
    }
}

fn one_blocked_backend_is_named(cluster: &Cluster) {
    let api = cluster.client("api");
    let backends = cluster.scale_dns(1, 1);
    let backend_on = |node: &str| {
        let pod = backends.iter().find(|pod| pod["spec"]["nodeName"] == node).unwrap();
        pod["metadata"]["name"].as_str().unwrap()
    };
    let trace = cluster.trace("--node node-a");
    cluster.block();
    let answered = api.ask(cluster.service, 60);
    assert!((8..=52).contains(&answered), "{answered} of 60 were answered");
    let far = json!({"pod": backend_on("node-b"), "node": "node-b"});
    trace.queries(
        60 - answered,
        json!({"verdict": "lost_in_network", "client": shop_pod("api"), "backend": far}),
    );
    trace.queries(
        answered,
        json!({"verdict": "ok", "backend": {"pod": backend_on("node-a"), "node": "node-a"}}),
    );
    let finding = trace.finding(json!({"kind": "path_blocked", "backend": far, "message": containing(backend_on("node-a")), "next_step": "~network ACLs of node-b"}));
    cluster.unblock();
    trace.resolves(&finding, || assert_eq!(api.ask(cluster.service, 2), 2));
    trace.found_only(&["path_blocked"]);
}

fn a_tainted_node_without_dns_is_diagnosed(cluster: &Cluster) {
    cluster.kubectl("taint node node-a dedicated=batch:NoExecute");
    cluster.restart_agents();
    let job = cluster.client("job");
    let trace = cluster.trace("--node node-a");
    cluster.block();
    let answered = job.ask(cluster.service, 60);
    cluster.kubectl("taint node node-a dedicated-");
    assert_eq!(answered, 0);
    for backend in cluster.dns_pods() {
        trace.finding(json!({"kind": "path_blocked", "backend": {"pod": backend["metadata"]["name"]}, "affected": [shop_pod("job")]}));
    }
    trace.found_only(&["path_blocked"]);
}

fn a_firewall_on_the_node_is_named(cluster: &Cluster) {
    let api = cluster.client("api");
    let trace = cluster.trace("-n shop --pod api");
    cluster.near.drop_forwarded_queries();
    assert!(!cluster.resolves(&api, NAME));
    trace.queries(2, json!({"verdict": "dropped_on_node", "reason": "netfilter", "direction": "query", "client": shop_pod("api")}));
    let finding = trace.finding(json!({"kind": "dropped_on_node", "message": "~from shop/api"}));
    assert!(!finding.to_string().contains("endpoints"), "{finding}");
    trace.found_only(&["dropped_on_node"]);
}

fn missing_service_rules_are_named(cluster: &Cluster) {
    let api = cluster.client("api");
    cluster.near.stop_proxy();
    // An agent that starts now cannot reach the API server by its Service either.
    cluster.install_whydns(&format!("--set apiServer={}", plane::server()));
    let trace = cluster.trace("--node node-a");
    assert_eq!(api.ask(cluster.service, 4), 0);
    trace.queries(4, json!({"verdict": "service_not_programmed", "client": shop_pod("api")}));
    trace.sole_finding(json!({"kind": "service_not_programmed", "affected": [shop_pod("api")]}));
    cluster.near.start_proxy(cluster.near.proxy_mode());
    cluster.scale_dns(0, 2);
    cluster.install_whydns("--reset-values");
}

fn a_stale_conntrack_entry_is_named(cluster: &Cluster) {
    let api = cluster.client("api");
    let trace = cluster.trace("--node node-a");
    let socket = api.socket(cluster.service);
    assert!(exchange(&socket, cluster.service, 1));
    let first = trace.query(json!({"id": 1, "client": shop_pod("api")}));
    let pod = first["backend"]["pod"].as_str().unwrap();
    let old = first["backend"]["ip"].as_str().unwrap();
    let client = first["client"]["ip"].as_str().unwrap();
    cluster.kubectl(&format!("-n kube-system delete pod {pod}"));
    cluster.scale_dns(0, 2);
    // A current kube-proxy clears the stale entry. So kube-proxy is paused, and the entry that
    // versions with the bug left behind is put back.
    cluster.near.signal_daemon("proxy", nix::sys::signal::Signal::SIGSTOP);
    let port = socket.local_addr().unwrap().port();
    let service = cluster.service;
    cluster.near.attempt(&format!("conntrack -D -p udp -s {client} --sport {port}"));
    let translated = SocketAddr::new(old.parse().unwrap(), 53);
    cluster.near.run(&format!("conntrack -I -p udp -s {client} -d {service} --sport {port} --dport 53 --dst-nat {translated} -t 120"));
    let mut id = 1;
    let finding = wait_for("the grace for a departed endpoint to pass", || {
        id += 1;
        assert!(!exchange(&socket, service, id));
        trace.process.seen(&json!({"type": "finding", "kind": "stale_backend"})).pop()
    });
    assert_fits(
        &finding,
        json!({"reason": "endpoint_gone", "backend": {"pod": pod, "ip": old}, "affected": [shop_pod("api")]}),
    );
    let suggested_command = finding["next_step"].as_str().unwrap().split('`').nth(1).unwrap();
    cluster.near.run(suggested_command);
    assert!(exchange(&socket, service, 999), "the suggested command did not help");
    cluster.near.stop_proxy();
}

fn a_service_without_endpoints_is_named(cluster: &Cluster) {
    let api = cluster.client("api");
    cluster.scale_dns(0, 0);
    wait_until("kube-proxy to reject the Service", || {
        let rules = cluster.near.proxy_rules();
        rules.contains("kube-dns:dns has no endpoints")
            || rules.contains(&format!("{} . udp . 53 comment", family().service()))
    });
    let trace = cluster.trace("--node node-a");
    // Only the first few queries draw an ICMP error.
    let sockets = api.send(cluster.service, 30);
    assert_eq!(answered(&sockets), 0);
    trace.queries(
        30,
        json!({"verdict": "resolver_unavailable", "reason": "no_endpoints", "client": shop_pod("api")}),
    );
    trace.finding(json!({"reason": "no_endpoints", "message": "~kube-system/kube-dns"}));
    trace.found_only(&["resolver_unavailable"]);
}

fn a_port_where_nothing_listens_is_named(cluster: &Cluster) {
    let api = cluster.client("api");
    cluster.scale_dns(0, 1);
    let trace = cluster.trace("--node node-a");
    let ask = || {
        assert!(api.ask(cluster.service, 30) == 0 && api.connect(cluster.service).is_err());
        trace.query(json!({"reason": "not_listening", "transport": "tcp"}));
        trace.sole_finding(json!({"kind": "resolver_unavailable", "reason": "not_listening"}));
    };
    cluster.retarget_dns(5454);
    with_cleanup(ask, || cluster.retarget_dns(53));
}
