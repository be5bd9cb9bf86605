//! A name is denied because of the Service that it was meant for.
//!
//! The API confirms it: the Service is missing, is in another namespace, has no ready pod, or is an alias
//! that leads nowhere.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use whydns_core::{
    history::{LookupFailure, MissedName},
    observe::{
        lookups::Miss,
        rules::{Signal, lookup_failed::LookupFailed},
    },
    phrases::{count, listed, quoted},
};

use crate::{
    case::{Case, Query, Site, Trouble},
    model::{
        Clients, Finding, Reading, ServiceName, Stage,
        kubernetes::{ObjectFilter, Pod, Scope},
    },
    reader::Reader,
    services::{EndpointSlice, Service, has_a_record, last_change, service_of},
    signals::Words,
    weight::{Symptom, Weight},
};

/// How long an answer may lag behind the API server. That is twice the 30 s for which Kubernetes'
/// Corefile lets a denial be cached.
const LONGEST_LAG: SignedDuration = SignedDuration::from_secs(60);
const STALE_RECORD: &str = "stale_record";

/// Why a name did not resolve, with a more exact cause than the agent's if there is one.
pub struct ServiceVerdict {
    pub cause: Option<&'static str>,
    pub words: Words,
}

fn verdict(
    cause: Option<&'static str>,
    seen: impl Into<String>,
    next_step: impl Into<String>,
) -> Option<ServiceVerdict> {
    Some(ServiceVerdict { cause, words: Words::new(seen, next_step) })
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let Signal::LookupFailed(LookupFailed {
        miss: miss @ (Miss::NoSuchName | Miss::NoSuchRecord),
        names,
        last_answer,
        ..
    }) = symptom.signal()
    else {
        return None;
    };
    let client = symptom.impact.affected.first()?;
    let namespace = client.namespace.as_deref()?;
    if !symptom.is_current() {
        return None;
    }
    let lookups = names.iter().map(|name| DeniedName {
        name,
        namespace,
        exists: *miss == Miss::NoSuchRecord,
        used_to_resolve: last_answer.is_some(),
        missed: None,
    });
    let verdicts: Vec<_> = lookups
        .filter_map(|it| it.judge(|| symptom.reader.pod_of(client).ok()?, symptom.reader).ok()?)
        .collect();
    let seen = Vec::from_iter(verdicts.iter().map(|it| it.words.seen.as_str())).join(". ");
    // A workload's other names can be missing for other reasons.
    let next_step = if verdicts.len() == 1 && names.len() == 1 {
        verdicts[0].words.next_step.clone()
    } else {
        format!("`whydns explain {}` has the step for each name", quoted(&client.to_string()))
    };
    (!verdicts.is_empty()).then(|| Weight::confirmed_alone(seen, next_step))
}

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let meant = case.service()?;
    let name = case.name.itself().typed();
    if !matches!(trouble.site, Site::Record { .. })
        || (case.settings.is_public_name && !meant.exists())
        || !case.is_in_cluster(&trouble.query)
    {
        return None;
    }
    let exists = meant.exists() && service_of(meant, case.reader)?.0.spec.external_name.is_some();
    let denied = DeniedName {
        name: &name,
        namespace: &case.place.pod.as_ref()?.namespace,
        exists,
        used_to_resolve: case.last_answer.is_some(),
        missed: None,
    };
    let Words { seen, mut next_step, .. } = denied.judge(|| None, case.reader).ok()??.words;
    if let [namespace] = &meant.namespaces[..]
        && !meant.exists()
    {
        let there = Query::new(&case.full_name(meant, namespace), case.main_type());
        if let Some(outcome) = case
            .ask("the other namespace", case.nameservers().next()?, &there)
            .filter(|it| it.has_data())
        {
            next_step = format!("{next_step}, which gave {outcome} just now");
        }
    }
    Some(Weight::confirmed(Stage::Record, name, seen, next_step))
}

