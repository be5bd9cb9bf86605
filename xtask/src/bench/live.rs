//! Live capture: each tracer's CPU, what it takes from the traffic's top rate, and what whydns loses.

use std::time::Duration;

use super::{
    figures::{Goal, Series},
    tracers::{Printing, cpu_per_query},
};
use crate::lab::{
    Lab,
    agent::Agent,
    crowd::Crowd,
    load::{self, Load},
    scenarios::scenarios,
};

scenarios! {
    bench_paced: V4, Bench;
    bench_flat_out: V4, Bench;
    bench_light_generator: V4, Bench;
}

const TRACERS: [&str; 5] =
    ["no tracer", "whydns agent", "tcpdump", "whydns trace -o json", "dnscap -g"];

/// Prints each tracer's CPU per query. Returns dnsperf's rates, in the order of [`TRACERS`], and the
/// events that the agent lost.
fn compare(lab: &Lab, rounds: usize, flags: &str) -> ([Series; 5], u64) {
    let crowd = Crowd::new(lab);
    let load = || lab.dnsperf(flags);
    let (mut cpu, mut rates, mut lost): ([Series; 5], [Series; 5], _) = Default::default();
    load();
    for round in 0..rounds {
        let mut order = [0, 1, 2, 3, 4];
        // So that no tracer always follows the same one.
        if round % 2 == 1 {
            order.reverse();
        }
        for tracer in order {
            let (spent, load) = match tracer {
                0 => (0.0, load()),
                1 => {
                    let agent = crowd.agent("");
                    let measured = cpu_per_query(agent.pid(), load);
                    lost += losses(agent, measured.1);
                    measured
                }
                2 => Printing::tcpdump(lab).measure(load),
                3 => Printing::whydns(lab, crowd.whydns("trace -o json")).measure(load),
                _ => Printing::dnscap(lab).measure(load),
            };
            cpu[tracer].push(spent);
            rates[tracer].push(load.rate);
        }
    }
    (1..5).for_each(|it| cpu[it].show(&format!("{}: µs of CPU per query", TRACERS[it])));
    cpu[1].over(&cpu[2]).judge("agent / tcpdump", Goal::AtMost(1.0 / 3.0));
    cpu[3].over(&cpu[2]).judge("trace -o json / tcpdump", Goal::AtMost(1.0));
    (rates, lost)
}

/// Stops the agent, and returns how many events it lost. If none, it must have counted every query.
fn losses(agent: Agent<'_>, load: Load) -> u64 {
    let lost = agent.metric("events_lost_total");
    let counted = agent.metric("query_duration_seconds_count");
    assert!(lost > 0 || counted >= load.answered, "it counted {counted} of {load:?}");
    agent.stop();
    lost
}

fn bench_paced(lab: &Lab) {
    let (rates, _) = compare(lab, 7, "-c 4 -l 3 -Q 10000");
    rates[1].show("queries a second");
}

fn bench_flat_out(lab: &Lab) {
    let (rates, lost) = compare(lab, 21, "-c 4 -l 2");
    rates[0].show("no tracer: queries a second");
    let kept = |tracer: usize| rates[tracer].over(&rates[0]);
    kept(1).judge("whydns agent: share of that rate", Goal::AtLeast(0.9));
    (2..5).for_each(|it| kept(it).show(&format!("{}: share of that rate", TRACERS[it])));
    Series::from(lost as f64).judge("agent: events lost in all rounds", Goal::AtMost(0.0));
}

fn bench_light_generator(lab: &Lab) {
    let crowd = Crowd::new(lab);
    lab.dns.stop_programs();
    lab.dns.serve_fast(lab.dns.ip);
    let sockets = [(); 8].map(|()| lab.pod.load_socket(lab.service));
    for (what, rate) in [("asked for 100,000", 100_000), ("flat out", u32::MAX)] {
        let mut rates = Series::default();
        let mut cpu = Series::default();
        let mut lost = 0;
        for _ in 0..3 {
            let agent = crowd.agent("");
            let (spent, load) =
                cpu_per_query(agent.pid(), || load::send(&sockets, rate, Duration::from_secs(5)));
            rates.push(load.rate);
            cpu.push(spent);
            lost += losses(agent, load);
        }
        rates.show(&format!("{what}: queries a second"));
        cpu.show(&format!("{what}: agent's µs of CPU per query"));
        Series::from(lost as f64).judge(&format!("{what}: events lost"), Goal::AtMost(0.0));
    }
}
