//! Tests of timing, chance and limits, which need more than a table of scenarios can say.

use std::time::Duration;

use crate::{
    correlate::{DropCause, Point},
    facts::{Backend, Contact, Counter, PodFacts, PodId, ServiceView},
    observe::ClientId,
    testing::{
        build::{self, endpoint},
        rig::*,
    },
    wire::packet::{Endpoint, Route},
};

const NOTHING: [&str; 0] = [];

#[test]
fn a_drop_and_a_wrong_nameserver_open_within_250_ms() {
    let mut rig = Rig::default();
    let sent = rig.enter(1, SERVICE, BACKEND);
    rig.see(dropped(DropCause::Netfilter, true), &sent.packet(sent.forwarded));
    rig.ask_of(2, "10.9.9.9:53", "10.9.9.9:53");
    rig.wait(ms(200));
    assert_eq!(rig.news(), ["+wrong_nameserver/not_cluster_dns", "+dropped_on_node/netfilter"]);
    rig.wait(ms(5000));
    assert_eq!(
        rig.engine.tracker.open().map(|it| it.observation.impact.queries).collect::<Vec<_>>(),
        [1, 1]
    );
    rig.wait(Duration::from_secs(294));
    assert_eq!(rig.news(), NOTHING);
    rig.wait(ms(1000));
    assert_eq!(rig.news(), ["-wrong_nameserver/not_cluster_dns", "-dropped_on_node/netfilter"]);
}

#[test]
fn a_block_opens_with_the_third_timeout_and_leaves_no_echo_when_fixed() {
    let mut rig = Rig::default();
    for step in 0..100 {
        rig.ask(step % 3);
        rig.wait(ms(100));
        // The third query was sent at 0.2 s, and this step ends at 5.2 s.
        assert_eq!(
            rig.news().join(""),
            if step == 51 { "+path_blocked" } else { "" },
            "step {step}"
        );
    }
    // Only one of the pods asks again, while the others' last queries are still timing out.
    for _ in 0..200 {
        let sent = rig.ask(0);
        rig.answer(&sent);
        rig.wait(ms(100));
    }
    assert_eq!(rig.news(), ["-path_blocked"]);
}

#[test]
fn two_flows_or_one_flow_many_times_are_no_block() {
    let mut rig = Rig::default();
    let mut sent = rig.ask(1);
    rig.ask(2);
    for id in 100..120 {
        sent.message = build::query(id, "db.shop", 1);
        rig.see(Point::FromPod(sent.pod), &sent.packet(sent.asked));
        rig.see(OUT, &sent.packet(sent.forwarded));
    }
    rig.wait(ms(8000));
    assert_eq!(rig.news(), ["~lost_in_network/no_reply", "+lost_in_network/no_reply"]);
}

#[test]
fn random_loss_is_never_a_block_at_any_pace() {
    for seed in 0..60 {
        let mut rig = Rig::default();
        let mut random = fastrand::Rng::with_seed(seed);
        let pods = [1, 2, 12][seed as usize % 3];
        let pause = [2, 20, 200, 500][seed as usize % 4];
        for _ in 0..600 {
            let sent = rig.ask(random.u32(..pods));
            if random.u8(..10) >= 3 {
                rig.answer(&sent);
            }
            rig.wait(ms(pause));
        }
        rig.wait(ms(7000));
        let news = rig.news();
        assert!(
            !news.is_empty() && news.iter().all(|it| it.ends_with("lost_in_network/no_reply")),
            "seed {seed}: {news:?}"
        );
    }
}

#[test]
fn a_resolver_that_stays_slow_is_not_blocked_again() {
    let mut rig = Rig::default();
    let mut waiting = std::collections::VecDeque::new();
    for _ in 0..300 {
        waiting.push_back(rig.ask(1));
        if waiting.len() > 60 {
            rig.answer(&waiting.pop_front().unwrap());
        }
        rig.wait(ms(100));
    }
    assert_eq!(rig.heard.late, 240);
    assert_eq!(rig.news(), ["+path_blocked", "-path_blocked", "~slow_resolver", "+slow_resolver"]);
}

#[test]
fn conntrack_is_blamed_only_with_its_counters_as_evidence() {
    for (rose, tracked, paired, expected) in [
        (None, false, true, "netfilter"),
        (Some(Counter::ConntrackFull), false, false, "conntrack_full"),
        (Some(Counter::ConntrackFull), true, false, "netfilter"),
        (Some(Counter::ConntrackRace), true, true, "conntrack_race"),
        (Some(Counter::ConntrackRace), true, false, "netfilter"),
    ] {
        let mut rig = Rig::default();
        let before = rig.now;
        let sent = rig.enter(1, SERVICE, BACKEND);
        if paired {
            rig.see(
                Point::FromPod(sent.pod),
                &build::udp(sent.asked, 7, &build::query(999, "db.shop", 28)),
            );
        }
        rig.see(dropped(DropCause::Netfilter, tracked), &sent.packet(sent.forwarded));
        rose.inspect(|&counter| {
            rig.engine.facts.node.rises.entry(counter).or_default().add(before, rig.now)
        });
        rig.wait(ms(200));
        assert_eq!(rig.verdicts(), [format!("dropped_on_node/{expected}")]);
    }
}

