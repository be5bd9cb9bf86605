//! Tests that real clients' queries are grouped into lookups, and that each lookup is judged rightly.

use std::{thread, time::Duration};

use serde_json::{Value, json};

use super::{containing, scenarios};
use crate::lab::{
    Lab,
    clients::{Resolver, resolv_conf},
    network::Pod,
    pattern::{assert_fits, fits},
    sandbox,
    servers::{self, DB, DB_ADDRESS, EXTERNAL, reply_to},
    whydns::{Trace, answer_with_status},
};

scenarios! {
    three_libraries_at_once_get_one_record_for_each_lookup: V4, Quiet, quick(v4);
    a_second_nameserver_and_tcp_are_part_of_one_lookup: EACH, Tools;
    a_truncated_reply_that_musl_gives_up_on_is_named: V4, Tools;
    a_lone_dot_in_the_search_list_is_named: V4, Tools;
    an_empty_reply_that_stops_musl_is_named: V4, Tools;
    a_refusal_under_a_search_domain_is_named: V4, Tools;
    a_denial_of_aaaa_that_misleads_musl_is_named: V4, Tools;
    another_cluster_domain_is_named: V4, Tools;
    a_service_that_is_asked_of_the_nodes_resolver_is_named: V4, Tools;
    a_wildcard_is_a_fault_only_where_it_captures_outside_names: V4, Tools;
    the_upstream_that_lacks_a_zone_is_named: V4, Tools;
    an_oversize_reply_is_named_with_both_sizes: V4, Tools;
    each_library_reads_odd_files_as_check_says: V4, Tools;
}

/// Gives the lab's pod the kubelet's resolv.conf, with `more` search domains.
fn use_search_list(lab: &Lab, more: &str) {
    let search = "search shop.svc.cluster.local svc.cluster.local cluster.local";
    lab.pod.set_resolv_conf(&resolv_conf(
        &[lab.service],
        &format!("{search} {more}\noptions ndots:5"),
    ));
}

/// Points the Service at a CoreDNS that also has these server `blocks`.
fn serve_also(lab: &Lab, blocks: &str) -> Pod {
    let pod = lab.resolver_with(blocks);
    lab.node.route_service(&[&pod]);
    pod
}

impl Trace {
    /// Waits for `count` lookups that fit `pattern`, and returns the last.
    #[track_caller]
    fn lookups(&self, count: usize, mut pattern: Value) -> Value {
        pattern["type"] = "lookup".into();
        self.process.nth(count, &pattern).1
    }
}

/// This runs alone, because a client that other tests keep from the CPU between its A and its AAAA
/// query seems to make two lookups.
fn three_libraries_at_once_get_one_record_for_each_lookup(lab: &Lab) {
    const ROUNDS: usize = 5;
    use_search_list(lab, "ec2.internal");
    let pcap = sandbox::file("lookups.pcapng", "");
    let mut recording = lab.trace_with(&format!("--pcap {}", pcap.display()));
    let mut trace = lab.trace_with("--lookups");
    let agent = lab.agent("");
    let db = json!({"name": "db", "outcome": "resolved", "resolved_as": format!("{DB}."), "addresses": [DB_ADDRESS], "queries": 2});
    let tried = [
        "ledger.shop.svc.cluster.local.",
        "ledger.svc.cluster.local.",
        "ledger.cluster.local.",
        "ledger.ec2.internal.",
        "ledger.",
    ];
    let expected = [
        json!({"name": EXTERNAL, "outcome": "resolved", "cause": null, "queries": 10}),
        json!({"name": "db.shop", "outcome": "resolved", "queries": 4}),
        db,
        json!({"name": "ledger", "outcome": "not_found", "cause": "no_such_name", "tried": tried, "queries": 10}),
    ];
    let look_up_all = |library| {
        for lookup in expected.iter().cycle().take(ROUNDS * expected.len()) {
            let was_found = lab.pod.finds(library, lookup["name"].as_str().unwrap());
            assert_eq!(was_found, lookup["outcome"] == "resolved", "{library:?} {lookup}");
        }
    };
    // A file's search list is known only from its first whole search on.
    assert!(!lab.pod.resolves("first"));
    trace.lookups(1, json!({"name": "first"}));
    thread::scope(|scope| {
        Resolver::LIBRARIES.map(|library| scope.spawn(move || look_up_all(library))).map(drop)
    });

    let each = ROUNDS * Resolver::LIBRARIES.len();
    expected.iter().for_each(|lookup| _ = trace.lookups(each, lookup.clone()));
    trace.finding(json!({"kind": "lookup_failed", "severity": "notice", "names": ["ledger"]}));
    assert_fits(&trace.stop(), json!({"lookups": {"resolved": each * 3, "not_found": each + 1}}));
    assert_eq!(trace.process.seen(&json!({"type": "query"})).len(), 0);

    agent.await_metric("lookups_total not_found no_such_name", each as u64 + 1);
    agent.await_metric("lookups_total resolved", each as u64 * 3);
    agent.expect(json!("~kind=lookup_failed"));
    let public = format!("{:?} {:?}", agent.series(), agent.process.lines());
    assert!(!public.contains("ledger"), "{public}");

    recording.stop();
    let mut replay = Trace::start(&lab.node, &format!("trace --lookups --read {}", pcap.display()));
    replay.process.wait();
    let replayed = replay.process.seen(&json!({"type": "lookup"}));
    let counts =
        expected.each_ref().map(|it| replayed.iter().filter(|lookup| fits(lookup, it)).count());
    assert_eq!((counts, replayed.len()), ([each; 4], each * 4 + 1), "{replayed:#?}");
}

