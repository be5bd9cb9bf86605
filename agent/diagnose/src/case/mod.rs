//! One name as one pod looks it up, and what every step of an investigation needs to know about that.

mod hop;
mod trials;
mod trouble;

use std::net::IpAddr;

use whydns_core::{
    facts::{BackendRef, resolv_conf::SearchList},
    observe::LastAnswer,
    probe::{Search, TypedName},
    wire::{
        dns::{Name, Qtype},
        packet::{Endpoint, Transport},
    },
};

use crate::{
    model::{
        LookupSettings, ObjectName, Place, ResolverMetrics, ServiceName,
        corefile::CorefileRoute,
        kubernetes::{Pod, Scope},
    },
    reader::Reader,
};

pub use hop::Hop;
pub use trials::{Outcome, Query, Trials};
pub use trouble::{Harm, Site, Trouble};

/// The most DNS pods that are asked one by one.
const MAX_BACKENDS: usize = 8;

#[derive(Clone)]
pub struct Case<'a> {
    pub trials: &'a Trials<'a>,
    pub reader: &'a Reader<'a>,
    pub place: Place,
    /// It is `None` if the place is a node, or the pod could not be read.
    pub pod: Option<Pod>,
    pub settings: &'a LookupSettings,
    pub name: TypedName,
    /// It is `None` for a lookup of addresses, which asks for both types.
    pub qtype: Option<Qtype>,
    pub transport: Transport,
    /// Whether the pod's own lookups of this name were seen to fail, or it has an open fault.
    pub has_suffered: bool,
    /// Whether the pod was seen to ask for the name only as it was typed, and in vain.
    pub skips_search: bool,
    /// When the name last resolved on the pod's node, if it is known to have.
    pub last_answer: Option<LastAnswer>,
    /// Whether no name was asked about, so that `name` only stands for all.
    pub is_nameless: bool,
}

impl<'a> Case<'a> {
    /// Without a `name`, the case is about one that every cluster has.
    pub fn open(
        trials: &'a Trials<'a>,
        place: Place,
        name: Option<TypedName>,
        qtype: Option<Qtype>,
    ) -> Option<Self> {
        let reader = trials.reader;
        let pod = place.pod.as_ref().and_then(|it| {
            reader.get::<Pod>(Scope::Namespace(it.namespace.clone()), &it.name).ok()?
        });
        let settings =
            trials.settings(&place, &name.as_ref().map(ToString::to_string).unwrap_or_default())?;
        let is_nameless = name.is_none();
        let name = name.or_else(|| control_name(settings).parse().ok())?;
        Some(Self {
            trials,
            reader,
            place,
            pod,
            settings,
            name,
            qtype,
            transport: if settings.uses_tcp && !settings.libc.is_musl() {
                Transport::Tcp
            } else {
                Transport::Udp
            },
            has_suffered: false,
            skips_search: false,
            last_answer: None,
            is_nameless,
        })
    }

    /// The search that the pod's library makes for the name.
    pub fn search(&self) -> Search {
        Search::new(&self.name, &search_list(self.settings), self.settings.libc)
    }

    /// The type whose answer decides the lookup.
    pub fn main_type(&self) -> Qtype {
        self.qtype.unwrap_or(if self.settings.has_only_ipv6 { Qtype::AAAA } else { Qtype::A })
    }

    /// The full names that the pod's library would try, in order.
    pub fn candidates(&self) -> Vec<String> {
        self.search().candidates().iter().map(Name::text).collect()
    }

    pub fn cluster_domain(&self) -> String {
        cluster_domain(self.settings)
    }

    /// Whether the name is under the cluster's domain.
    pub fn is_in_cluster(&self, query: &Query) -> bool {
        query.name.ends_with(&format!(".{}.", self.cluster_domain()))
    }

    pub fn query(&self, name: &str, qtype: Qtype) -> Query {
        Query::new(name, qtype).over(self.transport)
    }

    /// A query that cluster DNS answers by itself. Any reply to it shows that a path works.
    pub fn control(&self) -> Query {
        self.query(
            &control_name(self.settings),
            if self.settings.has_only_ipv6 { Qtype::AAAA } else { Qtype::A },
        )
    }

