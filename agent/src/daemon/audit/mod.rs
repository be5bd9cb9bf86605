//! Gathers `check`'s audit on the node itself: what is set up there, and what whydns can see.

mod hostname;
mod resolv_confs;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use whydns_core::{
    diagnose::{
        BlindSpot, FindingRecord,
        causes::wrong_nameserver::{misconfigured, wrongly_given},
    },
    facts::{Contact, Counter, Facts, PodId, cloud::Cloud, environment::EnvironmentReport},
    health::Health,
    phrases::{count, listed},
};

use crate::{
    daemon::{
        capture::{Capture, Control, now},
        node::{conntrack, counters, ethtool, resolv},
    },
    protocol::audit::{Audit, Grade, Item, UplinkCounters},
};

/// Audits the node. The open findings are read only once `findings_are_complete` has ended.
pub async fn audit(
    control: &Control,
    findings_are_complete: impl Future<Output = Result<()>>,
) -> Result<Audit> {
    let (hostname, waited) = tokio::join!(hostname::resolves(), findings_are_complete);
    waited?;
    let (facts, mut findings, blind_spots, bridged) = control
        .ask(|capture: &mut Capture| {
            capture.refresh();
            let findings = &capture.engine.findings;
            let open: Vec<_> = findings.open().map(|update| update.finding.record()).collect();
            (capture.engine.facts.clone(), open, findings.blind_spots(), capture.has_bridged_pods())
        })
        .await?;

    let mut uplink_counters = UplinkCounters::new();
    for uplink in facts.uplinks.values() {
        let counters = ethtool::statistics(&uplink.name);
        uplink_counters
            .extend(counters.map(|all| (uplink.name.clone(), all.into_iter().collect())));
    }
    let (pods, mut misconfigured) = pods(&facts);
    // If the pods have asked that nameserver already, their finding says the same with more evidence.
    misconfigured.retain(|new| {
        !findings.iter().any(|old| old.kind == new.kind && old.nameserver == new.nameserver)
    });
    findings.extend(misconfigured);

    let mut checks = vec![
        kubernetes(&facts),
        cluster_dns(&facts),
        pods,
        node_resolver(&facts),
        hostname,
        forwarding(&facts),
        reverse_path(&facts),
        bridge(&facts, bridged),
        conntrack(&facts, conntrack::counters()),
    ];
    if matches!(facts.node.environment.cloud, None | Some(Cloud::Aws)) {
        checks.push(allowances(&uplink_counters));
    }
    checks.extend(resolv_confs::audit(&facts, &resolv::read("/etc/resolv.conf")));
    checks.push(environment(&facts));
    let fault_is_open = checks.iter().any(|item| item.status == Grade::Fault)
        || findings.iter().any(FindingRecord::is_fault);
    let saw_everything = !blind_spots.iter().any(BlindSpot::hides_outcomes);
    Ok(Audit {
        node: facts.node.name.clone(),
        healthy: Health::judge(fault_is_open, saw_everything),
        checks,
        findings,
        blind_spots,
        uplink_counters,
    })
}

fn environment(facts: &Facts) -> Item {
    let report = EnvironmentReport::of(facts);
    let grade = if report.unseen.is_empty() { Grade::Ok } else { Grade::Note };
    let mut message = report.phrase();
    if !report.unseen.is_empty() {
        message += &format!(". Here, {}", report.unseen.join("; "));
    }
    Item::new("environment", grade, message)
}

fn kubernetes(facts: &Facts) -> Item {
    let (status, message) = match facts.cluster.contact {
        Contact::Off => (Grade::Skipped, "not asked, since there is no --node-name".into()),
        Contact::Starting => (Grade::Note, "the API server has not answered yet".into()),
        Contact::Live => (Grade::Ok, "the API server answers".into()),
        Contact::Lost(_) => (Grade::Note, facts.cluster.trouble.clone()),
    };
    Item::new("kubernetes", status, message)
}

