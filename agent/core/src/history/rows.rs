//! Counts how far each pod's queries got, by server and by period of time.
//!
//! Memory is bounded, but no query goes uncounted. When there is no room for a new row, its queries
//! are counted without their pod, and if need be without their server too.

use std::{
    collections::{BTreeMap, hash_map::Entry},
    hash::BuildHasher,
    net::IpAddr,
    ops::Range,
    time::Duration,
};

use foldhash::HashMap;

use super::{COARSE, FINE_SPAN, LATENCY_TIERS, SPAN};
use crate::{
    counts::{BorrowedName, Counts, Grid, Latencies, PodName, Row, Series, Sum, Tier, owned},
    facts::{BackendRef, Facts},
    time::Time,
    wire::packet::{Endpoint, Transport},
};

/// The recent periods are seconds, so that a short `--since` is accurate.
const COUNT_TIERS: [Tier; 2] = [
    Tier { length: Duration::from_secs(1), age: FINE_SPAN, max_keys: usize::MAX },
    Tier { length: COARSE, age: SPAN, max_keys: usize::MAX },
];

/// The most rows of one pod. Past this or either of the next two limits, a new row loses its pod.
const MAX_POD_ROWS: usize = 64;
/// The number of rows in all at which no pod gets another.
const MAX_ROWS: usize = 8192;
/// The number of rows in one fine period at which no pod's row is added to it.
const MAX_PERIOD_ROWS: usize = 1024;
/// The most rows without a pod, of which half are reserved for cluster DNS. Past it, a new row
/// loses its server too.
const MAX_SHARED_ROWS: usize = 512;

/// The path that a group of queries took, by which they are counted.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct RowPath {
    pub transport: Transport,
    pub nameserver: Option<IpAddr>,
    pub backend: Option<Endpoint>,
    /// The pod's address as the network sees it.
    pub source: Option<IpAddr>,
}

impl RowPath {
    fn with(self, counts: Counts, latencies: Latencies, facts: &Facts) -> Row {
        Row {
            start: None,
            nameserver: self.nameserver,
            backend: self.backend.map(|backend| BackendRef::new(backend, facts)),
            transport: Some(self.transport.into()),
            source: self.source,
            counts,
            latencies,
        }
    }
}

/// A row that has been given a number.
struct NumberedPath {
    row: RowPath,
    /// The number by which periods refer to the row.
    number: u32,
    /// When the row's latest query was sent.
    last_used: Time,
}

/// The counts of the last [`SPAN`].
pub struct PodRows {
    /// The rows of each pod, and under `None` those without a pod. A row is stored once, however
    /// many periods it has a count in. The key is a digest, so that finding it copies no name.
    rows: HashMap<u64, (Option<PodName>, Vec<NumberedPath>)>,
    hasher: foldhash::quality::RandomState,
    /// The number of rows in `rows`.
    row_count: usize,
    /// The number that was given to the newest row.
    latest_number: u32,
    /// Both series have row numbers as their keys.
    counts: Series<u32, Counts<u32>>,
    latencies: Series<u32, Latencies>,
    /// When old periods and rows were last removed.
    swept: Time,
}

impl PodRows {
    pub fn new(grid: Grid) -> Self {
        Self {
            rows: HashMap::default(),
            hasher: Default::default(),
            row_count: 0,
            latest_number: 0,
            counts: Series::new(&COUNT_TIERS, grid),
            latencies: Series::new(&LATENCY_TIERS, grid),
            swept: Time(0),
        }
    }

    /// Makes the periods from now on follow `grid`.
    pub fn align(&mut self, grid: Grid) {
        self.counts.grid = grid;
        self.latencies.grid = grid;
    }

    /// Counts one query, in the most detailed row for which there is room.
    pub fn add(
        &mut self,
        pod: Option<BorrowedName<'_>>,
        row: RowPath,
        to_cluster_dns: bool,
        sent: Time,
        counts: &Counts<u32>,
        latency: Option<Duration>,
    ) {
        let shared = RowPath { source: None, ..row };
        let own = pod.and_then(|pod| {
            let room = if self.row_count < MAX_ROWS { MAX_POD_ROWS } else { 0 };
            let number = self.row_number(Some(pod), row, room, sent)?;
            let is_crowded = self.row_count >= MAX_PERIOD_ROWS
                && self.counts.is_crowded(sent, number, MAX_PERIOD_ROWS);
            (!is_crowded).then_some(number)
        });
        let shared_room = if to_cluster_dns { MAX_SHARED_ROWS } else { MAX_SHARED_ROWS / 2 };
        let without_server = RowPath { nameserver: None, backend: None, ..shared };
        let number = own
            .or_else(|| self.row_number(None, shared, shared_room, sent))
            .or_else(|| self.row_number(None, without_server, usize::MAX, sent));
        let Some(number) = number else { return };
        if let Some(sum) = self.counts.entry(sent, number) {
            sum.merge(counts);
        }
        if let Some(latency) = latency
            && let Some(latencies) = self.latencies.entry(sent, number)
        {
            latencies.add(latency);
        }
    }

