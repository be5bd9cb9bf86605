//! Tests healthy traffic in all its variety. Every query must get the right record, and nothing may
//! raise an alarm.

use std::{
    io::Write,
    net::UdpSocket,
    os::fd::AsRawFd,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    time::Duration,
};

use nix::libc;
use serde_json::json;

use super::scenarios;
use crate::lab::{
    Lab,
    clients::{bind, exchange, query, resolv_conf},
    network::Family,
    pattern::assert_fits,
    servers::{self, BIG, DB, DB_ADDRESS, EXTERNAL, answer_to, framed, read_message, reply_to},
    wait_until,
};

scenarios! {
    ordinary_queries_get_complete_records: EACH, Nothing, quick(v4, v6);
    a_stub_resolver_on_the_node_raises_nothing: EACH, Nothing, quick(v4);
    identical_queries_in_parallel_are_told_apart: EACH, Nothing, quick(v4);
    a_retransmission_counts_as_a_second_attempt: EACH, Nothing, quick(v4);
    source_nat_raises_nothing: EACH, BothKernels, quick(v4, v6);
    truncation_and_a_retry_over_tcp_raise_nothing: EACH, Nothing, quick(v4);
    tcp_segments_of_any_shape_are_reassembled: EACH, Nothing, quick(v4);
    fragmented_replies_are_reassembled: EACH, Nothing, quick(v4, v6);
    extension_headers_hide_no_query: V6, Nothing, quick(v6);
    dual_stack_raises_nothing: DUAL, Nothing, quick(dual);
    resolvers_and_the_node_have_legs_of_their_own: EACH, Nothing, quick(v4);
    musl_asking_every_nameserver_raises_nothing: EACH, Nothing;
    drops_of_other_traffic_raise_nothing: EACH, Nothing, quick(v4);
}

fn ordinary_queries_get_complete_records(lab: &Lab) {
    lab.pod.set_resolv_conf(&resolv_conf(
        &[lab.service],
        "search web.svc.cluster.local svc.cluster.local\noptions ndots:5",
    ));
    let trace = lab.trace();
    assert!(lab.pod.resolves("db.shop"));
    for arguments in [
        "+cookie +nsid Db.ShOp.SVC.cluster.local",
        "+dnssec signed.shop.svc.cluster.local DNSKEY",
        "odd.shop.svc.cluster.local TYPE65280",
    ] {
        assert!(lab.pod.dig(arguments).contains("status: NOERROR"), "{arguments}");
    }
    trace.queries(2, json!({"name": "db.shop.web.svc.cluster.local.", "rcode": "NXDOMAIN"}));
    trace.query(
        json!({"name": format!("{DB}."), "qtype": "AAAA", "rcode": "NOERROR", "answers": []}),
    );
    let answer = json!({"type": "A", "ttl": 30, "data": DB_ADDRESS});
    let record =
        trace.queries(2, json!({"name": format!("{DB}."), "qtype": "A", "answers": [answer]}));
    assert_fits(
        &record,
        json!({
            "node": "node-a", "leg": "client", "transport": "udp", "attempts": 1, "truncated": false, "direction": null, "drop_reason": null,
            "client": {"ip": lab.pod.ip, "interface": lab.pod.interface, "namespace": null, "pod": null, "workload": null},
            "nameserver": lab.service, "backend": {"ip": lab.dns.ip, "port": 53, "pod": null, "node": null},
        }),
    );
    let age =
        jiff::Timestamp::now().duration_since(record["time"].as_str().unwrap().parse().unwrap());
    assert!(
        record["latency_us"].as_u64() > Some(0) && (0..600).contains(&age.as_secs()),
        "{record}"
    );
    trace.query(json!({"qtype": "DNSKEY", "answers": [{"type": "DNSKEY"}, {"type": "RRSIG"}]}));
    trace.query(json!({"qtype": "TYPE65280", "answers": [{"data": "\\# 2 ABCD"}]}));
    trace.healthy(7);
}

fn a_stub_resolver_on_the_node_raises_nothing(lab: &Lab) {
    let stub = lab.family.stub_resolver();
    servers::coredns_bound(&lab.node, stub, lab.vpc_resolver);
    lab.node.use_nameservers(&[stub]);
    let trace = lab.trace();
    assert!(lab.node.resolves(EXTERNAL) && lab.node.finds_db_over_tcp());
    trace.queries(3, json!({"leg": "node", "nameserver": stub, "attempts": 1}));
    trace.queries(2, json!({"leg": "node", "nameserver": lab.vpc_resolver}));
    trace.healthy(5);
}

