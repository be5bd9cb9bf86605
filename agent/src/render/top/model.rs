//! What `top` shows: the open findings, and the last minute of queries.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};
use whydns_core::counts::Sum;

use whydns_core::{
    counts::Latencies,
    observe::{Leg, rules::Kind},
    record::{Asked, Query},
};
use whydns_diagnose::model::Finding;

use crate::api::stream::{GapReason, Ready, Record};

pub const WINDOW_SECONDS: u64 = 60;
/// The most rows that one table gets in one second. Further ones are counted together.
const MAX_ROWS: usize = 256;
/// The upper bounds of the latency bars, in microseconds.
pub const LATENCIES: [(u64, &str); 5] = [
    (1_000, "<1ms"),
    (10_000, "<10ms"),
    (100_000, "<100ms"),
    (1_000_000, "<1s"),
    (u64::MAX, "1s+"),
];

#[derive(Clone, Default)]
pub struct RowTally {
    pub queries: u64,
    pub failed: u64,
    pub latencies: Latencies,
}

/// One of the tables, with a tally for each name.
#[derive(Default)]
pub struct Ranking(BTreeMap<String, RowTally>);

impl Ranking {
    fn add(&mut self, name: String, more: &RowTally, limit: usize) {
        let name = if self.0.len() >= limit && !self.0.contains_key(&name) {
            "(others)".into()
        } else {
            name
        };
        let tally = self.0.entry(name).or_default();
        tally.queries += more.queries;
        tally.failed += more.failed;
        tally.latencies.merge(&more.latencies);
    }

    /// The rows, those that fail most first.
    pub fn ranked(&self) -> Vec<(&str, &RowTally)> {
        let mut rows: Vec<_> = self.0.iter().map(|(name, tally)| (name.as_str(), tally)).collect();
        rows.sort_by_key(|(_, tally)| std::cmp::Reverse((tally.failed, tally.queries)));
        rows
    }
}

/// The counts of one second, or of the whole window.
#[derive(Default)]
pub struct TopCounts {
    pub paths: Ranking,
    pub workloads: Ranking,
    pub failing: Ranking,
    pub latencies: [u64; LATENCIES.len()],
}

#[derive(Default)]
pub struct Model {
    pub ready: Option<Ready>,
    pub findings: Vec<Finding>,
    /// The latest notice of missing records, with the second that it came in.
    pub gap: Option<(u64, String)>,
    seconds: VecDeque<(u64, TopCounts)>,
}

impl Model {
    pub fn add(&mut self, record: Record, second: u64) {
        match record {
            Record::Ready(ready) => self.ready = Some(ready),
            Record::Query(Query { asked, verdict, .. }) => self.count(
                &asked,
                RowTally { queries: 1, failed: verdict.is_failure().into(), ..RowTally::default() },
                second,
            ),
            // Its query has been counted, but without a latency.
            Record::LateReply(late) => self.count(&late.asked, RowTally::default(), second),
            Record::Finding(finding) => {
                // The first record lists the blind spots of that moment, and findings tell the rest.
                if finding.kind == Kind::BlindSpot
                    && !finding.is_open()
                    && let Some(ready) = self.ready.as_mut()
                {
                    ready.blind_spots.retain(|spot| finding.reason != Some(spot.code.to_string()));
                }
                self.findings.retain(|known| known.id != finding.id);
                self.findings.extend(finding.is_open().then_some(finding));
                self.findings.sort_by_key(|finding| {
                    (finding.caused_by.is_some(), finding.severity(), finding.kind.clone())
                });
            }
            Record::Gap(gap) => {
                // A new agent sends its own findings, and will never resolve the old one's.
                if gap.reason == GapReason::Reconnected {
                    self.findings.clear();
                }
                self.gap = Some((second, gap.message));
            }
            Record::Lookup(_) | Record::Summary(_) | Record::Unknown(_) => {}
        }
    }

    fn count(&mut self, asked: &Asked, mut tally: RowTally, second: u64) {
        if self.seconds.back().is_none_or(|(last, _)| *last != second) {
            self.seconds.push_back((second, TopCounts::default()));
        }
        let Some((_, counts)) = self.seconds.back_mut() else { return };
        asked
            .latency_us
            .into_iter()
            .for_each(|took| tally.latencies.add(Duration::from_micros(took)));
        counts.paths.add(asked.server_label(), &tally, MAX_ROWS);
        let workload = match (asked.leg.known(), &asked.client.namespace, &asked.client.workload) {
            (_, Some(namespace), Some(workload)) => format!("{namespace}/{workload}"),
            (Some(Leg::Node), ..) => "(the node)".into(),
            (Some(Leg::Server), ..) => "(other nodes)".into(),
            _ => asked.client.label(),
        };
        counts.workloads.add(workload, &tally, MAX_ROWS);
        if tally.failed > 0
            && let Some(name) = asked.name.clone()
        {
            counts.failing.add(name, &tally, MAX_ROWS);
        }
        if let Some(latency) = asked.latency_us {
            let bar = LATENCIES.partition_point(|&(bound, _)| bound <= latency);
            counts.latencies[bar.min(LATENCIES.len() - 1)] += 1;
        }
    }

    pub fn expire(&mut self, now: u64) {
        self.seconds.retain(|(second, _)| second + WINDOW_SECONDS > now);
        self.gap.take_if(|(second, _)| *second + WINDOW_SECONDS <= now);
    }

    pub fn totals(&self) -> TopCounts {
        let mut all = TopCounts::default();
        for (_, counts) in &self.seconds {
            for (sum, table) in [
                (&mut all.paths, &counts.paths),
                (&mut all.workloads, &counts.workloads),
                (&mut all.failing, &counts.failing),
            ] {
                table.0.iter().for_each(|(name, tally)| sum.add(name.clone(), tally, usize::MAX));
            }
            all.latencies.iter_mut().zip(counts.latencies).for_each(|(sum, count)| *sum += count);
        }
        all
    }
}
