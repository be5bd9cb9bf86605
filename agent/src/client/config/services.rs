//! Compares a name that did not resolve with the cluster's Services and pods.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{
    core::v1::{Pod, Service},
    discovery::v1::{Endpoint, EndpointSlice},
};
use kube::{Api, ResourceExt, api::ListParams, core::PartialObjectMeta};
use whydns_core::{
    diagnose::{Words, lookups::MissReason},
    history::MissedName,
    phrases::{count, listed, quoted},
};

use super::{list, settings::why_not_cluster_dns};
use crate::client::remote::{ApiServer, list_with};

/// How long an answer may lag behind the API server. That is twice the 30 s for which Kubernetes'
/// Corefile lets a denial be cached.
const LONGEST_LAG: SignedDuration = SignedDuration::from_secs(60);
/// The annotation of an EndpointSlice that says when a pod or a Service last changed it.
const CHANGED_AT: &str = "endpoints.kubernetes.io/last-change-trigger-time";

/// Every Service in the cluster, as its namespace and its name.
type Directory = BTreeSet<(String, String)>;

/// The Service that a name was meant for.
#[derive(Debug, Eq, PartialEq)]
struct MeantService<'a> {
    /// The one pod of a headless Service that was meant, if any was.
    host: Option<&'a str>,
    service: &'a str,
    namespace: &'a str,
}