#[test]
fn endpoints_are_judged_as_they_were_when_the_query_was_sent() {
    let mut rig = Rig::default();
    let set = |rig: &mut Rig, backends: &[&str]| {
        let backends = backends
            .iter()
            .map(|it| (endpoint(it).ip, Backend { serving: true, ..Backend::default() }))
            .collect();
        let view = ServiceView {
            addresses: vec![endpoint(SERVICE).ip],
            backends,
            ..ServiceView::default()
        };
        rig.engine.facts.cluster.set_service(rig.now, Some(view));
        rig.wait(ms(10));
    };
    set(&mut rig, &[BACKEND]);
    set(&mut rig, &[]);
    rig.ask(1);
    set(&mut rig, &["10.0.2.5:53"]);
    rig.ask(1);
    rig.wait(ms(6000));
    rig.ask(1);
    rig.wait(ms(6000));
    rig.engine.facts.cluster.contact = Contact::Lost(rig.now);
    rig.ask(1);
    rig.wait(ms(6000));
    let lost = "lost_in_network/no_reply";
    assert_eq!(
        rig.verdicts(),
        ["resolver_unavailable/no_endpoints", lost, "stale_backend/endpoint_gone", lost]
    );
}

#[test]
fn a_flood_is_shed_and_leaves_room_for_its_neighbour() {
    let mut rig = Rig::default();
    for n in 0..100_000_u32 {
        let nameserver = format!("{}:53", std::net::Ipv4Addr::from_bits(0x0b00_0000 + n));
        rig.ask_of(1, &nameserver, &nameserver);
    }
    let sent = rig.ask(2);
    rig.answer(&sent);
    rig.wait(ms(6000));
    let shed = rig.engine.take_shed() as usize;
    let verdicts = rig.verdicts();
    assert_eq!((verdicts[0].as_str(), verdicts.len() + shed), ("ok", 100_001));
    assert!(shed > 0 && rig.engine.tracker.open().count() == 17);
}

#[test]
fn a_fault_that_outlasts_a_thousand_pods_names_the_pod_that_suffers_now() {
    let mut rig = Rig::default();
    let suffer = |rig: &mut Rig, pod| {
        let facts = PodFacts { interface: format!("eni{pod}").into(), ..PodFacts::default() };
        rig.engine.facts.pods.entry(PodId(pod)).or_insert(facts);
        let sent = rig.enter(pod, SERVICE, BACKEND);
        rig.see(dropped(DropCause::Netfilter, true), &sent.packet(sent.forwarded));
        rig.wait(ms(200));
    };
    // The first pod stays throughout, so it must keep its place.
    suffer(&mut rig, POD.0);
    for pod in 100..1200 {
        suffer(&mut rig, pod);
        rig.engine.facts.pods.remove(&PodId(pod));
    }
    let newcomer = PodId(2000);
    (0..10).for_each(|_| suffer(&mut rig, newcomer.0));
    rig.wait(ms(2000));

    assert_eq!(rig.news(), ["+dropped_on_node/netfilter"]);
    let update = rig.engine.tracker.open().next().unwrap();
    assert_eq!(update.client_ids[0], ClientId::Pod(newcomer));
    assert!(update.client_ids.contains(&ClientId::Pod(POD)));
    assert_eq!((update.client_ids.len(), update.observation.impact.queries), (1024, 1111));
}

#[test]
fn one_rule_that_blocks_sixty_backends_is_one_cause() {
    let mut rig = Rig::default();
    for n in 0..1200 {
        rig.ask_of(n % 7, SERVICE, &format!("10.0.2.{}:53", 100 + n % 60));
        rig.wait(ms(25));
    }
    let causes: Vec<_> = rig.news().into_iter().filter(|news| !news.ends_with('<')).collect();
    assert_eq!(causes, ["+path_blocked"]);
}

#[test]
fn the_nodes_own_answers_do_not_resolve_a_pods_blocked_path() {
    const UPSTREAM: &str = "10.9.0.53:53";
    let mut rig = Rig::default();
    rig.engine.facts.pods.values_mut().for_each(|pod| pod.answers = true);
    for _ in 0..600 {
        rig.ask_of(RESOLVER_POD, UPSTREAM, UPSTREAM);
        let flow = rig.new_flow();
        let route =
            Route { from: Endpoint { ip: NODE.into(), port: flow }, to: endpoint(UPSTREAM) };
        let query = build::query(flow, NAME, 1);
        rig.see(OUT, &build::udp(route, flow, &query));
        rig.see(IN, &build::udp(back(route), 9, &build::reply(&query, 0)));
        rig.wait(ms(200));
    }
    assert_eq!(rig.news(), ["+path_blocked"]);
}
