//! Tests the agent's log of lookups.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use serde_json::{Value, json};

use super::scenarios;
use crate::lab::{Lab, pattern::fits, servers::DB, wait_until, whydns::Process};

// An emulated machine may never reach the log's limit of 500 lookups a second.
scenarios! {
    the_log_has_the_failures_and_counts_what_it_leaves_out: V4, Tools, quick(v4);
}

fn the_log_has_the_failures_and_counts_what_it_leaves_out(lab: &Lab) {
    let agent =
        |mode| lab.node.whydns(&format!("agent --cluster-dns {} --query-log {mode}", lab.service));
    let metrics = || lab.node.stdout_of("curl --silent 127.0.0.1:9653/metrics");
    let failures = Process::spawn(&mut agent("Failures"));
    wait_until("the agent", || metrics().contains("whydns_build_info"));
    assert!(lab.pod.resolves(DB) && !lab.pod.resolves("gone.shop.svc.cluster.local."));
    failures.expect(json!({"type": "lookup", "name": "gone.shop.svc.cluster.local", "client": {"ip": lab.pod.ip}}));
    assert_eq!(failures.seen(&json!({"outcome": "resolved"})).len(), 0);
    drop(failures);
    wait_until("the agent to end", || metrics().is_empty());

    // Nobody reads this one's log until the queries have all been counted.
    let mut all = agent("all").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("the agent", || metrics().contains("whydns_build_info"));
    let asked = lab.dnsperf("-l 4 -Q 1500").answered;
    let lookups = || crate::lab::metrics::sum(&metrics(), "whydns_lookups_total");
    wait_until("every lookup to be counted", || lookups() >= asked);
    let mut unaccounted = lookups();
    let mut reasons = std::collections::BTreeSet::new();
    let mut lines = BufReader::new(all.stdout.take().unwrap()).lines();
    while unaccounted > 0 {
        let record: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
        assert!(
            fits(&record, &json!({"type": "gap"})) || record["addresses"][0].is_string(),
            "{record}"
        );
        unaccounted -= record["records_lost"].as_u64().unwrap_or(1);
        reasons.extend(record["reason"].as_str().map(String::from));
    }
    assert_eq!(Vec::from_iter(reasons), ["rate_limit", "slow_reader"]);
    all.kill().unwrap();
    all.wait().unwrap();
}
