//! Repeats the faults of the other files with background noise running, and the default timeout.
//! Each must be named, and must be the only cause that is.

use std::time::Duration;

use serde_json::json;

use super::{
    drops::{fail_the_next_hop_at_once, later_fragments},
    noise::with_slow_replica,
    scenarios, topologies,
};
use crate::lab::{
    Lab,
    clients::resolv_conf,
    cni,
    servers::{self, BIG, DB, EXTERNAL},
};

scenarios! {
    a_wrong_nameserver: V4, Tools;
    a_fallback_to_the_nodes_resolver: V4, Beside;
    a_loopback_nameserver: V4, Beside;
    one_blocked_backend: V4, Tools;
    a_blocked_return_path: V4, Beside;
    a_blocked_overlay_port: V4, Beside;
    a_blocked_uplink: V4, Beside;
    a_block_of_tcp_alone: V4, Beside;
    the_nodes_own_lookups_failing: V4, Beside;
    a_reply_dropped_by_tc: V4, Beside;
    a_missing_route: V4, Beside;
    a_dead_neighbour: V4, Beside;
    an_unprogrammed_service: V4, Beside;
    a_closed_port: V4, Tools;
    a_silent_resolver: V4, Beside;
    an_overloaded_resolver: V4, Beside;
    replies_after_the_timeout: V4, Beside;
    a_reply_from_the_wrong_address: V4, Beside;
    a_lost_fragment: V4, Beside;
    a_limit_at_the_vpc_resolver: V4, Beside;
    a_wasteful_search_path: V4, Beside;
}

/// Gives a new pod this nameserver, and checks that it is named for this reason.
fn misdirect(lab: &Lab, nameserver: std::net::IpAddr, reason: &str) {
    lab.noisy("", |noisy| {
        let pod = lab.node.pod();
        pod.use_nameservers(&[nameserver]);
        let pattern = json!({"kind": "wrong_nameserver", "reason": reason, "clients": 1});
        noisy.names_during(pattern, || assert!(!pod.resolves(DB)));
    });
}

fn a_wrong_nameserver(lab: &Lab) {
    misdirect(lab, lab.family.ip(250, 10), "not_cluster_dns");
}

fn a_fallback_to_the_nodes_resolver(lab: &Lab) {
    misdirect(lab, lab.vpc_resolver, "node_resolver_fallback");
}

fn a_loopback_nameserver(lab: &Lab) {
    misdirect(lab, lab.family.stub_resolver(), "loopback");
}

fn one_blocked_backend(lab: &Lab) {
    let near = lab.node.coredns();
    lab.node.route_service(&[&lab.dns, &near]);
    lab.noisy("", |noisy| {
        lab.block(&lab.dns);
        noisy.names(
            json!({"kind": "path_blocked", "scope": "node", "message": "~answers normally"}),
        );
    });
}

fn a_blocked_return_path(lab: &Lab) {
    lab.noisy("", |noisy| {
        lab.acl("udp sport 53 drop");
        noisy.names(json!({"kind": "path_blocked", "scope": "node"}));
    });
}

fn a_blocked_overlay_port(lab: &Lab) {
    lab.node.join_by_vxlan(&lab.far);
    lab.noisy("", |noisy| {
        lab.deny("udp dport 8472");
        noisy.names(json!({"kind": "path_blocked", "next_step": "~UDP 8472"}));
    });
}

fn a_blocked_uplink(lab: &Lab) {
    let second = topologies::pod_on_second_uplink(lab);
    lab.deny("iifname net111");
    lab.noisy("", |noisy| {
        let pattern = json!({"kind": "path_blocked", "scope": "uplink"});
        noisy.names_during(pattern, || assert_eq!(second.ask(lab.service, 2), 0));
    });
}

fn a_block_of_tcp_alone(lab: &Lab) {
    lab.deny("tcp dport 53");
    lab.noisy("", |noisy| {
        let pattern = json!({"kind": "path_blocked", "transport": "tcp"});
        noisy.names_during(pattern, || assert!(!lab.pod.finds_db_over_tcp()));
    });
}

fn the_nodes_own_lookups_failing(lab: &Lab) {
    lab.noisy("", |noisy| {
        lab.router
            .nft(&format!("add rule inet filter input ip saddr {} th dport 53 drop", lab.node.ip));
        let pattern = json!({"kind": "lost_in_network", "leg": "node"});
        noisy.names_during(pattern, || assert!(!lab.node.resolves(EXTERNAL)));
    });
}

fn a_reply_dropped_by_tc(lab: &Lab) {
    lab.noisy("", |noisy| {
        let _policy = cni::policy(&lab.node, &lab.pod, cni::Manner::Polite);
        noisy.names(json!({"kind": "dropped_on_node", "reason": "tc", "direction": "reply"}));
    });
}

