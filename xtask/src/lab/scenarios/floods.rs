//! Tests whydns under floods. Its memory and findings must stay bounded, it must count the events
//! that it sheds, and other pods' queries must keep their records.

use std::{
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use serde_json::json;

use super::{containing, scenarios};
use crate::lab::{
    Lab, agent::Agent, crowd::Crowd, network::Pod, patience, raw, tests_release_build, usage,
    wait_until,
};

scenarios! {
    a_flood_of_each_kind_stays_within_bounds: V4, Quiet;
    a_flood_of_a_million_of_each_kind_stays_within_bounds: V4, Long;
    a_flood_leaves_the_ring_to_its_neighbours: V4, Quiet;
    a_flood_in_the_middle_of_a_pass_is_reported: V4, Quiet;
    a_flood_of_the_longest_packets_loses_no_event: V4, BothKernels, quick(v4);
}

/// The most resident memory that the release build may have.
const RESIDENT_LIMIT_MIB: f64 = 108.0;
/// The most heap that any build may have. It is what the limit above leaves after 17 MiB for the pages
/// of the release's binary and 16 for the ring, whose 8 MiB are mapped twice. A less optimised binary takes 26 to 36 MiB,
/// depending on how the kernel has cached it, so its resident memory says little about the product.
const HEAP_LIMIT_MIB: f64 = 75.0;

/// Makes a pod whose packets leave the node untracked and are dropped at the router.
fn noisy_pod(lab: &Lab) -> Pod {
    let pod = lab.node.pod();
    // Tracking would fill a hash table that the whole machine shares.
    lab.node.firewall("early", &format!("iifname {} notrack", pod.interface));
    lab.router.nft("add rule inet filter early ip saddr != 10.0.1.4 ip daddr { 172.20.0.0/16, 100.64.0.0/10 } drop");
    pod
}

/// Encodes a query whose name has one label that is unique to `n`, followed by `labels` labels of
/// 60 bytes.
fn unique_query(n: u32, labels: usize) -> Vec<u8> {
    let header = [(n >> 8) as u8, n as u8, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    let padding = [&[60][..], &[b'x'; 60]].concat().repeat(labels);
    [&header, format!("\x08{n:08}").as_bytes(), &padding, &[0, 0, 1, 0, 1]].concat()
}

/// Builds a query for a closed port on loopback. It never reaches a hook, but the kernel drops it.
fn undeliverable(n: u32) -> Vec<u8> {
    let closed = SocketAddr::from(([127, 0, 0, 1], 53));
    raw::udp(closed, closed, 0, &unique_query(n, 0))
}

/// A kind of flood: its name, and a function that builds its `n`th packet.
type Flood = (&'static str, Box<dyn Fn(u32) -> Vec<u8>>);

/// Returns every kind of flood, as `pod` would send it.
fn floods(lab: &Lab, pod: &Pod) -> [Flood; 6] {
    let ip = pod.ip;
    let service = SocketAddr::new(lab.service, 53);
    let from = move |n: u32| SocketAddr::new(ip, 1024 + (n % 60_013) as u16);
    let stranger = |n: u32| SocketAddr::from((Ipv4Addr::from_bits(0x6440_0000 + n), 53));
    let fragment = move |n: u32| {
        let packet =
            raw::udp(from(0), stranger(n / 60_000), 1 + (n / 2 % 60_000) as u16, &[0; 1392]);
        raw::unfinished(packet, (n % 2 * 1400) as u16)
    };
    [
        ("unique names", Box::new(move |n| raw::udp(from(n), service, 0, &unique_query(n, 0)))),
        (
            "long names",
            Box::new(move |n| raw::udp(from(n), service, 0, &unique_query(n, 1 + n as usize % 4))),
        ),
        ("nameservers", Box::new(move |n| raw::udp(from(n), stranger(n), 0, &unique_query(n, 0)))),
        ("half-open TCP", Box::new(move |n| raw::tcp(from(n), service, n, &[]))),
        // Each connection begins a message of 65,535 bytes, and then leaves gaps in it.
        (
            "gappy TCP",
            Box::new(move |n| raw::tcp(from(n % 9973), stranger(0), n / 9973 * 300, &[0xff; 200])),
        ),
        ("fragments", Box::new(fragment)),
    ]
}

/// Calls `send` for `count` packets while the lab's own pod sends ordinary queries. Checks that
/// each of those has its record, and that the agent stays within its bounds.
fn assert_withstands(lab: &Lab, agent: &Agent<'_>, what: &str, count: u32, send: impl Fn(u32)) {
    let answered = || agent.metric(r#"whydns_queries_total "team-0" "ok""#);
    let expected = answered() + u64::from(count / 10_000);
    let mut heap: f64 = 0.0;
    for n in 0..count {
        send(n);
        if n % 10_000 == 9_999 {
            assert_eq!(lab.pod.ask(lab.service, 1), 1);
            heap = heap.max(usage::heap(agent.pid()));
        }
    }
    wait_until("the neighbour's every query to have its record", || answered() == expected);
    heap = heap.max(usage::heap(agent.pid()));
    let shed = agent.metric("events_lost_total");
    let findings = agent.metric("whydns_findings");
    let peak = usage::peak(agent.pid()).unwrap();
    println!(
        "measured: {count} of {what}: {peak:.0} MiB at most, {heap:.0} MiB of heap, {shed} shed, \
         {findings} findings"
    );
    assert!(heap < HEAP_LIMIT_MIB && shed > 0 && findings < 100);
    assert!(peak < RESIDENT_LIMIT_MIB || !tests_release_build());
}

/// Sends `count` packets of each kind of flood to an agent of its own, and then all kinds at once
/// from three pods.
fn flood(lab: &Lab, count: u32) {
    let crowd = Crowd::new(lab);
    let noisy = [(); 3].map(|()| noisy_pod(lab));
    let sockets = noisy.each_ref().map(|pod| pod.raw());
    for (what, packet) in floods(lab, &noisy[0]) {
        let agent = crowd.agent("");
        assert_withstands(lab, &agent, what, count, |n| sockets[0].send(&packet(n)));
        agent.stop();
    }

    let agent = crowd.agent("");
    let heap_before = usage::heap(agent.pid());
    let kinds: Vec<_> = noisy
        .iter()
        .zip(&sockets)
        .flat_map(|(pod, socket)| floods(lab, pod).map(|(_, packet)| (socket, packet)))
        .collect();
    assert_withstands(lab, &agent, "all kinds from three pods", count * 2, |n| {
        let (socket, packet) = &kinds[n as usize % kinds.len()];
        socket.send(&packet(n / kinds.len() as u32));
    });
    if count >= 1_000_000 {
        // The agent remembers a query for half a minute after its timeout, in case a late reply
        // comes.
        std::thread::sleep(Duration::from_secs(35));
        wait_until("the memory to be given back", || usage::heap(agent.pid()) < heap_before + 25.0);
        println!(
            "measured: {heap_before:.0} MiB of heap before, {:.0} MiB after",
            usage::heap(agent.pid())
        );
    }
}

fn a_flood_of_each_kind_stays_within_bounds(lab: &Lab) {
    flood(lab, 100_000);
}

fn a_flood_of_a_million_of_each_kind_stays_within_bounds(lab: &Lab) {
    flood(lab, 1_000_000);
}

/// Pauses whydns while each flood lasts, because no sender on two cores is fast enough to fill the
/// ring otherwise.
fn a_flood_leaves_the_ring_to_its_neighbours(lab: &Lab) {
    let noisy = noisy_pod(lab);
    let other = lab.far.coredns();
    lab.block(&other);
    noisy.ip("link set lo up");
    let socket = noisy.raw();
    let floods = floods(lab, &noisy);
    let flood_named = |name| &*floods.iter().find(|(what, _)| *what == name).unwrap().1;
    let resolver = lab.far.pod();
    let client = SocketAddr::new(noisy.ip, 4000);
    let answering = SocketAddr::new(resolver.ip, 53);
    // The flood's own thread answers it. The kernel programs remember only the latest refused queries,
    // so with a server thread, the result would depend on how far the scheduler let that fall behind.
    let server = resolver.listen(resolver.ip);
    server.set_nonblocking(true).unwrap();
    let answer_what_has_come = || {
        let mut message = [0; 512];
        while let Ok((len, from)) = server.recv_from(&mut message) {
            message[2] |= 0x80;
            server.send_to(&message[..len], from).unwrap();
        }
    };
    let answered = |n| raw::udp(client, answering, 0, &unique_query(n, 0));
    // This socket receives the replies, which are never read.
    let _sink = noisy.within(|| UdpSocket::bind(client)).unwrap();
    for packet in [flood_named("unique names"), flood_named("fragments"), &undeliverable, &answered]
    {
        let mut trace = lab.trace_with("--name 'db.shop.*'");
        trace.process.pause();
        for n in 0..100_000 {
            socket.send(&packet(n));
            answer_what_has_come();
        }
        assert_eq!([lab.pod.ask(lab.service, 20), lab.pod.ask(other.ip, 3)], [20, 0]);
        trace.process.resume();
        trace.queries(20, json!({"verdict": "ok"}));
        trace.queries(3, json!({"verdict": "lost_in_network", "reason": "no_reply"}));
        trace.finding(json!({"reason": "capture_loss", "message": containing(&noisy.interface)}));
        assert!(trace.stop()["events_lost"].as_u64() > Some(50_000));
    }
}

/// Pauses whydns while it works through a backlog, and floods it then. The events of drops are so
/// large that the same pass goes on to empty the ring, and no later event hints at the loss.
fn a_flood_in_the_middle_of_a_pass_is_reported(lab: &Lab) {
    let noisy = noisy_pod(lab);
    noisy.ip("link set lo up");
    let socket = noisy.raw();
    let trace = lab.trace_with("--name 'db.shop.*'");
    let pid = trace.process.pid();
    usage::await_rest(pid);
    trace.process.pause();
    (0..5_000).for_each(|n| socket.send(&undeliverable(n)));

    let at_work = usage::cpu(pid) + Duration::from_millis(2);
    let deadline = Instant::now() + patience();
    trace.process.resume();
    // The pass takes less time than `wait_until` leaves between two looks.
    while usage::cpu(pid) < at_work {
        assert!(Instant::now() < deadline, "whydns did not resume");
    }
    trace.process.pause();
    (5_000..30_000).for_each(|n| socket.send(&undeliverable(n)));
    trace.process.resume();
    trace.finding(json!({"reason": "capture_loss", "message": containing(&noisy.interface)}));
}

/// Sends enough to go round the ring three times, so that some events lie across its end.
fn a_flood_of_the_longest_packets_loses_no_event(lab: &Lab) {
    let agent = lab.agent("");
    let server = SocketAddr::from(([127, 0, 0, 1], 53));
    // whydns copies every byte of a fragment, and loopback carries a fragment of any size.
    let socket = lab.node.raw();
    let fragment = raw::udp(server, server, 7, &[0; 65_000]);
    for round in 1..=8 {
        for id in 0..50_u16 {
            let mut packet = raw::unfinished(fragment.clone(), 0);
            packet[4..6].copy_from_slice(&(round * 100 + id).to_be_bytes());
            socket.send(&packet);
        }
        assert_eq!(lab.pod.ask(lab.service, 1), 1);
        agent.await_metric(r#"whydns_queries_total "ok""#, round.into());
    }
    assert_eq!(agent.metric(r#"events_lost_total "ring""#), 0);
    agent.stop();
}
