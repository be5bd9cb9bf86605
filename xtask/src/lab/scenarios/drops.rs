//! Packets that this node's kernel drops.

use serde_json::{Value, json};

use super::{containing, scenarios};
use crate::lab::{
    Lab, cni,
    servers::BIG,
    whydns::{Trace, assert_fits},
};

scenarios! {
    b1_reply_dropped_by_netfilter: EACH, Nothing;
    b1_reply_dropped_by_tc: EACH, BothKernels;
    b2_no_route: EACH, Nothing;
    b2_blackhole_route: EACH, Nothing;
    b2_forwarding_off: EACH, Nothing;
    b2_reverse_path_filter: V4, Nothing;
    b2_dead_neighbour: EACH, Nothing;
    b3_conntrack_full: EACH, Vm;
    b14_fragment_dropped_on_the_node: EACH, Nothing;
    b17_overlay_port_dropped_on_the_node: V4, Nothing;
    drop_inside_the_pod: EACH, Nothing;
    drop_of_the_nodes_own_query: EACH, Nothing;
    drop_by_a_reject_rule: EACH, Nothing;
    drop_without_reasons: V4, BothKernels;
    drop_without_kprobes: V4, Vm;
    drop_without_btf: V4, Nothing;
}

/// Checks that one query fails and is put down to this drop, and returns the finding.
#[track_caller]
fn expect_drop(lab: &Lab, trace: Trace, reason: &str, direction: &str) -> Value {
    assert_eq!(lab.pod.ask(lab.service, 1), 0);
    assert_fits(
        &trace.query(json!({})),
        json!({"verdict": "dropped_on_node", "reason": reason, "direction": direction}),
    );
    let finding =
        trace.finding(json!({"kind": "dropped_on_node", "reason": reason, "direction": direction}));
    assert_eq!(trace.found_only(&["dropped_on_node"]).len(), 1);
    finding
}

fn b1_reply_dropped_by_netfilter(lab: &Lab) {
    lab.node.firewall("forward", "udp sport 53 drop");
    expect_drop(lab, lab.trace(), "netfilter", "reply");

    lab.node.open_firewall();
    let trace = lab.trace();
    lab.node.firewall("forward", "tcp sport 53 tcp flags & psh == psh drop");
    assert!(!lab.pod.dig("+tcp db.shop.svc.cluster.local").contains("NOERROR"));
    assert_fits(
        &trace.query(json!({})),
        json!({"transport": "tcp", "verdict": "dropped_on_node", "direction": "reply", "qtype": "A"}),
    );
}

fn b1_reply_dropped_by_tc(lab: &Lab) {
    let trace = lab.trace();
    let _policy = cni::policy(&lab.node, &lab.pod, cni::Manner::Polite);
    assert_fits(&expect_drop(lab, trace, "tc", "reply"), json!({"drop_reason": "TC_EGRESS"}));
}

fn b2_no_route(lab: &Lab) {
    lab.node.ip(&format!("route del {}", lab.family.default_route()));
    let finding = expect_drop(lab, lab.trace(), "routing", "query");
    assert_fits(&finding, json!({"next_step": containing(format!("ip route get {}", lab.dns.ip))}));
}

fn b2_blackhole_route(lab: &Lab) {
    lab.node.ip(&format!("route add blackhole {}", lab.dns.ip));
    expect_drop(lab, lab.trace(), "routing", "query");
}

fn b2_forwarding_off(lab: &Lab) {
    let trace = lab.trace();
    let sysctl = lab.family.pick("net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding");
    lab.node.sysctl(sysctl, 0);
    let finding = expect_drop(lab, trace, "routing", "query");
    assert_fits(
        &finding,
        json!({"next_step": containing(format!("sysctl -w {}=1", sysctl.replace('/', ".")))}),
    );
}

fn b2_reverse_path_filter(lab: &Lab) {
    // The reply comes back by a second uplink, through which the node has no route to the backend.
    lab.node.add_uplink(&lab.router, "eth1", 111, "2");
    lab.router.ip(&format!("route add {} via {}", lab.pod.ip, lab.family.ip(111, 10)));
    lab.node.sysctl("net/ipv4/conf/eth1/rp_filter", 1);
    let finding = expect_drop(lab, lab.trace(), "routing", "reply");
    assert_fits(
        &finding,
        json!({"drop_reason": "IP_RPFILTER", "next_step": "~net.ipv4.conf.eth1.rp_filter=1"}),
    );
}

fn b2_dead_neighbour(lab: &Lab) {
    lab.node.ip(&format!("route add {} via {}", lab.dns.ip, lab.family.ip(101, 99)));
    expect_drop(lab, lab.trace_with("--query-timeout 20s"), "neighbour", "query");
}

