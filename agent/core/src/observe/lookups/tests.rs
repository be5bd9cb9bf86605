//! Which queries become one lookup, and what it is said to have come to.

use crate::{
    correlate::Detail,
    facts::PodId,
    testing::{
        rig::{Rig, ms},
        scenario::{play, prelude::*},
        traffic::PlayedQuery,
    },
};

const KUBELETS_LIST: Step = Given(|facts, _| search_list(facts, "corp.test"));
const SUFFIXES: [&str; 5] =
    [".shop.svc.cluster.local", ".svc.cluster.local", ".cluster.local", ".corp.test", ""];

const fn ask(name: &'static str, fate: Fate) -> Step {
    Ask(Queries { name, fate, ..ONE })
}

const fn ask_aaaa(name: &'static str, fate: Fate) -> Step {
    Ask(Queries { name, fate, qtype: Qtype::AAAA, ..ONE })
}

const FOUND: Fate = ONE.fate;
const DB: &str = "db.shop.svc.cluster.local";

fn listening_rig() -> Rig {
    let mut rig = Rig::default();
    rig.heard.lookups = Some(Vec::new());
    rig
}

/// Each lookup as its name, its outcome with its cause, and its number of queries.
fn told(rig: Rig) -> Vec<String> {
    let lookups = rig.heard.lookups.into_iter().flatten();
    lookups.map(|it| format!("{} {} {}", it.name, it.title(), it.queries)).collect()
}

#[track_caller]
fn assert_lookups(steps: &[Step], expected: &[&str]) {
    let mut rig = listening_rig();
    play(&mut rig, steps);
    assert_eq!(told(rig), expected);
}

#[test]
fn both_types_of_address_are_one_lookup_and_other_types_are_their_own() {
    let srv = Ask(Queries { qtype: Qtype(33), fate: NODATA, ..ONE });
    assert_lookups(
        &[KUBELETS_LIST, ask(DB, FOUND), ask_aaaa(DB, NODATA), srv],
        &["db resolved 2", "db not_found/no_such_record 1"],
    );
    assert_lookups(&[KUBELETS_LIST, Ask(Queries { with_twin: true, ..ONE })], &["db resolved 2"]);
}

#[test]
fn a_port_that_the_next_name_reuses_does_not_split_a_lookup() {
    let from =
        |port, name, qtype, fate| Ask(Queries { port: Some(port), name, qtype, fate, ..ONE });
    let steps = [
        KUBELETS_LIST,
        from(4000, "db.data.shop.svc.cluster.local", Qtype::AAAA, NXDOMAIN),
        from(4001, "db.data.shop.svc.cluster.local", Qtype::A, NXDOMAIN),
        from(4002, "db.data.svc.cluster.local", Qtype::AAAA, NODATA),
        from(4000, "db.data.svc.cluster.local", Qtype::A, FOUND),
    ];
    assert_lookups(&steps, &["db.data resolved 4"]);
}

#[test]
fn the_same_name_again_or_from_another_pod_is_another_lookup() {
    let from_another = Ask(Queries { pod: 2, qtype: Qtype::AAAA, ..ONE });
    let full = format!("{DB} resolved 1");
    assert_lookups(&[Ask(Queries { count: 2, ..ONE }), from_another], &[&full, &full, &full]);
}

#[test]
fn a_search_is_named_for_what_was_typed_even_where_it_ends_early() {
    let steps = [
        KUBELETS_LIST,
        ask("db.data.shop.svc.cluster.local", NXDOMAIN),
        ask("db.data.svc.cluster.local", FOUND),
    ];
    assert_lookups(&steps, &["db.data resolved 2"]);
    assert_lookups(&steps[1..], &["db.data resolved 2"]);
}

#[test]
fn a_single_denial_is_of_a_name_that_was_typed_in_full() {
    assert_lookups(
        &[KUBELETS_LIST, ask(DB, NXDOMAIN)],
        &[&format!("{DB} not_found/no_such_name 1")],
    );
}

