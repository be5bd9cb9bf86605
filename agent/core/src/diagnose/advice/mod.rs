//! Puts a case into words: what was seen, and the step that ends the investigation.
//!
//! A message states only what was seen. What is inferred is "likely". No query name appears: findings
//! go to logs and Events, which more people may read than may trace.

mod drops;
mod nameserver;
mod network;
mod resolvers;

pub use nameserver::misconfigured;

use super::{
    answering::Answering,
    case::{Asker, Case, Cause, Detail},
    finding::{Finding, Kind},
    findings::Update,
    paths::{Block, PathTable},
};
use crate::{
    facts::Facts,
    phrases::{count, listed},
    record::{BackendRef, Confidence, MAX_AFFECTED},
    time::Time,
};

/// A message and its next step.
type Advice = (String, String);

/// Everything known about a case.
pub struct Brief<'a> {
    pub cause: &'a Cause,
    pub case: &'a Case,
    pub block: Option<&'a Block>,
    pub paths: &'a PathTable,
    pub answering: &'a Answering,
    pub facts: &'a Facts,
}

impl Brief<'_> {
    pub fn finding(&self, now: Time) -> Update {
        let Self { cause, case, facts, .. } = *self;
        let example = &case.example;
        let clients = self.clients();
        let kind = if self.block.is_some() { Kind::PathBlocked } else { cause.kind };
        let (message, next_step) = match kind {
            Kind::WrongNameserver => self.wrong_nameserver(),
            Kind::DroppedOnNode => self.dropped(),
            Kind::PathBlocked => self.blocked(),
            Kind::LostInNetwork => self.lost(),
            Kind::AllowanceExceeded => self.allowance(),
            Kind::ServiceNotProgrammed => self.untranslated(),
            Kind::StaleBackend => self.stale(),
            Kind::BadReply => self.bad_reply(),
            Kind::ErrorAnswer => self.error_answer(),
            Kind::SlowResolver => self.slow(),
            Kind::SearchPath => self.search_path(),
            Kind::ResolverUnavailable | Kind::BlindSpot => self.unavailable(),
        };
        let reason = cause.reason.filter(|_| kind != Kind::PathBlocked).map(Into::into);
        let (direction, drop_reason) = match cause.detail {
            Detail::Drop(direction, name) => (Some(direction), name.map(Into::into)),
            _ => (None, None),
        };
        let finding = Finding {
            confidence: self.confidence(kind),
            node: facts.node.name.clone(),
            nameserver: Some(example.nameserver.ip),
            backend: example.backend.map(|backend| BackendRef::new(backend, facts)),
            transport: Some(example.transport),
            direction,
            drop_reason,
            scope: self.scope(),
            loss_rate: self.loss_rate().filter(|_| kind == Kind::LostInNetwork),
            since: facts.calendar.date(case.since),
            queries: case.queries,
            clients: clients.len(),
            affected: clients
                .iter()
                .take(MAX_AFFECTED)
                .map(|(_, client)| (*client).clone())
                .collect(),
            ..Finding::bare(facts.calendar.date(now), kind, reason, message, next_step)
        };
        Update { finding, askers: clients.into_iter().map(|(asker, _)| asker).collect() }
    }

    fn confidence(&self, kind: Kind) -> Confidence {
        match kind {
            Kind::PathBlocked | Kind::AllowanceExceeded => Confidence::Suspected,
            Kind::WrongNameserver if self.may_be_chosen() => Confidence::Suspected,
            _ => Confidence::Observed,
        }
    }

    /// The clients that the finding is about, the hardest hit first.
    fn clients(&self) -> Vec<(Asker, &crate::record::ClientRef)> {
        let mut clients = self.case.ranked();
        if let Some(Block::Clients(cut_off)) = self.block {
            clients.retain(|(asker, _)| cut_off.contains(asker));
        }
        clients
    }

    fn node(&self) -> &str {
        self.facts.node.name.as_deref().unwrap_or("the node")
    }

    fn who(&self) -> String {
        listed(self.clients().into_iter().map(|(asker, client)| match asker {
            Asker::Node => format!("{} itself", self.node()),
            _ => client.to_string(),
        }))
    }

    /// "3 queries from shop/api".
    fn queries(&self) -> String {
        format!("{} from {}", count(self.case.queries, "query"), self.who())
    }

    /// The verb that agrees with the number of queries.
    fn were(&self) -> &'static str {
        if self.case.queries == 1 { "was" } else { "were" }
    }

    /// The server that the cause is about.
    fn server(&self) -> String {
        let example = &self.case.example;
        match self.cause.server {
            Some(server) => BackendRef::new(server, self.facts).to_string(),
            None => format!(
                "many servers, such as {}",
                example.backend.unwrap_or(example.nameserver).ip
            ),
        }
    }

    /// The node that the backend runs on, or failing that a way to say it.
    fn backend_host(&self) -> String {
        let backend = BackendRef::new(
            self.case.example.backend.unwrap_or(self.case.example.nameserver),
            self.facts,
        );
        backend.node.map_or_else(|| format!("the host of {}", backend.ip), |node| node.to_string())
    }
}
