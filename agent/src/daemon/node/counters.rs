//! Samples conntrack's and ENA's counters, and notes when they rise.

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use foldhash::HashSet;
use whydns_core::{
    facts::{Counter, Facts},
    time::Time,
};

use super::ethtool;

/// The counters by which the ENA driver reports that one of AWS's limits was exceeded.
const ALLOWANCES: [Counter; 5] = [
    Counter::LinkLocalAllowance,
    Counter::ConntrackAllowance,
    Counter::PacketAllowance,
    Counter::InboundAllowance,
    Counter::OutboundAllowance,
];

/// Reads the node's conntrack counters, if the kernel shows them.
pub fn conntrack() -> Option<[(Counter, u64); 2]> {
    parse_conntrack(&fs::read_to_string("/proc/net/stat/nf_conntrack").ok()?)
}

/// Parses `/proc/net/stat/nf_conntrack`, which has a row of titles and then a row for each CPU.
pub fn parse_conntrack(table: &str) -> Option<[(Counter, u64); 2]> {
    let sum = |name: &str| {
        let column = table.lines().next()?.split_whitespace().position(|title| title == name)?;
        // Each CPU's counters are 32 bits wide.
        let cell = |cpu: &str| u32::from_str_radix(cpu.split_whitespace().nth(column)?, 16).ok();
        table.lines().skip(1).map(|cpu| cell(cpu).map(u64::from)).sum::<Option<u64>>()
    };
    let dropped = sum("drop")?;
    let clashed = sum("insert_failed")?;
    // The kernel counts a clash that it cannot resolve under both `drop` and `insert_failed`.
    Some([
        (Counter::ConntrackFull, dropped.saturating_sub(clashed)),
        (Counter::ConntrackRace, clashed),
    ])
}

/// The last samples of the node's counters, against which a rise is noticed.
#[derive(Default)]
pub struct Counters {
    /// When each counter was last read, and its value then.
    last: BTreeMap<Counter, (Time, u64)>,
    /// The uplinks whose driver has no allowance counters. They are not asked again.
    without_allowances: HashSet<Arc<str>>,
}

impl Counters {
    pub fn sample_conntrack(&mut self, clock: impl Fn() -> Time, facts: &mut Facts) {
        let before = clock();
        for (counter, value) in conntrack().into_iter().flatten() {
            // The kernel counts a drop a moment before it reports it.
            self.note(counter, value, (before, clock() + Duration::from_millis(1)), facts);
        }
    }

    /// Samples each allowance counter, summed over the uplinks.
    pub fn sample_allowances(&mut self, now: Time, facts: &mut Facts) {
        self.without_allowances
            .retain(|name| facts.uplinks.values().any(|uplink| uplink.name == *name));
        let mut sums = BTreeMap::new();
        for uplink in facts.uplinks.values() {
            if !self.without_allowances.contains(&uplink.name)
                && let Ok(statistics) =
                    ethtool::statistics(&uplink.name).or_else(empty_if_unsupported)
            {
                let found = allowances(&statistics);
                if found.is_empty() {
                    self.without_allowances.insert(uplink.name.clone());
                }
                for (counter, value) in found {
                    let sum = sums.entry(counter).or_insert(0);
                    *sum = value.saturating_add(*sum);
                }
            }
        }
        facts.node.has_ena |= !sums.is_empty();
        for (counter, value) in sums {
            self.note(counter, value, (now, now), facts);
        }
    }

    /// Takes a value that was read between `before` and `after`. If it has risen, the time since
    /// the previous sample is noted in `facts`.
    fn note(
        &mut self,
        counter: Counter,
        value: u64,
        (before, after): (Time, Time),
        facts: &mut Facts,
    ) {
        if let Some((then, old)) = self.last.insert(counter, (before, value))
            && value > old
        {
            facts.node.rises.entry(counter).or_default().add(then, after);
        }
    }
}

/// Treats a driver that does not support statistics as one that has none.
fn empty_if_unsupported(error: std::io::Error) -> std::io::Result<Vec<(String, u64)>> {
    if error.kind() == std::io::ErrorKind::Unsupported { Ok(Vec::new()) } else { Err(error) }
}

/// Picks the allowance counters out of a driver's statistics.
pub fn allowances(statistics: &[(String, u64)]) -> Vec<(Counter, u64)> {
    let value = |counter: Counter| {
        let wanted = counter.to_string();
        statistics.iter().find(|(name, _)| *name == wanted).map(|&(_, value)| (counter, value))
    };
    ALLOWANCES.into_iter().filter_map(value).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conntrack_columns_are_found_by_name_and_summed_over_cpus() {
        let table = "entries  clashres insert_failed drop early_drop\n\
                     000000ff  00000009 00000001 00000011 00000000\n\
                     000000ff  00000000 00000002 00000002 00000000\n";
        assert_eq!(
            parse_conntrack(table),
            Some([(Counter::ConntrackFull, 16), (Counter::ConntrackRace, 3)])
        );
    }

    #[test]
    fn full_conntrack_cells_add_up_and_wider_ones_are_refused() {
        let two_cpus = |cell| parse_conntrack(&format!("insert_failed drop\n0 {cell}\n0 {cell}\n"));
        assert_eq!(two_cpus("ffffffff").unwrap()[0], (Counter::ConntrackFull, 0x1_ffff_fffe));
        assert_eq!(two_cpus("ffffffffffffffff"), None);
    }

    #[test]
    fn a_rise_covers_only_the_time_between_two_samples() {
        let mut counters = Counters::default();
        let mut facts = Facts::default();
        for (time, value) in [(10, 7), (20, 7), (30, 9), (40, 9)] {
            let statistics =
                [("rx_drops".into(), time), ("linklocal_allowance_exceeded".into(), value)];
            for (counter, value) in allowances(&statistics) {
                counters.note(counter, value, (Time(time), Time(time)), &mut facts);
            }
        }
        let rose = |time| facts.rose(Counter::LinkLocalAllowance, Time(time), Time(time));
        assert_eq!([5, 15, 25, 35].map(rose), [false, false, true, false]);
    }
}
