//! Tests what real resolver libraries do with bad replies, and what whydns makes of their lookups when the network is
//! slow or lossy.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use fastrand::Rng;
use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};
use serde_json::json;

use super::scenarios;
use crate::lab::{
    Lab,
    clients::{Resolver, resolv_conf},
    network::Pod,
    pattern::assert_fits,
    servers::{DB, EXTERNAL},
};

scenarios! {
    each_library_searches_as_recorded: V4, Tools;
    a_lookup_with_slow_replies_is_one_lookup: V4, Tools;
    loss_is_a_fault_although_every_resend_is_answered: V4, Tools;
    busyboxs_nslookup_is_one_lookup_that_resolved: V4, Tools;
}

/// What the libraries did with each case. `cargo test` holds whydns's imitation of them to it.
const RECORD: &str = "agent/core/src/probe/searches.txt";
const CASES: u64 = 240;
const LIBRARIES: [Resolver; 4] =
    [Resolver::Glibc, Resolver::Musl, Resolver::NewerMusl, Resolver::Go];
const DOMAINS: [&str; 3] = ["a.test", "b.test", "c.test"];
const SEARCH: &str =
    "search shop.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5";

/// A name, a search list, and how the server replies to A and AAAA for the name itself and under each domain.
struct Case {
    name: String,
    ndots: usize,
    domains: usize,
    /// Data, an empty reply, NXDOMAIN, SERVFAIL, REFUSED or a timeout, each by one letter.
    replies: [[char; 2]; 4],
}

impl Case {
    fn new(seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let letter = |random: &mut Rng| {
            random.choice("DDEENNNNSSRT".as_bytes()).map(|it| *it as char).unwrap()
        };
        Self {
            name: random.choice(["x", "x", "x.y", "x.y", "x.y.z", "x.y."]).unwrap().into(),
            ndots: random.usize(1..=3),
            domains: random.usize(1..=3),
            replies: [(); 4].map(|()| {
                let first = letter(random);
                [first, if random.bool() { first } else { letter(random) }]
            }),
        }
    }

    /// The number of the domain that `name` is under, which is 0 for none.
    fn place_of(name: &str) -> usize {
        DOMAINS
            .iter()
            .position(|domain| name.ends_with(&format!("{domain}.")))
            .map_or(0, |at| at + 1)
    }

    fn reply(&self, query: Message) -> Option<Vec<u8>> {
        let question = query.queries[0].clone();
        let is_a = question.query_type() == RecordType::A;
        let mut reply = query.into_response();
        reply.metadata.recursion_available = true;
        reply.edns = None;
        match self.replies[Self::place_of(&question.name().to_ascii())][usize::from(!is_a)] {
            'D' => {
                let data = if is_a {
                    RData::A("192.0.2.1".parse().unwrap())
                } else {
                    RData::AAAA("2001:db8::1".parse().unwrap())
                };
                reply.add_answer(Record::from_rdata(question.name().clone(), 5, data));
            }
            'N' => reply.metadata.response_code = ResponseCode::NXDomain,
            'S' => reply.metadata.response_code = ResponseCode::ServFail,
            'R' => reply.metadata.response_code = ResponseCode::Refused,
            'T' => return None,
            _ => {}
        }
        reply.to_vec().ok()
    }
}

/// Has each library in `pod` look each case up. A line has the case, and then for each library the places that it
/// asked for and whether it found an address.
fn try_cases(lab: &Lab, pod: &Pod, seeds: impl Iterator<Item = u64>) -> Vec<(u64, String)> {
    let server = lab.far.pod();
    let state = Arc::new(Mutex::new((Case::new(0), String::new())));
    let shared = state.clone();
    server.serve(server.ip, move |query| {
        let (case, asked) = &mut *shared.lock().unwrap();
        let query = Message::from_vec(query).ok()?;
        let place = Case::place_of(&query.queries[0].name().to_ascii()).to_string();
        if !asked.ends_with(&place) {
            asked.push_str(&place);
        }
        Some((Duration::ZERO, case.reply(query)?))
    });
    let try_case = |seed| {
        let Case { name, ndots, domains, replies } = Case::new(seed);
        let settings = format!("search {}\noptions ndots:{ndots}", DOMAINS[..domains].join(" "));
        pod.set_resolv_conf(&resolv_conf(&[server.ip], &settings));
        let results = LIBRARIES.map(|library| {
            *state.lock().unwrap() = (Case::new(seed), String::new());
            let was_found = pod.finds(library, &name);
            format!("{}{}", state.lock().unwrap().1, if was_found { '+' } else { '-' })
        });
        let replies = Vec::from_iter(replies[..=domains].iter().map(String::from_iter));
        (seed, format!("{name} {ndots} {} {}\n", replies.join(","), results.join(" ")))
    };
    seeds.map(try_case).collect()
}

