//! Tests nodes that are wired in other ways than the lab's default.

use std::net::SocketAddr;

use serde_json::json;

use super::scenarios;
use crate::lab::{
    Lab, blind_spots,
    clients::exchange,
    cni,
    network::Pod,
    servers::{self, DB, DB_ADDRESS, EXTERNAL},
    wait_until,
};

scenarios! {
    a_node_local_cache_raises_nothing: EACH, Nothing, quick(v4);
    socket_load_balancing_and_other_ports_raise_nothing: EACH, Nothing, quick(v4);
    replies_by_redirect_peer_are_seen_in_the_pod: EACH, BothKernels, quick(v4);
    redirect_peer_out_of_sight_blames_nothing: V4, Nothing;
    pods_on_a_bridge_raise_nothing: EACH, Nothing, quick(v4);
    other_tables_and_uplinks_raise_nothing: EACH, Nothing, quick(v6);
    ipvs_is_followed_to_its_backends: EACH, Vm;
    pods_that_come_and_go_raise_nothing: EACH, BothKernels, quick(v4);
}

/// Makes a pod whose traffic leaves by `eth1`, as on a secondary ENI.
pub fn pod_on_second_uplink(lab: &Lab) -> Pod {
    let pod = lab.node.pod();
    let flag = lab.family.pick("-4", "-6");
    lab.node.add_uplink(&lab.router, "eth1", 111, "2");
    lab.node.run(&format!("ip {flag} rule add from {} table 2", pod.ip));
    lab.router.ip(&format!("route add {} via {}", pod.ip, lab.family.ip(111, 10)));
    pod
}

fn a_node_local_cache_raises_nothing(lab: &Lab) {
    let link_local = lab.family.node_local_cache();
    lab.node.nft(
        "table inet cache {
            chain prerouting { type filter hook prerouting priority raw; fib daddr type local th dport 53 notrack; }
            chain output { type filter hook output priority raw; th sport 53 notrack; oif lo notrack; }
        }",
    );
    for cache in [link_local, lab.service] {
        lab.node.ip(&format!("addr add {cache} dev lo"));
        servers::coredns_bound(&lab.node, cache, lab.vpc_resolver);
        lab.pod.use_nameservers(&[cache]);
        let trace = lab.trace();
        assert!(lab.pod.dig(EXTERNAL).contains("192.0.2.80") && lab.pod.finds_db_over_tcp());
        trace.queries(2, json!({"leg": "client", "nameserver": cache, "backend": {"ip": cache}}));
        trace.query(json!({"leg": "node", "nameserver": lab.vpc_resolver}));
        trace.healthy(3);
        lab.node.stop_programs();
    }
}

fn socket_load_balancing_and_other_ports_raise_nothing(lab: &Lab) {
    let on_high_port = lab.far.pod();
    servers::coredns(&on_high_port, on_high_port.ip, 5353, lab.vpc_resolver);
    lab.node.route_service_to(&[&on_high_port], 5353);
    let trace = lab.trace_with("--dns-port 53,5353");
    // With socket load balancing, the packet that leaves the pod already names the backend.
    for arguments in [
        format!("@{} -p 5353", on_high_port.ip),
        format!("@{}", lab.dns.ip),
        String::new(),
        "+tcp".into(),
    ] {
        assert!(lab.pod.dig(&format!("{arguments} {DB}")).contains(DB_ADDRESS));
    }
    trace.queries(
        2,
        json!({"nameserver": lab.service, "backend": {"ip": on_high_port.ip, "port": 5353}}),
    );
    trace.query(json!({"nameserver": on_high_port.ip}));
    trace.healthy(4);
}

