//! Measures the agent on a full node. The chart's resource requests rest on these figures.

use std::{
    thread,
    time::{Duration, Instant},
};

use super::{
    figures::{Goal, Series},
    veteran::Veteran,
};
use crate::lab::{Lab, crowd::Crowd, load, scenarios::scenarios, servers, usage, wait_until};

scenarios! {
    bench_250_pods: V4, Bench;
    bench_hooks: V4, Bench;
    bench_drain: V4, Bench;
}

fn bench_250_pods(lab: &Lab) {
    let crowd = Crowd::new(lab);
    let pods = crowd.add(249);
    let mut sockets: Vec<_> = pods.iter().map(|pod| pod.load_socket(lab.service)).collect();
    sockets.push(lab.pod.load_socket(lab.service));
    let veteran = Veteran::new();
    let agent = veteran.start(lab, &crowd, &sockets, "");
    agent.await_metric(r#"interfaces "pod" "attached""#, 250);
    let without_namespace = || agent.metric(r#"namespace="""#);
    let without_namespace_at_first = without_namespace();
    // Each round lasts 15 seconds and includes one scrape, which is twice as often as the chart
    // asks to be scraped.
    let percent_of_core = |rounds, work: &dyn Fn(Duration)| {
        usage::await_rest(agent.pid());
        let round = |_| {
            let started = Instant::now();
            let before = usage::cpu(agent.pid());
            work(Duration::from_secs(15));
            agent.series();
            (usage::cpu(agent.pid()) - before).div_duration_f64(started.elapsed()) * 100.0
        };
        Series((0..rounds).map(round).collect())
    };
    let traffic_at = |rate| {
        let sockets = &sockets;
        move |span| assert!(load::send(sockets, rate, span).rate > f64::from(rate) * 0.98)
    };
    // Seven rounds are long enough to fill the 90 seconds of history that the agent keeps second by
    // second.
    percent_of_core(7, &traffic_at(10_000)).show("10,000 queries a second: % of a core");
    Series::from(veteran.working_set()).judge("MiB of working set", Goal::AtMost(40.0));
    Series::from(usage::heap(agent.pid())).show("MiB of that which is heap");
    Series::from(agent.map_memory() as f64 / f64::from(1 << 20)).show("MiB in kernel maps");
    percent_of_core(3, &thread::sleep).judge("idle: % of a core", Goal::AtMost(0.2));
    percent_of_core(2, &traffic_at(100)).show("100 queries a second: % of a core");
    assert_eq!(
        [agent.metric("events_lost_total"), without_namespace()],
        [0, without_namespace_at_first]
    );
    agent.stop();
}

/// Measures how much attaching slows the making of pods, and how long detaching from them takes.
fn bench_hooks(lab: &Lab) {
    let crowd = Crowd::new(lab);
    let interfaces = || lab.node.run("ip -brief link").lines().count();
    let at_first = interfaces();
    let fill_node = || {
        wait_until("the last pods to go", || interfaces() == at_first);
        let started = Instant::now();
        let pods = crowd.add(249);
        (249.0 / started.elapsed().as_secs_f64(), pods)
    };
    for flags in ["", "--disable tcx"] {
        let mut without = Series::default();
        let mut with = Series::default();
        let mut exits = Series::default();
        let mut in_rcu = Series::default();
        for _ in 0..3 {
            without.push(fill_node().0);
            let agent = crowd.agent(flags);
            let (rate, pods) = fill_node();
            with.push(rate);
            agent.await_metric(r#"interfaces "pod" "attached""#, 250);
            let stopping = Instant::now();
            let pid = agent.pid();
            thread::scope(|scope| {
                let profile = scope.spawn(|| usage::share_waiting_in(pid, "capture", "_rcu"));
                agent.stop();
                in_rcu.push(profile.join().unwrap());
            });
            exits.push(stopping.elapsed().as_secs_f64());
            let attached: usize =
                pods.iter().map(|pod| lab.node.all_programs(&pod.interface)).sum();
            assert_eq!((attached, lab.node.clsact_qdiscs()), (0, 0));
        }
        without.show("pods a second, without the agent");
        with.over(&without)
            .judge(&format!("agent {flags}: share of that rate"), Goal::AtLeast(0.9));
        exits.show(&format!("agent {flags}: seconds to exit"));
        in_rcu.show("share of that spent waiting for RCU in the kernel");
    }
}

/// Measures what is lost while 200 pods go, each as a CNI removes it, and the other 50 keep asking.
fn bench_drain(lab: &Lab) {
    lab.dns.stop_programs();
    lab.dns.serve_fast(lab.dns.ip, servers::answer_to);
    let crowd = Crowd::new(lab);
    let staying = crowd.add(49);
    let mut sockets: Vec<_> = staying.iter().map(|pod| pod.load_socket(lab.service)).collect();
    sockets.push(lab.pod.load_socket(lab.service));
    for (flags, at_once) in [("", 10), ("", 50), ("", 200), ("--disable tcx", 200)] {
        let leaving = crowd.add(200);
        let agent = crowd.agent(flags);
        agent.await_metric(r#"interfaces "pod" "attached""#, 250);
        thread::scope(|scope| {
            scope.spawn(|| load::send(&sockets, 10_000, Duration::from_secs(15)));
            for share in leaving.chunks(leaving.len() / at_once) {
                scope.spawn(move || {
                    for pod in share {
                        lab.node.ip(&format!("link del {}", pod.interface));
                    }
                });
            }
        });
        agent.await_metric(r#"interfaces "pod" "attached""#, 50);
        Series::from(agent.metric("events_lost_total") as f64)
            .judge(&format!("events lost, {at_once} at once {flags}"), Goal::AtMost(0.0));
        Series::from(usage::peak(agent.pid()).unwrap()).show("MiB resident at the most");
        agent.stop();
        crowd.remove(leaving);
    }
}
