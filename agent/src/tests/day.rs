//! A day on a busy node: its noise must open no fault, and must hide none.

use std::{collections::BTreeMap, time::Duration};

use whydns_core::{
    facts::{PodId, Uplink, UplinkId},
    observe::Observation,
    observe::{FindingState, rules::Severity},
    testing::{rig::ms, scenario::prelude::*},
};
use whydns_diagnose::describe;

use super::busy_node::{Asking, BusyNode, OUTSIDE};

const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(24 * 3600);
/// How long each fault lasts, and how long after its end its finding must have resolved.
const OUTAGE: Duration = Duration::from_secs(300);
const RECOVERY: Duration = Duration::from_secs(330);
/// The pod that a fault of one pod hits.
const VICTIM: u32 = 7;
const WRONG_SERVICE: &str = "10.100.0.10:53";
const STUB_RESOLVER: &str = "127.0.0.53:53";

struct Injected {
    name: &'static str,
    /// The title, or the start of it, of the one cause that must be named.
    title: &'static str,
    /// Changes the node when the fault begins and when it ends, and is told whether it holds.
    switch: fn(&mut BusyNode, bool),
    effect: fn(&mut Asking<'_>),
    /// What that cause's JSON record must contain by the end.
    says: &'static [&'static str],
}

impl Injected {
    const fn saying(self, says: &'static [&'static str]) -> Self {
        Self { says, ..self }
    }
}

const fn fault(name: &'static str, title: &'static str, effect: fn(&mut Asking<'_>)) -> Injected {
    Injected { name, title, switch: |_, _| {}, effect, says: &[] }
}

impl Asking<'_> {
    fn is_to_service(&self) -> bool {
        self.query.nameserver == SERVICE
    }

    fn is_to_far_backend(&self) -> bool {
        self.is_to_service() && self.query.backend != LOCAL_BACKEND
    }

    fn is_to_node_b(&self) -> bool {
        self.query.backend.starts_with("10.0.2.")
    }

    fn is_victims(&self) -> bool {
        self.query.pod == VICTIM
    }

    /// Whether the time is in the first `closed` seconds of every `period`.
    fn is_within(&self, closed: u64, period: u64) -> bool {
        self.elapsed.as_secs() % period < closed
    }

    fn meets(&mut self, is_hit: bool, fate: Fate) {
        if is_hit {
            self.query.fate = fate;
        }
    }

    /// If the query is the victim's, it goes to `nameserver` and meets `fate` there.
    fn victim_asks(&mut self, nameserver: &'static str, fate: Fate) {
        if self.is_victims() {
            self.query = Queries { pod: VICTIM, fate, ..direct(nameserver) };
        }
    }
}

/// The victim's resolv.conf has `nameserver` while a fault `holds`.
fn misdirect(node: &mut BusyNode, holds: bool, nameserver: &str) {
    let pod = node.rig.engine.facts.pods.get_mut(&PodId(VICTIM)).unwrap();
    let nameserver = endpoint(if holds { nameserver } else { SERVICE }).ip;
    pod.inside.as_mut().unwrap().nameservers = Some(vec![nameserver]);
}

const ONE_CLIENT: &str = r#""clients":1,"#;
const WHOLE_NODE: &str = r#""scope":"node""#;
const ON_NODE_B: &str = r#""backend":{"ip":"10.0.2."#;
const ON_THIS_NODE: &str = r#""backend":{"ip":"10.0.1."#;
const UPSTREAM: &str = r#""leg":"upstream""#;