fn a_second_nameserver_and_tcp_are_part_of_one_lookup(lab: &Lab) {
    let many: String = (1..=99).map(|host| format!("many A 192.0.2.{host}\n")).collect();
    let _dns = serve_also(lab, &servers::block("corp.test", &many));
    let silent = lab.far.pod();
    silent.serve(silent.ip, |_| None);
    lab.pod.set_resolv_conf(&resolv_conf(&[silent.ip, lab.service], ""));
    let mut trace = lab.trace_with(&format!("--lookups --allow-nameserver {}", silent.ip));
    for (at, library) in Resolver::LIBRARIES.into_iter().enumerate() {
        assert!(lab.pod.finds(library, &format!("{DB}.")), "{library:?}");
        assert_fits(
            &trace.lookups(at + 1, json!({})),
            json!({"name": DB, "outcome": "resolved", "queries": 4}),
        );
    }
    assert_fits(&trace.stop(), json!({"lookups": {"resolved": 3}}));

    lab.pod.use_nameservers(&[lab.service]);
    let mut trace = lab.trace_with("--lookups");
    assert!(lab.pod.finds(Resolver::Go, "many.corp.test."));
    assert_fits(&trace.lookups(1, json!({})), json!({"outcome": "resolved", "queries": 3}));
    // glibc starts over with a larger buffer until so many addresses fit, which makes more lookups.
    assert!(lab.pod.finds(Resolver::Glibc, "many.corp.test."));
    trace.lookups(2, json!({}));
    trace.stop();
    for lookup in trace.process.seen(&json!({"type": "lookup"})) {
        assert_eq!(lookup["addresses"].as_array().unwrap().len(), 99, "{lookup}");
    }
}

fn a_truncated_reply_that_musl_gives_up_on_is_named(lab: &Lab) {
    // CoreDNS leaves as many answers in a truncated reply as fit. Others, such as Unbound, leave none.
    let server = lab.far.pod();
    server.serve(server.ip, |query| {
        let mut reply = reply_to(query);
        reply[2] |= 0x02;
        // glibc passes over a server that does not offer recursion.
        reply[3] |= 0x80;
        Some((Duration::ZERO, reply))
    });
    lab.node.route_service(&[&server]);
    let trace = lab.trace_with("--lookups");
    (0..3).for_each(|_| assert!(!lab.pod.finds(Resolver::Musl, EXTERNAL)));
    trace.lookups(3, json!({"outcome": "failed", "cause": "truncated_no_retry"}));
    trace.finding(json!({"kind": "lookup_failed", "reason": "truncated_no_retry"}));
    // glibc does ask over TCP, where nothing listens.
    assert!(!lab.pod.finds(Resolver::Glibc, EXTERNAL));
    assert_fits(&trace.lookups(4, json!({})), json!({"cause": "resolver_unavailable"}));
}

/// Checks that only musl fails to find `name`, and that its lookups are a fault which fits `pattern`.
#[track_caller]
fn fails_only_with_musl(lab: &Lab, name: &str, pattern: Value) {
    let trace = lab.trace_with("--lookups");
    for library in [Resolver::Glibc, Resolver::Go] {
        (0..3).for_each(|_| assert!(lab.pod.finds(library, name), "{library:?}"));
    }
    trace.lookups(6, json!({"name": name, "outcome": "resolved"}));
    assert_eq!(trace.process.seen(&json!({"kind": "lookup_failed"})), [] as [Value; 0]);
    (0..3).for_each(|_| assert!(!lab.pod.finds(Resolver::Musl, name)));
    trace.lookups(3, json!({"name": name, "outcome": "not_found", "cause": pattern["reason"]}));
    assert_fits(&trace.finding(json!({"kind": "lookup_failed", "severity": "fault"})), pattern);
    trace.found_only(&["lookup_failed"]);
}

