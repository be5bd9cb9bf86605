//! The evidence gathered for one cause.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use super::{
    finding::Kind,
    verdict::{Judged, Leg, Reason},
};
use crate::{
    correlate::{Direction, Exit, Journey, Origin},
    facts::{Counter, Facts, PodId, PodIdentity},
    record::ClientRef,
    time::Time,
    wire::{
        dns::Question,
        packet::{Endpoint, Transport},
    },
};

/// Clients that a case tells apart; more are not counted.
pub const MAX_CLIENTS: usize = 1024;

/// A client. A pod is its interface, never the source address that it claims.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Asker {
    Pod(PodId),
    Node,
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

    pub fn exists(self, facts: &Facts) -> bool {
        self.pod().is_none_or(|pod| facts.exists(pod))
    }
}

/// What makes failures one finding.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Cause {
    pub kind: Kind,
    pub reason: Option<Reason>,
    /// The nameserver or backend at fault; `None` if that is beside the point, or there are too many.
    pub server: Option<Endpoint>,
    pub detail: Detail,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Detail {
    None,
    Transport(Transport),
    Drop(Direction, Option<&'static str>),
    Counter(Counter),
    Workload(Arc<str>),
}

impl Cause {
    /// The cause of a query's failing verdict.
    pub fn of(judged: &Judged<'_>) -> Option<Self> {
        let outcome = judged.outcome;
        let nameserver = judged.journey.asked.to;
        let kind = Kind::of(outcome.verdict)?;
        let backend = judged.backend.unwrap_or(nameserver);
        let (server, detail) = match (kind, outcome.reason) {
            (Kind::DroppedOnNode, _) => {
                (None, Detail::Drop(outcome.direction?, outcome.drop_reason))
            }
            (Kind::LostInNetwork, _) => {
                (Some(backend), Detail::Transport(judged.journey.transport))
            }
            (_, Some(Reason::NoEndpoints)) => (Some(nameserver), Detail::None),
            (Kind::ResolverUnavailable | Kind::StaleBackend, _) => (Some(backend), Detail::None),
            _ => (Some(nameserver), Detail::None),
        };
        Some(Self { kind, reason: outcome.reason, server, detail })
    }
}

/// One query that stands for its case.
#[derive(Clone, Debug)]
pub struct Example {
    pub leg: Leg,
    pub origin: Origin,
    pub client: Endpoint,
    /// The source address that the network saw.
    pub outside: IpAddr,
    pub nameserver: Endpoint,
    pub backend: Option<Endpoint>,
    pub transport: Transport,
    pub question: Option<Question>,
    pub exit: Option<Exit>,
    /// The pod in whose namespace it was dropped.
    pub dropped_in: Option<PodId>,
    pub reply_source: Option<Endpoint>,
    pub partial_reply: bool,
}

impl Example {
    pub fn of(judged: &Judged<'_>) -> Self {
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
}

#[derive(Clone, Debug)]
pub struct Case {
    /// When the evidence began to arrive.
    pub noticed: Time,
    /// When its first and last queries were sent.
    pub since: Time,
    pub last_bad: Time,
    /// When the same traffic was last sent without this outcome.
    pub last_good: Time,
    pub queries: u64,
    /// A sum whose meaning is the kind's: microseconds of lateness, or queries wasted.
    pub amount: u64,
    pub clients: BTreeMap<Asker, (ClientRef, u64)>,
    /// The latest query.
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

    pub fn add(&mut self, judged: &Judged<'_>, facts: &Facts) {
        let journey = judged.journey;
        let asker = Asker::of(judged.journey);
        self.since = self.since.min(journey.sent);
        self.last_bad = self.last_bad.max(journey.sent);
        self.queries += 1;
        self.example = Example::of(judged);
        if self.clients.len() < MAX_CLIENTS || self.clients.contains_key(&asker) {
            let client = ClientRef::new(journey.asked.from.ip, asker.pod(), facts);
            let queries = self.clients.get(&asker).map_or(0, |(_, queries)| *queries);
            self.clients.insert(asker, (client, queries + 1));
        }
    }

    /// The clients, the hardest hit first.
    pub fn ranked(&self) -> Vec<(Asker, &ClientRef)> {
        let mut clients: Vec<_> = self.clients.iter().collect();
        clients.sort_by_key(|(_, (_, queries))| std::cmp::Reverse(*queries));
        clients.into_iter().map(|(asker, (client, _))| (*asker, client)).collect()
    }
}