    /// The number of `row` among `pod`'s rows. A new row is added only if the pod has fewer than
    /// `room`.
    fn row_number(
        &mut self,
        pod: Option<BorrowedName<'_>>,
        row: RowPath,
        room: usize,
        now: Time,
    ) -> Option<u32> {
        let (_, rows) = match self.rows.entry(self.hasher.hash_one(pod)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(_) if room == 0 => return None,
            Entry::Vacant(new) => new.insert((pod.map(owned), Vec::new())),
        };
        if let Some(known) = rows.iter_mut().find(|known| known.row == row) {
            known.last_used = known.last_used.max(now);
            return Some(known.number);
        }
        (rows.len() < room).then(|| {
            self.row_count += 1;
            self.latest_number = self.latest_number.wrapping_add(1);
            rows.reserve_exact(1);
            rows.push(NumberedPath { row, number: self.latest_number, last_used: now });
            self.latest_number
        })
    }

    /// Merges old fine periods into coarse ones, and forgets whatever is older than [`SPAN`].
    pub fn expire(&mut self, now: Time) {
        self.latencies.expire(now);
        self.counts.expire(now);
        if now >= self.swept + COARSE {
            self.swept = now;

            self.rows.retain(|_, (_, rows)| {
                rows.retain(|known| now < known.last_used + SPAN);
                !rows.is_empty()
            });
            self.row_count = self.rows.values().map(|(_, rows)| rows.len()).sum();
        }
    }

    /// Each row that was used in the periods that overlap `span`, with its pod.
    pub fn during(&self, span: Range<Time>, facts: &Facts) -> Vec<(Option<&PodName>, Row)> {
        self.name_rows(self.counts.during(span.clone()), self.latencies.during(span), facts)
    }

    /// The same for the periods that start in `span`, so that spans which adjoin share no query.
    pub fn starting_in(&self, span: Range<Time>, facts: &Facts) -> Vec<(Option<&PodName>, Row)> {
        self.name_rows(
            self.counts.starting_in(span.clone()),
            self.latencies.starting_in(span),
            facts,
        )
    }

    fn name_rows(
        &self,
        counts: BTreeMap<u32, Counts>,
        mut latencies: BTreeMap<u32, Latencies>,
        facts: &Facts,
    ) -> Vec<(Option<&PodName>, Row)> {
        let mut named = Vec::new();
        for (pod, rows) in self.rows.values() {
            for known in rows {
                if let Some(&counts) = counts.get(&known.number) {
                    let latencies = latencies.remove(&known.number).unwrap_or_default();
                    named.push((pod.as_ref(), known.row.with(counts, latencies, facts)));
                }
            }
        }
        named
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::build::endpoint;

    #[test]
    fn a_scan_loses_its_own_detail_but_no_count_and_is_forgotten_after_an_hour() {
        let mut counts = PodRows::new(Grid::default());
        let one = Counts { asked: 1, ..Counts::default() };
        let shop = "shop".into();
        let noisy = "noisy".into();
        let api = "api".into();
        let to = |backend: Endpoint| RowPath {
            transport: Transport::Udp,
            nameserver: Some(backend.ip),
            backend: Some(backend),
            source: None,
        };
        let at = |second| Time(0) + Duration::from_secs(second);
        for n in 0..20_000_u32 {
            let row = to(Endpoint { ip: n.to_be_bytes().into(), port: 53 });
            counts.add(Some((&shop, &noisy)), row, false, at(u64::from(n) / 100), &one, None);
            counts.expire(at(u64::from(n) / 100));
        }
        let dns = to(endpoint("10.0.2.4:53"));
        counts.add(Some((&shop, &api)), dns, true, at(200), &one, None);
        counts.add(None, dns, true, at(200), &one, None);
        let all = counts.during(Time(0)..Time::NEVER, &Facts::default());
        assert_eq!(all.len(), MAX_POD_ROWS + MAX_SHARED_ROWS / 2 + 3);
        assert_eq!(all.iter().map(|(_, row)| row.counts.asked).sum::<u64>(), 20_002);
        assert_eq!(all.iter().filter(|(_, row)| row.nameserver == dns.nameserver).count(), 2);
        counts.expire(at(301) + SPAN);
        assert_eq!(
            (counts.row_count, counts.counts.overlapping(Time(0)..Time::NEVER).count()),
            (0, 0)
        );
    }
}
