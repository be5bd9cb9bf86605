//! The stretch of a trouble's way on which packets go missing, for the causes that read firewalls and routes.

use whydns_core::wire::packet::{Endpoint, Transport};

use super::{Case, Outcome, Site};
use crate::model::{FailedFlow, Place};

/// The most DNS pods whose ways are read, each on another node.
const MAX_HOPS: usize = 2;

/// A trial that lost queries.
pub struct Hop<'a> {
    pub from: Place,
    pub asked: Endpoint,
    /// It is `None` unless the server is a DNS pod.
    pub to: Option<Place>,
    pub transport: Transport,
    pub outcome: Outcome<'a>,
    pub flow: &'a FailedFlow,
}

impl<'a> Hop<'a> {
    pub fn all(case: &Case<'a>, site: &Site<'a>) -> Vec<Self> {
        let from_the_pod = |server, to| Self::new(case, &case.place, server, to);
        match site {
            Site::Path { backends, .. } => {
                let mut backends = backends.clone();
                backends.sort_by_key(|it| &it.node);
                backends.dedup_by_key(|it| &it.node);
                backends
                    .iter()
                    .filter_map(|it| from_the_pod(it.endpoint(), case.place_of(it)))
                    .take(MAX_HOPS)
                    .collect()
            }
            &(Site::Nameserver(ip) | Site::Cache(ip) | Site::ServiceAddress(ip)) => {
                Vec::from_iter(from_the_pod(Endpoint { ip, port: 53 }, None))
            }
            Site::Upstream { asker, server, .. } => {
                Vec::from_iter(Self::new(case, asker, *server, None))
            }
            _ => Vec::new(),
        }
    }

    /// The first hop to another node on which no query was answered.
    pub fn blocked_between_nodes(case: &Case<'a>, site: &Site<'a>) -> Option<Self> {
        let is_blocked = |hop: &Self| hop.remote_end().is_some() && !hop.outcome.has_a_reply();
        Self::all(case, site).into_iter().find(is_blocked)
    }

    fn new(case: &Case<'a>, from: &Place, asked: Endpoint, to: Option<Place>) -> Option<Self> {
        let (transport, outcome) = case.trials.lossy(from, asked)?;
        Some(Self {
            from: from.clone(),
            asked,
            to,
            transport,
            outcome,
            flow: outcome.0.failure.as_ref()?,
        })
    }

    /// The DNS pod, if it is on another node and the queries were not dropped before they left for it.
    pub fn remote_end(&self) -> Option<&Place> {
        self.to.as_ref().filter(|to| to.node != self.from.node && self.flow.drop.is_none())
    }
}
