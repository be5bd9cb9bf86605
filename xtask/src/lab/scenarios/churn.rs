//! Pods that come and go in numbers, and whether whydns keeps anything of them.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use aya::programs::{SchedClassifier, TcAttachType};
use nix::sys::signal::Signal;
use serde_json::json;

use super::scenarios;
use crate::lab::{
    Lab,
    agent::Agent,
    cni::{self, Manner},
    crowd::{Crowd, Member},
    load, usage, wait_for, wait_until,
};

scenarios! {
    churn_of_a_hundred_pods_leaves_nothing_behind: V4, Quiet;
    churn_of_two_thousand_pods_leaves_nothing_behind: V4, Long;
    churn_that_overruns_netlink_is_caught_up_with: V4, Tools;
    a_soak_for_a_moment_keeps_memory_flat: V4, Quiet;
    a_soak_for_half_an_hour_keeps_memory_flat: V4, Soak;
}

const ATTACHED: &str = r#"whydns_interfaces "pod" "attached""#;

/// What an agent holds that must not depend on which pods have been.
#[derive(Debug, PartialEq)]
struct Holdings {
    descriptors: usize,
    programs: BTreeSet<u64>,
    series: usize,
    shares: usize,
    /// The node's, each of which goes only when its pod's namespace is free.
    veths: usize,
}

impl Holdings {
    fn of(lab: &Lab, agent: &Agent<'_>) -> Self {
        let descriptors = agent.descriptors();
        Self {
            // Those of scrapes and watches come and go.
            descriptors: descriptors.iter().filter(|it| !it.starts_with("socket:")).count(),
            programs: agent.programs(),
            series: agent.series().len(),
            shares: agent.shares(),
            veths: lab.node.run("ip -oneline link show type veth").lines().count(),
        }
    }

    fn await_again(&self, lab: &Lab, agent: &Agent<'_>) {
        let mut last = None;
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            wait_until("everything to be given back", || last.insert(Self::of(lab, agent)) == self);
        }));
        assert!(outcome.is_ok(), "before: {self:?}\nafter: {last:?}");
        assert!(agent.descriptors().iter().filter(|it| it.starts_with("socket:")).count() < 20);
    }
}

