//! Times findings from outside, with the default query timeout, against the deadlines that are promised for them.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{containing, scenarios};
use crate::lab::{
    Lab, wait_until,
    whydns::{Process, Trace},
};

scenarios! {
    a_trace_meets_them: V4, Long;
    an_agent_that_nobody_follows_meets_them: V4, Long;
}

fn a_trace_meets_them(lab: &Lab) {
    let trace = Trace::start(&lab.node, &format!("trace --cluster-dns {}", lab.service));
    time_findings(lab, &trace.process, |kind, state| json!({"kind": kind, "state": state}));
}

/// Such an agent sleeps through healthy traffic, so the kernel programs have to wake it.
fn an_agent_that_nobody_follows_meets_them(lab: &Lab) {
    let agent = lab.agent("");
    time_findings(lab, &agent, |kind, state| {
        containing(if state == "open" { kind } else { "resolved id=" }).into()
    });
}

/// `line` gives the pattern of what `whydns` prints when a finding of some kind enters some state.
fn time_findings(lab: &Lab, whydns: &Process, line: fn(&str, &str) -> Value) {
    let measure = |kind: &str, state: &str, since: Instant, limit: u64| {
        let took = whydns.nth(1, &line(kind, state)).0.duration_since(since);
        println!("measured: {kind} was {state} after {} ms", took.as_millis());
        assert!(took < Duration::from_millis(limit));
    };
    // This sleep is the calm from which each fault is to wake whydns.
    let after_a_calm = || {
        assert_eq!(lab.pod.ask(lab.service, 1), 1);
        thread::sleep(Duration::from_millis(2500));
        Instant::now()
    };
    after_a_calm();
    lab.node.drop_forwarded_queries();
    let sent = Instant::now();
    let _sockets = lab.pod.send(lab.service, 1);
    measure("dropped_on_node", "open", sent, 250);
    lab.node.open_firewall();
    let fixed = Instant::now();
    wait_until("the finding to resolve", || {
        assert_eq!(lab.pod.ask(lab.service, 1), 1);
        !whydns.seen(&line("dropped_on_node", "resolved")).is_empty()
    });
    measure("dropped_on_node", "resolved", fixed, 10_000);

    let stray = lab.node.pod();
    let wrong = lab.family.ip(250, 10);
    stray.use_nameservers(&[wrong]);
    let sent = after_a_calm();
    let _sockets = stray.send(wrong, 1);
    measure("wrong_nameserver", "open", sent, 250);

    lab.block(&lab.dns);
    let timed_out = Instant::now() + Duration::from_secs(5);
    let _sockets = lab.pod.send(lab.service, 3);
    measure("path_blocked", "open", timed_out, 1000);
}