fn b3_conntrack_full(lab: &Lab) {
    const LIMIT: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
    // Established connections, which the kernel will not evict to make room.
    let listener = lab.node.within(|| std::net::TcpListener::bind((lab.node.ip, 53))).unwrap();
    let held: Vec<_> = (0..16)
        .map(|_| (lab.pod.connect(lab.node.ip).unwrap(), listener.accept().unwrap()))
        .collect();
    let trace = lab.trace();
    let before = std::fs::read_to_string(LIMIT).unwrap();
    crate::vm::guest::set_machine_wide(LIMIT, &(held.len() / 2).to_string());
    let finding = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        expect_drop(lab, trace, "conntrack_full", "query")
    }));
    crate::vm::guest::set_machine_wide(LIMIT, &before);
    assert_fits(&finding.unwrap(), json!({"next_step": "~net.netfilter.nf_conntrack_max"}));
}

pub fn later_fragments(lab: &Lab) -> &'static str {
    lab.family.pick("ip frag-off & 0x1fff != 0", "frag frag-off != 0")
}

fn b14_fragment_dropped_on_the_node(lab: &Lab) {
    lab.node.firewall("early", &format!("{} drop", later_fragments(lab)));
    let trace = lab.trace();
    assert!(lab.pod.dig(&format!("+bufsize=4096 {BIG} TXT")).contains("timed out"));
    assert_fits(
        &trace.query(json!({})),
        json!({"verdict": "dropped_on_node", "reason": "netfilter", "direction": "reply"}),
    );
}

fn b17_overlay_port_dropped_on_the_node(lab: &Lab) {
    super::topologies::overlay(lab);
    lab.node.firewall("input", "udp dport 8472 drop");
    expect_drop(lab, lab.trace(), "netfilter", "reply");
}

fn drop_inside_the_pod(lab: &Lab) {
    lab.pod.nft("table inet mesh { chain output { type filter hook output priority 0; udp dport 53 drop; }; }");
    let finding = expect_drop(lab, lab.trace(), "netfilter", "query");
    assert_fits(
        &finding,
        json!({"message": containing(format!("inside the pod on {}", lab.pod.interface))}),
    );
}

fn drop_of_the_nodes_own_query(lab: &Lab) {
    lab.node.firewall("output", "udp dport 53 drop");
    let trace = lab.trace();
    assert_eq!(lab.node.ask(lab.vpc_resolver, 1), 0);
    assert_fits(
        &trace.query(json!({})),
        json!({"leg": "node", "verdict": "dropped_on_node", "reason": "netfilter", "backend": null}),
    );
}

/// This is what kube-proxy does for a Service without endpoints.
fn drop_by_a_reject_rule(lab: &Lab) {
    lab.node.route_service(&[]);
    lab.node.firewall("forward", "udp dport 53 reject");
    assert_fits(
        &expect_drop(lab, lab.trace(), "netfilter", "query"),
        json!({"next_step": "~no ready endpoints"}),
    );
}

fn drop_without_reasons(lab: &Lab) {
    lab.node.firewall("forward", "udp dport 53 drop");
    let trace = lab.trace_with("--disable drop-reasons");
    assert_fits(&trace.ready(), json!({"blind_spots": [{"code": "no_drop_reasons"}]}));
    assert_fits(&expect_drop(lab, trace, "netfilter", "query"), json!({"drop_reason": null}));

    lab.node.open_firewall();
    let trace = lab.trace_with("--disable drop-reasons");
    lab.block(&lab.dns);
    assert_eq!(lab.pod.ask(lab.service, 3), 0);
    trace.finding(json!({"kind": "path_blocked"}));
    trace.found_only(&["path_blocked"]);
}

fn drop_without_kprobes(lab: &Lab) {
    lab.node.firewall("forward", "udp dport 53 drop");
    assert_fits(&lab.trace().ready(), json!({"blind_spots": []}));
    let trace = lab.trace_with("--disable kprobes");
    assert_fits(&trace.ready(), json!({"blind_spots": [{"code": "no_kprobes"}]}));
    expect_drop(lab, trace, "netfilter", "query");
}

fn drop_without_btf(lab: &Lab) {
    let trace = lab.trace_with("--disable btf");
    assert_fits(
        &trace.ready(),
        json!({"blind_spots": [{"code": "no_drop_tracing"}, {"code": "no_kprobes"}]}),
    );
    assert_eq!(lab.pod.ask(lab.service, 1), 1);
    lab.node.firewall("forward", "udp dport 53 drop");
    assert_eq!(lab.pod.ask(lab.service, 3), 0);
    trace.query(json!({"verdict": "ok"}));
    trace.queries(3, json!({"verdict": "unanswered", "reason": "no_visibility"}));
    trace.found_only(&[]);
}