fn cluster_dns(facts: &Facts) -> Item {
    let addresses = listed(facts.cluster_dns());
    let (status, message) = match &facts.cluster.service {
        _ if let Some(own) = EnvironmentReport::of(facts).cluster_dns => {
            (Grade::Ok, format!("{addresses}, which is {own}"))
        }
        Some(service) => {
            let ready = service.backends.values().filter(|backend| backend.serving).count();
            let message = format!(
                "{addresses} ({}/{}) has {}",
                service.namespace,
                service.name,
                count(ready, "ready endpoint")
            );
            (
                if ready == 0 && facts.needs_dns_service() { Grade::Fault } else { Grade::Ok },
                message,
            )
        }
        None if addresses.is_empty() => (Grade::Skipped, "not known".into()),
        None => (Grade::Ok, format!("{addresses}, as --cluster-dns says")),
    };
    Item::new("cluster_dns", status, message)
}

/// Judges each pod's resolv.conf, without waiting for it to ask.
fn pods(facts: &Facts) -> (Item, Vec<FindingRecord>) {
    let mut wrong: BTreeMap<_, Vec<PodId>> = BTreeMap::new();
    let present = || facts.pods.iter().filter(|(_, pod)| pod.gone.is_none());
    let mut read = 0;
    for (&id, pod) in present() {
        let Some(nameservers) = pod.inside.as_ref().and_then(|inside| inside.nameservers.as_ref())
        else {
            continue;
        };
        read += 1;
        for &nameserver in nameservers
            .iter()
            .filter(|_| !facts.is_resolver(pod) && !facts.cluster_dns().is_empty())
        {
            if let Some(reason) = wrongly_given(nameserver, pod, facts) {
                wrong.entry((nameserver, reason)).or_default().push(id);
            }
        }
    }
    let message = format!("read the resolv.conf of {read} of {}", count(present().count(), "pod"));
    let item = match (wrong.is_empty(), facts.cluster_dns().is_empty() || read == 0) {
        (_, true) => Item::new("pod_nameservers", Grade::Skipped, message + ", and judged none"),
        (true, _) => Item::new("pod_nameservers", Grade::Ok, message + "; all are right"),
        (false, _) => {
            let addresses = listed(wrong.keys().map(|(nameserver, _)| nameserver));
            Item::new("pod_nameservers", Grade::Fault, format!("{message}; some name {addresses}"))
        }
    };
    let finding = |((nameserver, reason), pods): (_, Vec<_>)| {
        misconfigured(nameserver, reason, &pods, now(), facts).record()
    };
    (item, wrong.into_iter().map(finding).collect())
}

fn node_resolver(facts: &Facts) -> Item {
    match &facts.node.nameservers[..] {
        [] => Item::new("node_resolver", Grade::Note, "the node's resolv.conf names no nameserver"),
        all => {
            let named = all.iter().map(|&ip| match facts.cloud_of_resolver(ip) {
                Some(cloud) => format!("{ip} ({})", cloud.resolver()),
                None => ip.to_string(),
            });
            Item::new("node_resolver", Grade::Ok, listed(named))
        }
    }
}

fn forwarding(facts: &Facts) -> Item {
    let uses = |v6: bool| match facts.cluster_dns() {
        [] => !v6,
        known => known.iter().any(|ip| ip.is_ipv6() == v6),
    };
    let settings =
        [("net.ipv4.ip_forward", uses(false)), ("net.ipv6.conf.all.forwarding", uses(true))];
    match settings
        .into_iter()
        .find(|&(name, used)| used && facts.node.sysctls.get(name) == Some(&0))
    {
        Some((name, _)) if facts.pods.is_empty() => {
            Item::new("forwarding", Grade::Note, format!("{name} is 0, but there are no pods yet"))
        }
        Some((name, _)) => Item::new(
            "forwarding",
            Grade::Fault,
            format!("{name} is 0, so pods' queries are dropped: `sysctl -w {name}=1`"),
        ),
        None => Item::new("forwarding", Grade::Ok, "on"),
    }
}