const FAULTS: &[Injected] = &[
    Injected {
        switch: |node, holds| misdirect(node, holds, WRONG_SERVICE),
        says: &[ONE_CLIENT],
        ..fault("a wrong nameserver", "wrong_nameserver/not_cluster_dns", |it| {
            it.victim_asks(WRONG_SERVICE, Lost)
        })
    },
    fault("one backend blocked", "path_blocked", |it| it.meets(it.is_to_node_b(), Lost)).saying(&[
        WHOLE_NODE,
        ON_NODE_B,
        "answer normally",
    ]),
    fault("both far backends blocked", "path_blocked", |it| it.meets(it.is_to_far_backend(), Lost))
        .saying(&[WHOLE_NODE]),
    fault("one pod blocked", "path_blocked", |it| {
        it.meets(it.is_victims() && it.is_to_far_backend(), Lost)
    })
    .saying(&[r#""scope":"pod""#, ONE_CLIENT, "app-4-7"]),
    fault("blocked for 7 s in 9", "path_blocked", |it| {
        it.meets(it.is_to_node_b() && it.is_within(7, 9), Lost)
    }),
    // The path is open again before the first of its losses is known, so it is never seen closed.
    fault("blocked for 3 s in 6", "lost_in_network", |it| {
        it.meets(it.is_to_node_b() && it.is_within(3, 6), Lost)
    }),
    fault("30% loss", "lost_in_network", |it| {
        let is_unlucky = it.random.f64() < 0.3;
        it.meets(it.is_to_node_b() && is_unlucky, Lost)
    })
    .saying(&[ON_NODE_B]),
    fault("a rule drops one pod's queries", "dropped_on_node/netfilter", |it| {
        it.meets(it.is_victims(), QueryDropped(NETFILTER))
    })
    .saying(&[r#""nameserver":"172.20.0.10""#, ONE_CLIENT]),
    fault("a TC program drops one pod's replies", "dropped_on_node/tc", |it| {
        it.meets(it.is_victims(), ReplyDropped(kernel_drop(DropCause::Tc, &"TC_EGRESS")))
    })
    .saying(&[r#""direction":"reply""#]),
    fault("no Service rules", "service_not_programmed", |it| {
        if it.is_to_service() {
            it.query = Queries { backend: SERVICE, fate: Lost, ..it.query };
        }
    }),
    Injected {
        switch: |node, holds| node.set_endpoints(!holds),
        ..fault("no endpoints", "resolver_unavailable/no_endpoints", |it| {
            if it.is_to_service() {
                it.query = Queries { backend: SERVICE, fate: QueryDropped(NETFILTER), ..it.query };
            }
        })
    },
    fault("nothing listens", "resolver_unavailable/not_listening", |it| {
        it.meets(it.is_to_node_b(), PortUnreachable)
    }),
    fault("a silent resolver", "resolver_unavailable/silent", |it| {
        it.meets(it.query.backend == LOCAL_BACKEND, Lost)
    })
    .saying(&[ON_THIS_NODE]),
    fault("an overloaded resolver", "resolver_unavailable/overloaded", |it| {
        let is_unlucky = it.random.bool();
        it.meets(it.query.backend == LOCAL_BACKEND && is_unlucky, DroppedInBackend(BUFFER_FULL))
    })
    .saying(&[ON_THIS_NODE]),
    fault("replies take 4 s", "slow_resolver", |it| {
        it.query.delay += if it.is_to_node_b() { 4000 } else { 0 }
    })
    .saying(&[ON_NODE_B, "took 4"]),
    fault("replies take 6 s", "slow_resolver", |it| {
        it.query.delay += if it.query.backend == LOCAL_BACKEND { 6000 } else { 0 }
    })
    .saying(&[ON_THIS_NODE]),
    fault("replies skip the NAT", "bad_reply/wrong_source", |it| {
        let is_answered = matches!(it.query.fate, Answered(0));
        it.meets(it.query.backend == LOCAL_BACKEND && is_answered, AnsweredFrom(LOCAL_BACKEND))
    }),
    fault("one backend refuses", "error_answer/refused", |it| {
        it.meets(it.is_to_node_b(), Answered(5))
    }),
    fault("the upstream is cut off", "path_blocked", |it| {
        if it.query.nameserver == VPC_RESOLVER {
            it.query.fate = Lost;
        } else if it.is_to_service() && !it.query.name.ends_with(".cluster.local") {
            it.query = Queries { fate: Answered(2), delay: 6000, ..it.query };
        }
    }),
    Injected {
        switch: |node, holds| carrier(&mut node.rig.engine.facts, node.rig.now, !holds),
        ..fault("the uplink loses its carrier", "dropped_on_node/link_down", |it| {
            it.meets(it.query.backend != LOCAL_BACKEND, Lost)
        })
        .saying(&["eth0 had no carrier"])
    },
    fault("an exit that is not watched", "unanswered", |it| it.meets(it.is_to_node_b(), Vanishes))
        .saying(&["no_visibility", "--uplink"]),
    Injected {
        switch: |node, holds| misdirect(node, holds, VPC_RESOLVER),
        says: &[ONE_CLIENT],
        ..fault("the node's nameserver", "wrong_nameserver/node_resolver_fallback", |it| {
            it.victim_asks(VPC_RESOLVER, NXDOMAIN)
        })
    },
    Injected {
        switch: |node, holds| misdirect(node, holds, STUB_RESOLVER),
        says: &[ONE_CLIENT],
        ..fault("a loopback nameserver", "wrong_nameserver/loopback", |it| {
            it.victim_asks(STUB_RESOLVER, DroppedInClient(NO_SOCKET))
        })
    },
    Injected {
        switch: |node, _| {
            let second = Uplink { name: "eth1".into(), ..Uplink::default() };
            node.rig.engine.facts.uplinks.insert(UplinkId(3), second);
        },
        says: &[r#""scope":"uplink""#],
        ..fault("one uplink blocked", "path_blocked", |it| {
            if it.query.pod > 5 && it.is_to_far_backend() {
                it.query = Queries { uplink: 3, fate: Lost, ..it.query };
            }
        })
    },
    fault("TCP alone blocked", "path_blocked", |it| {
        it.meets(it.is_victims() && it.is_to_far_backend(), HandshakeLost)
    })
    .saying(&[r#""transport":"tcp""#]),
    fault("the node's own lookups fail", "path_blocked", |it| {
        if it.is_victims() {
            let name = "registry.example.com";
            it.query = Queries { is_the_nodes: true, name, fate: Lost, ..direct(VPC_RESOLVER) };
        }
    })
    .saying(&[r#""leg":"node""#]),
    fault("a missing route", "dropped_on_node/routing", |it| {
        it.meets(it.is_to_node_b(), QueryDropped(kernel_drop(DropCause::Routing, &"IP_INNOROUTES")))
    }),
    fault("a dead neighbour", "dropped_on_node/neighbour", |it| {
        let drop = kernel_drop(DropCause::Neighbour, &"NEIGH_FAILED");
        it.meets(it.is_to_far_backend(), QueryDropped(drop))
    }),
    fault("later fragments lost", "lost_in_network", |it| {
        it.meets(it.query.pod > 5 && it.is_to_node_b(), OnlyFirstFragment)
    })
    .saying(&["only part of the fragmented reply"]),
    fault("a limit at the VPC resolver", "lost_in_network", |it| {
        if it.query.pod > 5 && it.is_to_service() {
            let fate = if it.random.u8(..3) > 0 { Lost } else { ONE.fate };
            let name = OUTSIDE[it.random.usize(..OUTSIDE.len())];
            it.query = Queries { pod: RESOLVER_POD, name, fate, ..direct(VPC_RESOLVER) };
        }
    })
    .saying(&[UPSTREAM, "Top talkers"]),
];

/// Takes the findings that were told as faults and as nobody's symptom, each in its first such state.
fn take_causes(node: &mut BusyNode) -> Vec<Observation> {
    let mut causes = BTreeMap::new();
    for finding in node.rig.heard.observations.drain(..) {
        // A test that fails shows this, so that the whole story can be read.
        if finding.severity == Severity::Fault {
            let Observation { id, state, caused_by, .. } = &finding;
            eprintln!("{id} {state:?} {caused_by:?}{}", in_words(std::slice::from_ref(&finding)));
        }
        let is_cause = finding.severity == Severity::Fault && finding.caused_by.is_none();
        if is_cause && finding.state == FindingState::Open {
            causes.entry(finding.id.clone()).or_insert(finding);
        }
    }
    causes.into_values().collect()
}

fn in_words(findings: &[Observation]) -> String {
    let line =
        |it: &Observation| format!("\n  {} {}: {}", it.time, it.title(), describe(it).message);
    findings.iter().map(line).collect()
}

fn assert_quiet(node: &mut BusyNode, when: &str) {
    let causes = take_causes(node);
    assert!(causes.is_empty(), "a fault {when}:{}", in_words(&causes));
}

fn healthy_day(seed: u64, rate: f64) {
    let mut node = BusyNode::new(seed, rate);
    node.run(DAY);
    let notices =
        node.rig.heard.observations.iter().filter(|it| it.state == FindingState::Open).count();
    assert!(notices > 0, "the noise was not noticed");
    assert_quiet(&mut node, &format!("on the healthy day of seed {seed} at {rate} a second"));
    println!("measured: no fault and {notices} notices in {} queries", node.queries);
}

/// Injects each fault in turn after a random healthy time, and returns how soon each was named.
fn detection_times(seed: u64, rate: f64) -> Vec<Duration> {
    let mut node = BusyNode::new(seed, rate);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut times = Vec::new();
    let mut complaints = Vec::new();
    for Injected { name, title, switch, effect, says } in FAULTS {
        let context = format!("\"{name}\" with seed {seed} at {rate} a second");
        node.run(MINUTE + ms(random.u64(..900_000)));
        assert_quiet(&mut node, &format!("before {context}"));

        // A blocked backend that is replaced is rightly followed by a finding about its successor.
        node.has_rollouts = false;
        let began = node.rig.engine.facts.calendar.date(node.rig.now);
        switch(&mut node, true);
        node.fault = *effect;
        node.fault_began = node.rig.now;
        node.run(OUTAGE);
        let open_faults = |node: &BusyNode| -> Vec<_> {
            let open = node.rig.engine.tracker.open().map(|update| update.observation.clone());
            open.filter(|finding| finding.severity == Severity::Fault).collect()
        };
        let at_the_end = open_faults(&node);
        switch(&mut node, false);
        node.fault = |_| {};
        node.has_rollouts = true;
        node.run(RECOVERY);

        let causes = take_causes(&mut node);
        let is_named_once = matches!(&causes[..], [cause] if cause.title().starts_with(title));
        let left = open_faults(&node);
        if !is_named_once {
            complaints.push(format!("{context} was not named once:{}", in_words(&causes)));
            continue;
        }
        let Some(cause) = at_the_end.iter().find(|it| it.id == causes[0].id) else {
            complaints.push(format!("{context} resolved too soon"));
            continue;
        };
        let record = serde_json::to_string(&describe(cause)).unwrap();
        if let Some(missing) = says.iter().find(|part| !record.contains(**part)) {
            complaints.push(format!("{context} lacks {missing}: {record}"));
        } else if !left.is_empty() {
            complaints.push(format!("{context} did not resolve:{}", in_words(&left)));
        } else {
            times.push(causes[0].time.duration_since(began).unsigned_abs());
        }
    }
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    times
}

#[test]
fn a_healthy_day_opens_no_fault() {
    healthy_day(1, 10.0);
}

#[test]
fn each_fault_is_named_through_the_noise_once_and_within_a_minute() {
    for (fault, time) in FAULTS.iter().zip(detection_times(1, 20.0)) {
        assert!(time < MINUTE, "\"{}\" took {time:?}", fault.name);
    }
}

#[test]
#[ignore = "it takes minutes; `cargo xtask test --full` runs it"]
fn healthy_days_of_other_seeds_and_rates_open_no_fault() {
    for (seed, rate) in [(2, 1.0), (3, 3.0), (4, 10.0), (5, 50.0)] {
        healthy_day(seed, rate);
    }
}

#[test]
#[ignore = "it takes minutes; `cargo xtask test --full` runs it"]
fn each_fault_is_named_once_with_other_seeds() {
    // Every seed is run, so that one failure does not hide the others.
    let run = |seed| std::panic::catch_unwind(|| detection_times(seed, 20.0)).ok();
    let runs: Vec<_> = (1..=15).filter_map(run).collect();
    assert_eq!(runs.len(), 15, "some seeds failed");
    for (at, fault) in FAULTS.iter().enumerate() {
        let mut times: Vec<_> = runs.iter().map(|run| run[at]).collect();
        times.sort();
        println!("measured: {}: {:.1?}, at most {:.1?}", fault.name, times[7], times[14]);
    }
}
