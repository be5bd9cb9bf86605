//! Chooses the network namespaces that a probe is sent from, and enters them.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
};

use anyhow::{Context, Result};
use whydns_core::{
    facts::{Facts, Inside, PodFacts, PodId, PodIdentity, resolv_conf::USED_NAMESERVERS},
    probe::{Libc, TypedName, hosts_entries},
};
use whydns_diagnose::model::{ObjectName, Place};

use crate::{
    api::{NAME_LABEL, PROBE_POD, ResolveRequest},
    daemon::{
        capture::{Capture, Control},
        node::{
            namespaces::{self, Namespace},
            pod,
        },
    },
};

/// The most pods that one probe is sent from.
const MAX_VANTAGES: usize = 4;

/// A place from which queries are sent.
#[derive(Clone)]
pub struct Vantage {
    /// The pod that capture will take the queries to come from, or `None` for the node.
    pub pod: Option<PodId>,
    /// The pod's name, unless it is the node itself.
    pub label: Option<String>,
    pub inside: Inside,
    pub libc: Libc,
    namespace: Namespace,
}

/// Whose network namespace a probe may use.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Borrowing {
    OwnPodOnly,
    AnyPod,
}

impl Vantage {
    /// Runs `work` on a thread of its own inside the namespace, which is held no longer than that.
    pub async fn enter<T: Send + 'static>(
        self,
        work: impl AsyncFnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T> {
        let visit = move || {
            self.namespace.visit(|| {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                runtime.map(|runtime| runtime.block_on(work(&self)))
            })?
        };
        tokio::task::spawn_blocking(visit).await?.context("cannot enter the pod's network")
    }

    pub fn hosts_entries(&self, name: &TypedName) -> Vec<IpAddr> {
        hosts_entries(&pod::hosts_file(&self.namespace), &name.to_string())
    }

    pub fn namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn nameservers(&self) -> Vec<IpAddr> {
        nameservers(&self.inside)
    }

    pub fn first_nameserver(&self) -> Option<IpAddr> {
        self.inside.nameservers.as_ref()?.first().copied()
    }

    /// Those of `addresses` whose family it has routes for. If that is none, it is all of them, since
    /// the lack of a route is then the very fault to be found.
    pub fn within_reach(&self, addresses: impl Iterator<Item = IpAddr>) -> Vec<IpAddr> {
        let Inside { routes_v4, routes_v6, .. } = self.inside;
        let (reachable, others): (Vec<_>, Vec<_>) =
            addresses.partition(|ip| if ip.is_ipv4() { routes_v4 } else { routes_v6 });
        if reachable.is_empty() { others } else { reachable }
    }
}

/// The nameservers that a pod's library uses, which is its loopback address if resolv.conf names none.
pub fn nameservers(inside: &Inside) -> Vec<IpAddr> {
    let mut all =
        inside.resolv_conf.as_ref().map(|file| file.nameservers.clone()).unwrap_or_default();
    all.truncate(USED_NAMESERVERS);
    if all.is_empty() {
        all.push(Ipv4Addr::LOCALHOST.into());
    }
    all
}

/// Reads every pod afresh, and returns the facts with each pod's namespace.
pub async fn survey(control: &Control) -> Result<(Facts, BTreeMap<PodId, Namespace>)> {
    let read = |capture: &mut Capture| {
        capture.refresh();
        (capture.engine.facts.clone(), capture.pod_namespaces())
    };
    control.ask(read).await
}

/// The vantage point of the pod that `request` names.
pub async fn of_pod(control: &Control, request: &ResolveRequest) -> Result<(Vantage, Facts)> {
    let label = format!("{}/{}", request.namespace, request.pod);
    let (facts, all) = survey(control).await?;
    let (id, inode) = if request.host_network {
        (None, namespaces::own()?)
    } else {
        let is_it =
            |id: &PodId| facts.exists(*id) && facts.pods[id].uid.as_deref() == Some(&request.uid);
        let (&id, namespace) = all.iter().find(|(id, _)| is_it(id)).with_context(|| {
            format!("it sees no interface of {label}, which is not running or has no veth pair")
        })?;
        (Some(id), namespace.inode)
    };
    let namespace = pod::own_processes(&request.uid, request.container_id.as_deref(), inode);
    Ok((inside_pod(id, label, namespace, &facts)?, facts))
}