    /// The Service that the name was meant for, if it was meant for one.
    pub fn service(&self) -> Option<&'a ServiceName> {
        self.reader
            .service_name(&self.place.pod.as_ref()?.namespace, &self.name.itself().typed())
            .ok()?
    }

    /// The query that the application meant: its Service's full name, or else the name by itself.
    pub fn meant(&self) -> Query {
        let typed = self.name.to_string();
        let name = match self.service() {
            Some(service)
                if !typed.contains(".svc.")
                    && (service.exists() || !self.settings.is_public_name) =>
            {
                self.full_name(service, &service.namespace)
            }
            _ => typed,
        };
        self.query(&name, self.main_type())
    }

    /// The name that `service` has, or would have, in `namespace`.
    pub fn full_name(&self, service: &ServiceName, namespace: &str) -> String {
        let host = service.host.as_ref().map(|host| format!("{host}.")).unwrap_or_default();
        format!("{host}{}.{namespace}.svc.{}", service.service, self.cluster_domain())
    }

    pub fn nameservers(&self) -> impl Iterator<Item = Endpoint> {
        self.settings.nameservers.iter().map(|&ip| Endpoint { ip, port: 53 })
    }

    pub fn backends(&self) -> &'a [BackendRef] {
        &self.settings.backends[..self.settings.backends.len().min(MAX_BACKENDS)]
    }

    /// Whether `ip` is cluster DNS or the node's cache of it.
    pub fn is_cluster_dns(&self, ip: IpAddr) -> bool {
        self.settings.cluster_dns.contains(&ip) || self.settings.local_nameservers.contains(&ip)
    }

    /// Asks from the pod.
    pub fn ask(
        &self,
        varied: &'static str,
        server: Endpoint,
        query: &Query,
    ) -> Option<Outcome<'a>> {
        self.trials.ask(varied, &self.place, server, query)
    }

    /// What each DNS pod tells the pod when it is asked directly.
    pub fn ask_backends(&self, query: &Query) -> Vec<(&'a BackendRef, Outcome<'a>)> {
        let each = self.backends().iter().map(|backend| {
            Some((backend, self.ask("a DNS pod directly", backend.endpoint(), query)?))
        });
        each.flatten().collect()
    }

    /// The search suffix that made `query` of the name.
    pub fn suffix_of<'q>(&self, query: &'q Query) -> Option<&'q str> {
        query.bare().strip_prefix(&self.name.itself().typed())?.strip_prefix('.')
    }

    /// What a made-up name gets under the same search suffix as `query`.
    pub fn wildcard_under(&self, query: &Query) -> Option<Outcome<'a>> {
        let made_up =
            Query::new(&format!("whydns-no-such-name.{}", self.suffix_of(query)?), query.qtype);
        self.ask("a made-up name under the same suffix", self.nameservers().next()?, &made_up)
    }

    /// Whether the pod asks `ip` for an outside name because it uses its node's resolvers.
    pub fn is_the_nodes_resolver(&self, ip: IpAddr, query: &Query) -> bool {
        let uses_them = self.pod.as_ref().and_then(Pod::why_not_cluster_dns).is_some()
            && self.settings.is_edited != Some(true);
        uses_them && self.settings.nameservers.contains(&ip) && !self.is_in_cluster(query)
    }

    /// One of the resolvers of `node`, other than `except`, that has a record for `query`. A stub on
    /// its loopback address is of no use to pods.
    pub fn resolver_that_has(
        &self,
        node: &Place,
        query: &Query,
        except: IpAddr,
        may_be_a_stub: bool,
    ) -> Option<IpAddr> {
        let resolvers = self
            .trials
            .settings(node, &self.name.itself().typed())?
            .nameservers
            .iter()
            .filter(|ip| **ip != except && (!ip.is_loopback() || may_be_a_stub));
        let asked: Vec<_> = resolvers
            .map(|&ip| {
                (
                    ip,
                    self.trials.ask(
                        "the node's own resolver",
                        node,
                        Endpoint { ip, port: 53 },
                        query,
                    ),
                )
            })
            .collect();
        asked
            .into_iter()
            .find(|(_, outcome)| outcome.is_some_and(Outcome::has_data))
            .map(|(ip, _)| ip)
    }

    pub fn place_of(&self, backend: &BackendRef) -> Option<Place> {
        Some(Place::pod(
            backend.node.as_deref()?,
            &self.settings.dns_namespace,
            backend.pod.as_deref()?,
        ))
    }

    /// The API's object for the pod at `place`, if that is this case's pod or a DNS pod.
    pub fn pod_at(&self, place: &Place) -> Option<&Pod> {
        let ObjectName { namespace, name } = place.pod.as_ref()?;
        let mut pods = self.pod.iter().chain(self.reader.dns_pods().unwrap_or_default());
        pods.find(|it| it.metadata.name == *name && it.metadata.namespace == *namespace)
    }

    /// The metrics of a DNS pod, if it declares the port that CoreDNS serves them on.
    pub fn metrics_of(&self, backend: &BackendRef) -> Option<ResolverMetrics> {
        self.metrics_at(&self.place_of(backend)?)
    }

    pub fn metrics_at(&self, place: &Place) -> Option<ResolverMetrics> {
        self.pod_at(place)?.tcp_ports().find(|port| *port == ResolverMetrics::PORT)?;
        self.trials.metrics(place)
    }

    pub fn route(&self, backend: &BackendRef, query: &Query) -> Option<&'a CorefileRoute> {
        let mut addresses = self.pod.iter().flat_map(Pod::addresses);
        let client = addresses.find(|ip| ip.is_ipv4() == backend.ip.is_ipv4());
        self.trials.route(&self.place_of(backend)?, backend.port, client, query)
    }
}

fn search_list(settings: &LookupSettings) -> SearchList {
    SearchList {
        suffixes: settings.search.iter().filter_map(|it| Name::parse(it)).collect(),
        ndots: settings.ndots,
        ..SearchList::default()
    }
}

fn cluster_domain(settings: &LookupSettings) -> String {
    let own = search_list(settings).cluster_domain().map(|domain| domain.typed());
    own.or_else(|| settings.cluster_domains.first().cloned())
        .unwrap_or_else(|| "cluster.local".into())
}

fn control_name(settings: &LookupSettings) -> String {
    format!("kubernetes.default.svc.{}.", cluster_domain(settings))
}