/// Says so if one of a finding's names has been denied for longer than any cache explains, although it has a record.
pub fn denied_in_spite_of_the_api(finding: &Finding, reader: &Reader<'_>) -> Option<Words> {
    let client = finding
        .affected
        .first()
        .filter(|_| reader.question.is_about_now() && !reader.question.sends_queries())?;
    let namespace = client.namespace.as_deref()?;
    let should_resolve = |name: &&String| {
        reader.service_name(namespace, name).ok().flatten().and_then(|it| has_a_record(it, reader))
            == Some(true)
    };
    let name = finding.names.iter().find(should_resolve)?;
    let pod = reader.pod_of(client).ok()??;
    let clients = Clients::Pod { namespace: namespace.into(), pod: pod.metadata.name.clone() };
    let lookups =
        reader.report(pod.spec.node_name.as_deref()?, clients).ok()?.report.lookups.as_ref()?;
    let missed =
        lookups.iter().find(|it| it.name == *name && it.qtype == "A" && !it.has_since_resolved)?;
    let is_denied = matches!(missed.failure, LookupFailure::Missed(Miss::NoSuchName));
    let denied = DeniedName {
        name,
        namespace,
        exists: false,
        used_to_resolve: missed.last_answer.is_some(),
        missed: Some(missed),
    };
    let verdict = denied.judge(|| Some(pod), reader).ok()??;
    (is_denied && verdict.cause == Some(STALE_RECORD)).then_some(verdict.words)
}

/// A name that a pod in `namespace` has looked up in vain.
pub struct DeniedName<'a> {
    pub name: &'a str,
    pub namespace: &'a str,
    /// Whether the server said that the name exists, but has no address.
    pub exists: bool,
    pub used_to_resolve: bool,
    /// Its latest lookup, if that is known.
    pub missed: Option<&'a MissedName>,
}

impl DeniedName<'_> {
    /// What the Services say about it, if it was meant for one. `client` reads the pod that asked.
    pub fn judge(
        &self,
        client: impl FnOnce() -> Option<Pod>,
        reader: &Reader<'_>,
    ) -> Reading<Option<ServiceVerdict>> {
        let Some(meant) = reader.service_name(self.namespace, self.name)? else { return Ok(None) };
        let scope = || Scope::Namespace(meant.namespace.clone());
        if !meant.exists() {
            return Ok(if self.exists {
                None
            } else if self.used_to_resolve {
                let ServiceName { service, namespace, .. } = meant;
                verdict(
                    Some("no_such_service"),
                    format!("The Service {namespace}/{service} no longer exists"),
                    "Create it again, or stop the client from asking for it",
                )
            } else {
                of_missing(meant, reader.get(scope(), &meant.service)?)
            });
        }
        let service = reader.list::<Service>(scope(), ObjectFilter::Named(meant.service.clone()));
        let slices = reader.list(scope(), ObjectFilter::Service(meant.service.clone()));
        let client = client();
        let Some(service) = service?.pop() else { return Ok(None) };
        // An alias that leads nowhere is the only Service whose name exists without an address.
        if self.exists && service.spec.external_name.is_none() {
            return Ok(None);
        }
        Ok(of_existing(self.missed, meant, client.as_ref(), &service, &slices?))
    }
}

