//! Tests that agents remember what has changed and what pods were told.

use std::{fs, net::TcpListener, net::TcpStream};

use serde_json::{Value, json};

use super::{
    lookups::{as_admin, service},
    resolvers::with_corefile,
    scrape, steps,
    week::with_stored_history,
};
use crate::{
    cluster::{
        Cluster,
        breakage::{self, restart_dns, usual_corefile},
        family, path,
        workloads::{COREFILE, object},
    },
    lab::{
        pattern::{OTHERS, assert_fits},
        wait_for, wait_until, with_cleanup,
    },
    process::Run,
};

steps! {
    a_reverted_corefile_edit_is_found_after_a_restart: Nothing;
    each_setting_of_a_node_is_recorded_and_routine_churn_is_not: Nothing;
    an_old_address_that_is_still_in_use_is_named: Nothing;
    a_watched_name_fails_by_name: Nothing;
    a_cached_address_is_compared_with_the_apis: Nothing;

}

/// The post-mortem of the last quarter of an hour, as Markdown.
fn report(cluster: &Cluster) -> String {
    cluster.whydns(&format!("report --no-wait --out {}", path("report.md").display())).must_read();
    fs::read_to_string(path("report.md")).unwrap()
}

/// The lines of every change that the agents have.
fn recorded(cluster: &Cluster) -> String {
    let file = path("changes.json");
    cluster.whydns(&format!("status --no-wait --save {}", file.display())).output().unwrap();
    let text = fs::read_to_string(file).unwrap();
    let changes = text.split(r#""changes":"#).skip(1).filter_map(|rest| {
        serde_json::Deserializer::from_str(rest).into_iter::<Value>().next()?.ok()
    });
    changes.map(|it| it.to_string()).collect()
}

fn a_reverted_corefile_edit_is_found_after_a_restart(cluster: &Cluster) {
    const PG: &str = "pg.corp.test.";
    let good = usual_corefile("# password hunter2");
    let story = || {
        breakage::prepare(cluster);
        let api = cluster.client("api");
        wait_until("the Corefile to be recorded", || {
            cluster.resolves(&api, PG) && recorded(cluster).contains("10.0.0.53")
        });

        restart_dns(cluster, &good.replace("10.0.0.53", "10.0.0.54"));
        let zone = |answer: &Value| {
            answer["findings"]
                .as_array()?
                .iter()
                .find(|it| it["zone"] == "corp.test" && it["caused_by"].is_null())
                .cloned()
        };
        let diff =
            json!(["  corp.test:53 {", "-     forward . 10.0.0.53", "+     forward . 10.0.0.54"]);
        let open = wait_for("the fault", || {
            assert!(!cluster.resolves(&api, PG) && cluster.resolves(&api, "www.example.com."));
            zone(&cluster.answer("status --no-wait").1)
        });
        assert_fits(
            &open,
            json!({"severity": "fault", "changes": [{"diff": diff, "is_cause": false}, OTHERS]}),
        );
        let (_, found) = cluster.answer(&as_admin("diagnose shop/api pg.corp.test"));
        assert_fits(
            &found["findings"][0],
            json!({"stage": "upstream", "changes": [{"diff": diff}, OTHERS]}),
        );

        restart_dns(cluster, &good);
        wait_until("the fault to end", || {
            cluster.resolves(&api, PG)
                && zone(&cluster.answer("status --no-wait").1)
                    .is_some_and(|it| it["changes"][0]["is_cause"] == true)
        });
        cluster.restart_agents();
        let over = zone(&cluster.answer("status").1).unwrap();
        assert_fits(
            &over,
            json!({"state": "resolved", "root_cause": "reverted_change", "changes": [{"diff": diff, "is_cause": true}, OTHERS]}),
        );
        assert!(report(cluster).contains("+     forward . 10.0.0.54"), "{}", report(cluster));

        for (node, word) in
            [(&cluster.near, "pg.corp"), (&cluster.far, "pg.corp"), (&cluster.far, "hunter2")]
        {
            assert!(
                !node.succeeds(&format!("grep -q {word} /var/lib/whydns/history.db")),
                "{word}"
            );
        }
    };
    with_cleanup(|| with_stored_history(cluster, story), || restart_dns(cluster, COREFILE));
}

