//! Reads the settings of a pod or of the node for `diagnose`.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::runtime::Handle;
use whydns_core::{
    facts::{
        BackendRef, Facts, Inside, Uplink,
        environment::EnvironmentReport,
        routing::{RouteKind, RouteTaken},
    },
    wire::dns::is_public_name,
    wire::{
        dns::{Name, Qtype},
        packet::Endpoint,
    },
};
use whydns_diagnose::model::{
    Aspect, Inspected, LookupSettings, ResolverMetrics, RouteEnd, RouteReport,
    corefile::{self, RoutedQuery},
};

use super::vantage::{Vantage, nameservers};
use crate::daemon::{
    capture::{Capture, Control},
    firewall,
    node::{
        cgroup,
        coredns::{self, CorednsFiles},
        pod,
    },
};

/// How long a container's throttling and its metrics are watched.
const SAMPLE: Duration = Duration::from_secs(1);

pub async fn inspect(
    aspect: Aspect,
    vantage: Vantage,
    facts: Arc<Facts>,
    control: &Control,
) -> Result<Inspected> {
    let control = control.clone();
    // It reads files that a pod controls and may sleep, so it must not run on the runtime's thread.
    tokio::task::spawn_blocking(move || read(&aspect, &vantage, &facts, &control)).await?
}

fn read(aspect: &Aspect, vantage: &Vantage, facts: &Facts, control: &Control) -> Result<Inspected> {
    let routes = || facts.node.routing.as_deref().context("its agent reads no routes");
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
            cgroup::sample(coredns()?.pid, SAMPLE).context("its cgroup cannot be read")?,
        ),
        Aspect::Metrics => {
            coredns()?;
            let address = vantage
                .pod
                .and_then(|id| facts.pods.get(&id)?.identity.as_ref()?.addresses.first().copied());
            let address =
                (address.unwrap_or(Ipv4Addr::LOCALHOST.into()), ResolverMetrics::PORT).into();
            Inspected::Metrics(
                vantage
                    .namespace()
                    .visit(|| coredns::metrics(address, SAMPLE))?
                    .context("CoreDNS's metrics cannot be read")?,
            )
        }
        &Aspect::Firewall(packet) => {
            Inspected::Firewall(vantage.namespace().visit(|| firewall::trace(packet, routes()?))??)
        }
        &Aspect::Route { to } => {
            let routes = routes()?;
            let route = vantage.namespace().visit(|| routes.look_up(None, to))?;
            let mut report = route.map(|route| route_report(route, vantage.pod.is_some(), facts));
            if let Some(report) = report.as_mut().filter(|it| it.tunnel.is_some()) {
                report.peer = routes.tunnel_peer(to);
            }
            Inspected::Route(report)
        }
        &Aspect::Load { server } => {
            let read = move |Capture { hub, engine, .. }: &mut Capture| {
                Some(hub.history.as_ref()?.load_on(server, engine.now(), &engine.facts))
            };
            Inspected::Load(Handle::current().block_on(control.ask(read))?.unwrap_or_default())
        }
    })
}

fn route_report(route: RouteTaken, is_in_a_pod: bool, facts: &Facts) -> RouteReport {
    let RouteTaken { kind, text, prefix, has_gateway, device, .. } = route;
    let uplinks = facts.uplinks.values().filter(|_| !is_in_a_pod);
    let device = device.unwrap_or_default();
    let uplink = facts.uplink_behind(&device).map(|(_, uplink)| uplink).filter(|_| !is_in_a_pod);
    let is_a_pods = facts.leads_to_pods(&device);
    let leads_to = match kind {
        RouteKind::Refusing => RouteEnd::Nowhere,
        RouteKind::Local => RouteEnd::Here,
        _ if is_in_a_pod || uplink.is_some() => RouteEnd::Uplink,
        _ if is_a_pods => RouteEnd::Here,
        _ => RouteEnd::Nowhere,
    };
    let is_an_overlay =
        |it: &&Uplink| it.outer.as_ref().is_some_and(|outer| outer.starts_with("UDP"));
    RouteReport {
        route: text,
        prefix,
        has_gateway,
        leads_to,
        tunnel: uplink.and_then(|it| it.outer.clone()),
        peer: None,
        overlay: uplinks.into_iter().find(is_an_overlay).map(|it| it.name.to_string()),
    }
}

/// The settings that follow from a pod's resolv.conf and its network.
pub fn own_settings(name: &str, inside: &Inside) -> LookupSettings {
    let search = inside.resolv_conf.as_ref().map(|file| file.search.clone()).unwrap_or_default();
    let has_option =
        |name: &str| inside.resolv_conf.iter().flat_map(|file| &file.options).any(|it| it == name);
    LookupSettings {
        nameservers: nameservers(inside),
        search: search.suffixes.iter().map(Name::typed).collect(),
        ndots: search.ndots,
        uses_tcp: has_option("use-vc"),
        rotates: has_option("rotate"),
        has_only_ipv6: inside.routes_v6 && !inside.routes_v4,
        has_dns_proxy: inside.has_dns_proxy,
        is_public_name: is_public_name(name),
        ..LookupSettings::default()
    }
}

fn settings(name: &str, vantage: &Vantage, facts: &Facts) -> LookupSettings {
    let service = facts.cluster.service.as_ref();
    let port = service.and_then(|it| it.ports.first().copied()).unwrap_or(53);
    let serving = service.iter().flat_map(|it| &it.backends).filter(|(_, it)| it.is_ready());
    let backends: Vec<IpAddr> = vantage.within_reach(serving.map(|(ip, _)| *ip));
    let files = facts.pods.values().filter_map(|pod| pod.inside.as_ref()?.resolv_conf.as_ref());
    let domains: BTreeSet<_> =
        files.filter_map(|file| Some(file.search.cluster_domain()?.typed())).collect();
    LookupSettings {
        nameservers: if vantage.label.is_some() {
            vantage.nameservers()
        } else {
            facts
                .node
                .nameservers
                .iter()
                .copied()
                .filter(|ip| !facts.node.former_nameservers.contains(ip))
                .collect()
        },
        is_edited: pod::has_edited_resolv_conf(vantage.namespace()),
        libc: vantage.libc,
        skips_dns: vantage.label.is_some() && pod::skips_dns(vantage.namespace()),
        side_interface: vantage.pod.and_then(|pod| facts.inside(pod)?.side_interface.clone()),
        hosts: name.parse().map(|name| vantage.hosts_entries(&name)).unwrap_or_default(),
        cluster_dns: vantage.within_reach(facts.cluster_dns().iter().copied()),
        dns_namespace: service.map(|it| it.namespace.clone()).unwrap_or_default(),
        backends: backends
            .into_iter()
            .map(|ip| BackendRef::new(Endpoint { ip, port }, facts))
            .collect(),
        local_nameservers: EnvironmentReport::of(facts).local_nameservers,
        cluster_domains: Vec::from_iter(domains),
        cni: facts.node.environment.cni,
        ..own_settings(name, &vantage.inside)
    }
}