/// Explains a name whose Service is not there. `namesake` is a pod of that name, if there is one.
fn of_missing(meant: &ServiceName, namesake: Option<Pod>) -> Option<ServiceVerdict> {
    let ServiceName { host, service, namespace, namespaces, nearest, .. } = meant;
    let host = host.as_ref().map(|host| format!("{host}.")).unwrap_or_default();
    let absent = format!("There is no Service {service} in namespace {namespace}");
    if !namespaces.is_empty() {
        let names: Vec<_> = namespaces
            .iter()
            .take(3)
            .map(|namespace| format!("{host}{service}.{namespace}"))
            .collect();
        return verdict(
            Some("wrong_namespace"),
            format!("{absent}, but there is one in {}", listed(namespaces)),
            format!("Ask for {}", names.join(" or ")),
        );
    }

    let cause = Some("no_such_service");
    let nowhere = if meant.is_only_at_home { absent } else { format!("{absent}, or in any other") };
    match (namesake, nearest) {
        (Some(Pod { spec, .. }), _) => {
            let next_step = match spec.hostname.zip(spec.subdomain) {
                Some((hostname, subdomain)) => format!("Ask for {hostname}.{subdomain}.{namespace}, which the headless Service {subdomain} gives that pod"),
                None => "Put the pods behind a headless Service and give each a hostname and a subdomain, as a \
                         StatefulSet does. Or pass their addresses in place of names".into(),
            };
            verdict(
                cause,
                format!("{service} is the name of a pod, and only Services have records"),
                next_step,
            )
        }
        (None, Some((namespace, name))) => {
            verdict(cause, nowhere, format!("Did you mean {host}{name}.{namespace}?"))
        }
        (None, None) if meant.is_only_at_home => verdict(
            cause,
            nowhere,
            format!("If it is in another namespace, ask for {host}{service}.NAMESPACE"),
        ),
        (None, None) if meant.may_be_public => verdict(
            None,
            format!("{nowhere}, and there is no public name {service}.{namespace}"),
            "Check which of the two was meant, and its spelling",
        ),
        (None, None) => verdict(
            cause,
            nowhere,
            format!(
                "Create it, or see what there is: `kubectl -n {} get services`",
                quoted(namespace)
            ),
        ),
    }
}

/// Explains a name that was denied although its Service exists.
fn of_existing(
    missed: Option<&MissedName>,
    meant: &ServiceName,
    client: Option<&Pod>,
    service: &Service,
    slices: &[EndpointSlice],
) -> Option<ServiceVerdict> {
    let ServiceName { host, service: name, namespace, .. } = meant;
    let it = format!("The Service {namespace}/{name}");
    if let Some((reason, policy)) = client.and_then(Pod::why_not_cluster_dns) {
        return verdict(
            Some("not_cluster_dns"),
            format!("{it} exists, but this pod {reason}, so it does not ask cluster DNS"),
            format!("Set `dnsPolicy: {policy}`"),
        );
    }
    if let Some(alias) = &service.spec.external_name {
        return of_alias(&it, alias);
    }
    let is_headless = service.is_headless();

    let endpoints = slices.iter().flat_map(|slice| slice.endpoints.iter().flatten());
    let endpoints: Vec<_> = endpoints.filter(|endpoint| endpoint.is_meant_by(meant)).collect();
    if (is_headless || host.is_some()) && !endpoints.iter().any(|endpoint| endpoint.is_ready()) {
        let seen = match (host, endpoints.len()) {
            (Some(host), 0) => format!("{it} has no pod with the hostname {host}"),
            (Some(host), _) => format!("{it} has the pod {host}, but that is not ready"),
            (None, 0) => format!("{it} is headless, and selects no running pod"),
            (None, pods) => {
                format!("{it} is headless, and has {} but none that is ready", count(pods, "pod"))
            }
        };
        let next_step = format!(
            "Only ready pods have records: see `kubectl -n {} get endpointslices -l kubernetes.io/service-name={}`. \
             If they must find each other to become ready, set `publishNotReadyAddresses: true`",
            quoted(namespace),
            quoted(name)
        );
        return verdict(Some("no_ready_pods"), seen, next_step);
    }

    let missed = missed?;
    let mut since = service.metadata.creation_timestamp;
    if is_headless || host.is_some() {
        since = since.max(last_change(slices));
    }
    of_disagreement(missed, meant, &it, since.unwrap_or(missed.last_seen))
}

