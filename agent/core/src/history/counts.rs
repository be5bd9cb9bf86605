//! How far each pod's queries got, by server and period.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use foldhash::HashMap;

use super::{Hops, PodName, SPAN};
use crate::{
    time::Time,
    wire::packet::{Endpoint, Transport},
};

/// Counts are kept by the second at first, so that a short `--since` means what it says.
const FINE: Duration = Duration::from_secs(1);
const FINE_SPAN: Duration = Duration::from_secs(90);
const COARSE: Duration = Duration::from_secs(60);
/// Past any of these, a new row loses its pod.
const MAX_POD_ROWS: usize = 64;
const MAX_ROWS: usize = 8192;
const MAX_PERIOD_ROWS: usize = 1024;
/// Rows without a pod, of which half are kept for cluster DNS. Past it, they lose their server too.
const MAX_SHARED_ROWS: usize = 512;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Row {
    pub transport: Transport,
    pub nameserver: Option<IpAddr>,
    pub backend: Option<Endpoint>,
    /// The pod's address as the network sees it.
    pub source: Option<IpAddr>,
}

struct Known {
    row: Row,
    number: u32,
    used: Time,
}

/// The fields of [`Hops`], in their order.
type PackedHops = [u32; 7];

/// The rows that were used in one period, by number.
#[derive(Default)]
struct Period(Vec<(u32, PackedHops)>);

impl Period {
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

#[derive(Default)]
pub struct HopCounts {
    /// Each row is kept once, however many periods it has a count in.
    rows: HashMap<Option<PodName>, Vec<Known>>,
    total: usize,
    latest: u32,
    /// Each by its start.
    fine: BTreeMap<Time, Period>,
    coarse: BTreeMap<Time, Period>,
    swept: Time,
}

fn floor(time: Time, step: Duration) -> Time {
    Time(time.0 - time.0 % step.as_nanos() as u64)
}

impl HopCounts {
    /// Counts one query, which was sent to cluster DNS if it is `usual`.
    pub fn add(&mut self, pod: Option<PodName>, row: Row, usual: bool, sent: Time, hops: &Hops) {
        let start = floor(sent, FINE);
        let shared = Row { source: None, ..row };
        let own = pod.and_then(|pod| {
            let room = if self.total < MAX_ROWS { MAX_POD_ROWS } else { 0 };
            let number = self.number(Some(pod), row, room, sent)?;
            let period = self.fine.entry(start).or_default();
            (period.0.len() < MAX_PERIOD_ROWS || period.find(number).is_ok()).then_some(number)
        });
        let number = own
            .or_else(|| {
                self.number(None, shared, MAX_SHARED_ROWS / if usual { 1 } else { 2 }, sent)
            })
            .or_else(|| {
                self.number(
                    None,
                    Row { nameserver: None, backend: None, ..shared },
                    usize::MAX,
                    sent,
                )
            });
        let Hops { asked, translated, left, came_back, returned, failed, unknown } = *hops;
        let cell = [asked, translated, left, came_back, returned, failed, unknown];
        if let Some(number) = number {
            self.fine.entry(start).or_default().add(number, cell.map(|count| count as u32));
        }
    }

    /// The number of one of `pod`'s rows, if it has that one or fewer than `room`.
    fn number(&mut self, pod: Option<PodName>, row: Row, room: usize, now: Time) -> Option<u32> {
        let rows =
            if room == 0 { self.rows.get_mut(&pod)? } else { self.rows.entry(pod).or_default() };
        if let Some(known) = rows.iter_mut().find(|known| known.row == row) {
            known.used = known.used.max(now);
            return Some(known.number);
        }
        (rows.len() < room).then(|| {
            self.total += 1;
            self.latest = self.latest.wrapping_add(1);
            rows.reserve_exact(1);
            rows.push(Known { row, number: self.latest, used: now });
            self.latest
        })
    }

    pub fn expire(&mut self, now: Time) {
        while let Some(oldest) =
            self.fine.first_entry().filter(|oldest| *oldest.key() + FINE_SPAN < now)
        {
            let (start, Period(cells)) = oldest.remove_entry();
            let period = self.coarse.entry(floor(start, COARSE)).or_default();
            cells.into_iter().for_each(|(number, cell)| period.add(number, cell));
        }
        if now >= self.swept + COARSE {
            self.swept = now;
            self.coarse.retain(|&start, _| now < start + SPAN);
            self.coarse.values_mut().for_each(|period| period.0.shrink_to_fit());
            self.rows.retain(|_, rows| {
                rows.retain(|known| now < known.used + SPAN);
                !rows.is_empty()
            });
            self.total = self.rows.values().map(Vec::len).sum();
        }
    }

    /// Each row that has been used since `from`, with its pod and its sum.
    pub fn since(&self, from: Time) -> impl Iterator<Item = (Option<&PodName>, Row, Hops)> {
        let mut sums = HashMap::<_, Hops>::default();
        let periods =
            self.coarse.range(from.before(COARSE)..).chain(self.fine.range(from.before(FINE)..));
        for (number, cell) in periods.flat_map(|(_, period)| &period.0) {
            let [asked, translated, left, came_back, returned, failed, unknown] =
                cell.map(u64::from);
            let hops = Hops { asked, translated, left, came_back, returned, failed, unknown };
            sums.entry(*number).or_default().add(&hops);
        }
        let rows = self.rows.iter().flat_map(|(pod, rows)| rows.iter().map(move |it| (pod, it)));
        rows.filter_map(move |(pod, it)| Some((pod.as_ref(), it.row, *sums.get(&it.number)?)))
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
        let pod = |name: &str| Some(("shop".into(), name.into()));
        let to = |backend: Endpoint| Row {
            transport: Transport::Udp,
            nameserver: Some(backend.ip),
            backend: Some(backend),
            source: None,
        };
        let at = |second| Time(0) + Duration::from_secs(second);
        for n in 0..20_000_u32 {
            let row = to(Endpoint { ip: n.to_be_bytes().into(), port: 53 });
            counts.add(pod("noisy"), row, false, at(u64::from(n) / 100), &one);
            counts.expire(at(u64::from(n) / 100));
        }
        let dns = to(endpoint("10.0.2.4:53"));
        counts.add(pod("api"), dns, true, at(200), &one);
        counts.add(None, dns, true, at(200), &one);
        let all: Vec<_> = counts.since(Time(0)).collect();
        assert_eq!(all.len(), MAX_POD_ROWS + MAX_SHARED_ROWS / 2 + 3);
        assert_eq!(all.iter().map(|(.., hops)| hops.asked).sum::<u64>(), 20_002);
        assert_eq!(all.iter().filter(|(_, row, _)| *row == dns).count(), 2);
        counts.expire(at(201) + SPAN);
        assert_eq!((counts.total, counts.coarse.len() + counts.fine.len()), (0, 0));
    }
}
