//! Tests what whydns says of packets that this node's kernel drops.

use serde_json::{Value, json};

use super::{containing, scenarios};
use crate::{
    lab::{
        Lab, blind_spots, cni, drop_reason, pattern::assert_fits, servers::BIG, whydns::Trace,
        with_cleanup,
    },
    vm::guest::set_machine_wide,
};

scenarios! {
    a_reply_dropped_by_netfilter_is_named: EACH, Nothing, quick(v4);
    a_reply_dropped_by_tc_is_named: EACH, BothKernels, quick(v6, vm);
    a_missing_route_is_named: EACH, Nothing, quick(v4);
    disabled_forwarding_is_named: EACH, Nothing, quick(v6);
    the_reverse_path_filter_is_named: V4, Nothing, quick(v4);
    a_dead_neighbour_is_named: EACH, Nothing, quick(v4);
    a_dead_neighbour_is_named_after_the_kernel_has_waited: EACH, Vm;
    a_full_conntrack_table_is_named: EACH, Vm;
    a_fragment_dropped_on_the_node_is_named: EACH, Nothing, quick(v4);
    an_overlay_port_closed_on_the_node_is_named: V4, Nothing, quick(v4);
    a_drop_inside_the_pod_is_named: EACH, Nothing, quick(v4);
    a_drop_of_the_nodes_own_query_is_named: EACH, Nothing, quick(v6);
    a_reject_rule_points_to_missing_endpoints: EACH, Nothing, quick(v4);
    a_drop_is_named_without_drop_reasons: V4, BothKernels, quick(v4);
    a_drop_is_named_without_kprobes: V4, Vm;
    a_drop_without_btf_is_only_called_unanswered: V4, Nothing, quick(v4);
}

/// Checks that one query fails and is put down to this drop, and returns the finding.
#[track_caller]
fn expect_drop(lab: &Lab, trace: Trace, reason: &str, direction: &str) -> Value {
    assert_eq!(lab.pod.ask(lab.service, 1), 0);
    trace.first_query(
        json!({"verdict": "dropped_on_node", "reason": reason, "direction": direction}),
    );
    let finding =
        trace.finding(json!({"kind": "dropped_on_node", "reason": reason, "direction": direction}));
    assert_eq!(trace.found_only(&["dropped_on_node"]).len(), 1);
    finding
}

fn a_reply_dropped_by_netfilter_is_named(lab: &Lab) {
    lab.node.firewall("forward", "udp sport 53 drop");
    expect_drop(lab, lab.trace(), "netfilter", "reply");

    lab.node.open_firewall();
    let trace = lab.trace();
    lab.node.firewall("forward", "tcp sport 53 tcp flags & psh == psh drop");
    assert!(!lab.pod.dig("+tcp db.shop.svc.cluster.local").contains("NOERROR"));
    trace.first_query(json!({"transport": "tcp", "verdict": "dropped_on_node", "direction": "reply", "qtype": "A"}),
    );
}

fn a_reply_dropped_by_tc_is_named(lab: &Lab) {
    let trace = lab.trace();
    let _policy = cni::policy(&lab.node, &lab.pod, cni::Manner::Polite);
    assert_fits(
        &expect_drop(lab, trace, "tc", "reply"),
        json!({"drop_reason": drop_reason("TC_EGRESS")}),
    );
}

fn a_missing_route_is_named(lab: &Lab) {
    lab.node.ip(&format!("route del {}", lab.family.default_route()));
    let finding = expect_drop(lab, lab.trace(), "routing", "query");
    assert_fits(&finding, json!({"next_step": containing(format!("ip route get {}", lab.dns.ip))}));
}

fn disabled_forwarding_is_named(lab: &Lab) {
    let trace = lab.trace();
    let sysctl = lab.family.forwarding();
    lab.node.sysctl(sysctl, 0);
    let finding = expect_drop(lab, trace, "routing", "query");
    assert_fits(
        &finding,
        json!({"next_step": containing(format!("sysctl -w {}=1", sysctl.replace('/', ".")))}),
    );
}

fn the_reverse_path_filter_is_named(lab: &Lab) {
    // The reply comes back by a second uplink, through which the node has no route to the backend.
    lab.node.add_uplink(&lab.router, "eth1", 111, "2");
    lab.router.ip(&format!("route add {} via {}", lab.pod.ip, lab.family.ip(111, 10)));
    lab.node.sysctl("net/ipv4/conf/eth1/rp_filter", 1);
    let finding = expect_drop(lab, lab.trace(), "routing", "reply");
    assert_fits(
        &finding,
        json!({"drop_reason": drop_reason("IP_RPFILTER"), "next_step": "~net.ipv4.conf.eth1.rp_filter=1"}),
    );
}

/// Routes the node's packets for CoreDNS through a next hop that does not exist.
fn route_through_a_dead_neighbour(lab: &Lab) {
    lab.node.ip(&format!("route add {} via {}", lab.dns.ip, lab.family.ip(101, 99)));
}

/// The same, but the kernel gives up on that neighbour at once, and so drops each packet as it is
/// sent. By default it drops them later from a timer, and the tracepoint of the lab's kernel misses
/// a few such drops.
fn fail_the_next_hop_at_once(lab: &Lab) {
    // The router must stay known, because no new neighbour on this link can be found from here on.
    assert_eq!(lab.pod.ask(lab.service, 1), 1);
    let family = lab.family.pick("ipv4", "ipv6");
    lab.node.sysctl(&format!("net/{family}/neigh/eth0/mcast_solicit"), 0);
    route_through_a_dead_neighbour(lab);
}

