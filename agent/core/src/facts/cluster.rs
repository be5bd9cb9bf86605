//! What the Kubernetes API says, and when it said so.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use foldhash::HashMap;

use crate::time::{Periods, Time};

/// How long a former endpoint is remembered, and how many: conntrack can point at one for as long
/// as a client keeps its socket busy.
const REMEMBER: Duration = Duration::from_secs(24 * 3600);
const MAX_FORMER: usize = 1024;

/// The state of the connection to the API server.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Contact {
    /// Kubernetes is not turned on.
    #[default]
    Off,
    /// The first answer is still awaited.
    Starting,
    Live,
    /// Nothing has been heard since then, so the view may be out of date.
    Lost(Time),
}

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct PodIdentity {
    pub uid: String,
    pub namespace: Arc<str>,
    pub name: Arc<str>,
    pub workload: Arc<str>,
    pub labels: BTreeMap<String, String>,
    pub addresses: Vec<IpAddr>,
    /// Whether its `dnsPolicy` asks for cluster DNS.
    pub cluster_first: bool,
    /// The nameservers in its `dnsConfig`.
    pub chosen: Vec<IpAddr>,
}

/// An endpoint of the DNS Service.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Backend {
    pub pod: Option<Arc<str>>,
    pub node: Option<Arc<str>>,
    /// Whether kube-proxy may send queries to it.
    pub serving: bool,
}

/// The DNS Service as the API describes it at one moment.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct ServiceView {
    pub namespace: String,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<u16>,
    pub backends: BTreeMap<IpAddr, Backend>,
}

/// The DNS Service, with its recent past.
#[derive(Clone, Debug, Default)]
pub struct DnsService {
    pub namespace: String,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub backends: BTreeMap<IpAddr, Backend>,
    former: HashMap<IpAddr, (Time, Backend)>,
    empty_since: Option<Time>,
    was_empty: Periods,
}

#[derive(Clone, Debug, Default)]
pub struct ClusterFacts {
    pub contact: Contact,
    /// What went wrong, while contact is lost.
    pub trouble: String,
    pub service: Option<DnsService>,
    /// This node's pods, by the UID that the kubelet knows them by.
    pub pods: HashMap<String, Arc<PodIdentity>>,
}

impl ClusterFacts {
    pub fn set_service(&mut self, now: Time, view: Option<ServiceView>) {
        let Some(view) = view else {
            self.service = None;
            return;
        };
        let service = self.service.get_or_insert_default();
        let before = std::mem::replace(&mut service.backends, view.backends);
        service.former.extend(before.into_iter().map(|(ip, backend)| (ip, (now, backend))));
        service
            .former
            .retain(|ip, (left, _)| !service.backends.contains_key(ip) && now < *left + REMEMBER);
        while service.former.len() > MAX_FORMER
            && let Some((&oldest, _)) = service.former.iter().min_by_key(|(_, (left, _))| *left)
        {
            service.former.remove(&oldest);
        }
        if !service.backends.values().any(|backend| backend.serving) {
            service.empty_since.get_or_insert(now);
        } else if let Some(since) = service.empty_since.take() {
            service.was_empty.add(since, now);
        }
        service.namespace = view.namespace;
        service.name = view.name;
        service.addresses = view.addresses;
    }

    /// The endpoint at `ip` now.
    pub fn backend(&self, ip: IpAddr) -> Option<&Backend> {
        self.service.as_ref()?.backends.get(&ip)
    }

    /// The endpoint that was at `ip`, and when it left.
    pub fn former(&self, ip: IpAddr) -> Option<&(Time, Backend)> {
        self.service.as_ref()?.former.get(&ip)
    }

    /// The endpoint that is at `ip`, or was.
    pub fn known_backend(&self, ip: IpAddr) -> Option<&Backend> {
        self.backend(ip).or_else(|| self.former(ip).map(|(_, backend)| backend))
    }

    /// The Service at `ip`, if our view of it was current at `time`.
    pub fn service_at(&self, ip: IpAddr, time: Time) -> Option<&DnsService> {
        let current = !matches!(self.contact, Contact::Lost(since) if since <= time);
        self.service.as_ref().filter(|service| current && service.addresses.contains(&ip))
    }
}

impl DnsService {
    pub fn had_no_endpoints(&self, time: Time) -> bool {
        self.empty_since.is_some_and(|since| since <= time) || self.was_empty.overlap(time, time)
    }
}