#[test]
fn a_name_with_enough_dots_is_searched_for_after_it_is_denied() {
    assert_lookups(
        &[
            Given(|facts, _| whole_resolv_conf(facts, "nameserver 172.20.0.10\nsearch corp.test")),
            ask("db.eu", NXDOMAIN),
            ask("db.eu.corp.test", FOUND),
        ],
        &["db.eu resolved 2"],
    );
}

#[test]
fn without_the_search_list_a_longer_name_is_a_search_only_if_it_follows_at_once() {
    let short = ask("db.eu", NXDOMAIN);
    let long = ask("db.eu.corp.test", FOUND);
    assert_lookups(&[short, long], &["db.eu resolved 2"]);
    assert_lookups(
        &[short, Wait(200), long],
        &["db.eu.corp.test resolved 1", "db.eu not_found/no_such_name 1"],
    );
}

#[test]
fn an_applications_own_fallback_to_another_domain_is_no_search() {
    let steps = [KUBELETS_LIST, ask("api.a.example", NXDOMAIN), ask("api.b.example", FOUND)];
    let expected = ["api.b.example resolved 1", "api.a.example not_found/no_such_name 1"];
    assert_lookups(&steps, &expected);
    assert_lookups(&steps[1..], &expected);
}

#[test]
fn a_search_list_of_unrelated_domains_is_inferred_and_then_known() {
    assert_lookups(
        &[
            ask("gone.a.example", NXDOMAIN),
            ask("gone.b.test", NXDOMAIN),
            ask("gone", NXDOMAIN),
            Wait(2000),
            ask("wiki.a.example", NXDOMAIN),
            ask("wiki.b.test", FOUND),
            ask("db.a.example", FOUND),
        ],
        &["gone not_found/no_such_name 3", "wiki resolved 2", "db resolved 1"],
    );
}

#[test]
fn a_repeat_after_the_clients_timeout_is_the_same_lookup() {
    assert_lookups(&[KUBELETS_LIST, ask(DB, Lost), Wait(5001), ask(DB, FOUND)], &["db resolved 2"]);
    // This client gives up long before whydns does.
    let hasty =
        Given(|facts, _| whole_resolv_conf(facts, "nameserver 172.20.0.10\noptions timeout:1"));
    assert_lookups(
        &[hasty, ask("a.example", Lost), Wait(1001), ask("a.example", FOUND)],
        &["a.example resolved 2"],
    );
    assert_lookups(
        &[KUBELETS_LIST, ask(DB, Lost), Wait(2000), ask(DB, FOUND)],
        &["db resolved 1", "db failed/lost_in_network 1"],
    );
}

#[test]
fn errors_are_repeated_only_as_often_as_resolv_conf_allows() {
    assert_lookups(
        &[KUBELETS_LIST, Ask(Queries { fate: Answered(2), count: 3, ..ONE })],
        &["db failed/error_answer 2", "db failed/error_answer 1"],
    );
}

#[test]
fn a_failure_on_the_way_decides_a_lookup_only_if_nothing_is_found() {
    let first = ask("a.example.shop.svc.cluster.local", Answered(2));
    assert_lookups(&[KUBELETS_LIST, first, ask("a.example", FOUND)], &["a.example resolved 2"]);
    assert_lookups(
        &[KUBELETS_LIST, first, ask("a.example", NXDOMAIN)],
        &["a.example failed/error_answer 2"],
    );
}

#[test]
fn a_lost_twin_is_waited_for_and_shows_in_the_duration() {
    let mut rig = listening_rig();
    rig.engine.set_detail(Detail::Answers);
    let steps =
        [KUBELETS_LIST, ask(DB, FOUND), ask_aaaa(DB, Lost), Wait(5001), ask_aaaa(DB, NODATA)];
    play(&mut rig, &steps);
    let [lookup] = &rig.heard.lookups.as_ref().unwrap()[..] else { panic!("{:?}", told(rig)) };
    assert_eq!((lookup.title().as_str(), lookup.queries), ("resolved", 3));
    assert_eq!(lookup.duration_us / 1_000_000, 5);
    assert_eq!(lookup.addresses, [endpoint("192.0.2.1:0").ip]);
    assert_eq!(lookup.resolved_as.as_deref(), Some("db.shop.svc.cluster.local."));
}

