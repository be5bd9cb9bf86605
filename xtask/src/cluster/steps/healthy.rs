//! Tests that a healthy cluster raises no alarm, and that every query has the right pod's name.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use serde_json::json;

use super::{scrape, steps};
use crate::{
    cluster::{
        Cluster, families, family,
        workloads::{NAME, pod},
    },
    lab::{
        pattern::assert_fits,
        servers::{self, EXTERNAL},
        wait_until, with_cleanup,
    },
};

steps! {
    no_dns_policy_raises_anything: Nothing, quick;
    caches_and_other_ports_raise_nothing: Nothing;
    a_rollout_and_churn_raise_nothing: BothModes;
}

fn no_dns_policy_raises_anything(cluster: &Cluster) {
    let resolver = family().vpc_resolver();
    let chosen = json!({"nameservers": [resolver]});
    let default = cluster.client_with("default", json!({"dnsPolicy": "Default"}));
    let none = cluster.client_with("none", json!({"dnsPolicy": "None", "dnsConfig": chosen}));
    let extra = cluster.client_with("extra", json!({"dnsConfig": chosen}));
    let plain = cluster.client("plain");
    let host = cluster.client_with("host", json!({"hostNetwork": true}));
    let trace = cluster.trace("--node node-a");
    let far = cluster.trace("--node node-b");
    trace.assert_ready(json!({"node": "node-a"}));
    let external = format!("{EXTERNAL}.");
    assert!([&default, &none, &host, &plain].iter().all(|pod| cluster.resolves(pod, &external)));
    assert_eq!(extra.ask(resolver, 1) + plain.ask(resolver, 1), 2);
    for family in families() {
        assert_eq!(plain.ask(family.service(), 1), 1);
        trace.query(json!({"nameserver": family.service(), "client": {"pod": "plain"}, "backend": {"node": "node-b"}}));
    }
    for pod in ["default", "none", "extra", "plain"] {
        trace.query(json!({"leg": "client", "nameserver": resolver, "client": {"namespace": "shop", "pod": pod}}));
    }
    trace.queries(2, json!({"leg": "node", "name": external, "client": {"pod": null}}));
    assert!(trace.found_only(&[]).iter().all(|query| query["verdict"] == "ok"));
    far.query(json!({"leg": "upstream", "name": external, "client": {"namespace": "kube-system", "workload": "coredns"}}));
    far.query(json!({"leg": "server", "name": external, "backend": {"node": "node-b"}}));
    far.found_only(&[]);
    let metrics = scrape(&cluster.near);
    assert!(
        metrics.contains(r#"namespace="shop",verdict="ok""#)
            && metrics.contains(r#"whydns_node_info{node="node-a",group="spot"} 1"#),
        "{metrics}"
    );
}

fn caches_and_other_ports_raise_nothing(cluster: &Cluster) {
    let cache = family().node_local_cache();
    cluster.near.ip(&format!("addr add {cache} dev lo"));
    servers::coredns_bound(&cluster.near, cache, cluster.service);
    cluster.near.start_kubelet(&[cache.to_string()]);
    let cached = cluster.client("cached");
    cluster.near.start_kubelet(&[cluster.service.to_string()]);
    let api = cluster.client("api");
    let trace = cluster.trace("--node node-a");
    assert!(cluster.resolves(&cached, &format!("{EXTERNAL}.")));
    trace.queries(2, json!({"nameserver": cache, "client": {"pod": "cached"}, "verdict": "ok"}));
    cluster.near.stop_programs();
    cluster.near.ip(&format!("addr flush to {cache} dev lo"));

    // With socket load balancing, a pod seems to ask a backend itself.
    let backend = cluster.dns_pods().remove(0);
    assert_eq!(api.ask(backend["status"]["podIP"].as_str().unwrap().parse().unwrap(), 1), 1);
    trace.query(json!({"nameserver": backend["status"]["podIP"], "backend": {"pod": backend["metadata"]["name"]}, "verdict": "ok"}));

    cluster.retarget_dns(5353);
    let answered = api.ask(cluster.service, 2);
    cluster.retarget_dns(53);
    assert_eq!(answered, 2);
    trace.queries(2, json!({"backend": {"port": 5353, "node": "node-b"}, "verdict": "ok"}));
    trace.found_only(&[]);
}

fn a_rollout_and_churn_raise_nothing(cluster: &Cluster) {
    let steady = cluster.client("steady");
    let done = AtomicBool::new(false);
    let trace = cluster.trace("--node node-a");
    let far = cluster.trace("--node node-b --failures");
    let sent = std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let rounds = (0..20_000).take_while(|_| !done.load(Ordering::Relaxed));
            rounds
                .inspect(|_| std::thread::sleep(Duration::from_millis(20)))
                .map(|_| assert_eq!(steady.ask(cluster.service, 1), 1))
                .count()
        });
        let churn = || {
            cluster.kubectl("-n kube-system rollout restart deployment coredns");
            // The agent on the resolvers' node is replaced, so that it starts in the middle of the
            // traffic.
            cluster.kubectl("-n whydns delete pods --field-selector spec.nodeName=node-b");
            for round in 0..3 {
                // Each pod asks the moment it starts, and is killed while it is still asking.
                let names = [0, 1, 2].map(|n| format!("job-{round}-{n}"));
                let script = |name| {
                    format!(
                        "getent hosts {name}.first.cluster.local.; while getent hosts {NAME} >/dev/null; do sleep 0.05; done"
                    )
                };
                cluster.apply(names.iter().map(|name| pod(name, &script(name), json!({}))));
                let mut addresses = Vec::new();
                for name in &names {
                    let first =
                        trace.query(json!({"name": format!("{name}.first.cluster.local.")}));
                    assert_fits(&first, json!({"verdict": "ok", "client": {"pod": name}}));
                    addresses.push(first["client"]["ip"].as_str().unwrap().to_owned());
                }
                cluster.kubectl(&format!("-n shop delete pods {}", names.join(" ")));
                wait_until("their addresses to be free", || {
                    let taken = cluster.near.run("ls /var/lib/cni/networks/lab");
                    !taken.lines().any(|ip| addresses.iter().any(|own| own == ip))
                });
                // The allocator then starts over, so that the next pods get the same addresses.
                cluster.near.run("rm /var/lib/cni/networks/lab/last_reserved_ip.0");
            }
            cluster.kubectl("-n kube-system rollout status deployment coredns --timeout 60s");
            cluster.ready_pods("-n kube-system -l k8s-app=kube-dns", 2);
        };
        with_cleanup(churn, || done.store(true, Ordering::Relaxed));
        traffic.join().unwrap()
    });
    trace.queries(sent, json!({"client": {"pod": "steady"}, "verdict": "ok"}));
    let address =
        |name: &str| trace.query(json!({"client": {"pod": name}}))["client"]["ip"].clone();
    let addresses_of_round = |round: u32| [0, 1, 2].map(|n| address(&format!("job-{round}-{n}")));
    let second = addresses_of_round(1);
    let third = addresses_of_round(2);
    assert!(second.iter().any(|address| third.contains(address)), "no address was reused");
    let queries = trace.found_only(&[]);
    assert_eq!(queries.iter().filter(|query| query["client"]["pod"] == "steady").count(), sent);
    far.found_only(&[]);
    println!(
        "        measured: {} queries through a rollout and 9 short-lived pods, with no finding",
        queries.len()
    );
}