fn each_setting_of_a_node_is_recorded_and_routine_churn_is_not(cluster: &Cluster) {
    let near = &cluster.near;
    let policy = |name: &str| {
        let spec =
            json!({"podSelector": {"matchLabels": {"app": "none"}}, "policyTypes": ["Egress"]});
        object("networking.k8s.io/v1", "NetworkPolicy", "shop", name, json!({"spec": spec}))
    };
    let change = || {
        cluster.restart_agents();
        // The policies are first listed some seconds after an agent has started.
        let mut number = 0;
        wait_until("a policy to be recorded", || {
            number += 1;
            cluster.apply([policy(&format!("wall-{number}"))]);
            recorded(cluster).contains("wall-")
        });
        cluster.apply([object(
            "v1",
            "Service",
            "shop",
            "churn",
            json!({"spec": {"ports": [{"port": 80}]}}),
        )]);
        cluster.client("churn");
        near.ip("route add blackhole 10.77.0.0/16");
        near.sysctl("net/ipv4/conf/all/rp_filter", 2);
        near.nft("add table inet own; add chain inet own out { type filter hook output priority 0 ; }; add rule inet own out ip daddr 10.77.0.0/16 udp dport 53 counter drop");
        near.run("iptables-nft -A OUTPUT -d 10.78.0.1 -p tcp --dport 53 -m comment --comment audit -j REJECT");
        near.run("iptables-legacy -A OUTPUT ! -s 10.79.0.0/20 -p udp --dport 50:53 -j ACCEPT");
        near.use_nameservers(&[family().stub_resolver()]);
        let expected = [
            "blackhole 10.77.0.0/16",
            "net.ipv4.conf.all.rp_filter = 2",
            "inet own out: daddr 10.77.0.0/16 protocol udp dport 53 drop",
            r#"iptables-nft filter OUTPUT: protocol tcp daddr 10.78.0.1/32 dport 53 comment \"audit\" reject"#,
            "iptables-legacy filter OUTPUT: saddr != 10.79.0.0/20 protocol udp dport 50-53 accept",
            &format!("nameserver {}", family().stub_resolver()),
            "node_joined",
        ];
        let deadline = std::time::Instant::now() + crate::lab::patience();
        loop {
            let all = recorded(cluster);
            let Some(missing) = expected.iter().find(|line| !all.contains(**line)) else {
                break assert!(
                    !all.contains("KUBE") && !all.contains("churn") && !all.contains("10.0.1."),
                    "{all}"
                );
            };
            assert!(std::time::Instant::now() < deadline, "{missing} is not in {all}");
        }
        assert!(report(cluster).contains("The firewall of node-a changed"));
    };
    with_cleanup(change, || {
        for line in [
            "ip route del blackhole 10.77.0.0/16",
            "nft delete table inet own",
            "iptables-legacy -F",
            "iptables-nft -D OUTPUT -d 10.78.0.1 -p tcp --dport 53 -m comment --comment audit -j REJECT",
        ] {
            near.attempt(line);
        }
        near.sysctl("net/ipv4/conf/all/rp_filter", 0);
        near.use_nameservers(&[family().vpc_resolver()]);
        cluster.kubectl("-n shop delete networkpolicies --all");
        cluster.kubectl("-n shop delete service churn --ignore-not-found");
    });
}

