//! Adds up counts from different periods, by path and by time.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Latencies, PathCount, PodPath};
use crate::{
    facts::BackendRef,
    versions::Word,
    wire::packet::{Endpoint, Transport},
};

/// The most paths that one sum tells apart. Further ones lose their servers.
const MAX_PATHS: usize = 2048;

/// A backend with its transport.
type ServerAndTransport = (Option<Endpoint>, Word<Transport>);

#[derive(Default)]
pub struct PathSums(BTreeMap<ServerAndTransport, PathCount>);

impl PathSums {
    pub fn add(&mut self, mut count: PathCount) {
        let key = |count: &PathCount| {
            (count.backend.as_ref().map(BackendRef::endpoint), count.transport.clone())
        };
        if self.0.len() >= MAX_PATHS && !self.0.contains_key(&key(&count)) {
            count.backend = None;
        }
        if let Some(sum) = self.0.get_mut(&key(&count)) {
            sum.queries += count.queries;
            sum.failed += count.failed;
            sum.latencies.merge(&count.latencies);
        } else {
            self.0.insert(key(&count), count);
        }
    }

    pub fn into_vec(self) -> Vec<PathCount> {
        self.0.into_values().collect()
    }
}

/// The key is the nameserver, the destination and the source.
#[derive(Default)]
pub struct PodPathSums(BTreeMap<(Option<IpAddr>, ServerAndTransport, Option<IpAddr>), PodPath>);

impl PodPathSums {
    pub fn add(&mut self, mut path: PodPath) {
        let key = |path: &PodPath| {
            let backend = path.backend.as_ref().map(BackendRef::endpoint);
            (path.nameserver, (backend, path.transport.clone()), path.source)
        };
        if self.0.len() >= MAX_PATHS && !self.0.contains_key(&key(&path)) {
            path = PodPath { nameserver: None, backend: None, source: None, ..path };
        }
        if let Some(sum) = self.0.get_mut(&key(&path)) {
            sum.hops.add(&path.hops);
            sum.latencies.merge(&path.latencies);
        } else {
            self.0.insert(key(&path), path);
        }
    }

    pub fn into_vec(self) -> Vec<PodPath> {
        self.0.into_values().collect()
    }
}

impl From<&PodPath> for PathCount {
    fn from(path: &PodPath) -> Self {
        let PodPath { backend, transport, hops, latencies, .. } = path.clone();
        Self { backend, transport, queries: hops.asked, failed: hops.failed, latencies }
    }
}

/// The queries that were sent in one step of a timeline.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct TimeSlice {
    pub from: Timestamp,
    pub queries: u64,
    pub failed: u64,
    pub latencies: Latencies,
}

/// Counts by time, in steps that begin at multiples of their length.
pub struct Timeline {
    /// That length in seconds. Without one, nothing is kept.
    step: Option<i64>,
    slices: BTreeMap<i64, TimeSlice>,
}

impl Timeline {
    pub fn new(step: Option<Duration>) -> Self {
        let step = step.map(|step| i64::try_from(step.as_secs()).unwrap_or(i64::MAX).max(1));
        Self { step, slices: BTreeMap::new() }
    }

    /// Counts queries that were sent in the Unix second `time`.
    pub fn add(&mut self, time: i64, queries: u64, failed: u64, latencies: &Latencies) {
        let Some(step) = self.step else { return };
        let start = time - time.rem_euclid(step);
        let slice = self.slices.entry(start).or_default();
        slice.from = Timestamp::from_second(start).unwrap_or_default();
        slice.queries = slice.queries.saturating_add(queries);
        slice.failed = slice.failed.saturating_add(failed);
        slice.latencies.merge(latencies);
    }

    pub fn add_slice(&mut self, slice: &TimeSlice) {
        self.add(slice.from.as_second(), slice.queries, slice.failed, &slice.latencies);
    }

    pub fn into_vec(self) -> Vec<TimeSlice> {
        self.slices.into_values().collect()
    }
}