fn a_lone_dot_in_the_search_list_is_named(lab: &Lab) {
    use_search_list(lab, ".");
    fails_only_with_musl(
        lab,
        EXTERNAL,
        json!({"reason": "search_aborted", "message": "~lone dot"}),
    );
}

fn an_empty_reply_that_stops_musl_is_named(lab: &Lab) {
    let _dns = serve_also(lab, "corp.test {\ntemplate IN ANY {\nrcode NOERROR\n}\n}\n");
    use_search_list(lab, "corp.test");
    let message = "~empty NOERROR under the search domain corp.test";
    fails_only_with_musl(lab, EXTERNAL, json!({"reason": "search_aborted", "message": message}));
}

fn a_refusal_under_a_search_domain_is_named(lab: &Lab) {
    let _dns = serve_also(lab, "isp.test {\ntemplate IN ANY {\nrcode REFUSED\n}\n}\n");
    use_search_list(lab, "isp.test");
    let trace = lab.trace_with("--lookups");
    for _ in 0..4 {
        assert!(!lab.pod.finds(Resolver::Musl, DB));
        assert!(lab.node.dig(&format!("@{} {EXTERNAL}", lab.service)).contains("192.0.2.80"));
    }
    let message = "~an error under the search domain isp.test";
    let cause =
        trace.finding(json!({"reason": "search_aborted", "severity": "fault", "message": message}));
    trace.finding(json!({"reason": "refused", "caused_by": cause["id"]}));
    trace.lookups(4, json!({"name": DB, "outcome": "failed", "cause": "search_aborted"}));
}

fn a_denial_of_aaaa_that_misleads_musl_is_named(lab: &Lab) {
    let block = servers::block("corp.test", "wiki A 192.0.2.7\n");
    let _dns = serve_also(lab, &block.replace("{\n", "{\ntemplate IN AAAA {\nrcode NXDOMAIN\n}\n"));
    use_search_list(lab, "corp.test");
    fails_only_with_musl(lab, "wiki", json!({"reason": "mixed_denial"}));
}

fn another_cluster_domain_is_named(lab: &Lab) {
    use_search_list(lab, "");
    let trace = lab.trace_with("--lookups");
    assert!(!lab.pod.resolves("gone.shop.svc.cluster.local"));
    trace.lookups(1, json!({"cause": "no_such_name"}));
    (0..3).for_each(|_| assert!(!lab.pod.resolves("db.shop.svc.prod.local")));
    let finding = json!({"kind": "lookup_failed", "reason": "wrong_cluster_domain"});
    let real = json!({"severity": "notice", "message": "~which is cluster.local"});
    assert_fits(&trace.finding(finding.clone()), real);
    trace.found_only(&["lookup_failed"]);

    let search = "search shop.svc.prod.local svc.prod.local prod.local\noptions ndots:5";
    lab.pod.set_resolv_conf(&resolv_conf(&[lab.service], search));
    let trace = lab.trace_with("--lookups");
    (0..3).for_each(|_| assert!(!lab.pod.resolves("db")));
    assert_fits(
        &trace.finding(finding),
        json!({"severity": "fault", "next_step": "~clusterDomain"}),
    );
}

fn a_service_that_is_asked_of_the_nodes_resolver_is_named(lab: &Lab) {
    let trace = lab.trace_with("--lookups");
    assert!(!lab.node.resolves("gone.example.com."));
    trace.lookups(1, json!({"cause": "no_such_name"}));
    (0..3).for_each(|_| assert!(!lab.node.resolves(DB)));
    trace.lookups(3, json!({"name": DB, "cause": "not_cluster_dns"}));
    trace.sole_finding(json!({"kind": "lookup_failed", "next_step": "~ClusterFirstWithHostNet"}));
}

fn a_wildcard_is_a_fault_only_where_it_captures_outside_names(lab: &Lab) {
    let _dns = serve_also(lab, &servers::block("corp.test", "* A 192.0.2.66\n"));
    use_search_list(lab, "corp.test");
    let trace = lab.trace_with("--lookups");
    for meant in
        ["wiki", "api.dev", "shop.eu", "www.example.com.", "a.com.corp.test.", "b.org.corp.test."]
    {
        assert!(lab.pod.resolves(meant));
    }
    trace.lookups(6, json!({"outcome": "resolved"}));
    assert_eq!(trace.process.seen(&json!({"type": "finding"})), [] as [Value; 0]);
    assert!(lab.pod.resolves(EXTERNAL) && lab.pod.resolves("api.example.org"));
    let message = "~the address 192.0.2.66 under the search domain corp.test";
    trace.sole_finding(json!({"kind": "wrong_answer", "reason": "search_wildcard", "severity": "fault", "message": message}));
}