/// Explains why the Service that the words `it` name, which is an alias, led to no address.
fn of_alias(it: &str, alias: &str) -> Option<ServiceVerdict> {
    if alias.trim_end_matches('.').parse::<IpAddr>().is_ok() {
        return verdict(
            None,
            format!(
                "{it} has the address {alias} as its externalName, which is taken for a host's name"
            ),
            "Use a Service without a selector, and give it an EndpointSlice with that address",
        );
    }
    let next_step = format!(
        "Correct the externalName. If {alias} does resolve in the pod, cluster DNS follows aliases through its \
         default upstream and not that zone's, as kube-dns does"
    );
    verdict(
        None,
        format!("{it} is an alias for {alias}, and cluster DNS found no address for that name"),
        next_step,
    )
}

/// Explains the denial of a name that should have had a record `since` that time.
fn of_disagreement(
    missed: &MissedName,
    meant: &ServiceName,
    it: &str,
    since: Timestamp,
) -> Option<ServiceVerdict> {
    let host = meant.host.as_ref().map(|host| format!("{host}.")).unwrap_or_default();
    let in_full = format!("{host}{}.{}.svc.", meant.service, meant.namespace);
    let since_text = since.strftime("%F %T UTC");
    let domain = missed.cluster_domain.as_deref().unwrap_or("cluster.local");
    let right_name = format!("{in_full}{domain}");
    let was_asked = missed.name == right_name || missed.tried.contains(&format!("{right_name}."));
    if let Some(server) = missed.other_nameserver {
        verdict(
            Some("not_cluster_dns"),
            format!("{it} exists, but the client asked {server}, which is not cluster DNS"),
            format!(
                "Find where the application is told to use {server}, and have it use the nameserver in resolv.conf"
            ),
        )
    } else if let Some(typed) = missed.name.strip_prefix(&in_full).filter(|_| !was_asked) {
        // Without the search list, the domain that was typed may be the right one.
        missed.cluster_domain.as_ref()?;
        let exported = if typed == "clusterset.local" {
            ". Only Services that are exported to a cluster set have that domain"
        } else {
            ""
        };
        verdict(
            Some("wrong_cluster_domain"),
            format!(
                "{it} exists, but the name ends in {typed}, and the cluster's domain is {domain}{exported}"
            ),
            format!("Ask for {right_name}"),
        )
    } else if !was_asked {
        let seen = if missed.tried == [format!("{}.", missed.name)] {
            format!(
                "{it} exists, but the client asked only for the name as it was typed. nginx's `resolver`, HAProxy, dig and \
                 BusyBox's nslookup skip the search list"
            )
        } else {
            format!("{it} exists, but the pod's search list never leads to its full name")
        };
        let hint = if missed.cluster_domain.is_some() {
            ""
        } else {
            ", or the same with the cluster's own domain"
        };
        verdict(None, seen, format!("Ask for {right_name}{hint}"))
    } else if missed.last_seen.duration_since(since) > LONGEST_LAG {
        verdict(
            Some(STALE_RECORD),
            format!(
                "{it} should have had a record since {since_text}, yet its name still got NXDOMAIN at {} UTC",
                missed.last_seen.strftime("%T")
            ),
            "A DNS pod has likely lost its watch of the API server. Read their logs. Restart one only once it can reach the API server again, or it will not come up",
        )
    } else {
        verdict(
            None,
            format!("{it} has had its record only since {since_text}"),
            "Try again. An NXDOMAIN from before then can be cached for 30 s",
        )
    }
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;
    use crate::model::ServiceDirectory;

    fn object<K: DeserializeOwned>(json: Value) -> K {
        serde_json::from_value(json).unwrap()
    }

    fn directory() -> ServiceDirectory {
        let all = [("bank", "ledger"), ("shop", "db"), ("shop", "example"), ("shop", "payments")];
        all.map(|(namespace, name)| (namespace.into(), name.into())).into()
    }

    fn told(verdict: Option<ServiceVerdict>) -> String {
        let ServiceVerdict { cause, words } = verdict.unwrap();
        format!("{}: {}\n  next: {}\n", cause.unwrap_or("-"), words.seen, words.next_step)
    }

    #[test]
    fn a_missing_service_is_looked_for_elsewhere_among_pods_and_by_spelling() {
        let read = |service, pod: Option<Value>| {
            told(of_missing(
                &ServiceName::find(service, "shop", &directory()).unwrap(),
                pod.map(object),
            ))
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
    fn a_mistake_in_the_name_or_the_nameserver_is_never_called_a_stale_record() {
        let judge = |name: &str, tried: &[&str], other_nameserver: Option<&str>| {
            let missed = object(json!({
                "name": name, "qtype": "A", "failure": {"missed": "no_such_name"}, "count": 1,
                "last_seen": "2026-03-02T03:10:00Z", "tried": tried, "was_denied_first": true,
                "has_since_resolved": false, "cluster_domain": "cluster.local", "other_nameserver": other_nameserver,
            }));
            let meant = ServiceName::find(name, "shop", &directory()).unwrap();
            told(of_disagreement(&missed, &meant, "It", Timestamp::UNIX_EPOCH))
        };
        for domain in ["cluster.locl", "example.com", "clusterset.local"] {
            let name = format!("db.shop.svc.{domain}");
            let told = judge(
                &name,
                &[&format!("{name}.shop.svc.cluster.local."), &format!("{name}.")],
                None,
            );
            assert!(
                told.starts_with("wrong_cluster_domain")
                    && told.contains("Ask for db.shop.svc.cluster.local\n"),
                "{told}"
            );
        }
        assert!(judge("db.shop.svc", &["db.shop.svc."], None).contains("nginx"));
        let full = "db.shop.svc.cluster.local";
        let tried = ["db.shop.svc.cluster.local."];
        assert!(judge(full, &tried, Some("192.0.2.8")).starts_with("not_cluster_dns"));
        assert!(judge(full, &tried, None).starts_with("stale_record"));
    }

    #[test]
    fn a_name_that_may_be_public_is_not_said_to_need_a_service() {
        let meant = ServiceName::find("vendor.shop", "shop", &directory()).unwrap();
        assert!(told(of_missing(&meant, None)).contains("no public name vendor.shop"));
    }

    #[test]
    fn a_service_that_exists_is_called_stale_only_when_nothing_else_explains_its_denial() {
        let read = |host: Option<&str>,
                    pod: Value,
                    spec: Value,
                    ready: &[bool],
                    denied_at: &str| {
            let meant = ServiceName {
                host: host.map(Into::into),
                ..ServiceName::find("db", "shop", &directory()).unwrap()
            };
            let missed = object(json!({
                "name": "db", "qtype": "A", "failure": {"missed": "no_such_name"}, "count": 1,
                "last_seen": format!("2026-03-02T{denied_at}Z"),
                "tried": ["db.shop.svc.cluster.local.", "db-0.db.shop.svc.cluster.local."],
                "was_denied_first": true, "has_since_resolved": false,
            }));
            let metadata = json!({"creationTimestamp": "2026-03-02T03:00:00Z"});
            let service = object(json!({"metadata": metadata, "spec": spec}));
            let endpoint = |(at, ready)| json!({"addresses": [], "hostname": format!("db-{at}"), "conditions": {"ready": ready}});
            let endpoints: Vec<_> = ready.iter().enumerate().map(endpoint).collect();
            let changed = json!({"annotations": {"endpoints.kubernetes.io/last-change-trigger-time": "2026-03-02T03:09:50Z"}});
            let slice = json!({"metadata": changed, "addressType": "IPv4", "endpoints": endpoints});
            told(of_existing(Some(&missed), &meant, Some(&object(pod)), &service, &[object(slice)]))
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