fn an_old_address_that_is_still_in_use_is_named(cluster: &Cluster) {
    let serve = |ip| {
        restart_dns(
            cluster,
            &usual_corefile(&format!("hosts {{\n{ip} pg.lab.test\nttl 5\nfallthrough\n}}")),
        )
    };
    let fail_over = || {
        let (old, new) = (family().vpc_resolver(), cluster.far.ip);
        serve(old);
        let api = cluster.client("api");
        assert!(cluster.resolves(&api, "pg.lab.test."));
        let _database = cluster.router.within(|| TcpListener::bind((old, 5432))).unwrap();
        let connection = api.within(|| TcpStream::connect((old, 5432))).unwrap();
        let diagnose = as_admin("diagnose shop/api pg.lab.test");
        // The agent remembers an answer about 0.1 s after it came, and `diagnose` can be quicker than that.
        let held = json!({"answers": [{"connected": [old], "stale": []}]});
        let (status, answer) = cluster.await_change(&diagnose, &[json!({"answers": []})], held);
        assert_eq!(status, 0, "{answer}");
        serve(new);
        let stale =
            json!({"name": "pg.lab.test", "ttl": 5, "stale": [old], "message": format!("~{new}")});
        cluster.expect_status(
            0,
            &diagnose,
            json!({"answers": [stale], "summary": "~still connects"}),
        );
        cluster.expect_answer(
            "names --name PG.lab.*",
            json!({"dependants": [{"pod": "api", "address": old}]}),
        );
        drop(connection);
        cluster.expect_status(0, &diagnose, json!({"answers": [{"connected": []}]}));
    };
    with_cleanup(fail_over, || restart_dns(cluster, COREFILE));
}

fn a_watched_name_fails_by_name(cluster: &Cluster) {
    let watch = || {
        cluster.apply_chart("--set probe.interval=5s --set watchNames={db.shop.svc.cluster.local,gone.shop.svc.cluster.local}");
        let metrics = wait_for("the name to fail", || {
            Some(scrape(&cluster.near)).filter(|it| {
                it.contains(r#"whydns_watched_name_failing{name="gone.shop.svc.cluster.local"} 1"#)
            })
        });
        assert!(
            metrics.contains(r#"whydns_watched_name_failing{name="db.shop.svc.cluster.local"} 0"#),
            "{metrics}"
        );
        cluster.ready_pods("-n whydns", 4);
        cluster.expect_status(1, "status", json!({"findings": [{"reason": "watched_name", "zone": "gone.shop.svc.cluster.local"}]}));
    };
    with_cleanup(watch, || cluster.install_whydns(""));
}

fn a_cached_address_is_compared_with_the_apis(cluster: &Cluster) {
    let point_at = |ip: &str| {
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "ledger"}}, "addressType": "IPv4",
            "endpoints": [{"addresses": [ip]}], "ports": [{"port": 80}],
        });
        cluster.apply([object("discovery.k8s.io/v1", "EndpointSlice", "shop", "ledger", slice)]);
    };
    let caching = COREFILE
        .replace("kubernetes cluster.local", "kubernetes cluster.local {\nttl 300\n}\ncache 300");
    let replace_its_pod = || {
        cluster.client("api");
        let diagnose = as_admin("diagnose shop/api ledger");
        cluster.expect_status(0, &diagnose, json!({"summary": "~10.0.1.201"}));
        point_at("10.0.1.202");
        let (status, answer) = cluster.expect_answer(
            &diagnose,
            json!({"findings": [{"kind": "wrong_answer", "stage": "resolver"}]}),
        );
        let evidence = answer["findings"][0]["evidence"].to_string();
        assert!(
            status == 1
                && evidence.contains("has had 10.0.1.202 for that name since")
                && evidence.contains("may be kept for"),
            "{answer}"
        );
    };
    cluster.apply([service("shop", "ledger", json!({"clusterIP": "None"}))]);
    point_at("10.0.1.201");
    with_cleanup(
        || with_corefile(cluster, &caching, replace_its_pod),
        || _ = cluster.kubectl("-n shop delete service,endpointslice ledger --ignore-not-found"),
    );
}
