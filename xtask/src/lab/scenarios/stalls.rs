//! Tests that whydns does not blame the network when it is paused or the clock jumps.

use std::{thread, time::Duration};

use nix::{sys::time::TimeSpec, time::ClockId};
use serde_json::json;

use super::scenarios;
use crate::lab::{
    Lab, clients,
    crowd::Crowd,
    servers::{DB, answer_to},
    usage, wait_until,
    whydns::Trace,
};

scenarios! {
    a_stall_that_overflows_the_ring_blames_no_path: V4, Quiet, quick(v4);
    a_capture_thread_that_is_held_up_loses_nothing: V4, Quiet, quick(v4);
    a_hold_up_past_the_limit_is_counted_and_blames_no_path: V4, Quiet;
    a_stall_longer_than_the_timeout_raises_nothing: V4, BothKernels;
    a_jump_of_the_clock_raises_nothing: V4, Vm;
    an_api_server_that_falls_silent_is_a_blind_spot: V4, Long;
}

fn a_stall_that_overflows_the_ring_blames_no_path(lab: &Lab) {
    let mut trace = lab.trace_with("--failures");
    trace.process.pause();
    // This is more traffic than the ring holds, and it lasts longer than the timeout.
    assert_eq!(lab.dnsperf("-n 3 -Q 20000 -q 20").answered, 30_000);
    // The node's own queries find no room even in the part of the ring that is kept from a flooding
    // pod.
    assert_eq!(lab.node.ask(lab.service, 20), 20);
    trace.process.resume();
    trace.finding(json!({"kind": "blind_spot", "reason": "capture_loss"}));
    // Once this query has timed out, so has every query of which the stall lost a part.
    lab.node.ask("192.0.2.1".parse().unwrap(), 1);
    trace.query(json!({"nameserver": "192.0.2.1"}));
    let earlier = trace.process.seen(&json!({"type": "query", "nameserver": lab.service}));
    assert!(earlier.iter().all(|query| query["reason"] == "capture_loss"), "{earlier:?}");
    // The queries that fitted into the first three quarters of the ring are judged as usual.
    let summary = trace.stop();
    assert!(
        summary["events_lost"].as_u64() > Some(0)
            && summary["verdicts"]["ok"].as_u64() > Some(9_000),
        "{summary}"
    );
    assert!(trace.process.seen(&json!({"kind": "path_blocked"})).is_empty());
}

/// The kernel holds that thread up like this while it deletes many pods' interfaces.
fn a_capture_thread_that_is_held_up_loses_nothing(lab: &Lab) {
    let leaver = lab.node.pod();
    let agent = lab.agent("");
    let trace = lab.trace_with(&format!("--name {DB}"));
    agent.with_capture_held_up(|| {
        trace.process.with_capture_held_up(|| {
            assert_eq!(lab.dnsperf("-n 3 -Q 10000 -q 20").answered, 30_000);
            assert_eq!(leaver.ask(lab.service, 1), 1);
            lab.node.ip(&format!("link del {}", leaver.interface));
        });
    });
    agent.await_metric(r#"whydns_queries_total "ok""#, 30_001);
    assert_eq!(agent.metric("events_lost_total"), 0);
    // The last query of a pod that left meanwhile is still known to be its own.
    trace.first_query(json!({"client": {"interface": leaver.interface}}));
    trace.healthy(1);
}

fn a_hold_up_past_the_limit_is_counted_and_blames_no_path(lab: &Lab) {
    let agent = lab.agent("");
    let heap = usage::heap(agent.pid());
    agent.with_capture_held_up(|| {
        assert_eq!(lab.dnsperf("-n 10 -Q 15000 -q 20").answered, 100_000);
    });
    wait_until("the loss to be counted", || agent.metric("events_lost_total") > 0);
    // Once this query has timed out, so has every query of which the hold-up lost a part.
    let lost = || agent.metric(r#"whydns_queries_total "lost_in_network""#);
    lab.node.ask("192.0.2.1".parse().unwrap(), 1);
    wait_until("the last query to time out", || lost() > 0);
    assert_eq!(lost(), 1);
    let answered = agent.metric(r#"whydns_queries_total "ok""#);
    let peak = usage::peak(agent.pid()).unwrap();
    println!("measured: {answered} queries kept, with {peak:.0} MiB resident at the most");
    assert!(answered > 50_000 && peak < 160.0);
    wait_until("the memory to be given back", || usage::heap(agent.pid()) < heap + 8.0);
}

/// Calls `interrupt` after three queries have reached a resolver, and then has the resolver reply
/// at once.
fn between_query_and_reply(lab: &Lab, interrupt: impl FnOnce()) {
    let resolver = lab.far.pod();
    let server = resolver.listen(resolver.ip);
    lab.node.route_service(&[&resolver]);
    let sockets = lab.pod.send(lab.service, 3);
    let receive = |()| {
        let mut query = [0; 512];
        server
            .recv_from(&mut query)
            .map(|(len, client)| (answer_to(&query[..len]), client))
            .unwrap()
    };
    let replies = [(); 3].map(receive);
    interrupt();
    replies.iter().for_each(|(reply, client)| _ = server.send_to(reply, client).unwrap());
    assert_eq!(clients::answered(&sockets), 3);
}

/// Returns once `trace` has taken in everything that has been sent so far. It sends a query from
/// the node as a marker, and `count` is the number of markers including this one.
fn catch_up(lab: &Lab, trace: &Trace, count: usize) {
    assert_eq!(lab.node.ask(lab.vpc_resolver, 1), 1);
    trace.queries(count, json!({"leg": "node"}));
}

fn a_stall_longer_than_the_timeout_raises_nothing(lab: &Lab) {
    let trace = lab.trace();
    between_query_and_reply(lab, || {
        catch_up(lab, &trace, 1);
        trace.process.pause();
    });
    // This sleep is the stall that is being tested.
    thread::sleep(lab.timeout() * 2);
    trace.process.resume();
    trace.healthy(4);
}

fn a_jump_of_the_clock_raises_nothing(lab: &Lab) {
    const HOUR: i64 = 3600;
    assert!(crate::lab::in_vm(), "the clock is the whole machine's");
    let trace = lab.trace();
    for (round, jump) in [(1, HOUR), (2, -HOUR)] {
        between_query_and_reply(lab, || {
            let now = ClockId::CLOCK_REALTIME.now().unwrap();
            ClockId::CLOCK_REALTIME.set_time(now + TimeSpec::new(jump, 0)).unwrap();
            catch_up(lab, &trace, round);
        });
    }
    trace.healthy(8);
}

/// Nothing closes the agent's connections, so it can only find out by asking again.
fn an_api_server_that_falls_silent_is_a_blind_spot(lab: &Lab) {
    let crowd = Crowd::new(lab);
    let agent = crowd.agent("");
    lab.router.nft("insert rule inet filter input tcp dport 6443 drop");
    let has_noticed = |_| {
        thread::sleep(Duration::from_secs(1));
        agent.metric("whydns_findings api_unreachable") == 1
    };
    assert!((0..200).any(has_noticed), "the agent still trusts its view");
    lab.router.nft("flush chain inet filter input");
    agent.await_metric("whydns_findings api_unreachable", 0);
}