/// Returns how many replies went the ordinary way, through the node's stack.
fn forwarded_replies(lab: &Lab) -> u64 {
    let rule = lab.node.run("nft list chain inet filter forward");
    rule.split("packets ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap()
}

fn replies_by_redirect_peer_are_seen_in_the_pod(lab: &Lab) {
    let _cni = cni::deliver_directly(&lab.node, &lab.pod);
    lab.node.firewall("forward", "th sport 53 counter");
    // Only a sighting inside the pod can end a query before this timeout.
    let trace = lab.trace_with("--query-timeout 60s");
    for _ in 0..3 {
        assert!(lab.pod.dig(&format!("@{} {DB}", lab.dns.ip)).contains(DB_ADDRESS));
        lab.pod.await_hook();
    }
    assert!(lab.pod.dig(&format!("+tcp @{} {DB}", lab.dns.ip)).contains(DB_ADDRESS));
    assert_eq!(forwarded_replies(lab), 0);
    trace.healthy(4);

    // Real loss must still be named.
    let trace = lab.trace();
    assert_eq!(lab.pod.ask(lab.dns.ip, 1), 1);
    trace.query(json!({"verdict": "ok"}));
    lab.pod.await_hook();
    lab.block(&lab.dns);
    assert_eq!(lab.pod.ask(lab.dns.ip, 3), 0);
    trace.sole_finding(json!({"kind": "path_blocked"}));
    assert_eq!(lab.pod.clsact_qdiscs(), 0);
}

fn redirect_peer_out_of_sight_blames_nothing(lab: &Lab) {
    let _cni = cni::deliver_directly(&lab.node, &lab.pod);
    let trace = lab.trace_with("--disable pod-side");
    trace.assert_ready(
        json!({"blind_spots": blind_spots(vec![json!({"code": "pod_side_hidden"})])}),
    );
    assert_eq!(lab.pod.ask(lab.dns.ip, 3), 3);
    trace.queries(3, json!({"verdict": "ok"}));
    lab.block(&lab.dns);
    assert_eq!(lab.pod.ask(lab.dns.ip, 3), 0);
    trace.queries(3, json!({"verdict": "unanswered", "reason": "no_visibility"}));
    trace.found_only(&[]);
}

fn pods_on_a_bridge_raise_nothing(lab: &Lab) {
    let client = lab.node.bridged_pod();
    let resolver = lab.node.bridged_pod();
    let _bystander = lab.node.bridged_pod();
    servers::coredns(&resolver, resolver.ip, 53, lab.vpc_resolver);
    lab.node.sysctl(
        lab.family
            .pick("net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"),
        1,
    );
    lab.node.route_service(&[&resolver, &lab.dns]);
    let trace = lab.trace();
    assert_eq!(
        client.ask(lab.service, 4) + client.ask(resolver.ip, 1) + lab.node.ask(resolver.ip, 1),
        6
    );
    assert!(client.finds_db_over_tcp());
    trace.queries(4, json!({"client": {"interface": client.interface}, "backend": {"ip": resolver.ip}, "attempts": 1}));
    trace.queries(2, json!({"backend": {"ip": lab.dns.ip}}));
    trace.healthy(7);
}

fn other_tables_and_uplinks_raise_nothing(lab: &Lab) {
    let trace = lab.trace();
    // The uplink appears while whydns runs, and the pod's own route is only in a third table.
    let pod = pod_on_second_uplink(lab);
    let flag = lab.family.pick("-4", "-6");
    lab.node.ip(&format!(
        "route del {ip}; route add {ip} dev {} table 3",
        pod.interface,
        ip = pod.ip
    ));
    lab.node.run(&format!("ip {flag} rule add to {} table 3", pod.ip));
    assert_eq!(pod.ask(lab.service, 2) + lab.pod.ask(lab.service, 2), 4);
    trace.queries(2, json!({"leg": "client", "client": {"interface": pod.interface}, "backend": {"ip": lab.dns.ip}}));
    trace.healthy(4);
    lab.trace().assert_ready(
        json!({"interfaces": ["eth0", "eth1", "lo", lab.pod.interface, pod.interface]}),
    );
}

/// Imitates kube-proxy's IPVS mode, in which the Service's address is one of the node's own.
fn ipvs_is_followed_to_its_backends(lab: &Lab) {
    let near = lab.node.coredns();
    let service = lab.service;
    let address = |ip| SocketAddr::new(ip, 53);
    lab.node.route_service(&[]);
    lab.node.ip(&format!("link add kube-ipvs0 type dummy; addr add {service} dev kube-ipvs0"));
    let ipvsadm = |verb: &str, rest: String| {
        for transport in ["-u", "-t"] {
            lab.node.run(&format!("ipvsadm {verb} {transport} {} {rest}", address(service)));
        }
    };
    ipvsadm("-A", "-s rr".into());
    [&lab.dns, &near].iter().for_each(|pod| ipvsadm("-a", format!("-r {} -m", address(pod.ip))));
    lab.node.sysctl("net/ipv4/vs/conntrack", 1);

    let trace = lab.trace();
    assert_eq!(lab.pod.ask(service, 4), 4);
    assert!((0..2).all(|_| lab.pod.finds_db_over_tcp()));
    for backend in [lab.dns.ip, near.ip] {
        trace.queries(
            3,
            json!({"leg": "client", "nameserver": service, "backend": {"ip": backend}}),
        );
    }
    trace.healthy(6);

    // IPVS ties a socket to its backend, and drops its packets once that backend is removed.
    let trace = lab.trace();
    let sockets = [(); 2].map(|()| lab.pod.socket(service));
    let answered = |id| sockets.iter().filter(|socket| exchange(socket, service, id)).count();
    assert_eq!(answered(1), 2);
    ipvsadm("-d", format!("-r {}", address(near.ip)));
    (2..5).for_each(|id| assert_eq!(answered(id), 1));
    let finding = trace.finding(json!({"message": "~IPVS likely", "next_step": "~ipvsadm"}));
    lab.node.run(finding["next_step"].as_str().unwrap().split('`').nth(1).unwrap());
    wait_until("the suggested command to help", || answered(9) == 2);
    trace.found_only(&["dropped_on_node"]);
    ipvsadm("-a", format!("-r {} -m", address(near.ip)));

    let trace = lab.trace();
    lab.block(&lab.dns);
    assert_eq!(lab.pod.ask(service, 6), 3);
    trace.sole_finding(json!({"kind": "path_blocked", "backend": {"ip": lab.dns.ip}}));

    let trace = lab.trace();
    [&lab.dns, &near].iter().for_each(|pod| ipvsadm("-d", format!("-r {}", address(pod.ip))));
    assert_eq!(lab.pod.ask(service, 1), 0);
    trace.sole_finding(json!({"kind": "dropped_on_node", "next_step": "~no ready endpoints"}));
}

fn pods_that_come_and_go_raise_nothing(lab: &Lab) {
    let trace = lab.trace();
    for _ in 0..3 {
        let pod = lab.node.pod();
        assert!(pod.resolves(DB));
        trace.queries(2, json!({"client": {"interface": pod.interface}}));
        let interface = pod.interface.clone();
        drop(pod);
        // The veth would stay for as long as whydns held the pod's namespace open.
        wait_until("the veth to go", || !lab.node.succeeds(&format!("ip link show {interface}")));
    }
    // A pod that exits while it waits is no evidence against the network.
    lab.block(&lab.dns);
    let pod = lab.node.pod();
    drop(pod.send(lab.service, 3));
    lab.node.ip(&format!("link del {}", pod.interface));
    trace.queries(3, json!({"verdict": "unanswered", "reason": "stopped"}));
    assert_eq!(trace.found_only(&[]).len(), 9);
}