#[test]
fn a_blocked_fallback_to_tcp_is_not_held_against_the_client() {
    let truncated = ask("big.example", Replied(build::truncated_reply));
    assert_lookups(&[truncated], &["big.example failed/truncated_no_retry 1"]);
    assert_lookups(&[truncated, ask("", HandshakeLost)], &["big.example failed/lost_in_network 2"]);
}

#[test]
fn a_lookup_whose_reply_may_be_among_lost_events_has_no_outcome() {
    let overflow = Given(|facts, now| facts.losses.add(now, now + ms(10)));
    assert_lookups(&[KUBELETS_LIST, ask(DB, Lost), Wait(1000), overflow], &["db unknown 1"]);
}

#[test]
fn a_search_that_capture_cuts_short_has_no_outcome() {
    let first = ask("a.example.shop.svc.cluster.local", NXDOMAIN);
    let second = ask("a.example.svc.cluster.local", NXDOMAIN);
    assert_lookups(&[KUBELETS_LIST, first, second, Wait(100), Stop], &["a.example unknown 2"]);
}

#[test]
fn a_resolvers_own_queries_are_no_lookups() {
    let upstream = Ask(Queries { pod: RESOLVER_POD, ..direct(VPC_RESOLVER) });
    assert_lookups(&[Given(kubernetes), upstream], &[]);
}

/// The six queries of BusyBox's `nslookup db`, where the name exists under the suffix `found_at`.
fn nslookup(found_at: Option<usize>, delay: u64) -> Vec<Step> {
    let mut steps = vec![KUBELETS_LIST];
    for (qtype, found) in [(Qtype::A, FOUND), (Qtype::AAAA, NODATA)] {
        for (at, suffix) in SUFFIXES[..3].iter().enumerate() {
            let name = format!("db{suffix}").leak();
            let fate = if Some(at) == found_at { found } else { NXDOMAIN };
            steps.push(Ask(Queries { name, qtype, fate, delay, port: Some(4000), ..ONE }));
        }
    }
    steps
}

#[test]
fn a_client_that_asks_under_all_suffixes_at_once_has_one_lookup() {
    for (found_at, delay) in [(0, 0), (0, 5), (1, 5), (2, 100)] {
        assert_lookups(&nslookup(Some(found_at), delay), &["db resolved 6"]);
    }
    let mut stalled = nslookup(Some(0), 21);
    stalled.insert(2, Wait(36));
    assert_lookups(&stalled, &["db resolved 6"]);
}

#[test]
fn a_stall_in_such_a_client_neither_denies_a_name_that_exists_nor_hides_one_that_does_not() {
    for found_at in [Some(0), Some(1), Some(2), None] {
        for (delay, stall) in [(0, 100), (5, 30), (5, 100), (21, 36), (50, 500)] {
            for sent in 1..6 {
                let mut steps = nslookup(found_at, delay);
                steps.insert(1 + sent, Wait(stall));
                let mut rig = listening_rig();
                play(&mut rig, &steps);
                let told = told(rig);
                let has = |start| told.iter().any(|it| it.starts_with(start));
                assert_eq!(
                    [has("db resolved"), has("db not_found/no_such_name")],
                    [found_at.is_some(), found_at.is_none()],
                    "{told:?} for {found_at:?}, {delay} ms, and {stall} ms after {sent} queries"
                );
            }
        }
    }
}

