//! Tests that a recording of a live trace replays without root, with the same records.

use std::{fs, os::unix::fs::chown};

use serde_json::{Value, json};

use super::scenarios;
use crate::lab::{
    Lab, sandbox,
    servers::DB,
    whydns::{Process, binary_path},
};

scenarios! {
    a_recording_replays_without_root: EACH, Tools, quick(v4);
}

const NOBODY: u32 = 65534;

fn a_recording_replays_without_root(lab: &Lab) {
    let recording = format!("{}/live.recording", sandbox::SCRATCH);
    let mut trace = lab.trace_with(&format!("--record {recording}"));
    assert!(lab.pod.resolves(DB) && lab.pod.finds_db_over_tcp());
    let misdirected = lab.node.pod();
    misdirected.use_nameservers(&[lab.vpc_resolver]);
    assert!(!misdirected.resolves(DB));
    trace.finding(json!({"kind": "wrong_nameserver"}));
    lab.node.ip(&format!("route add blackhole {}", lab.dns.ip));
    assert_eq!(lab.pod.ask(lab.service, 4), 0);
    trace.finding(json!({"kind": "dropped_on_node", "reason": "routing"}));
    lab.node.ip(&format!("route del blackhole {}", lab.dns.ip));
    lab.block(&lab.dns);
    assert_eq!(lab.pod.ask(lab.service, 6), 0);
    trace.finding(json!({"kind": "path_blocked"}));
    trace.stop();

    // The checkout may be in a folder that nobody but its owner can enter.
    let binary = format!("{}/whydns", sandbox::SCRATCH);
    fs::copy(binary_path(), &binary).unwrap();
    chown(&recording, Some(NOBODY), None).unwrap();
    let mut replay = Process::spawn(&mut lab.router.command(&format!(
        "env -u WHYDNS_RECORD setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups \
         {binary} trace --replay {recording} -o json"
    )));
    assert_eq!(replay.wait().code(), Some(0));
    let judgements = |process: &Process| -> Vec<Value> {
        let is_judgement = |line: &Value| line["type"] == "query" || line["type"] == "finding";
        process.lines().into_iter().filter(is_judgement).collect()
    };
    assert_eq!(judgements(&replay), judgements(&trace.process));
}
