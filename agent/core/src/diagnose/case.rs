//! A case: the queries that are thought to have failed for one cause.

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr, time::Duration};

use super::verdict::{Judged, Leg};
use crate::{
    correlate::{Exit, Journey, Origin},
    facts::{ClientRef, Facts, PodId, PodIdentity},
    time::Time,
    wire::{
        dns::Question,
        packet::{Endpoint, Transport},
    },
};

/// The most clients that a case tells apart. The queries of further clients are still counted.
pub const MAX_CLIENTS: usize = 1024;
/// How long a fault must stay away before it counts as over, unless the query timeout is longer.
pub const QUIET: Duration = Duration::from_secs(8);
/// How long a case or a path is kept when no traffic shows whether it has recovered.
pub const IDLE: Duration = Duration::from_secs(300);

/// Who sent a query. A pod is known by its interface, because it can claim any source address.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Asker {
    Pod(PodId),
    Node,
    /// A client that is not on this node, or whose packet was not seen entering it.
    Address(IpAddr),
}

impl Asker {
    pub fn of(journey: &Journey) -> Self {
        match journey.origin {
            Origin::Pod(pod) => Self::Pod(pod),
            Origin::Node => Self::Node,
            _ => Self::Address(journey.asked.from.ip),
        }
    }

    pub fn pod(self) -> Option<PodId> {
        if let Self::Pod(pod) = self { Some(pod) } else { None }
    }

    pub fn identity(self, facts: &Facts) -> Option<&PodIdentity> {
        facts.pods.get(&self.pod()?)?.identity.as_deref()
    }

    /// Whether the client can still ask. Only a pod is ever known to have gone.
    pub fn exists(self, facts: &Facts) -> bool {
        self.pod().is_none_or(|pod| facts.exists(pod))
    }
}

/// What a case keeps of one query, so that its finding can give concrete addresses.
#[derive(Clone, Debug)]
pub struct Example {
    pub leg: Leg,
    pub origin: Origin,
    pub client: Endpoint,
    /// The source address that the network saw, after any source NAT.
    pub outside: IpAddr,
    pub nameserver: Endpoint,
    pub backend: Option<Endpoint>,
    pub transport: Transport,
    pub question: Option<Question>,
    pub exit: Option<Exit>,
    /// The pod in whose network namespace the packet was dropped.
    pub dropped_in: Option<PodId>,
    pub reply_source: Option<Endpoint>,
    pub partial_reply: bool,
}

impl Example {
    fn of(judged: &Judged<'_>) -> Self {
        let journey = judged.journey;
        Self {
            leg: judged.leg,
            origin: journey.origin,
            client: journey.asked.from,
            outside: journey.forwarded.unwrap_or(journey.asked).from.ip,
            nameserver: journey.asked.to,
            backend: judged.backend,
            transport: journey.transport,
            question: journey.question.clone(),
            exit: journey.exit,
            dropped_in: journey.dropped.and_then(|dropped| dropped.by.pod),
            reply_source: journey.reply.as_ref().map(|reply| reply.source),
            partial_reply: journey.partial_reply,
        }
    }

    /// The last address that the query is known to have been sent to.
    pub fn destination(&self) -> Endpoint {
        self.backend.unwrap_or(self.nameserver)
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    /// When the case was opened. For a loss, that is a timeout after its first query was sent.
    pub noticed: Time,
    /// When its first query was sent.
    pub since: Time,
    /// When its latest query was sent.
    pub last_bad: Time,
    /// When the same traffic was last sent and ended in another way.
    pub last_good: Time,
    pub queries: u64,
    /// The sum of its clues' amounts. Each rule that uses it says what it measures.
    pub amount: u64,
    /// Each client, with its number of queries.
    pub clients: BTreeMap<Asker, (ClientRef, u64)>,
    /// The query that was added last.
    pub example: Example,
}

impl Case {
    pub fn new(judged: &Judged<'_>, now: Time) -> Self {
        let sent = judged.journey.sent;
        Self {
            noticed: now,
            since: sent,
            last_bad: sent,
            last_good: Time(0),
            queries: 0,
            amount: 0,
            clients: BTreeMap::new(),
            example: Example::of(judged),
        }
    }

    pub fn add(&mut self, judged: &Judged<'_>, amount: u64, facts: &Facts) {
        let journey = judged.journey;
        let asker = Asker::of(journey);
        self.since = self.since.min(journey.sent);
        self.last_bad = self.last_bad.max(journey.sent);
        self.queries += 1;
        self.amount += amount;
        self.example = Example::of(judged);
        if self.clients.len() < MAX_CLIENTS || self.clients.contains_key(&asker) {
            // The names are looked up each time, because the API may name a pod only later.
            let client = ClientRef::new(journey.asked.from.ip, asker.pod(), facts);
            let queries = self.clients.get(&asker).map_or(0, |(_, queries)| *queries);
            self.clients.insert(asker, (client, queries + 1));
        }
    }

    /// The clients, with the hardest hit first.
    pub fn ranked(&self) -> Vec<(Asker, &ClientRef)> {
        let mut clients: Vec<_> = self.clients.iter().collect();
        clients.sort_by_key(|(_, (_, queries))| Reverse(*queries));
        clients.into_iter().map(|(asker, (client, _))| (*asker, client)).collect()
    }

    /// Whether the same traffic has done better since the last failure, and none has failed for a
    /// while. That while is longer than the timeout, because a loss is known only after it.
    pub fn has_recovered(&self, now: Time, facts: &Facts) -> bool {
        let quiet = QUIET.max(facts.settings.timeout + Duration::from_secs(1));
        now >= self.last_bad + quiet && self.last_good > self.last_bad
    }

    pub fn is_idle(&self, now: Time) -> bool {
        now >= self.last_bad + IDLE
    }

    /// Whether `judged` comes from one of the case's clients. Once all of those have gone, any
    /// client counts, because only their successors can show that the fault was fixed.
    pub fn has_same_client(&self, judged: &Judged<'_>, facts: &Facts) -> bool {
        self.clients.contains_key(&Asker::of(judged.journey))
            || !self.clients.keys().any(|asker| asker.exists(facts))
    }

    /// Whether `judged` asked the same nameserver as the example, over the same transport.
    pub fn has_same_nameserver(&self, judged: &Judged<'_>) -> bool {
        let journey = judged.journey;
        journey.asked.to == self.example.nameserver && journey.transport == self.example.transport
    }

    /// Whether `judged` went to the same backend as the example, over the same transport.
    pub fn has_same_backend(&self, judged: &Judged<'_>) -> bool {
        judged.backend.is_some()
            && judged.backend == self.example.backend
            && judged.journey.transport == self.example.transport
    }
}
