//! Reads the settings of a pod or of the node for `diagnose`.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use whydns_core::{
    facts::{BackendRef, Facts, environment::EnvironmentReport},
    model::{
        Aspect, Inspected, LookupSettings,
        corefile::{self, RoutedQuery},
    },
    probe::is_public_name,
    wire::{
        dns::{Name, Qtype},
        packet::Endpoint,
    },
};

use super::vantage::Vantage;
use crate::daemon::node::{cgroup, coredns::CorednsFiles, pod};

/// How long a container's throttling is watched.
const CPU_SAMPLE: Duration = Duration::from_secs(1);

/// It reads files that a pod controls and may sleep, so it must not run on the runtime's thread.
pub fn inspect(aspect: &Aspect, vantage: &Vantage, facts: &Facts) -> Result<Inspected> {
    let coredns = || {
        CorednsFiles::find(vantage.namespace())
            .context("it runs no CoreDNS whose Corefile can be read")
    };
    Ok(match aspect {
        Aspect::Settings { name } => Inspected::Settings(settings(name, vantage, facts)),
        Aspect::Corefile { name, qtype, port, client } => {
            let files = coredns()?;
            let query = RoutedQuery {
                name: name.to_lowercase(),
                qtype: Qtype(*qtype),
                port: *port,
                client: *client,
            };
            Inspected::Corefile(corefile::route(&files.corefile, query, &files))
        }
        Aspect::CpuUse => Inspected::CpuUse(
            cgroup::sample(coredns()?.pid, CPU_SAMPLE).context("its cgroup cannot be read")?,
        ),
    })
}

fn settings(name: &str, vantage: &Vantage, facts: &Facts) -> LookupSettings {
    let inside = &vantage.inside;
    let search = inside.resolv_conf.as_ref().map(|file| file.search.clone()).unwrap_or_default();
    let service = facts.cluster.service.as_ref();
    let port = service.and_then(|it| it.ports.first().copied()).unwrap_or(53);
    let serving =
        service.iter().flat_map(|it| &it.backends).filter(|(_, it)| it.serving && !it.terminating);
    let backends: Vec<IpAddr> = vantage.within_reach(serving.map(|(ip, _)| *ip));
    let files = facts.pods.values().filter_map(|pod| pod.inside.as_ref()?.resolv_conf.as_ref());
    let domains: BTreeSet<_> =
        files.filter_map(|file| Some(file.search.cluster_domain()?.typed())).collect();
    LookupSettings {
        nameservers: if vantage.label.is_some() {
            vantage.nameservers()
        } else {
            facts.node.nameservers.clone()
        },
        search: search.suffixes.iter().map(Name::typed).collect(),
        ndots: search.ndots,
        is_edited: pod::has_edited_resolv_conf(vantage.namespace()),
        has_musl: inside.has_musl,
        has_only_ipv6: inside.routes_v6 && !inside.routes_v4,
        has_dns_proxy: inside.has_dns_proxy,
        hosts: name.parse().map(|name| vantage.hosts_entries(&name)).unwrap_or_default(),
        is_public_name: is_public_name(name),
        cluster_dns: vantage.within_reach(facts.cluster_dns().iter().copied()),
        dns_namespace: service.map(|it| it.namespace.clone()).unwrap_or_default(),
        backends: backends
            .into_iter()
            .map(|ip| BackendRef::new(Endpoint { ip, port }, facts))
            .collect(),
        local_nameservers: EnvironmentReport::of(facts).local_nameservers,
        cluster_domains: Vec::from_iter(domains),
    }
}
