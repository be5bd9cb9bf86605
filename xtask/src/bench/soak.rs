//! Measures the agent's memory over two hours of a full node's traffic, with churn and faults.

use std::time::Duration;

use super::{
    figures::{Goal, Series},
    veteran::Veteran,
};
use crate::lab::{
    Lab,
    scenarios::{churn::Soak, scenarios},
    servers,
};

scenarios! {
    bench_soak_two_hours: V4, Bench;
}

fn bench_soak_two_hours(lab: &Lab) {
    // CoreDNS would need most of a core for this load.
    lab.dns.stop_programs();
    lab.dns.serve_fast(lab.dns.ip, servers::answer_to);
    let veteran = Veteran::new();
    let soak = Soak {
        pods: 250,
        rate: 10_000,
        span: Duration::from_hours(2),
        round: Duration::from_secs(5),
    };
    let sizes = soak.run(
        lab,
        |crowd, sockets, flags| veteran.start(lab, crowd, sockets, flags),
        |_| veteran.working_set(),
    );
    let most = |part: &[f64]| part.iter().copied().fold(0.0, f64::max);
    let peaks: Vec<_> = sizes.chunks(sizes.len().div_ceil(12)).map(most).collect();
    println!("measured: MiB of working set at most, in each ten minutes: {peaks:.1?}");
    Series::from(most(&peaks)).judge("MiB of working set", Goal::AtMost(40.0));
    // The history is full after 65 minutes. Each finding gains twelve pods a minute, and has its
    // 1,024 after 85. So what grows after the ninth part is a leak.
    assert!(peaks[11] < peaks[8] + 0.5);
}
