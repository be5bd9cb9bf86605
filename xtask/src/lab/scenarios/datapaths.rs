//! Tests nodes that are wired as real CNIs wire them. Open vSwitch is the real one. The others are
//! imitated with the kernel parts that their sources use.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use serde_json::json;

use super::{containing, crashes::ways_to_attach, scenarios};
use crate::lab::{
    Lab,
    network::{Family, Pod},
    pattern::{OTHERS, assert_fits},
    sandbox::SCRATCH,
    servers::DB,
    wait_until,
    whydns::answer_of,
};

scenarios! {
    bandwidth_limits_keep_working_and_their_pods_are_seen: V4, BothKernels, quick(v4);
    a_pod_with_a_second_veth_for_ipv4_raises_nothing: DUAL, Nothing;
    a_policy_engine_in_user_space_is_named: EACH, Vm;
    ip_in_ip_is_followed: V4, Vm;
    a_full_queue_on_the_uplink_is_no_loss_in_the_network: V4, BothKernels;
    open_vswitch_is_followed: V4, VmLong;
}

/// Checks that `check` on the node under test says these `words` of its environment.
#[track_caller]
pub fn assert_recognised(lab: &Lab, words: &str) {
    let (_, audit) = answer_of(&mut lab.node.whydns("check -o json"));
    assert_fits(
        &audit,
        json!({"checks": [{"name": "environment", "message": containing(words)}, OTHERS]}),
    );
}

/// Limits what `pod` sends as Calico and the `bandwidth` plugin do, and returns the device that shapes it.
fn shape(lab: &Lab, pod: &Pod) -> String {
    let device = format!("bw{}", pod.number);
    let veth = &pod.interface;
    lab.node.ip(&format!("link add {device} up type ifb"));
    for command in [
        format!("qdisc add dev {device} root tbf rate 1mbit burst 32k latency 25ms"),
        format!("qdisc add dev {veth} ingress"),
        format!(
            "filter add dev {veth} parent ffff: prio 1 u32 match u32 0 0 action mirred egress redirect dev {device}"
        ),
    ] {
        lab.node.run(&format!("tc {command}"));
    }
    device
}

fn bandwidth_limits_keep_working_and_their_pods_are_seen(lab: &Lab) {
    for (round, flags) in ways_to_attach(lab).iter().enumerate() {
        let shaped_first = lab.node.pod();
        let shaped_later = lab.node.pod_on(&format!("cali0123456789{round}"));
        let first_device = shape(lab, &shaped_first);
        let trace = lab.trace_with(flags);
        let later_device = shape(lab, &shaped_later);
        let settings =
            || lab.node.run(&format!("tc filter show dev {} ingress", shaped_later.interface));
        let before = settings();
        for (pod, device) in [(&shaped_first, first_device), (&shaped_later, later_device)] {
            assert!(pod.ask(lab.service, 2) == 2 && pod.finds_db_over_tcp());
            trace.queries(3, json!({"verdict": "ok", "client": {"interface": pod.interface}, "backend": {"ip": lab.dns.ip}}));
            assert!(
                !lab.node.run(&format!("tc -s qdisc show dev {device}")).contains("Sent 0 bytes")
            );
        }
        lab.block(&lab.dns);
        assert_eq!(shaped_later.ask(lab.service, 3), 0);
        assert_eq!(trace.process.seen(&json!({"reason": "interface_unattached"})).len(), 0);
        trace.sole_finding(json!({"kind": "path_blocked"}));
        lab.allow_all();
        assert_eq!((settings(), shaped_later.clsact_qdiscs()), (before, 0));
        assert_recognised(lab, "CNI: Calico");
    }
}