/// Has two pods send the same bytes from the same port at the same moment, many times over, and
/// checks that each pod gets its own records.
fn assert_twins_are_told_apart(lab: &Lab) {
    let twin = lab.node.pod();
    let trace = lab.trace();
    std::thread::scope(|scope| {
        for pod in [&lab.pod, &twin] {
            let socket = pod.within(|| bind(lab.service, 40000));
            scope
                .spawn(move || (0..200).for_each(|id| assert!(exchange(&socket, lab.service, id))));
        }
    });
    for pod in [&lab.pod, &twin] {
        trace.queries(200, json!({"client": {"ip": pod.ip, "port": 40000, "interface": pod.interface}, "backend": {"ip": lab.dns.ip}, "attempts": 1}));
    }
    assert!(lab.pod.resolves(DB) && lab.pod.finds_db_over_tcp());
    trace.queries(
        403,
        json!({"leg": "client", "nameserver": lab.service, "backend": {"ip": lab.dns.ip}}),
    );
    trace.healthy(403);
}

fn identical_queries_in_parallel_are_told_apart(lab: &Lab) {
    assert_twins_are_told_apart(lab);
}

fn a_retransmission_counts_as_a_second_attempt(lab: &Lab) {
    lab.acl("udp dport 53 numgen inc mod 2 == 0 drop");
    let trace = lab.trace_with("--query-timeout 30s");
    let socket = lab.pod.socket(lab.service);
    assert!(!exchange(&socket, lab.service, 7) && exchange(&socket, lab.service, 7));
    assert_fits(&trace.healthy(1)[0], json!({"attempts": 2, "id": 7}));
}

fn source_nat_raises_nothing(lab: &Lab) {
    lab.node.nft("add rule inet proxy postrouting oifname eth0 masquerade fully-random");
    let far = lab.trace_on(&lab.far, "");
    assert_twins_are_told_apart(lab);
    far.queries(403, json!({"leg": "server", "client": {"ip": lab.node.ip}}));
}

fn truncation_and_a_retry_over_tcp_raise_nothing(lab: &Lab) {
    let trace = lab.trace();
    assert!(lab.pod.dig(&format!("{BIG} TXT")).contains("ANSWER: 14"));
    // A connection that is opened, left idle past the timeout and closed has asked nothing.
    let idle = lab.pod.connect(lab.service).unwrap();
    idle.set_read_timeout(Some(lab.timeout() * 3 / 2)).unwrap();
    assert!(idle.peek(&mut [0]).unwrap_or(0) == 0);
    drop(idle);
    trace.query(json!({"transport": "udp", "truncated": true}));
    let retry = trace.query(json!({"transport": "tcp", "truncated": false}));
    assert_eq!(retry["answers"].as_array().unwrap().len(), 14);
    trace.healthy(2);
}

fn tcp_segments_of_any_shape_are_reassembled(lab: &Lab) {
    let server = lab.far.pod();
    server.serve_tcp(server.ip, |query| {
        let mut reply = answer_to(query);
        if query[1] % 10 == 0 {
            // One NULL record makes the message as long as it can be.
            let len = 65535 - reply.len() - 12;
            reply[7] = 2;
            reply.extend([0xc0, 12, 0, 10, 0, 1, 0, 0, 0, 1, (len >> 8) as u8, len as u8]);
            reply.resize(65535, 0xab);
        }
        reply
    });
    lab.node.route_service(&[&server]);
    // Segmentation offload is turned off and some segments are dropped, so that the others arrive
    // out of order and the lost ones are sent again.
    lab.far.ip("link set eth0 gso_max_segs 1");
    server.ip("link set eth0 gso_max_segs 1");
    let trace = lab.trace_with("--query-timeout 30s");
    let mut stream = lab.pod.connect(lab.service).unwrap();
    lab.acl("meta l4proto tcp meta length > 80 numgen inc mod 23 == 3 counter drop");
    let bytes: Vec<_> = (0..30).flat_map(|id| framed(&query(id, DB))).collect();
    let (split, coalesced) = bytes.split_at(bytes.len() / 3 + 5);
    for piece in split.chunks(1).take(3).chain(split[3..].chunks(29)).chain([coalesced]) {
        stream.write_all(piece).unwrap();
    }
    let sizes: Vec<_> = (0..30).map(|_| read_message(&mut stream).unwrap().len()).collect();
    assert_eq!(sizes.iter().filter(|&&size| size == 65535).count(), 3);
    assert!(!lab.router.run("nft list chain inet filter acls").contains("packets 0 "));
    let mut ids: Vec<_> =
        trace.healthy(30).iter().map(|query| query["id"].as_u64().unwrap()).collect();
    ids.sort();
    assert_eq!(ids, Vec::from_iter(0..30));
}

