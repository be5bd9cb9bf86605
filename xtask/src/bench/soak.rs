//! Measures the agent's heap over a long run with traffic, churn and faults.

use std::time::Duration;

use crate::lab::{
    Lab,
    scenarios::{churn::soak, scenarios},
};

scenarios! {
    bench_soak_half_an_hour: V4, Bench;
    bench_soak_two_hours: V4, Bench;
}

/// Soaks a node of 100 pods for `parts` times `minutes`, and returns the heap's peak in each part.
fn peaks_of_a_soak(lab: &Lab, parts: usize, minutes: u64) -> Vec<f64> {
    let heap = soak(lab, 100, Duration::from_mins(parts as u64 * minutes), Duration::from_secs(5));
    let most = |part: &[f64]| part.iter().copied().fold(0.0, f64::max);
    let peaks: Vec<_> = heap.chunks(heap.len().div_ceil(parts)).map(most).collect();
    println!("measured: MiB of heap at most, in each {minutes} minutes: {peaks:.1?}");
    peaks
}

fn bench_soak_two_hours(lab: &Lab) {
    let peaks = peaks_of_a_soak(lab, 12, 10);
    // The history is full after 65 minutes. Each finding gains twelve pods a minute, and has its
    // 1,024 after 85. So what grows after the ninth part is a leak.
    assert!(peaks[11] < peaks[8] + 0.5);
}

fn bench_soak_half_an_hour(lab: &Lab) {
    let peaks = peaks_of_a_soak(lab, 6, 5);
    // The history's samples fill up in the first minutes, so the first peak is not compared. Its
    // rows and its resolved findings go on filling for an hour, and the heap grows by up to 2.5 MiB
    // in these 20 minutes. The soak of two hours checks that this growth ends.
    assert!(peaks[5] < peaks[1] + 3.5);
}