/// Has each pod ask once, and checks that the agent has the record under the pod's name.
fn all_ask(lab: &Lab, agent: &Agent<'_>, pods: &[Member]) {
    let named = || agent.metric(r#"whydns_queries_total "team- "ok""#);
    let before = named();
    assert!(pods.iter().all(|pod| pod.ask(lab.service, 1) == 1));
    wait_until("every pod's record", || named() == before + pods.len() as u64);
}

/// Connects a pod, and returns how long it then took for whydns to attach.
fn time_coverage(lab: &Lab, crowd: &Crowd<'_>, pod: &Member) -> Duration {
    std::thread::scope(|scope| {
        scope.spawn(|| crowd.connect(pod));
        lab.node.within(|| {
            let mut appeared = None;
            let deadline = Instant::now() + crate::lab::patience();
            loop {
                if let Ok((_, programs)) =
                    SchedClassifier::query_tcx(&pod.interface, TcAttachType::Egress)
                {
                    let appeared = appeared.get_or_insert_with(Instant::now);
                    if !programs.is_empty() {
                        return appeared.elapsed();
                    }
                }
                assert!(Instant::now() < deadline, "whydns never attached");
                std::thread::sleep(Duration::from_micros(100));
            }
        })
    })
}

fn churn(lab: &Lab, present: u32, rounds: u32) {
    const BATCH: u32 = 25;
    let crowd = Crowd::new(lab);
    let pods = crowd.add(present - 1);
    let agent = crowd.agent("");
    all_ask(lab, &agent, &pods);
    let holdings = Holdings::of(lab, &agent);
    let resident = usage::resident(agent.pid());
    let mut delays = Vec::new();
    for _ in 0..rounds {
        let batch = crowd.prepare(BATCH);
        delays.extend(batch.iter().map(|pod| time_coverage(lab, &crowd, pod)));
        all_ask(lab, &agent, &batch);
        crowd.remove(batch);
    }
    holdings.await_again(lab, &agent);
    all_ask(lab, &agent, &pods);
    delays.sort();
    let [median, slow, slowest] =
        [0.5, 0.99, 1.0].map(|it| delays[((delays.len() - 1) as f64 * it) as usize]);
    let after = usage::resident(agent.pid());
    println!(
        "measured: {} pods beside {present}: {resident:.1} MiB, then {after:.1}; {holdings:?}",
        delays.len()
    );
    println!(
        "measured: covered after {median:.1?} (median), {slow:.1?} (99%), {slowest:.1?} (slowest)"
    );
    assert!(after < resident + 3.0 && agent.metric("events_lost_total") == 0);
}

fn churn_of_a_hundred_pods_leaves_nothing_behind(lab: &Lab) {
    churn(lab, 25, 4);
}

fn churn_of_two_thousand_pods_leaves_nothing_behind(lab: &Lab) {
    churn(lab, 250, 80);
}

fn churn_that_overruns_netlink_is_caught_up_with(lab: &Lab) {
    let leaver = lab.node.pod();
    let agent = lab.agent("");
    agent.await_metric(ATTACHED, 2);
    agent.signal(Signal::SIGSTOP);
    let routes = (0..20_000).map(|n| format!("route add blackhole 100.64.{}.{}", n / 256, n % 256));
    lab.node.ip(&routes.collect::<Vec<_>>().join(";"));
    // The kernel has no room left to tell of these.
    lab.node.ip(&format!(
        "link del {}; link add late1 type veth peer netns {far}; link add late2 type veth peer netns {far}",
        leaver.interface,
        far = lab.far.pid
    ));
    agent.signal(Signal::SIGCONT);
    agent.expect(json!("~netlink dropped changes"));
    agent.await_metric(ATTACHED, 3);
    assert_eq!(lab.node.programs("late2", TcAttachType::Egress), 1);
    assert_eq!((agent.metric(r#""unattached""#), lab.pod.ask(lab.service, 1)), (0, 1));
    agent.await_metric(r#"whydns_queries_total "ok""#, 1);
}

/// Steady traffic from `present` pods for `span`, while pods come and go and faults take turns.
/// Returns the agent's resident memory after each round.
fn soak(lab: &Lab, present: u32, span: Duration, round: Duration) -> Vec<f64> {
    let crowd = Crowd::new(lab);
    let pods = crowd.add(present);
    let policed = lab.node.pod();
    let [blocked, closed] = [lab.far.coredns(), lab.far.pod()];
    let agent = crowd.agent("--query-timeout 1s");
    let sockets: Vec<_> = pods.iter().map(|pod| pod.load_socket(lab.service)).collect();
    let started = Instant::now();
    let mut resident = Vec::new();
    for turn in (0..5)
        .cycle()
        .enumerate()
        .take_while(|(n, _)| *n < 5 || started.elapsed() < span)
        .map(|it| it.1)
    {
        std::thread::scope(|scope| {
            scope.spawn(|| load::send(&sockets, 1000, round));
            let batch = crowd.add(5);
            let mut policy = None;
            let (kind, server, mut clients) = match turn {
                0 => {
                    batch.iter().for_each(|pod| pod.use_nameservers(&[lab.vpc_resolver]));
                    ("wrong_nameserver", lab.vpc_resolver, Vec::new())
                }
                1 => {
                    lab.block(&blocked);
                    ("lost_in_network", blocked.ip, Vec::new())
                }
                2 => {
                    lab.node.firewall("forward", &format!("ip daddr {} drop", blocked.ip));
                    ("netfilter", blocked.ip, Vec::new())
                }
                3 => ("resolver_unavailable", closed.ip, Vec::new()),
                _ => {
                    policy = Some(cni::policy(&lab.node, &policed, Manner::Polite));
                    (r#""tc""#, lab.service, vec![&*policed])
                }
            };
            clients.extend(batch.iter().map(|pod| &**pod));
            let verdicts = || agent.metric(&format!("whydns_queries_total {kind}"));
            let before = verdicts();
            wait_for(kind, || {
                let sockets: Vec<_> = clients.iter().flat_map(|pod| pod.send(server, 20)).collect();
                crate::lab::clients::answered(&sockets);
                (verdicts() > before).then_some(())
            });
            drop(policy);
            lab.allow_all();
            lab.node.open_firewall();
            crowd.remove(batch);
        });
        resident.push(usage::resident(agent.pid()));
    }
    agent.await_metric(ATTACHED, u64::from(present) + 2);
    let [queries, lost] = ["whydns_queries_total", "events_lost_total"].map(|it| agent.metric(it));
    println!(
        "measured: {queries} queries, {} pods come and gone, {lost} events lost",
        resident.len() * 5
    );
    agent.stop();
    resident
}

fn a_soak_for_a_moment_keeps_memory_flat(lab: &Lab) {
    let resident = soak(lab, 10, Duration::ZERO, Duration::from_secs(1));
    assert!(resident[4] < resident[0] + 3.0, "{resident:?}");
}

fn a_soak_for_half_an_hour_keeps_memory_flat(lab: &Lab) {
    let resident = soak(lab, 100, Duration::from_secs(30 * 60), Duration::from_secs(5));
    let most = |part: &[f64]| part.iter().copied().fold(0.0, f64::max);
    let peaks: Vec<_> = resident.chunks(resident.len().div_ceil(6)).map(most).collect();
    println!("measured: MiB resident at most, in each five minutes: {peaks:.1?}");
    // History's samples fill in the first minutes, and its rows, one for each pod, over an hour.
    assert!(peaks[5] < peaks[1] + 1.5);
}