/// A better cause, if there is one, and better words for a name that did not resolve.
type Reading = (Option<&'static str>, Words);

/// Gives the names that were meant for a Service the causes that only the API server knows.
pub async fn explain_names(cluster: &ApiServer, pod: &Pod, names: &mut [MissedName]) -> Result<()> {
    let mut denied = names.iter_mut().filter(|it| was_denied(it) || has_no_record(it)).peekable();
    if denied.peek().is_none() {
        return Ok(());
    }
    let api = Api::<PartialObjectMeta<Service>>::all(cluster.client.clone());
    let entry = |it: PartialObjectMeta<Service>| Some((it.namespace()?, it.name_any()));
    let all = list_with("list services in all namespaces", &api, ListParams::default(), entry);
    let directory = all.await?.into_iter().collect();
    let home = pod.namespace().unwrap_or_default();
    for missed in denied {
        let Some(target) = target_of(&missed.name, &home, &directory) else { continue };
        let named = |name: &str| ListParams::default().fields(&format!("metadata.name={name}"));
        let service =
            list::<Service>(cluster, target.namespace, named(target.service)).await?.pop();
        // An alias that leads nowhere is the only Service whose name exists without an address.
        let is_an_alias =
            service.iter().flat_map(|it| &it.spec).any(|it| it.external_name.is_some());
        if has_no_record(missed) && !is_an_alias {
            continue;
        }
        let (cause, words) = if let Some(service) = service {
            let label = format!("kubernetes.io/service-name={}", target.service);
            let slices =
                list(cluster, target.namespace, ListParams::default().labels(&label)).await?;
            read_existing(missed, &target, pod, &service, &slices)
        } else {
            let pods = list::<Pod>(cluster, target.namespace, named(target.service)).await?;
            read_missing(&target, &directory, pods.first())
        };
        missed.cause = cause.map(Into::into).or(missed.cause.take());
        missed.message = words.message();
        missed.next_step = words.next_step;
    }
    Ok(())
}

/// Whether the node knew no more than that the name was denied. A name of one label is often failed
/// outside the cluster, after the cluster has denied it under every search domain.
fn was_denied(missed: &MissedName) -> bool {
    let cause = missed.cause.as_deref();
    let failed_only_outside =
        cause == Some("error_answer") && missed.was_denied_first && !missed.name.contains('.');
    missed.qtype == "A" && (cause == Some(MissReason::NoSuchName.into()) || failed_only_outside)
}

fn has_no_record(missed: &MissedName) -> bool {
    missed.qtype == "A" && missed.cause.as_deref() == Some(MissReason::NoSuchRecord.into())
}

/// Works out which Service a pod in the namespace `home` meant by `name`, if it meant one.
fn target_of<'a>(name: &'a str, home: &'a str, directory: &Directory) -> Option<MeantService<'a>> {
    let is_label = |label: &&str| label.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
    let labels: Vec<_> = name.split('.').collect();
    let svc_at = labels.iter().skip(2).position(|label| *label == "svc").map(|at| at + 2);
    let labels =
        labels.get(..svc_at.unwrap_or(labels.len())).filter(|it| it.iter().all(is_label))?;
    let exists = |namespace: &str, name: &str| directory.contains(&(namespace.into(), name.into()));
    // Without `svc`, a name such as example.com must not be taken for a Service in the namespace com.
    let is_namespace = |typed: &str, service: &str| {
        svc_at.is_some()
            || directory.iter().any(|(namespace, name)| {
                namespace == typed || (name == service && is_near(namespace, typed))
            })
    };
    match *labels {
        [service] => Some(MeantService { host: None, service, namespace: home }),
        [host, service] if svc_at.is_none() && exists(home, service) && !exists(service, host) => {
            Some(MeantService { host: Some(host), service, namespace: home })
        }
        [service, namespace] if is_namespace(namespace, service) => {
            Some(MeantService { host: None, service, namespace })
        }
        [host, service, namespace] if is_namespace(namespace, service) => {
            Some(MeantService { host: Some(host), service, namespace })
        }
        _ => None,
    }
}

/// Whether one of two names could be a slip for the other.
fn is_near(first: &str, second: &str) -> bool {
    let slips = strsim::damerau_levenshtein(first, second);
    slips <= (first.len().min(second.len()) / 4).min(2)
}

/// Explains a name whose Service is not there. `namesake` is a pod of that name, if there is one.
fn read_missing(
    target: &MeantService<'_>,
    directory: &Directory,
    namesake: Option<&Pod>,
) -> Reading {
    let MeantService { host, service, namespace } = *target;
    let host = host.map(|host| format!("{host}.")).unwrap_or_default();
    let name_of = |(namespace, name): &(String, String)| format!("{host}{name}.{namespace}");
    let absent = format!("There is no Service {service} in namespace {namespace}");
    let elsewhere: Vec<_> = directory.iter().filter(|(_, name)| name == service).collect();
    if !elsewhere.is_empty() {
        let seen =
            format!("{absent}, but there is one in {}", listed(elsewhere.iter().map(|it| &it.0)));
        let names: Vec<_> = elsewhere.into_iter().take(3).map(name_of).collect();
        return (
            Some("wrong_namespace"),
            Words::new(seen, format!("Ask for {}", names.join(" or "))),
        );
    }
    let near = directory.iter().filter(|(_, name)| is_near(name, service));
    let nearest = near.min_by_key(|(place, name)| {
        (strsim::damerau_levenshtein(name, service), place != namespace)
    });
    let words = match (namesake.and_then(|pod| pod.spec.as_ref()), nearest) {
        (Some(spec), _) => Words::new(
            format!("{service} is the name of a pod, and only Services have records"),
            match (&spec.hostname, &spec.subdomain) {
                (Some(hostname), Some(subdomain)) => format!(
                    "Ask for {hostname}.{subdomain}.{namespace}, which the headless Service \
                     {subdomain} gives that pod"
                ),
                _ => "Put the pods behind a headless Service and give each a hostname and a \
                      subdomain, as a StatefulSet does. Or pass their addresses in place of names"
                    .into(),
            },
        ),
        (None, Some(nearest)) => Words::new(
            format!("{absent}, or in any other"),
            format!("Did you mean {}?", name_of(nearest)),
        ),
        (None, None) => Words::new(
            format!("{absent}, or in any other"),
            format!(
                "Create it, or see what there is: `kubectl -n {} get services`",
                quoted(namespace)
            ),
        ),
    };
    (Some("no_such_service"), words)
}

/// Explains a name that was denied although its Service exists.
fn read_existing(
    missed: &MissedName,
    target: &MeantService<'_>,
    pod: &Pod,
    service: &Service,
    slices: &[EndpointSlice],
) -> Reading {
    let MeantService { host, service: name, namespace } = *target;
    let it = format!("The Service {namespace}/{name}");
    let spec = service.spec.clone().unwrap_or_default();
    let endpoints = format!(
        "`kubectl -n {} get endpointslices -l kubernetes.io/service-name={}`",
        quoted(namespace),
        quoted(name)
    );
    if let Some((reason, policy)) = why_not_cluster_dns(pod) {
        let seen = format!("{it} exists, but this pod {reason}, so it does not ask cluster DNS");
        return (Some("not_cluster_dns"), Words::new(seen, format!("Set `dnsPolicy: {policy}`")));
    }
    if let Some(alias) = &spec.external_name {
        return (None, read_alias(&it, alias));
    }
    let is_headless = spec.cluster_ip.as_deref() == Some("None");
    if host.is_some() && !is_headless {
        let seen = format!("{it} is not headless, so its pods have no names of their own");
        return (None, Words::new(seen, "Use a Service that has `clusterIP: None`"));
    }
    let is_meant = |it: &&Endpoint| host.is_none() || it.hostname.as_deref() == host;
    let meant: Vec<_> = slices.iter().flat_map(|slice| &slice.endpoints).filter(is_meant).collect();
    // An endpoint that states no readiness counts as ready.
    let is_ready = |it: &&Endpoint| it.conditions.as_ref().and_then(|it| it.ready) != Some(false);
    if is_headless && !meant.iter().any(is_ready) {
        let seen = match (host, meant.len()) {
            (Some(host), 0) => format!("{it} has no pod with the hostname {host}"),
            (Some(host), _) => format!("{it} is headless, and its pod {host} is not ready"),
            (None, 0) => format!("{it} is headless, and selects no running pod"),
            (None, pods) => {
                format!("{it} is headless, and has {} but none that is ready", count(pods, "pod"))
            }
        };
        let next_step = format!(
            "Only ready pods have records: see {endpoints}. If they must find each other to become \
             ready, set `publishNotReadyAddresses: true`"
        );
        return (Some("no_ready_pods"), Words::new(seen, next_step));
    }
    let changes = slices.iter().filter(|_| is_headless).filter_map(changed_at);
    let since = changes.chain(service.creation_timestamp().map(|time| time.0)).max();
    read_disagreement(missed, target, &it, since.unwrap_or(missed.last_seen))
}

/// Explains why the Service that the words `it` name, which is an alias, led to no address.
fn read_alias(it: &str, alias: &str) -> Words {
    if alias.trim_end_matches('.').parse::<IpAddr>().is_ok() {
        Words::new(
            format!(
                "{it} has the address {alias} as its externalName, which is taken for a host's name"
            ),
            "Use a Service without a selector, and give it an EndpointSlice with that address",
        )
    } else {
        Words::new(
            format!("{it} is an alias for {alias}, and cluster DNS found no address for that name"),
            format!(
                "Correct the externalName. If {alias} does resolve in the pod, cluster DNS follows \
                 aliases through its default upstream and not that zone's, as kube-dns does"
            ),
        )
    }
}

fn changed_at(slice: &EndpointSlice) -> Option<Timestamp> {
    let stated = slice.annotations().get(CHANGED_AT).and_then(|time| time.parse().ok());
    stated.or(slice.creation_timestamp().map(|time| time.0))
}

/// Explains the denial of a name that should have had a record `since` that time.
fn read_disagreement(
    missed: &MissedName,
    target: &MeantService<'_>,
    it: &str,
    since: Timestamp,
) -> Reading {
    let in_full = format!("{}.{}.svc.", target.service, target.namespace);
    let host = target.host.map(|host| format!("{host}.")).unwrap_or_default();
    let since_text = since.strftime("%F %T UTC");
    if !missed.tried.iter().any(|name| name.starts_with(&format!("{host}{in_full}"))) {
        let seen = if missed.tried == [format!("{}.", missed.name)] {
            format!(
                "{it} exists, but the client asked only for the name as it was typed. dig and \
                 BusyBox's nslookup skip the search list, which applications do use"
            )
        } else {
            format!("{it} exists, but the pod's search list never leads to its full name")
        };
        (
            None,
            Words::new(seen, format!("Ask for {host}{in_full}DOMAIN, with the cluster's domain")),
        )
    } else if missed.last_seen.duration_since(since) > LONGEST_LAG {
        let seen = format!(
            "{it} should have had a record since {since_text}, yet its name was still denied at {} UTC",
            missed.last_seen.strftime("%T")
        );
        let next_step = "A DNS pod has likely lost its watch of the API server. Read their logs, \
                         and restart the one that has";
        (Some("stale_record"), Words::new(seen, next_step))
    } else {
        let seen = format!("{it} has had its record only since {since_text}");
        (None, Words::new(seen, "Try again. A denial from before then can be cached for 30 s"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::client::config::object;

    fn directory() -> Directory {
        let all = [("bank", "ledger"), ("shop", "db"), ("shop", "example"), ("shop", "payments")];
        all.map(|(namespace, name)| (namespace.into(), name.into())).into()
    }

    fn told((cause, words): Reading) -> String {
        format!("{}: {}\n  next: {}\n", cause.unwrap_or("-"), words.seen, words.next_step)
    }

    #[test]
    fn only_names_that_can_be_meant_for_a_service_are_compared() {
        let directory = directory();
        let meant = |name| {
            let target = target_of(name, "shop", &directory)?;
            Some(format!("{}/{}/{}", target.host.unwrap_or("-"), target.service, target.namespace))
        };
        for (name, expected) in [
            ("ledger", "-/ledger/shop"),
            ("ledger.shop", "-/ledger/shop"),
            ("ledger.bnak", "-/ledger/bnak"),
            ("x.new.svc.cluster.local", "-/x/new"),
            ("db-0.db", "db-0/db/shop"),
            ("db-0.db.shop.svc", "db-0/db/shop"),
        ] {
            assert_eq!(meant(name).as_deref(), Some(expected));
        }
        for name in ["example.com", "www.example.com", "a.b.c.d", "a\\032b", "a,b=c"] {
            assert_eq!(meant(name), None, "{name}");
        }
    }

    #[test]
    fn a_missing_service_is_looked_for_elsewhere_among_pods_and_by_spelling() {
        let read = |service, pod: Option<Value>| {
            let target = MeantService { host: None, service, namespace: "shop" };
            told(read_missing(&target, &directory(), pod.map(object).as_ref()))
        };
        let of_a_set = json!({"spec": {"containers": [], "hostname": "db-0", "subdomain": "db"}});
        insta::assert_snapshot!(
            [
                read("ledger", None),
                read("paymnets", None),
                read("mq", None),
                read("db-0", Some(of_a_set)),
                read("api-7d9-x2", Some(json!({"spec": {"containers": []}}))),
            ]
            .concat()
        );
    }

    #[test]
    fn a_service_that_exists_is_called_stale_only_when_nothing_else_explains_its_denial() {
        let read = |host, pod: Value, spec: Value, ready: &[bool], denied_at: &str| {
            let target = MeantService { host, service: "db", namespace: "shop" };
            let missed = object(json!({
                "name": "db", "qtype": "A", "outcome": "not_found", "count": 1, "message": "",
                "next_step": "", "last_seen": format!("2026-03-02T{denied_at}Z"),
                "tried": ["db.shop.svc.cluster.local.", "db-0.db.shop.svc.cluster.local."],
                "was_denied_first": true, "has_since_resolved": false,
            }));
            let metadata = json!({"creationTimestamp": "2026-03-02T03:00:00Z"});
            let service = object(json!({"metadata": metadata, "spec": spec}));
            let endpoint = |(at, ready)| json!({"addresses": [], "hostname": format!("db-{at}"), "conditions": {"ready": ready}});
            let endpoints: Vec<_> = ready.iter().enumerate().map(endpoint).collect();
            let changed = json!({"annotations": {CHANGED_AT: "2026-03-02T03:09:50Z"}});
            let slice = json!({"metadata": changed, "addressType": "IPv4", "endpoints": endpoints});
            told(read_existing(&missed, &target, &object(pod), &service, &[object(slice)]))
        };
        let headless = || json!({"clusterIP": "None"});
        let usual = || json!({});
        let on_the_node = json!({"spec": {"containers": [], "hostNetwork": true}});
        let late = "03:10:00";
        insta::assert_snapshot!(
            [
                read(None, on_the_node, usual(), &[], late),
                read(None, usual(), json!({"externalName": "db.vendor.test"}), &[], late),
                read(None, usual(), json!({"externalName": "192.0.2.7"}), &[], late),
                read(None, usual(), headless(), &[], late),
                read(None, usual(), headless(), &[false, false], late),
                read(Some("db-0"), usual(), headless(), &[false, true], late),
                read(Some("db-7"), usual(), headless(), &[true], late),
                read(Some("db-0"), usual(), usual(), &[true], late),
                read(None, usual(), headless(), &[true], late),
                read(None, usual(), usual(), &[], "03:00:20"),
                read(None, usual(), usual(), &[], late),
            ]
            .concat()
        );
    }
}