fn the_upstream_that_lacks_a_zone_is_named(lab: &Lab) {
    let upstreams = ["geo A 192.0.2.1\ndb A 192.0.2.9\n", "geo A 192.0.2.2\n"].map(|records| {
        let pod = lab.far.pod();
        servers::coredns_with(
            &pod,
            pod.ip,
            lab.vpc_resolver,
            &servers::block("corp.test", records),
        );
        pod
    });
    let [knowing, lacking] = &upstreams;
    let near = lab.node.pod();
    let forward = format!("corp.test {{\nforward . {} {}\n}}\n", knowing.ip, lacking.ip);
    servers::coredns_with(&near, near.ip, lab.vpc_resolver, &forward);
    lab.node.route_service(&[&near]);
    let trace = lab.trace();
    let found = |name| (0..40).filter(|_| lab.pod.dig(name).contains("NOERROR")).count();
    assert_eq!(found("geo.corp.test"), 40);
    trace.queries(40, json!({"leg": "client"}));
    assert_eq!(trace.process.seen(&json!({"type": "finding"})), [] as [Value; 0]);
    assert!((1..40).contains(&found("db.corp.test")));
    trace.finding(
        json!({"reason": "inconsistent", "backend": {"ip": lacking.ip}, "names": ["db.corp.test"]}),
    );
    let blamed = trace.process.seen(&json!({"kind": "wrong_answer"}));
    assert!(blamed.iter().all(|it| it["backend"]["ip"] == json!(lacking.ip)), "{blamed:#?}");
}

fn an_oversize_reply_is_named_with_both_sizes(lab: &Lab) {
    // CoreDNS keeps to the size, so a stand-in sends 41 addresses whatever the query offered.
    let server = lab.far.pod();
    server.serve(server.ip, |query| {
        let question_end = 12 + query[12..].iter().position(|&byte| byte == 0)? + 5;
        let mut reply = reply_to(&query[..question_end]);
        reply[7] = 41;
        reply[11] = 0;
        reply.extend((0..41).flat_map(|n| [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4, 192, 0, 2, n]));
        Some((Duration::ZERO, reply))
    });
    lab.node.route_service(&[&server]);
    let trace = lab.trace();
    assert!(lab.pod.dig(DB).contains("ANSWER: 41"));
    trace.healthy(1);
    let trace = lab.trace();
    lab.pod.dig(&format!("+noedns {DB}"));
    trace.query(json!({"verdict": "ok"}));
    let message = "~699 bytes, where the query offered to take 512";
    trace.sole_finding(json!({"kind": "bad_reply", "reason": "oversize", "message": message}));
}

/// Each file works in exactly those libraries that `check` does not name as the ones it trips up.
fn each_library_reads_odd_files_as_check_says(lab: &Lab) {
    let server = lab.service;
    let search = "search shop.svc.cluster.local";
    let long = "a.example ".repeat(24);
    for file in [
        format!("# A comment\nnameserver {server} # another\n{search}\noptions ndots:5 edns0\n"),
        format!("{search}\n"),
        format!("nameserver {server}\r\n{search}\n"),
        format!("nameserver {server}\n{search}\r\n"),
        format!("\u{feff}nameserver {server}\n{search}\n"),
        format!("NAMESERVER {server}\n{search}\n"),
        format!(" nameserver {server}\n{search}\n"),
        format!("nameserver {server}#x\n{search}\n"),
        format!("nameserver {server},10.0.0.2\n{search}\n"),
        format!("nameserver {server}\n{search}\nsearch example.com\n"),
        format!("nameserver {server}\n{search} {long}\n"),
        format!("nameserver {server}\n{search}\noptions ndots:five\n"),
    ] {
        lab.pod.set_resolv_conf(&file);
        let audit = answer_with_status(&mut lab.node.whydns("check -o json"), 0);
        let checks = audit["checks"].as_array().unwrap().iter();
        let about_the_pod =
            json!({"name": "resolv_conf", "message": containing(&lab.pod.interface)});
        let remarks: Vec<_> =
            checks.filter(|it| fits(it, &about_the_pod)).map(Value::to_string).collect();
        let is_named = |library: Resolver| {
            remarks.iter().any(|it| it.contains(library.name()) || it.contains("every library"))
        };
        let all = [Resolver::Glibc, Resolver::Musl, Resolver::Go, Resolver::Bind];
        let fails = all.map(|library| !lab.pod.finds(library, "db"));
        assert_eq!(all.map(is_named), fails, "{file:?} {remarks:?}");
    }
}