fn each_library_searches_as_recorded(lab: &Lab) {
    // Most of the time goes by in timeouts.
    let pods = [(); 16].map(|()| lab.node.pod());
    let lines: BTreeMap<_, _> = thread::scope(|scope| {
        let each = (0..).zip(&pods).map(|(first, pod)| {
            scope.spawn(move || try_cases(lab, pod, (first..CASES).step_by(16)))
        });
        Vec::from_iter(each).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let text = String::from_iter(lines.into_values());
    let path = crate::root().join(RECORD);
    if std::env::var("INSTA_UPDATE").is_ok_and(|it| it == "always") {
        std::fs::write(&path, &text).unwrap();
    }
    let recorded = std::fs::read_to_string(path).unwrap();
    assert_eq!(recorded.lines().count(), text.lines().count());
    recorded.lines().zip(text.lines()).for_each(|(recorded, seen)| assert_eq!(recorded, seen));
}

fn a_lookup_with_slow_replies_is_one_lookup(lab: &Lab) {
    // These are the delays of A and of AAAA, in milliseconds. The clients send again after 1 or 2 s.
    const DELAYS: [(u64, u64); 6] =
        [(40, 90), (150, 150), (700, 20), (20, 1300), (1300, 1300), (1100, 1900)];
    let mut trace = lab.trace_with("--lookups --query-timeout 5s --allow-nameserver 10.0.2.0/24");
    let look_up = |library, (of_a, of_aaaa)| {
        let (pod, server) = (lab.node.pod(), lab.far.pod());
        let case = Case { replies: [['D', 'E'], ['N'; 2], ['N'; 2], ['N'; 2]], ..Case::new(0) };
        server.serve(server.ip, move |query| {
            let query = Message::from_vec(query).ok()?;
            let delay = if query.queries[0].query_type() == RecordType::A { of_a } else { of_aaaa };
            Some((Duration::from_millis(delay), case.reply(query)?))
        });
        pod.set_resolv_conf(&format!(
            "nameserver {}\nsearch {}\noptions ndots:5 timeout:2\n",
            server.ip,
            DOMAINS.join(" ")
        ));
        assert!(pod.finds(library, "example.org"), "{library:?}");
        (pod, server)
    };
    let _hosts = thread::scope(|scope| {
        let each = Resolver::LIBRARIES
            .map(|library| DELAYS.map(|delays| scope.spawn(move || look_up(library, delays))));
        each.map(|threads| threads.map(|thread| thread.join().unwrap()))
    });
    let count = DELAYS.len() * Resolver::LIBRARIES.len();
    trace.process.nth(count, &json!({"type": "lookup"}));
    trace.stop();
    let lookups = trace.process.seen(&json!({"type": "lookup"}));
    lookups.iter().for_each(|lookup| {
        assert_fits(lookup, json!({"name": "example.org", "outcome": "resolved"}))
    });
    assert_eq!(lookups.len(), count, "{lookups:#?}");
}

fn loss_is_a_fault_although_every_resend_is_answered(lab: &Lab) {
    const LOOKUPS: usize = 40;
    // Only queries for A are lost, and never two in a row. musl sends again after half of its timeout.
    lab.acl("udp dport 53 @th,376,16 1 numgen inc mod 5 == 0 drop");
    for (library, options) in [
        (Resolver::Musl, "timeout:1"),
        (Resolver::Glibc, "timeout:1"),
        (Resolver::Glibc, "timeout:2"),
    ] {
        lab.pod.set_resolv_conf(&format!("nameserver {}\noptions {options}\n", lab.service));
        let agent = lab.agent("--query-timeout 2s");
        let trace = lab.trace_with("--query-timeout 2s");
        (0..LOOKUPS).for_each(|_| assert!(lab.pod.finds(library, &format!("{DB}."))));
        trace.queries(LOOKUPS / 4, json!({"verdict": "lost_in_network"}));
        agent.await_metric("whydns_queries_total lost_in_network", LOOKUPS as u64 / 4);
        trace.sole_finding(json!({"kind": "lost_in_network", "severity": "fault"}));
    }
}

fn busyboxs_nslookup_is_one_lookup_that_resolved(lab: &Lab) {
    lab.pod.set_resolv_conf(&resolv_conf(&[lab.service], SEARCH));
    let mut trace = lab.trace_with("--lookups");
    assert!(lab.pod.resolves(EXTERNAL));
    for _ in 0..4 {
        // A client that has to wait for the CPU can show as two lookups.
        assert!(lab.pod.stdout_of("nice -n -20 busybox nslookup db").contains(DB));
    }
    trace
        .process
        .nth(4, &json!({"type": "lookup", "name": "db", "outcome": "resolved", "queries": 6}));
    assert_fits(&trace.stop(), json!({"lookups": {"resolved": 5}}));
    assert_eq!(trace.process.seen(&json!({"type": "lookup"})).len(), 5);
}
