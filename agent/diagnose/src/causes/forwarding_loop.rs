//! CoreDNS forwards to itself.
//!
//! The report of its `loop` plugin confirms it for pods that crash. A Corefile whose upstream is cluster
//! DNS confirms it for outside names that fail. A log without that report refutes it for pods that crash.

use std::net::{IpAddr, SocketAddr};

use whydns_core::{
    facts::BackendRef,
    observe::{
        Unavailability,
        rules::{Signal, resolver_unavailable::ResolverUnavailable},
    },
};

use crate::{
    case::{Case, Site, Trouble},
    cluster_dns,
    model::{LogEvent, Stage, corefile::CorefileRoute},
    reader::Reader,
    weight::{Symptom, Weight},
};

pub const CODE: &str = "forwarding_loop";

const RESOLV_CONF_STEP: &str = "Give the DNS pods dnsPolicy Default, and the kubelet a resolvConf that names no loopback \
    address, such as /run/systemd/resolve/resolv.conf";

/// Whether the upstream `to` is the DNS pod that listens on `own_port`, or the DNS Service with its `addresses`.
/// On another port there can be another server, such as a sidecar.
pub fn is_itself(to: SocketAddr, own_port: Option<u16>, addresses: &[IpAddr]) -> bool {
    (to.ip().is_loopback() && Some(to.port()) == own_port)
        || (to.port() == 53 && addresses.contains(&to.ip()))
}

/// The Corefile's upstream that leads back to cluster DNS, in words.
pub fn flaw(reader: &Reader<'_>) -> Option<String> {
    let file = cluster_dns::corefile(reader).ok()??;
    let own_addresses = reader.dns_service().map_or(&[][..], |service| &service.addresses);
    let own_port = file.root_block()?.root_port;
    let (line, upstreams) = file.upstreams()?;
    let upstream = upstreams.iter().find(|upstream| {
        let on_usual_port = upstream.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 53));
        on_usual_port.or(upstream.parse()).is_ok_and(|to| is_itself(to, own_port, own_addresses))
    })?;
    Some(format!(
        "Line {line} of the Corefile forwards to {upstream}, which is cluster DNS itself, so queries loop"
    ))
}

/// The remark for a resolver pod whose own nameserver is `ip`. Only the Corefile can tell whether it uses
/// that file, although nearly all do.
pub fn remark_on_resolv_conf(ip: IpAddr) -> String {
    format!(
        "the nameserver {ip} is that resolver itself, so it loops if it forwards to /etc/resolv.conf. {RESOLV_CONF_STEP}"
    )
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let reader = symptom.reader;
    let hints = &symptom.impact.hints;
    let is_crash = cluster_dns::is_crash(symptom);
    let fails_outside_names = symptom.is_current()
        && hints.is_cluster_dns
        && hints.is_outside
        && matches!(
            symptom.signal(),
            Signal::ErrorAnswer(_)
                | Signal::ResolverUnavailable(ResolverUnavailable {
                    reason: Unavailability::Silent | Unavailability::Overloaded,
                    ..
                })
        );
    if !is_crash && !fails_outside_names {
        return None;
    }
    let logs = if is_crash { cluster_dns::read_logs(reader) } else { Ok(()) };
    let logged = cluster_dns::logged(reader, |event| event == LogEvent::Loop);
    Some(match (flaw(reader), logged, logs) {
        (Some(flaw), logged, _) if logged.is_some() || !is_crash => Weight::confirmed(
            Stage::Resolver,
            CODE,
            flaw,
            format!(
                "Forward to a server outside the cluster: {}",
                cluster_dns::edit_command(reader)
            ),
        ),
        _ if !is_crash => return None,
        (_, Some((pod, line)), _) => Weight::confirmed(
            Stage::Resolver,
            CODE,
            format!(
                "{pod} found that it forwards to itself, likely through its resolv.conf. Its log has: {}",
                line.quote
            ),
            RESOLV_CONF_STEP,
        ),
        (_, None, Ok(())) => Weight::RuledOut("No DNS pod has logged a forwarding loop".into()),
        (_, None, Err(why)) => Weight::Possible(format!("A forwarding loop: {why}")),
    })
}

/// The upstream on `route` that is the DNS pod itself, or cluster DNS.
pub fn own_upstream(
    case: &Case<'_>,
    backend: &BackendRef,
    route: &CorefileRoute,
) -> Option<IpAddr> {
    let mut upstreams = route.handler.iter().flat_map(|it| &it.upstreams);
    let own = upstreams.find(|it| {
        is_itself((it.ip, it.port).into(), Some(backend.port), &case.settings.cluster_dns)
    })?;
    Some(own.ip)
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Resolver { backend, route: Some(route), .. } = trouble.site else { return None };
    let (ip, handler) = (own_upstream(case, backend, route)?, route.handler.as_ref()?);
    let (origin, next_step) = if handler.uses_resolv_conf {
        (" from its resolv.conf", RESOLV_CONF_STEP.into())
    } else {
        (
            "",
            format!(
                "Forward to a server outside the cluster: {}",
                cluster_dns::edit_command_for(case.reader, &handler.position)
            ),
        )
    };
    let message = format!(
        "`forward` on {} uses {ip}{origin}. In the DNS pod that address is cluster DNS itself, so queries loop",
        handler.position
    );
    Some(Weight::confirmed(Stage::Resolver, CODE, message, next_step))
}
