//! Where the experiments have shown a lookup to go wrong, whatever its cause.

use std::net::IpAddr;

use whydns_core::{facts::BackendRef, wire::packet::Endpoint};

use super::trials::{Outcome, Query};
use crate::model::{Finding, LossCause, Place, Stage, corefile::CorefileRoute};

pub struct Trouble<'a> {
    pub harm: Harm,
    /// The query that was followed there.
    pub query: Query,
    pub site: Site<'a>,
    /// What the experiments showed, in order.
    pub facts: Vec<String>,
    /// What capture has found on the way to cluster DNS, if the trouble lies there.
    pub captured: Option<Box<Finding>>,
}

impl<'a> Trouble<'a> {
    pub fn new(harm: Harm, query: Query, site: Site<'a>, facts: Vec<String>) -> Self {
        Self { harm, query, site, facts, captured: None }
    }

    /// What became of the lost queries, by the agents at both ends.
    pub fn loss(&self) -> Option<LossCause> {
        self.captured.as_ref()?.spread.as_ref()?.cause.as_ref()?.known()
    }
}

/// What the application suffers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Harm {
    Fails,
    SometimesFails,
    Stalls,
    WrongAddress,
}

pub enum Site<'a> {
    /// The pod's hosts file answers, so DNS is never asked.
    HostsFile,
    /// The pod's C library is told not to use DNS.
    NameSwitch,
    /// The name needs the search list, and the application does not use that.
    NoSearch,
    /// The pod asks a server other than cluster DNS, which fails where cluster DNS does not.
    Nameserver(IpAddr),
    /// The query works by itself, but the search ends at `last` and never gets to it.
    SearchList { last: Query, outcome: Outcome<'a> },
    /// The node's cache fails where the DNS pods do not.
    Cache(IpAddr),
    /// A transparent proxy gives this reply in the place of a DNS pod that gives another.
    Proxy(Outcome<'a>),
    /// The Service's address fails, and each DNS pod answers.
    ServiceAddress(IpAddr),
    /// The Service has no pod to ask.
    NoBackend,
    /// These DNS pods are not reached. `stage` is known if a node has seen where the queries end.
    Path { backends: Vec<&'a BackendRef>, stage: Option<Stage>, is_sporadic: bool },
    /// The way passes small replies, and loses this one.
    LargeReply { backend: &'a BackendRef, size: usize },
    /// A DNS pod is silent or slow even when it is asked from its own network.
    DnsPod(&'a BackendRef),
    /// A DNS pod gives the wrong reply by itself. `is_certain` is false if its upstream may be behind that.
    Resolver {
        backend: &'a BackendRef,
        route: Option<&'a CorefileRoute>,
        outcome: Outcome<'a>,
        is_certain: bool,
    },
    /// The server that is asked in the end fails. `asker` is the DNS pod, or a pod that asks it directly.
    Upstream {
        asker: Place,
        server: Endpoint,
        route: Option<&'a CorefileRoute>,
        outcome: Outcome<'a>,
    },
    /// Every part works, and the name has no such record where it is looked for.
    Record { route: Option<&'a CorefileRoute> },
}

impl Site<'_> {
    pub fn stage(&self) -> Option<Stage> {
        Some(match self {
            Self::HostsFile | Self::NameSwitch | Self::Nameserver(_) => Stage::Pod,
            Self::SearchList { .. } | Self::NoSearch => Stage::SearchList,
            Self::Cache(_) | Self::Proxy(_) => Stage::Proxy,
            Self::ServiceAddress(_) => Stage::Service,
            Self::NoBackend | Self::Resolver { is_certain: false, .. } => return None,
            Self::Path { stage, .. } => return *stage,
            Self::LargeReply { .. } => Stage::Network,
            Self::DnsPod(_) | Self::Resolver { .. } => Stage::Resolver,
            Self::Upstream { .. } => Stage::Upstream,
            Self::Record { .. } => Stage::Record,
        })
    }

    /// Whether one captured lookup would show the trouble again.
    pub fn is_worth_capturing(&self) -> bool {
        self.is_on_the_way()
            && !matches!(self, Self::DnsPod(_) | Self::Path { is_sporadic: true, .. })
    }

    /// Whether it lies on the way to cluster DNS, where capture sees more than a socket does.
    pub fn is_on_the_way(&self) -> bool {
        matches!(
            self,
            Self::Cache(_)
                | Self::ServiceAddress(_)
                | Self::NoBackend
                | Self::Path { .. }
                | Self::DnsPod(_)
        )
    }
}
