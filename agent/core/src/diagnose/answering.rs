//! Remembers which backends of cluster DNS are answering, to set a failing one against.

use std::{collections::BTreeMap, time::Duration};

use super::{paths::PathKey, verdict::Judged};
use crate::{facts::Facts, time::Time, wire::packet::Endpoint};

const MAX_BACKENDS: usize = 256;

#[derive(Default)]
pub struct Answering(BTreeMap<PathKey, Time>);

impl Answering {
    pub fn note(&mut self, judged: &Judged<'_>, facts: &Facts) {
        let journey = judged.journey;
        if let Some(backend) = judged.backend.filter(|_| facts.is_cluster_dns(journey.asked.to.ip))
        {
            self.0.insert((backend, journey.transport), journey.sent);
        }
        if self.0.len() > MAX_BACKENDS
            && let Some((&oldest, _)) = self.0.iter().min_by_key(|(_, sent)| **sent)
        {
            self.0.remove(&oldest);
        }
    }

    /// The paths that answered a query sent around `since` or later.
    pub fn since(&self, since: Time) -> impl Iterator<Item = PathKey> {
        let since = since.before(Duration::from_secs(1));
        self.0.iter().filter(move |(_, sent)| **sent >= since).map(|(key, _)| *key)
    }

    /// Those of them that are another backend than `failing`.
    pub fn others(&self, failing: Endpoint, since: Time) -> Vec<Endpoint> {
        let mut others: Vec<_> =
            self.since(since).map(|(backend, _)| backend).filter(|it| *it != failing).collect();
        others.dedup();
        others
    }
}