fn fragmented_replies_are_reassembled(lab: &Lab) {
    let trace = lab.trace();
    assert!(lab.pod.dig(&format!("+bufsize=4096 {BIG} TXT")).contains("ANSWER: 14"));
    let record = &trace.healthy(1)[0];
    assert_fits(record, json!({"transport": "udp", "truncated": false}));
    assert_eq!(record["answers"].as_array().unwrap().len(), 14);
}

fn extension_headers_hide_no_query(lab: &Lab) {
    let trace = lab.trace();
    let socket = lab.pod.socket(lab.service);
    add_destination_options(&socket);
    lab.acl("udp dport 53 exthdr dst missing drop");
    assert!(exchange(&socket, lab.service, 1));
    assert_fits(&trace.healthy(1)[0], json!({"backend": {"ip": lab.dns.ip}}));
}

/// Makes `socket` put an IPv6 destination options header in each packet.
#[expect(unsafe_code, reason = "no library wraps this socket option")]
fn add_destination_options(socket: &UdpSocket) {
    let padding_only = [0_u8, 0, 1, 4, 0, 0, 0, 0];
    // SAFETY: the pointer and the length describe the array, which the call only reads.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_IPV6,
            libc::IPV6_DSTOPTS,
            padding_only.as_ptr().cast(),
            8,
        )
    };
    assert_eq!(result, 0);
}

fn dual_stack_raises_nothing(lab: &Lab) {
    let services = [Family::V4.service(), Family::V6.service()];
    lab.pod.use_nameservers(&services);
    let trace = lab.trace_with(&format!("--cluster-dns {}", services[1]));
    // Each veth offloads checksums, so the hooks see packets whose checksums are unfinished.
    for service in services {
        assert_eq!(lab.pod.ask(service, 2), 2);
        trace
            .queries(2, json!({"nameserver": service, "client": {"interface": lab.pod.interface}}));
    }
    trace.healthy(4);
}

fn resolvers_and_the_node_have_legs_of_their_own(lab: &Lab) {
    let near = lab.node.coredns();
    near.use_nameservers(&[lab.vpc_resolver]);
    lab.node.route_service(&[&near]);
    let trace = lab.trace();
    // The resolver sends its own probe before it has answered anyone.
    assert!(near.dig(". NS").contains("NOERROR") && lab.pod.dig(EXTERNAL).contains("192.0.2.80"));
    assert!(
        lab.node.dig(EXTERNAL).contains("192.0.2.80")
            && lab.node.dig(&format!("@{} {DB}", lab.service)).contains(DB_ADDRESS)
    );
    trace.queries(
        2,
        json!({"leg": "upstream", "client": {"ip": near.ip}, "nameserver": lab.vpc_resolver}),
    );
    trace.query(json!({"leg": "client", "backend": {"ip": near.ip}}));
    trace.queries(2, json!({"leg": "node"}));
    trace.healthy(5);
}

fn musl_asking_every_nameserver_raises_nothing(lab: &Lab) {
    let slower = lab.far.pod();
    slower.serve(slower.ip, |query| Some((Duration::from_millis(300), reply_to(query))));
    lab.pod.set_resolv_conf(&format!("nameserver {}\nnameserver {}\n", lab.service, slower.ip));
    let trace = lab.trace_with(&format!("--allow-nameserver {} --query-timeout 20s", slower.ip));
    lab.pod.run(&format!("musl-resolve {DB}"));
    for nameserver in [lab.service, slower.ip] {
        trace.queries(2, json!({"nameserver": nameserver}));
    }
    trace.healthy(4);
}

fn drops_of_other_traffic_raise_nothing(lab: &Lab) {
    lab.node.firewall("forward", "udp dport 9999 drop");
    let trace = lab.trace_with("--query-timeout 20s");
    let done = AtomicBool::new(false);
    let sent = AtomicU64::new(0);
    let noise = lab.pod.socket(lab.dns.ip);
    let target = (lab.dns.ip, 9999);
    std::thread::scope(|scope| {
        // The dropped packets have the same bytes as the queries and pass through the same recycled
        // buffers. Some are large enough to be fragmented.
        scope.spawn(|| {
            for id in (0..2_000_000_u32).take_while(|_| !done.load(Ordering::Relaxed)) {
                let mut packet = query(id as u16 % 300, DB);
                packet.resize(if id % 16 == 0 { 4000 } else { packet.len() }, 0);
                sent.fetch_add(noise.send_to(&packet, target).is_ok().into(), Ordering::Relaxed);
            }
        });
        wait_until("the flood", || sent.load(Ordering::Relaxed) > 1000);
        let socket = lab.pod.socket(lab.service);
        let answered = (0..300).filter(|&id| exchange(&socket, lab.service, id)).count();
        done.store(true, Ordering::Relaxed);
        assert_eq!(answered, 300);
    });
    trace.healthy(300);
}
