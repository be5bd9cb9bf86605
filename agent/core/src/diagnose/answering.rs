//! Remembers which backends of cluster DNS are answering, so that a finding can contrast a failing
//! backend with them.

use std::time::Duration;

use foldhash::HashMap;

use super::{paths::PathKey, verdict::Judged};
use crate::{facts::Facts, time::Time, wire::packet::Endpoint};

/// The most paths that are remembered. Past it, the one that answered longest ago is forgotten.
const MAX_BACKENDS: usize = 256;

/// For each path to cluster DNS, when its latest answered query was sent.
#[derive(Default)]
pub struct Answering(HashMap<PathKey, Time>);

impl Answering {
    /// Takes in a query that was answered.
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

    /// The paths that answered a query which was sent no earlier than a second before `since`.
    pub fn since(&self, since: Time) -> impl Iterator<Item = PathKey> {
        let since = since.before(Duration::from_secs(1));
        self.0.iter().filter(move |(_, sent)| **sent >= since).map(|(key, _)| *key)
    }

    /// The backends other than `failing` that answered in that time, in order.
    pub fn others(&self, failing: Endpoint, since: Time) -> Vec<Endpoint> {
        let backends = self.since(since).map(|(backend, _)| backend);
        let mut others: Vec<_> = backends.filter(|backend| *backend != failing).collect();
        others.sort();
        others.dedup();
        others
    }
}
