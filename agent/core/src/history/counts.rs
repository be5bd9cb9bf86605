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

use super::{
    BorrowedName, COARSE, FINE_SPAN, Hops, PodName, SPAN,
    grid::Grid,
    latency::{Latencies, LatencyLog},
    owned,
};
use crate::{
    time::Time,
    wire::packet::{Endpoint, Transport},
};

/// The length of a recent period. It is one second, so that a short `--since` is accurate.
const FINE: Duration = Duration::from_secs(1);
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
pub struct Row {
    pub transport: Transport,
    pub nameserver: Option<IpAddr>,
    pub backend: Option<Endpoint>,
    /// The pod's address as the network sees it.
    pub source: Option<IpAddr>,
}

/// A row with its pod, the sum of its counts, and its latencies.
pub type RowSum<'a> = (Option<&'a PodName>, Row, Hops, Latencies);

/// A row that has been given a number.
struct NumberedRow {
    row: Row,
    /// The number by which periods refer to the row.
    number: u32,
    /// When the row's latest query was sent.
    last_used: Time,
}

/// The fields of [`Hops`], in their order.
type PackedHops = [u32; 7];

/// The counts of the rows that were used in one period, sorted by row number.
#[derive(Default)]
struct Period(Vec<(u32, PackedHops)>);

impl Period {
    /// The position of a row's counts, or else the position at which they belong.
    fn find(&self, number: u32) -> Result<usize, usize> {
        self.0.binary_search_by_key(&number, |(number, _)| *number)
    }

    fn add(&mut self, number: u32, more: PackedHops) {
        match self.find(number) {
            Ok(at) => {
                let cell = &mut self.0[at].1;
                *cell = std::array::from_fn(|field| cell[field].saturating_add(more[field]));
            }
            Err(at) => self.0.insert(at, (number, more)),
        }
    }
}

/// The counts of the last [`SPAN`].
#[derive(Default)]
pub struct HopCounts {
    /// The rows of each pod, and under `None` those without a pod. A row is stored once, however
    /// many periods it has a count in. The key is a digest, so that finding it copies no name.
    rows: HashMap<u64, (Option<PodName>, Vec<NumberedRow>)>,
    hasher: foldhash::quality::RandomState,
    /// The number of rows in `rows`.
    row_count: usize,
    /// The number that was given to the newest row.
    latest_number: u32,
    /// The recent periods, by their start.
    fine: BTreeMap<Time, Period>,
    /// The older periods, by their start.
    coarse: BTreeMap<Time, Period>,
    /// How long the replies took, by row number.
    latencies: LatencyLog<u32>,
    /// When old periods and rows were last removed.
    swept: Time,
    grid: Grid,
}

impl HopCounts {
    /// Makes the periods from now on follow `grid`.
    pub fn align(&mut self, grid: Grid) {
        self.grid = grid;
        self.latencies.grid = grid;
    }

    /// Counts one query, in the most detailed row for which there is room.
    pub fn add(
        &mut self,
        pod: Option<BorrowedName<'_>>,
        row: Row,
        to_cluster_dns: bool,
        sent: Time,
        hops: &Hops,
        latency: Option<Duration>,
    ) {
        let start = self.grid.floor(sent, FINE);
        let shared = Row { source: None, ..row };
        let own = pod.and_then(|pod| {
            let room = if self.row_count < MAX_ROWS { MAX_POD_ROWS } else { 0 };
            let number = self.row_number(Some(pod), row, room, sent)?;
            let is_full = |it: &Period| it.0.len() >= MAX_PERIOD_ROWS && it.find(number).is_err();
            let may_be_full = self.row_count >= MAX_PERIOD_ROWS;
            (!(may_be_full && self.fine.get(&start).is_some_and(is_full))).then_some(number)
        });
        let shared_room = if to_cluster_dns { MAX_SHARED_ROWS } else { MAX_SHARED_ROWS / 2 };
        let without_server = Row { nameserver: None, backend: None, ..shared };
        let number = own
            .or_else(|| self.row_number(None, shared, shared_room, sent))
            .or_else(|| self.row_number(None, without_server, usize::MAX, sent));
        let Hops { asked, translated, left, came_back, returned, failed, unknown } = *hops;
        let cell = [asked, translated, left, came_back, returned, failed, unknown];
        if let Some(number) = number {
            let cell = cell.map(|count| count as u32);
            match self.fine.last_entry().filter(|newest| *newest.key() == start) {
                Some(newest) => newest.into_mut().add(number, cell),
                None => self.fine.entry(start).or_default().add(number, cell),
            }
            latency.into_iter().for_each(|latency| self.latencies.add(number, sent, latency));
        }
    }