fn a_dead_neighbour_is_named(lab: &Lab) {
    fail_the_next_hop_at_once(lab);
    expect_drop(lab, lab.trace(), "neighbour", "query");
}

fn a_dead_neighbour_is_named_after_the_kernel_has_waited(lab: &Lab) {
    route_through_a_dead_neighbour(lab);
    expect_drop(lab, lab.trace_with("--query-timeout 20s"), "neighbour", "query");
}

fn a_full_conntrack_table_is_named(lab: &Lab) {
    const LIMIT: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
    // The table is filled with established connections, which the kernel will not evict to make
    // room.
    let listener = lab.node.within(|| std::net::TcpListener::bind((lab.node.ip, 53))).unwrap();
    let held: Vec<_> = (0..16)
        .map(|_| (lab.pod.connect(lab.node.ip).unwrap(), listener.accept().unwrap()))
        .collect();
    let trace = lab.trace();
    let before = std::fs::read_to_string(LIMIT).unwrap();
    set_machine_wide(LIMIT, &(held.len() / 2).to_string());
    let finding = with_cleanup(
        || expect_drop(lab, trace, "conntrack_full", "query"),
        || set_machine_wide(LIMIT, &before),
    );
    assert_fits(&finding, json!({"next_step": "~net.netfilter.nf_conntrack_max"}));
}

/// Returns an nftables match for every fragment of a datagram but the first.
pub fn later_fragments(lab: &Lab) -> &'static str {
    lab.family.pick("ip frag-off & 0x1fff != 0", "frag frag-off != 0")
}

fn a_fragment_dropped_on_the_node_is_named(lab: &Lab) {
    lab.node.firewall("early", &format!("{} drop", later_fragments(lab)));
    let trace = lab.trace();
    assert!(lab.pod.dig(&format!("+bufsize=4096 {BIG} TXT")).contains("timed out"));
    trace.first_query(
        json!({"verdict": "dropped_on_node", "reason": "netfilter", "direction": "reply"}),
    );
}

fn an_overlay_port_closed_on_the_node_is_named(lab: &Lab) {
    lab.node.join_by_vxlan(&lab.far);
    lab.node.firewall("input", "udp dport 8472 drop");
    expect_drop(lab, lab.trace(), "netfilter", "reply");
}

fn a_drop_inside_the_pod_is_named(lab: &Lab) {
    lab.pod.nft("table inet mesh { chain output { type filter hook output priority 0; udp dport 53 drop; }; }");
    let finding = expect_drop(lab, lab.trace(), "netfilter", "query");
    assert_fits(
        &finding,
        json!({"message": containing(format!("inside the pod on {}", lab.pod.interface))}),
    );
}

fn a_drop_of_the_nodes_own_query_is_named(lab: &Lab) {
    lab.node.firewall("output", "udp dport 53 drop");
    let trace = lab.trace();
    assert_eq!(lab.node.ask(lab.vpc_resolver, 1), 0);
    trace.first_query(json!({"leg": "node", "verdict": "dropped_on_node", "reason": "netfilter", "backend": null}),
    );
}

/// Rejects queries, as kube-proxy does for a Service without endpoints.
fn a_reject_rule_points_to_missing_endpoints(lab: &Lab) {
    lab.node.route_service(&[]);
    lab.node.firewall("forward", "udp dport 53 reject");
    assert_fits(
        &expect_drop(lab, lab.trace(), "netfilter", "query"),
        json!({"next_step": "~no ready endpoints"}),
    );
}

fn a_drop_is_named_without_drop_reasons(lab: &Lab) {
    lab.node.drop_forwarded_queries();
    let trace = lab.trace_with("--disable drop-reasons");
    trace.assert_ready(
        json!({"blind_spots": blind_spots(vec![json!({"code": "no_drop_reasons"})])}),
    );
    assert_fits(&expect_drop(lab, trace, "netfilter", "query"), json!({"drop_reason": null}));

    lab.node.open_firewall();
    let trace = lab.trace_with("--disable drop-reasons");
    lab.block(&lab.dns);
    assert_eq!(lab.pod.ask(lab.service, 3), 0);
    trace.sole_finding(json!({"kind": "path_blocked"}));
}

fn a_drop_is_named_without_kprobes(lab: &Lab) {
    lab.node.drop_forwarded_queries();
    lab.trace().assert_ready(json!({"blind_spots": blind_spots(vec![])}));
    let trace = lab.trace_with("--disable kprobes");
    trace.assert_ready(json!({"blind_spots": blind_spots(vec![json!({"code": "no_kprobes"})])}));
    expect_drop(lab, trace, "netfilter", "query");
}

fn a_drop_without_btf_is_only_called_unanswered(lab: &Lab) {
    let trace = lab.trace_with("--disable btf");
    trace.assert_ready(
        json!({"blind_spots": blind_spots(vec![json!({"code": "no_drop_tracing"}), json!({"code": "no_kprobes"})])}),
    );
    assert_eq!(lab.pod.ask(lab.service, 1), 1);
    lab.node.drop_forwarded_queries();
    assert_eq!(lab.pod.ask(lab.service, 3), 0);
    trace.query(json!({"verdict": "ok"}));
    trace.queries(3, json!({"verdict": "unanswered", "reason": "no_visibility"}));
    trace.sole_finding(json!({"kind": "unanswered", "next_step": "~a kernel with BTF"}));
}
