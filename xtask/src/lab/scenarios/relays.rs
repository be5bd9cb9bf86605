//! Tests that a resolver's answers are joined with what it asked upstream, and compared over time.

use serde_json::{Value, json};

use super::{containing, scenarios};
use crate::lab::{
    Lab,
    servers::{self, DB, EXTERNAL, TARDY},
};

scenarios! {
    fresh_cached_and_own_answers_are_told_apart: EACH, Tools;
    a_node_local_cache_is_followed_too: V4, Tools;
    an_upstream_that_refuses_the_pods_range_is_named: V4, Tools;
    an_upstream_that_wavers_is_a_notice: V4, Tools;
    a_replica_that_keeps_a_deleted_service_is_not_cleared: V4, Tools;
}

fn fresh_cached_and_own_answers_are_told_apart(lab: &Lab) {
    let caching = format!("example.com {{\ncache 30\nforward . {}\n}}\n", lab.vpc_resolver);
    let resolver = lab.resolver_with(&caching);
    lab.node.route_service(&[&resolver]);
    let near = lab.trace();
    let far = lab.trace_on(&lab.far, "--query-timeout 5s");
    let mut asked = 0;
    let mut ask = |arguments: &str| -> Value {
        assert!(lab.pod.dig(&format!("+time=5 {arguments}")).contains("status: N"));
        asked += 1;
        far.queries(asked, json!({"leg": "server"}))
    };
    let fresh = ask(EXTERNAL);
    assert_eq!(
        (&fresh["answered_from"], &fresh["upstream"]["ip"]),
        (&json!("upstream"), &json!(lab.vpc_resolver))
    );
    assert_eq!(ask(EXTERNAL)["answered_from"], "cache");
    assert_eq!(ask(DB)["answered_from"], "cluster_zone");
    assert_eq!(ask("+tcp none.example.com")["upstream"]["rcode"], "NXDOMAIN");
    assert_eq!(ask("none.example.com")["answered_from"], "cache");
    let tardy = ask(TARDY);
    assert!(tardy["upstream"]["latency_us"].as_u64().unwrap() >= 800_000, "{tardy}");
    // The client's own node cannot know any of this.
    near.queries(5, json!({"verdict": "ok"}));
    assert_eq!(near.process.seen(&json!({"answered_from": "~"})), [] as [Value; 0]);
}

fn a_node_local_cache_is_followed_too(lab: &Lab) {
    let cache = lab.family.node_local_cache();
    lab.node.ip(&format!("addr add {cache} dev lo"));
    servers::coredns_bound(&lab.node, cache, lab.vpc_resolver);
    let trace = lab.trace();
    assert!(lab.pod.dig(&format!("@{cache} {EXTERNAL}")).contains("192.0.2.80"));
    trace.query(
        json!({"leg": "client", "answered_from": "upstream", "upstream": {"ip": lab.vpc_resolver}}),
    );
}

fn an_upstream_that_refuses_the_pods_range_is_named(lab: &Lab) {
    let acl = format!("corp.test {{\nacl {{\nblock net {}\n}}\nwhoami\n}}\n", lab.family.subnet(1));
    let upstream = lab.resolver_with(&acl);
    let resolver = lab.node.pod();
    servers::coredns(&resolver, resolver.ip, 53, upstream.ip);
    lab.node.route_service(&[&resolver]);
    let trace = lab.trace();
    assert!(lab.node.dig(&format!("@{} wiki.corp.test", upstream.ip)).contains("NOERROR"));
    (0..5).for_each(|_| assert!(lab.pod.dig("wiki.corp.test").contains("REFUSED")));
    trace.finding(json!({"reason": "refused", "leg": "upstream", "next_step": "~ACLs"}));
    let message = containing(format!("passed the latest on from its upstream {}", upstream.ip));
    trace.finding(json!({"reason": "refused", "leg": "client", "message": message}));
}

/// Two servers behind one address differ, so the one backend seems to change its mind.
fn an_upstream_that_wavers_is_a_notice(lab: &Lab) {
    let knowing = lab.resolver_with(&servers::block("corp.test", "wiki A 192.0.2.7\n"));
    let both = format!(
        "corp.test {{\nforward . {} {} {{\npolicy round_robin\n}}\n}}\n",
        knowing.ip, lab.vpc_resolver
    );
    let resolver = lab.resolver_with(&both);
    lab.node.route_service(&[&resolver]);
    let trace = lab.trace();
    let found = (0..20).filter(|_| lab.pod.dig("wiki.corp.test").contains("192.0.2.7")).count();
    assert_eq!(found, 10);
    trace.finding(json!({"reason": "inconsistent", "severity": "notice", "message": "~keeps confirming in between"}));
}

/// A zone file stands in for the watch that an old CoreDNS could lose.
fn a_replica_that_keeps_a_deleted_service_is_not_cleared(lab: &Lab) {
    let stale = lab.resolver_with(&servers::block("old.svc.cluster.local", "db A 172.20.9.9\n"));
    lab.node.route_service(&[&stale, &lab.dns]);
    let trace = lab.trace();
    (0..20).for_each(|_| _ = lab.pod.dig("db.old.svc.cluster.local"));
    trace.finding(json!({"reason": "inconsistent", "next_step": "~the other if it was deleted"}));
}
