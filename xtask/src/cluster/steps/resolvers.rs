//! Tests troubles that lie in how cluster DNS itself is set up or reached.

use std::fs;

use serde_json::{Value, json};

use super::{
    lookups::{as_admin, service},
    steps, symptoms,
};
use crate::{
    cluster::{
        Cluster,
        workloads::{COREFILE, NAME, corefile, pod},
    },
    lab::{pattern::OTHERS, wait_until, with_cleanup},
};

steps! {
    a_resolver_without_the_api_server_is_named: Nothing;
    a_corefile_without_an_upstream_is_named: Nothing;
    a_cached_denial_is_explained: Nothing;
    an_alias_for_an_address_is_explained: Nothing;
    an_alias_that_skips_its_zones_server_is_explained: Nothing;
    a_tool_that_skips_the_search_list_is_explained: Nothing;
    a_lookup_without_a_query_is_not_called_healthy: Nothing;
    a_dns_pod_outside_its_nodes_range_is_named: Nothing;
    a_tunnels_bad_checksum_withdraws_the_guess_of_a_block: Nothing;
}

/// Runs `test` while cluster DNS is one pod on the other node that has this Corefile.
fn with_corefile(cluster: &Cluster, text: &str, test: impl FnOnce()) {
    let restart_with = |text| {
        cluster.apply([corefile(text)]);
        cluster.scale_dns(0, 0);
    };
    let run = || {
        restart_with(text);
        cluster.scale_dns(0, 1);
        cluster.restart_agents();
        test();
    };
    with_cleanup(run, || restart_with(COREFILE));
}

/// Checks that `explain` says this of the one name that a new pod fails to look up.
fn explains(cluster: &Cluster, pod: &str, name: &str, mut expected: Value) {
    let client = cluster.client(pod);
    assert!(!cluster.resolves(&client, name));
    expected["name"] = name.into();
    cluster.expect_answer(&format!("explain shop/{pod}"), json!({"lookups": [expected]}));
}

/// CoreDNS is given an API server that is not there, and a readiness that does not wait for one.
fn a_resolver_without_the_api_server_is_named(cluster: &Cluster) {
    let text = ".:53 {\nkubernetes cluster.local {\nendpoint http://127.0.0.1:1\n}\nforward . /etc/resolv.conf\n}\n\
                .:5353 {\nready\nwhoami\n}\n";
    with_corefile(cluster, text, || {
        let api = cluster.client("api");
        wait_until("CoreDNS to serve", || cluster.resolves(&api, "www.example.com."));
        // The queries that were sent before it served have findings of their own.
        cluster.restart_agents();
        (0..5).for_each(|_| assert!(!cluster.resolves(&api, NAME)));
        let far = cluster.trace("--node node-b");
        assert!(!cluster.resolves(&api, NAME));
        far.query(json!({"rcode": "SERVFAIL", "answered_from": "cluster_zone"}));
        far.finding(json!({"reason": "servfail", "message": "~asked no upstream"}));
        let finding = json!({"reason": "servfail", "severity": "fault", "next_step": "~cannot reach the API server"});
        let clue = json!({"name": "dns_log", "message": "~API server"});
        cluster.expect_status(
            1,
            &as_admin("status"),
            json!({"findings": [finding], "configuration": [clue, OTHERS]}),
        );
    });
}

fn a_corefile_without_an_upstream_is_named(cluster: &Cluster) {
    with_corefile(cluster, ".:53 {\nready\nkubernetes cluster.local\n}\n", || {
        let api = cluster.client("api");
        assert!(cluster.resolves(&api, NAME) && !cluster.resolves(&api, "www.example.com."));
        let clue = json!({"name": "corefile", "message": "~no `forward .`"});
        cluster
            .expect_answer(&as_admin("explain shop/api"), json!({"configuration": [clue, OTHERS]}));
    });
}

fn a_cached_denial_is_explained(cluster: &Cluster) {
    let text = ".:53 {\nready\nkubernetes cluster.local {\nttl 30\n}\nforward . /etc/resolv.conf\ncache 30\n}\n";
    with_corefile(cluster, text, || {
        let early = cluster.client("early");
        assert!(!cluster.resolves(&early, "late"));
        cluster.apply([service("shop", "late", json!({}))]);
        let explain = || {
            assert!(!cluster.resolves(&early, "late"));
            let lookup = json!({"name": "late", "message": "~has had its record only since", "next_step": "~cached"});
            cluster.expect_answer("explain shop/early", json!({"lookups": [lookup]}));
        };
        with_cleanup(explain, || _ = cluster.kubectl("-n shop delete service late"));
    });
}

/// Runs `test` while the Service `alias` has this external name.
fn with_alias(cluster: &Cluster, target: &str, test: impl FnOnce()) {
    cluster.apply([service(
        "shop",
        "alias",
        json!({"type": "ExternalName", "externalName": target}),
    )]);
    with_cleanup(test, || _ = cluster.kubectl("-n shop delete service alias"));
}

