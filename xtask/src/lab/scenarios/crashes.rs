//! Tests how whydns ends, in good order or not. Nothing of its own may stay, nothing else may be
//! removed, and no packet may be lost.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use nix::sys::signal::Signal;
use serde_json::json;

use super::scenarios;
use crate::lab::{
    Lab,
    agent::Agent,
    clients::exchange,
    patience, wait_until,
    whydns::{Process, binary},
    with_cleanup,
};

scenarios! {
    an_exit_on_a_signal_leaves_nothing_attached: V4, BothKernels, quick(v4);
    exits_in_any_order_leave_nothing_attached: V4, Nothing;
    only_the_leftovers_of_a_crash_are_removed: V4, BothKernels, quick(v4, vm);
    a_crash_under_load_loses_no_packet: V4, BothKernels;
    a_restart_under_load_loses_no_packet: V4, Nothing;
    a_trace_beside_the_agent_takes_nothing_from_it: V4, Nothing;
}

/// Returns the number of programs on the uplink and the pod's veth, and the number of clsact qdiscs
/// on the node.
pub fn attached(lab: &Lab) -> (usize, usize) {
    let programs = lab.node.all_programs("eth0") + lab.node.all_programs(&lab.pod.interface);
    (programs, lab.node.clsact_qdiscs())
}

/// Returns whydns's flags for each way of attaching that this kernel has.
pub fn ways_to_attach(lab: &Lab) -> &'static [&'static str] {
    if lab.node.has_tcx() { &["", "--disable tcx"] } else { &[""] }
}

/// Runs `whydns cleanup` on the node, and returns what it printed.
#[track_caller]
fn clean_up(lab: &Lab) -> String {
    lab.node.run(&format!("{} cleanup", binary()))
}

fn an_exit_on_a_signal_leaves_nothing_attached(lab: &Lab) {
    for (signal, flags) in [(Signal::SIGINT, ""), (Signal::SIGTERM, "--disable tcx")] {
        for (command, ready) in [("trace", "~Tracing DNS"), ("agent", "~is capturing")] {
            let mut whydns = Process::spawn(&mut lab.node.whydns(&format!("{command} {flags}")));
            whydns.expect(json!(ready));
            assert_eq!((attached(lab).0, lab.pod.ask(lab.service, 1)), (4, 1));
            whydns.signal(signal);
            assert_eq!((whydns.wait().code(), attached(lab)), (Some(0), (0, 0)));
        }
    }
}

fn only_the_leftovers_of_a_crash_are_removed(lab: &Lab) {
    let crash = || {
        let mut trace = lab.trace_with("--disable tcx");
        trace.process.signal(Signal::SIGKILL);
        trace.process.wait();
        assert_eq!(lab.pod.ask(lab.service, 1), 1);
    };
    crash();
    assert_eq!(attached(lab).0, 4);
    let survivor = lab.trace_with("--disable tcx");
    assert_eq!(attached(lab).0, 4);
    crash();
    assert!(clean_up(lab).contains("Removed 5 "));
    assert_eq!((attached(lab).0, lab.pod.ask(lab.service, 1)), (4, 1));
    survivor.healthy(2);
    assert_eq!(attached(lab), (0, 0));

    // A qdisc that someone else made is not a leftover, even if it is empty.
    lab.node.run("tc qdisc add dev eth0 clsact");
    crash();
    clean_up(lab);
    assert_eq!(attached(lab), (0, 1));
}

fn exits_in_any_order_leave_nothing_attached(lab: &Lab) {
    let maker = lab.trace_with("--disable tcx");
    let guest = lab.trace_with("--disable tcx");
    maker.found_only(&[]);
    assert_eq!((attached(lab).0, lab.pod.ask(lab.service, 1)), (4, 1));
    guest.healthy(1);
    assert_eq!(attached(lab), (0, 0));
}

/// Runs `work` while the pod asks without a pause, and checks that every query is answered.
fn without_losing_a_packet(lab: &Lab, work: impl FnOnce()) {
    let socket = lab.pod.socket(lab.service);
    let done = AtomicBool::new(false);
    socket.set_read_timeout(Some(patience())).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            for id in (0..=u16::MAX).cycle().take_while(|_| !done.load(Ordering::Relaxed)) {
                assert!(exchange(&socket, lab.service, id), "a query was lost");
            }
        });
        with_cleanup(work, || done.store(true, Ordering::Relaxed));
    });
}

fn a_crash_under_load_loses_no_packet(lab: &Lab) {
    for flags in ways_to_attach(lab) {
        let crash = |mut agent: Agent<'_>| {
            await_traffic(&agent);
            agent.signal(Signal::SIGKILL);
            agent.process.wait();
        };
        // The first agent starts before the traffic, because the kernel drops packets while it adds
        // a qdisc.
        let first = lab.agent(flags);
        without_losing_a_packet(lab, || {
            crash(first);
            crash(lab.agent(flags));
        });
        let trace = lab.trace_with(flags);
        assert_eq!((attached(lab).0, lab.pod.ask(lab.service, 5)), (4, 5));
        assert!(trace.healthy(5).iter().all(|query| query["attempts"] == 1));
        assert_eq!(attached(lab), (0, 0));
    }
}

fn await_traffic(agent: &Agent<'_>) {
    wait_until("traffic to be counted", || agent.metric("whydns_queries_total") > 200);
}

fn a_restart_under_load_loses_no_packet(lab: &Lab) {
    for flags in ways_to_attach(lab) {
        let flags = format!("{flags} --keep-qdiscs");
        lab.agent(&flags).stop();
        without_losing_a_packet(lab, || {
            for _ in 0..2 {
                let agent = lab.agent(&flags);
                await_traffic(&agent);
                agent.stop();
            }
        });
    }
    assert_eq!(attached(lab), (0, 3));
    clean_up(lab);
    assert_eq!(attached(lab), (0, 0));
}

fn a_trace_beside_the_agent_takes_nothing_from_it(lab: &Lab) {
    let ways = ways_to_attach(lab);
    let pairs = ways.iter().flat_map(|first| ways.iter().map(move |second| (first, second)));
    for (agent_flags, trace_flags) in pairs {
        let agent = lab.agent(agent_flags);
        let trace = lab.trace_with(trace_flags);
        assert_eq!(lab.pod.ask(lab.service, 5), 5);
        trace.healthy(5);
        assert_eq!(lab.pod.ask(lab.service, 2), 2);
        agent.await_metric(r#"whydns_queries_total "ok""#, 7);
        assert_eq!([agent.metric("whydns_queries_total"), agent.metric("events_lost")], [7, 0]);
        agent.stop();
        assert_eq!(attached(lab), (0, 0));
    }
}
