//! Holds the steady queries of `probe --duration` against their budgets.

use whydns_core::{
    counts::Row,
    phrases::{count, latency, listed, percent},
};

use crate::model::{Gate, GateResult, Percentiles};

/// One node among many breaks the budget by itself once it has lost this many queries. Fewer may be chance.
const TELLING_LOSSES: u64 = 5;

/// `nodes` has each node's queries, unless its agent is too old to send them.
pub fn judge(gate: Gate, nodes: &[(&str, Option<&Row>)]) -> GateResult {
    let Row { counts, latencies, .. } = Row::total(nodes.iter().filter_map(|(_, row)| *row));
    let budget = f64::from(gate.max_lost_per_million) / 1e6;
    let is_over = |failed: u64, asked: u64| failed as f64 > asked as f64 * budget;
    let those = |test: &dyn Fn(Option<&Row>) -> bool| {
        Vec::from_iter(nodes.iter().filter(|(_, row)| test(*row)).map(|(node, _)| node))
    };
    let mut breaches = Vec::new();
    let least = if is_over(counts.failed, counts.asked) { 1 } else { TELLING_LOSSES };
    let lossy = those(&|row| {
        row.is_some_and(|it| {
            it.counts.failed >= least && is_over(it.counts.failed, it.counts.asked)
        })
    });
    if !lossy.is_empty() {
        breaches.push(format!(
            "{} of {} failed, which on {} is over the budget of {}",
            counts.failed,
            count(counts.asked, "query"),
            listed(lossy),
            percent(budget)
        ));
    }
    if let Some((p99, limit)) =
        latencies.quantile(0.99).zip(gate.max_p99).filter(|(p99, limit)| p99 > limit)
    {
        breaches.push(format!(
            "The p99 is {}, over the budget of {}",
            latency(p99),
            latency(limit)
        ));
    }
    let idle = those(&|row| row.is_none_or(|it| it.counts.asked == 0));
    if !idle.is_empty() {
        breaches.push(format!(
            "{} kept up no queries: upgrade the agents, or add --ephemeral",
            listed(idle)
        ));
    }
    GateResult {
        queries: counts.asked,
        failed: counts.failed,
        percentiles: Percentiles::of(&latencies),
        breaches,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn breaches(failures: &[u64], milliseconds: u64) -> String {
        let rows = Vec::from_iter(failures.iter().map(|&failed| {
            let mut row = Row::default();
            (row.counts.asked, row.counts.failed) = (200, failed);
            row.latencies.add(Duration::from_millis(milliseconds));
            row
        }));
        let nodes = Vec::from_iter(["a", "b", "c", "d"].into_iter().zip(rows.iter().map(Some)));
        let gate = Gate {
            duration: Duration::ZERO,
            max_lost_per_million: 10_000,
            max_p99: Some(Duration::from_millis(50)),
        };
        judge(gate, &nodes).breaches.concat()
    }

    #[test]
    fn a_bad_node_is_not_hidden_among_good_ones_and_an_unlucky_one_is() {
        assert_eq!(breaches(&[2], 1) + &breaches(&[0, 4, 0, 0], 1), "");
        assert_eq!(
            breaches(&[3], 1),
            "3 of 200 queries failed, which on a is over the budget of 1%"
        );
        assert!(breaches(&[0, 6, 0, 0], 1).contains("on b is over"));
        assert!(breaches(&[0], 100).contains("over the budget of 50 ms"));
    }
}