fn an_alias_for_an_address_is_explained(cluster: &Cluster) {
    with_alias(cluster, "192.0.2.7", || {
        explains(cluster, "numeric", "alias", json!({"message": "~is taken for a host's name"}));
    });
}

/// Two server blocks imitate kube-dns, whose cluster zone follows aliases without its stub domains.
fn an_alias_that_skips_its_zones_server_is_explained(cluster: &Cluster) {
    let text = ".:53 {\nforward . 127.0.0.1:5354\n}\ncorp.test:53 {\nhosts {\n192.0.2.7 wiki.corp.test\n}\n}\n\
                .:5354 {\nready\nkubernetes cluster.local\nforward . /etc/resolv.conf\n}\n";
    with_corefile(cluster, text, || {
        assert!(cluster.resolves(&cluster.client("direct"), "wiki.corp.test."));
        with_alias(cluster, "wiki.corp.test", || {
            explains(
                cluster,
                "aliased",
                "alias",
                json!({"next_step": "~through its default upstream"}),
            );
        });
    });
}

/// A final dot makes glibc send what BusyBox's nslookup does for the name without one.
fn a_tool_that_skips_the_search_list_is_explained(cluster: &Cluster) {
    let client = cluster.client("tool");
    assert!(!cluster.resolves(&client, "kubernetes.default."));
    let lookup = json!({"name": "kubernetes.default", "message": "~skip the search list"});
    cluster.expect_answer("explain shop/tool", json!({"lookups": [lookup]}));
}

/// A lookup that is kept to the hosts file stands in for an image that lacks its resolver library.
fn a_lookup_without_a_query_is_not_called_healthy(cluster: &Cluster) {
    let client = cluster.client("slim");
    assert!(!cluster.resolves(&client, &format!("--service files {NAME}")));
    cluster.expect_status(
        0,
        "explain shop/slim",
        json!({"healthy": null, "traffic": {"queries": 0}}),
    );
    let text = cluster.whydns("explain shop/slim").output().unwrap().stdout;
    let text = String::from_utf8_lossy(&text);
    assert!(text.contains("nsswitch.conf"), "{text}");
}

fn a_dns_pod_outside_its_nodes_range_is_named(cluster: &Cluster) {
    cluster.kubectl(r#"patch node node-b -p '{"spec": {"podCIDR": "10.0.2.0/24"}}'"#);
    cluster.apply([pod("neighbour", "sleep 1d", json!({"nodeName": "node-b"}))]);
    cluster.ready_pods("-n shop -l app=neighbour", 1);
    let api = cluster.client("api");
    cluster.block();
    assert_eq!(api.ask(cluster.service, 6), 0);
    let usual_guess = json!({"kind": "path_blocked", "next_step": "~security groups"});
    cluster.expect_status(1, "explain shop/api", json!({"findings": [usual_guess, symptoms()]}));
    cluster.unblock();

    let network = cluster.far.file("cni").join("lab.conflist");
    let usual = fs::read_to_string(&network).unwrap();
    let restart_with = |text: &str| {
        fs::write(&network, text).unwrap();
        cluster.scale_dns(0, 0);
    };
    let explain = || {
        // The other network masquerades, so that its pods can still reach the API server.
        cluster.far.nft(
            "add table ip other; add chain ip other out { type nat hook postrouting priority 100 ; }; \
             add rule ip other out ip saddr 10.88.0.0/16 oifname eth0 masquerade",
        );
        restart_with(&usual.replace("10.0.2.0/24", "10.88.0.0/16"));
        cluster.scale_dns(0, 1);
        // The first block is still open, and this one would be put under it.
        cluster.restart_agents();
        cluster.await_history();
        assert_eq!(api.ask(cluster.service, 3), 0);
        let finding =
            json!({"message": "~outside the range 10.0.2.0/24", "next_step": "~Recreate"});
        cluster.expect_status(1, "explain shop/api", json!({"findings": [finding]}));
    };
    with_cleanup(explain, || {
        restart_with(&usual);
        cluster.far.nft("delete table ip other");
    });
}

fn a_tunnels_bad_checksum_withdraws_the_guess_of_a_block(cluster: &Cluster) {
    let explain = || {
        cluster.near.join_by_vxlan(&cluster.far);
        cluster.near.run("ethtool -K eth0 tx off");
        cluster.scale_dns(0, 1);
        cluster.restart_agents();
        let api = cluster.client("api");
        cluster.await_history();
        let spoil = format!("ip daddr {} udp dport 8472 @th,48,16 set 0x1234", cluster.far.ip);
        cluster.router.nft(&format!("add rule inet filter acls {spoil}"));
        assert_eq!(api.ask(cluster.service, 5), 0);
        let finding =
            json!({"reason": "checksum", "cause": "dropped_on_backend_node", "nodes": ["node-a"]});
        let (_, answer) = cluster.expect_answer("explain shop/api", json!({"findings": [finding]}));
        assert!(!answer.to_string().contains("security group"), "{answer}");
    };
    with_cleanup(explain, || {
        cluster.near.run("ethtool -K eth0 tx on");
        [&cluster.near, &cluster.far].iter().for_each(|node| node.ip("link del flannel.1"));
    });
}