/// The AWS VPC CNI gives an IPv6 pod a second veth, whose IPv4 traffic the node masquerades.
fn a_pod_with_a_second_veth_for_ipv4_raises_nothing(lab: &Lab) {
    let service = Family::V6.service();
    let pod = lab.node.pod_on("eni0a1b2c3d4e5");
    pod.run("ip -4 addr flush dev eth0");
    pod.use_nameservers(&[service]);
    lab.node.ip(&format!(
        "link add veth4f2a91c0 up type veth peer name v4if0 netns {}; addr add 169.254.172.1/32 dev veth4f2a91c0; \
         route add 169.254.172.2 dev veth4f2a91c0",
        pod.pid
    ));
    pod.ip("link set v4if0 up; addr add 169.254.172.2/22 dev v4if0; route add default via 169.254.172.1");
    lab.node.nft("add rule inet proxy postrouting ip saddr 169.254.172.0/22 masquerade");
    let trace = lab.trace_with(&format!("--cluster-dns {service}"));
    assert!(pod.resolves(DB) && pod.ask(lab.vpc_resolver, 2) == 2);
    trace.queries(2, json!({"leg": "client", "nameserver": lab.vpc_resolver}));
    trace.healthy(4);

    let trace = lab.trace_with(&format!("--cluster-dns {service}"));
    lab.node.drop_forwarded_queries();
    assert!(!pod.resolves(DB));
    trace.sole_finding(json!({"kind": "dropped_on_node", "next_step": "~aws-eks-na-cli"}));
}

/// kube-network-policies queues a query just after its translation, and gives its verdict from user space.
fn a_policy_engine_in_user_space_is_named(lab: &Lab) {
    const QUEUE: u16 = 98;
    let mut queue = lab.node.within(nfq::Queue::open).unwrap();
    queue.bind(QUEUE).unwrap();
    let is_denied = Arc::new(AtomicBool::new(false));
    let denies = is_denied.clone();
    thread::spawn(move || {
        while let Ok(mut packet) = queue.recv() {
            let is_denied = denies.load(Ordering::Relaxed);
            packet.set_verdict(if is_denied { nfq::Verdict::Drop } else { nfq::Verdict::Accept });
            queue.verdict(packet).unwrap();
        }
    });
    lab.node.nft(&format!(
        "table inet policies {{ chain dns {{ type filter hook prerouting priority -95; udp dport 53 queue num {QUEUE} bypass; }}; }}"
    ));
    let trace = lab.trace();
    assert_eq!(lab.pod.ask(lab.service, 3), 3);
    trace.queries(3, json!({"verdict": "ok", "backend": {"ip": lab.dns.ip}}));
    is_denied.store(true, Ordering::Relaxed);
    assert_eq!(lab.pod.ask(lab.service, 2), 0);
    trace.queries(2, json!({"verdict": "dropped_on_node", "reason": "netfilter"}));
    trace.sole_finding(json!({"kind": "dropped_on_node", "message": "~network policy"}));
}

/// Calico's `tunl0` has no link header.
fn ip_in_ip_is_followed(lab: &Lab) {
    for (node, other) in [(&lab.node, &lab.far), (&lab.far, &lab.node)] {
        // Loading the module, which this does, gives every namespace its tunl0.
        node.ip("link add spare type ipip remote 192.0.2.1; link del spare; link set tunl0 up");
        let own = lab.family.ip(node.number, 254);
        node.ip(&format!(
            "addr add {own} dev tunl0; route add {} via {} dev tunl0 onlink",
            lab.family.subnet(other.number),
            other.ip
        ));
    }
    let trace = lab.trace();
    let far = lab.trace_on(&lab.far, "");
    assert!(lab.pod.ask(lab.service, 2) == 2 && lab.pod.finds_db_over_tcp());
    far.queries(3, json!({"leg": "server", "verdict": "ok"}));
    // Only a reply that was seen arriving by the tunnel can be known to be dropped after it.
    lab.node.ip(&format!("route del {}", lab.pod.ip));
    lab.node.ip(&format!("route add blackhole {}", lab.pod.ip));
    lab.pod.ask(lab.service, 1);
    trace.query(json!({"verdict": "dropped_on_node", "direction": "reply", "rcode": "NOERROR"}));
    lab.node.ip(&format!("route replace {} dev {}", lab.pod.ip, lab.pod.interface));
    lab.acl("ip protocol 4 drop");
    assert_eq!(lab.pod.ask(lab.service, 3), 0);
    trace.finding(json!({"kind": "path_blocked", "next_step": "~IP protocol 4"}));
}