fn a_missing_route(lab: &Lab) {
    lab.noisy("", |noisy| {
        lab.node.ip(&format!("route add blackhole {}", lab.dns.ip));
        noisy.names(json!({"kind": "dropped_on_node", "reason": "routing"}));
    });
}

fn a_dead_neighbour(lab: &Lab) {
    lab.noisy("", |noisy| {
        fail_the_next_hop_at_once(lab);
        noisy.names(json!({"kind": "dropped_on_node", "reason": "neighbour"}));
    });
}

fn an_unprogrammed_service(lab: &Lab) {
    // Without this rule conntrack would stop with the last translation, and replies under way would
    // really come from the wrong address.
    lab.node.firewall("forward", "ct state invalid counter");
    lab.noisy("", |noisy| {
        lab.node.nft("flush chain inet proxy services");
        noisy.names(json!({"kind": "service_not_programmed"}));
    });
}

fn a_closed_port(lab: &Lab) {
    lab.noisy("", |noisy| {
        lab.dns.stop_programs();
        noisy.names(json!({"kind": "resolver_unavailable", "reason": "not_listening"}));
    });
}

fn a_silent_resolver(lab: &Lab) {
    let silent = lab.node.pod();
    silent.serve(silent.ip, |_| None);
    lab.noisy("", |noisy| {
        lab.node.route_service(&[&lab.dns, &silent]);
        noisy.names(json!({"reason": "silent", "backend": {"ip": silent.ip}}));
    });
}

fn an_overloaded_resolver(lab: &Lab) {
    let stuck = lab.node.pod();
    let socket = stuck.listen(stuck.ip);
    socket2::SockRef::from(&socket).set_recv_buffer_size(1).unwrap();
    lab.noisy("", |noisy| {
        lab.node.route_service(&[&lab.dns, &stuck]);
        noisy.names(json!({"reason": "overloaded", "backend": {"ip": stuck.ip}}));
    });
}

fn replies_after_the_timeout(lab: &Lab) {
    with_slow_replica(lab, &lab.node, Duration::from_secs(6), |noisy, slow| {
        noisy.names(json!({"kind": "slow_resolver", "backend": {"ip": slow}}));
    });
}

fn a_reply_from_the_wrong_address(lab: &Lab) {
    let client = lab.node.bridged_pod();
    let resolver = lab.node.bridged_pod();
    servers::coredns(&resolver, resolver.ip, 53, lab.vpc_resolver);
    lab.node.route_service(&[&resolver]);
    lab.node.sysctl("net/bridge/bridge-nf-call-iptables", 0);
    // The pods that make the noise are routed, but have addresses in the bridge's subnet.
    lab.node.sysctl("net/ipv4/conf/cni0/proxy_arp", 1);
    lab.node.sysctl("net/ipv4/neigh/cni0/proxy_delay", 0);
    lab.noisy("", |noisy| {
        let pattern = json!({"kind": "bad_reply", "reason": "wrong_source"});
        noisy.names_during(pattern, || assert!(!client.resolves(DB)));
    });
}

fn a_lost_fragment(lab: &Lab) {
    lab.router.nft(&format!("add rule inet filter early {} drop", later_fragments(lab)));
    lab.router.nft("flush chain inet filter input");
    let client = lab.node.pod();
    lab.noisy("", |noisy| {
        let pattern =
            json!({"kind": "lost_in_network", "message": "~only part of the fragmented reply"});
        noisy.names_during(pattern, || _ = client.dig(&format!("+bufsize=4096 {BIG} TXT")));
    });
}

fn a_limit_at_the_vpc_resolver(lab: &Lab) {
    let resolver = lab.node.coredns();
    lab.noisy("", |noisy| {
        let limit = "udp dport 53 limit rate over 10/second burst 10 packets drop";
        lab.router.nft(&format!("add rule inet filter input ip saddr {} {limit}", resolver.ip));
        let pattern =
            json!({"kind": "lost_in_network", "leg": "upstream", "next_step": "~Top talkers"});
        noisy.names_during(pattern, || assert!(resolver.ask(lab.vpc_resolver, 30) < 30));
    });
}

fn a_wasteful_search_path(lab: &Lab) {
    let search = "search shop.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5";
    lab.pod.set_resolv_conf(&resolv_conf(&[lab.service], search));
    lab.noisy("", |noisy| {
        (0..5).for_each(|_| assert!(lab.pod.resolves(EXTERNAL)));
        noisy.near.finding(json!({"kind": "search_path", "severity": "advice"}));
        noisy.has_no_fault();
    });
}
