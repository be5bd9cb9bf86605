//! Samples conntrack's and ENA's counters, and notes when they rise.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashSet;
use whydns_core::{
    facts::{Counter, Facts, cloud::Cloud},
    time::Time,
};

use super::{conntrack, ethtool};

/// The counters by which the ENA driver reports that one of AWS's limits was exceeded.
const ALLOWANCES: [Counter; 5] = [
    Counter::LinkLocalAllowance,
    Counter::ConntrackAllowance,
    Counter::PacketAllowance,
    Counter::InboundAllowance,
    Counter::OutboundAllowance,
];

/// A counter, after the name of its uplink if it belongs to one.
type CounterKey = (Option<Arc<str>>, Counter);

/// The last samples of the node's counters, against which a rise is noticed.
#[derive(Default)]
pub struct Counters {
    /// When each counter of the node or of an uplink was last read, and its value then.
    last: BTreeMap<CounterKey, (Time, u64)>,
    /// The uplinks whose driver has no allowance counters. They are not asked again.
    without_allowances: HashSet<Arc<str>>,
}

impl Counters {
    pub fn sample_conntrack(&mut self, clock: impl Fn() -> Time, facts: &mut Facts) {
        let before = clock();
        for (counter, value) in conntrack::counters().into_iter().flatten() {
            // The kernel counts a drop a moment before it reports it.
            self.note((None, counter), value, (before, clock() + Duration::from_millis(1)), facts);
        }
    }

    /// Samples each allowance counter of each uplink.
    pub fn sample_allowances(&mut self, now: Time, facts: &mut Facts) {
        let exists = |name: &Arc<str>| facts.uplinks.values().any(|uplink| uplink.name == *name);
        self.without_allowances.retain(exists);
        self.last.retain(|(uplink, _), _| uplink.as_ref().is_none_or(exists));
        let mut samples = Vec::new();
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
                    samples.push(((Some(uplink.name.clone()), counter), value));
                }
            }
        }
        if !samples.is_empty() {
            facts.node.environment.cloud = Some(Cloud::Aws);
        }
        for (key, value) in samples {
            self.note(key, value, (now, now), facts);
        }
    }

    /// Takes a value that was read between `before` and `after`. If it has risen, the time since
    /// the previous sample is noted in `facts`.
    fn note(
        &mut self,
        key: CounterKey,
        value: u64,
        (before, after): (Time, Time),
        facts: &mut Facts,
    ) {
        let (_, counter) = key;
        if let Some((then, old)) = self.last.insert(key, (before, value))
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
    fn a_rise_covers_only_the_time_between_two_samples() {
        let mut counters = Counters::default();
        let mut facts = Facts::default();
        for (time, value) in [(10, 7), (20, 7), (30, 9), (40, 9)] {
            let statistics =
                [("rx_drops".into(), time), ("linklocal_allowance_exceeded".into(), value)];
            for (counter, value) in allowances(&statistics) {
                let now = (Time(time), Time(time));
                counters.note((Some("eth0".into()), counter), value, now, &mut facts);
                // An uplink that is read for the first time has not risen, whatever its value.
                counters.note((Some(format!("eth{time}").into()), counter), 50, now, &mut facts);
            }
        }
        let rose = |time| facts.rose(Counter::LinkLocalAllowance, Time(time), Time(time));
        assert_eq!([5, 15, 25, 35].map(rose), [false, false, true, false]);
    }
}