    /// The number of `row` among `pod`'s rows. A new row is added only if the pod has fewer than
    /// `room`.
    fn row_number(
        &mut self,
        pod: Option<BorrowedName<'_>>,
        row: Row,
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
            rows.push(NumberedRow { row, number: self.latest_number, last_used: now });
            self.latest_number
        })
    }

    /// Merges old fine periods into coarse ones, and forgets whatever is older than [`SPAN`].
    pub fn expire(&mut self, now: Time) {
        self.latencies.expire(now);
        while let Some(oldest) =
            self.fine.first_entry().filter(|oldest| *oldest.key() + FINE_SPAN < now)
        {
            let (start, Period(cells)) = oldest.remove_entry();
            let period = self.coarse.entry(self.grid.floor(start, COARSE)).or_default();
            cells.into_iter().for_each(|(number, cell)| period.add(number, cell));
        }
        if now >= self.swept + COARSE {
            self.swept = now;
            self.coarse.retain(|&start, _| now < start + SPAN);
            self.coarse.values_mut().for_each(|period| period.0.shrink_to_fit());
            self.rows.retain(|_, (_, rows)| {
                rows.retain(|known| now < known.last_used + SPAN);
                !rows.is_empty()
            });
            self.row_count = self.rows.values().map(|(_, rows)| rows.len()).sum();
        }
    }

    /// Each row that was used in the periods that overlap `span`.
    pub fn during(&self, span: Range<Time>) -> impl Iterator<Item = RowSum<'_>> {
        let latencies = self.latencies.sum(|length| self.grid.floor(span.start, length)..span.end);
        self.sum(span.start.before(COARSE)..span.end, span.start.before(FINE)..span.end, latencies)
    }

    /// The same for the periods that start in `span`, so that spans which adjoin share no query.
    pub fn starting_in(&self, span: Range<Time>) -> impl Iterator<Item = RowSum<'_>> {
        let latencies = self.latencies.sum(|_| span.clone());
        self.sum(span.clone(), span, latencies)
    }

    /// Adds up the `coarse` and the `fine` periods that start in those ranges.
    fn sum(
        &self,
        coarse: Range<Time>,
        fine: Range<Time>,
        mut latencies: HashMap<u32, Latencies>,
    ) -> impl Iterator<Item = RowSum<'_>> {
        let mut sums = HashMap::<_, Hops>::default();
        let periods = self.coarse.range(coarse).chain(self.fine.range(fine));
        for (number, cell) in periods.flat_map(|(_, period)| &period.0) {
            let [asked, translated, left, came_back, returned, failed, unknown] =
                cell.map(u64::from);
            let hops = Hops { asked, translated, left, came_back, returned, failed, unknown };
            sums.entry(*number).or_default().add(&hops);
        }
        let rows =
            self.rows.values().flat_map(|(pod, rows)| rows.iter().map(move |known| (pod, known)));
        rows.filter_map(move |(pod, known)| {
            let latencies = latencies.remove(&known.number).unwrap_or_default();
            Some((pod.as_ref(), known.row, *sums.get(&known.number)?, latencies))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::build::endpoint;

    #[test]
    fn a_scan_loses_its_own_detail_but_no_count_and_is_forgotten_after_an_hour() {
        let mut counts = HopCounts::default();
        let one = Hops { asked: 1, ..Hops::default() };
        let shop = "shop".into();
        let noisy = "noisy".into();
        let api = "api".into();
        let to = |backend: Endpoint| Row {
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
        let all: Vec<_> = counts.during(Time(0)..Time::NEVER).collect();
        assert_eq!(all.len(), MAX_POD_ROWS + MAX_SHARED_ROWS / 2 + 3);
        assert_eq!(all.iter().map(|(_, _, hops, _)| hops.asked).sum::<u64>(), 20_002);
        assert_eq!(all.iter().filter(|(_, row, ..)| *row == dns).count(), 2);
        counts.expire(at(201) + SPAN);
        assert_eq!((counts.row_count, counts.coarse.len() + counts.fine.len()), (0, 0));
    }
}