fn reverse_path(facts: &Facts) -> Item {
    let value = |interface: &str| {
        facts
            .node
            .sysctls
            .get(&format!("net.ipv4.conf.{}.rp_filter", interface.replace('.', "/")))
            .copied()
    };
    // The kernel uses the larger of an interface's own value and the one for all interfaces.
    let mut strict: Vec<_> = facts
        .uplinks
        .values()
        .map(|uplink| &uplink.name)
        .filter(|name| value(name).max(value("all")) == Some(1))
        .collect();
    strict.sort();
    if strict.is_empty() || facts.uplinks.len() < 2 {
        Item::new("rp_filter", Grade::Ok, "cannot drop replies that come back by another uplink")
    } else {
        Item::new(
            "rp_filter",
            Grade::Note,
            format!(
                "strict on {}: a reply that comes back by another uplink is dropped",
                listed(strict)
            ),
        )
    }
}

fn bridge(facts: &Facts, bridged: bool) -> Item {
    let v6_only =
        !facts.cluster_dns().is_empty() && facts.cluster_dns().iter().all(IpAddr::is_ipv6);
    let name = if v6_only {
        "net.bridge.bridge-nf-call-ip6tables"
    } else {
        "net.bridge.bridge-nf-call-iptables"
    };
    let (status, message) = match facts.node.sysctls.get(name) {
        _ if !bridged => (Grade::Skipped, "no pod is on a bridge".into()),
        Some(1) => (Grade::Ok, "bridged pods' traffic passes netfilter".into()),
        _ => (
            Grade::Note,
            format!(
                "{name} is not 1: unless the node masquerades, a resolver on the same bridge replies from the wrong address"
            ),
        ),
    };
    Item::new("br_netfilter", status, message)
}

fn conntrack(facts: &Facts, counters: Option<[(Counter, u64); 2]>) -> Item {
    let sysctl =
        |name: &str| facts.node.sysctls.get(&format!("net.netfilter.nf_conntrack_{name}")).copied();
    let Some((used, limit)) = sysctl("count").zip(sysctl("max")) else {
        return Item::new("conntrack", Grade::Skipped, "not in use");
    };
    let (history, dropped) = match counters {
        Some([(_, full), (_, raced)]) => (
            format!("so far {full} dropped for lack of room and {raced} in insert races"),
            full + raced > 0,
        ),
        None => ("the kernel shows no counters, so its drops look like a firewall's".into(), true),
    };
    let status = if limit > 0 && used >= limit {
        Grade::Fault
    } else if dropped || (limit > 0 && used * 10 >= limit * 9) {
        Grade::Note
    } else {
        Grade::Ok
    };
    Item::new("conntrack", status, format!("{used} of {limit} entries in use; {history}"))
}

fn allowances(uplinks: &UplinkCounters) -> Item {
    let of_uplink = |(name, all): (_, &BTreeMap<String, u64>)| {
        let all: Vec<_> = all.clone().into_iter().collect();
        counters::allowances(&all).into_iter().map(move |(counter, value)| (name, counter, value))
    };
    let found: Vec<_> = uplinks.iter().flat_map(of_uplink).collect();
    let exceeded = listed(
        found
            .iter()
            .filter(|(.., value)| *value > 0)
            .map(|(name, counter, value)| format!("{counter} is {value} on {name}")),
    );
    let (status, message) = match (found.is_empty(), exceeded.is_empty()) {
        (true, _) => (Grade::Skipped, "no uplink has ENA's allowance counters".into()),
        (_, true) => (Grade::Ok, "never exceeded".into()),
        _ => (Grade::Note, exceeded),
    };
    Item::new("ec2_allowances", status, message)
}