/// A qdisc drops a packet after whydns's last hook has seen it leave.
fn a_full_queue_on_the_uplink_is_no_loss_in_the_network(lab: &Lab) {
    assert_eq!(lab.pod.ask(lab.service, 1), 1);
    lab.node.run("tc qdisc add dev eth0 root pfifo limit 0");
    // Linux 6.12 drops for a qdisc and for TC in one function, so only its reasons tell them apart.
    // The VM with 5.10 shows that a kernel which really lacks reasons uses two.
    let exactly = json!({"verdict": "dropped_on_node", "reason": "other"});
    let at_least = json!({"verdict": "dropped_on_node"});
    for (flags, expected) in [("", exactly), ("--disable drop-reasons", at_least)] {
        let trace = lab.trace_with(flags);
        assert_eq!(lab.pod.ask(lab.service, 5), 0);
        trace.queries(5, expected);
        trace.found_only(&["dropped_on_node"]);
    }
}

/// As in OpenShift, pods and the uplink are ports of a bridge whose flows translate the Service.
fn open_vswitch_is_followed(lab: &Lab) {
    let run = |line: &str| lab.node.run(&format!("env OVS_RUNDIR={SCRATCH} {line}"));
    run(&format!("ovsdb-tool create {SCRATCH}/ovs.db /vswitch.ovsschema"));
    lab.node.start(&format!(
        "env OVS_RUNDIR={SCRATCH} ovsdb-server -voff --remote=punix:db.sock {SCRATCH}/ovs.db"
    ));
    run("ovs-vsctl --retry --no-wait init");
    lab.node.start(&format!("env OVS_RUNDIR={SCRATCH} ovs-vswitchd -voff"));
    let pod = &lab.pod;
    run(&format!(
        "ovs-vsctl add-br br-int -- add-port br-int {} -- add-port br-int eth0",
        pod.interface
    ));

    let mac = |host: &crate::lab::host::Host, device: &str| {
        host.run(&format!("ip -brief link show {device}"))
            .split_whitespace()
            .nth(2)
            .unwrap()
            .to_owned()
    };
    let own = mac(&lab.node, "eth0");
    lab.router.ip(&format!("neigh replace {} lladdr {own} dev net101", lab.node.ip));
    let outwards =
        format!("mod_dl_src:{own},mod_dl_dst:{},output:eth0", mac(&lab.router, "net101"));
    let inwards = format!("mod_dl_dst:{},output:{}", mac(pod, "eth0"), pod.interface);
    let translated = format!("ct(commit,table=1,nat(dst={}))", lab.dns.ip);
    for flow in [
        format!("priority=9,ip,nw_dst={},actions={translated}", lab.service),
        format!("priority=9,ip,nw_dst={},actions=ct(table=1,nat)", pod.ip),
        format!("table=1,priority=9,ip,nw_dst={},actions={inwards}", pod.ip),
        format!("table=1,priority=1,ip,actions={outwards}"),
    ] {
        run(&format!("ovs-ofctl add-flow br-int {flow}"));
    }
    wait_until("the flows to work", || pod.ask(lab.service, 1) == 1);

    let trace = lab.trace();
    assert!(pod.ask(lab.service, 4) == 4 && pod.finds_db_over_tcp());
    trace.queries(5, json!({"client": {"interface": pod.interface}, "nameserver": lab.service, "backend": {"ip": lab.dns.ip}}));
    trace.healthy(5);

    let trace = lab.trace();
    lab.block(&lab.dns);
    assert_eq!(pod.ask(lab.service, 3), 0);
    trace.sole_finding(json!({"kind": "path_blocked", "backend": {"ip": lab.dns.ip}}));
    lab.allow_all();

    run("ovs-ofctl add-flow br-int priority=99,udp,tp_dst=53,actions=drop");
    wait_until("the flow to drop", || pod.ask(lab.service, 1) == 0);
    let trace = lab.trace();
    assert_eq!(pod.ask(lab.service, 5), 0);
    trace.finding(json!({"severity": "fault", "next_step": "~ovs-appctl dpctl/dump-flows"}));
    trace.found_only(&["unanswered", "dropped_on_node"]);
}
