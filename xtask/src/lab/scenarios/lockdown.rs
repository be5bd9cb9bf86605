//! Tests a kernel in lockdown. That cannot be undone, so this module is the last in the list.

use serde_json::json;

use super::scenarios;
use crate::lab::{Lab, blind_spots};

scenarios! {
    lockdown_is_explained_and_capture_goes_on: V4, Vm;
}

fn lockdown_is_explained_and_capture_goes_on(lab: &Lab) {
    // A kernel in lockdown loads no unsigned module, so those that are needed are loaded first.
    lab.block(&lab.dns);
    lab.trace().stop();
    lab.node.run("mount -t securityfs none /sys/kernel/security");
    std::fs::write(
        format!("/proc/{}/root/sys/kernel/security/lockdown", lab.node.pid),
        "confidentiality",
    )
    .unwrap();
    let trace = lab.trace();
    trace.assert_ready(
        json!({"blind_spots": blind_spots(vec![json!({"code": "no_drop_tracing", "message": "~lockdown"}), json!({"code": "no_kprobes"})])}),
    );
    assert_eq!(lab.pod.ask(lab.service, 3), 0);
    trace.finding(json!({"kind": "path_blocked"}));
    lab.allow_all();
    assert_eq!(lab.pod.ask(lab.service, 1), 1);
    trace.query(json!({"verdict": "ok"}));
}