fn inside_pod(
    pod: Option<PodId>,
    label: String,
    namespace: Namespace,
    facts: &Facts,
) -> Result<Vantage> {
    let inside = pod::inspect(&namespace, &facts.settings.ports)
        .with_context(|| format!("{label} has no running process"))?;
    anyhow::ensure!(
        !inside.has_own_stack,
        "{label} has a network stack of its own, as under gVisor, so whydns cannot send from it"
    );
    Ok(Vantage { pod, label: Some(label), inside, libc: pod::libc(&namespace), namespace })
}

/// The vantage point at `place`. `all` has each pod's namespace.
pub fn at(place: &Place, facts: &Facts, all: &BTreeMap<PodId, Namespace>) -> Result<Vantage> {
    let Some(ObjectName { namespace, name }) = &place.pod else { return of_node(facts) };
    let is_it =
        |identity: &PodIdentity| *identity.namespace == **namespace && *identity.name == **name;
    let known = facts.cluster.pods.iter().find(|(_, it)| is_it(it)).map(|(uid, _)| &**uid);
    let uid = known
        .or(place.uid.as_deref())
        .with_context(|| format!("its agent does not know {place}"))?;
    let own =
        all.iter().find(|(id, _)| facts.exists(**id) && facts.pods[id].uid.as_deref() == Some(uid));
    // A pod that has no interface of its own can only be in the node's network.
    let inode = own.map_or_else(namespaces::own, |(_, namespace)| Ok(namespace.inode))?;
    let processes = pod::own_processes(uid, place.container_id.as_deref(), inode);
    inside_pod(own.map(|(id, _)| *id), place.to_string(), processes, facts)
}

/// The vantage points of a probe. The first stands for the node's pods: it is whydns's own pod, or
/// else the newest application, or else the node itself. Each further one is a pod that the kubelet
/// gave another nameserver.
pub async fn for_probe(
    control: &Control,
    home: &str,
    borrowing: Borrowing,
) -> Result<(Vec<Vantage>, Facts)> {
    let (facts, all) = survey(control).await?;
    let is_own = |pod: &PodFacts| {
        pod.identity.as_ref().is_some_and(|identity| {
            let name = identity.labels.get(NAME_LABEL);
            &*identity.namespace == home && name.is_some_and(|name| name == PROBE_POD)
        })
    };
    let mut candidates = Vec::new();
    for (id, namespace) in all {
        let Some(pod) = facts.pods.get(&id).filter(|pod| is_ordinary(pod, &facts)) else {
            continue;
        };
        let Some(inside) = pod.inside.clone() else { continue };
        if is_own(pod) || borrowing == Borrowing::AnyPod {
            let label = Some(pod.label());
            let vantage =
                Vantage { pod: Some(id), label, inside, libc: Libc::default(), namespace };
            candidates.push((is_own(pod), vantage));
        }
    }
    // Pods are numbered in the order in which their interfaces were made.
    candidates.sort_by_key(|(is_own, vantage)| Reverse((*is_own, vantage.pod)));
    let mut chosen = Vec::<Vantage>::new();
    for (_, vantage) in candidates {
        let nameserver = vantage.first_nameserver();
        let is_the_usual = nameserver.is_some_and(|ip| facts.is_cluster_dns(ip));
        let is_new = !is_the_usual && chosen.iter().all(|it| it.first_nameserver() != nameserver);
        if chosen.is_empty() || (is_new && chosen.len() < MAX_VANTAGES) {
            chosen.push(vantage);
        }
    }
    if chosen.is_empty() {
        chosen.push(of_node(&facts)?);
    }
    Ok((chosen, facts))
}

/// Whether a pod uses cluster DNS just as the kubelet set it up, with nothing in between.
fn is_ordinary(pod: &PodFacts, facts: &Facts) -> bool {
    let identity = pod.identity.as_ref();
    let inside = pod.inside.as_ref();
    pod.gone.is_none()
        && !facts.is_resolver(pod)
        && identity.is_some_and(|it| it.uses_only_cluster_dns())
        && inside.is_some_and(|it| {
            it.resolv_conf.is_some()
                && !it.has_dns_proxy
                && !it.has_own_stack
                && it.side_interface.is_none()
        })
}

fn of_node(facts: &Facts) -> Result<Vantage> {
    let is_routable = |ip: &&IpAddr| match ip {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    };
    let addresses = || facts.node.addresses.iter().filter(is_routable);
    let inside = Inside {
        routes_v4: addresses().any(IpAddr::is_ipv4),
        routes_v6: addresses().any(IpAddr::is_ipv6),
        ..Inside::default()
    };
    let namespace = pod::outside_pods(namespaces::own()?);
    Ok(Vantage { pod: None, label: None, inside, libc: pod::libc(&namespace), namespace })
}