#[test]
fn a_pod_with_a_socket_on_port_53_has_its_lookups_like_any_other() {
    const LISTENS: Step =
        Given(|facts, _| facts.pods.get_mut(&POD).unwrap().inside.as_mut().unwrap().listens = true);
    const ANSWERS: Step = Given(|facts, _| facts.pods.get_mut(&POD).unwrap().answers = true);
    let forwarded = Ask(Queries { name: "example.com", ..direct(VPC_RESOLVER) });
    assert_lookups(
        &[Given(kubernetes), KUBELETS_LIST, LISTENS, ANSWERS, Ask(ONE), forwarded],
        &["db resolved 1"],
    );
    let sidecar = Given(|facts, _| whole_resolv_conf(facts, "nameserver 127.0.0.1"));
    assert_lookups(&[sidecar, LISTENS, Ask(ONE)], &[&format!("{DB} resolved 1")]);
}

#[test]
fn two_names_that_only_look_like_a_search_show_no_part_of_themselves_as_a_domain() {
    let of_the_node =
        |name| Ask(Queries { name, fate: NXDOMAIN, is_the_nodes: true, ..direct(VPC_RESOLVER) });
    let steps =
        [of_the_node("db.prod.eu.tenant.example.com"), of_the_node("db.prod.tenant.example.com")];
    assert_lookups(&steps, &["db.prod not_found/no_such_name 2"]);
}

/// Many threads of one pod look up a few names at once, and their queries interleave at random.
#[test]
fn concurrent_lookups_are_each_told_once_and_whole() {
    // Each name has the number of names that its search tries, and the fate of the last.
    const NAMES: [(&str, usize, Fate); 4] = [
        ("db", 1, FOUND),
        ("db.data", 2, FOUND),
        ("db.example.com", 5, FOUND),
        ("db2", 5, NXDOMAIN),
    ];
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = listening_rig();
        search_list(&mut rig.engine.facts, "corp.test");
        let mut expected = Vec::new();
        let mut threads = Vec::new();
        for _ in 0..random.usize(2..40) {
            let (name, steps, last) = NAMES[random.usize(..NAMES.len())];
            let outcome = if name == "db2" { "not_found/no_such_name" } else { "resolved" };
            expected.push(format!("{name} {outcome} {}", steps * 2));
            let mut queries = Vec::new();
            for (step, suffix) in SUFFIXES[..steps].iter().enumerate() {
                let name = format!("{name}{suffix}").leak();
                let fate = if step + 1 == steps { last } else { NXDOMAIN };
                let mut types = [Qtype::A, Qtype::AAAA];
                random.shuffle(&mut types);
                queries.extend(types.map(|qtype| Queries { name, qtype, fate, ..ONE }));
            }
            threads.push(queries.into_iter());
        }
        while !threads.is_empty() {
            let at = random.usize(..threads.len());
            match threads[at].next() {
                Some(query) => PlayedQuery::play(&query, &mut rig),
                None => _ = threads.swap_remove(at),
            }
        }
        play(&mut rig, &[]);
        let mut told = told(rig);
        told.sort();
        expected.sort();
        assert_eq!(told, expected, "seed {seed}");
    }
}

#[test]
fn a_flood_of_one_pod_leaves_anothers_lookups_whole() {
    let mut rig = listening_rig();
    for number in 0..30_000 {
        let name = format!("n{number}.example").leak();
        PlayedQuery::play(&Queries { name, pod: 2, fate: NXDOMAIN, ..ONE }, &mut rig);
        if number % 1000 == 0 {
            rig.wait(ms(1));
        }
    }
    play(&mut rig, &[KUBELETS_LIST, ask(DB, FOUND)]);
    let interface = &rig.engine.facts.pods[&PodId(2)].interface;
    let (flood, others): (Vec<_>, Vec<_>) = (rig.heard.lookups.iter().flatten())
        .partition(|it| it.client.interface.as_ref() == Some(interface));
    assert!(flood.len() < super::MAX_HELD, "{} were held", flood.len());
    assert_eq!(Vec::from_iter(others.iter().map(|it| it.title())), ["resolved"]);
}
