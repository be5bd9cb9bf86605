//! The checklist of a pod's DNS settings and of cluster DNS. An item is `ok` only if it was checked.

use jiff::{SignedDuration, Timestamp};
use whydns_core::{
    history::ResolvConfReport,
    phrases::{count, listed},
};

use crate::{
    causes::{aaaa_template, cluster_domain, forwarding_loop, invalid_corefile, no_upstream},
    cluster_dns,
    model::{Check, Finding, Grade, LogEvent, kubernetes::Pod},
    reader::Reader,
};

/// How far back restarts are looked at.
const RECENT: SignedDuration = SignedDuration::from_mins(15);

/// The most pods whose restarts are listed.
const MAX_RESTARTED: usize = 4;

pub fn of_pod(pod: &Pod, resolv_conf: Option<&ResolvConfReport>) -> Vec<Check> {
    let mut policy = pod.dns_policy().to_owned();
    if pod.spec.dns_config.is_some() {
        policy += ", with a dnsConfig";
    }
    let mut checks = vec![match pod.why_not_cluster_dns() {
        Some((reason, _)) => Check::new(
            "dns_policy",
            Grade::Note,
            format!(
                "{policy}. The pod {reason}, so it asks the node's resolver and finds no Service"
            ),
        ),
        None => Check::new("dns_policy", Grade::Ok, policy),
    }];
    if pod.spec.host_network {
        let message = "its queries cannot be told from those of the node and of the node's other hostNetwork \
                       pods, so all of those are shown";
        checks.push(Check::new("host_network", Grade::Note, message));
    }
    if let Some(file) = resolv_conf {
        let parts = [
            ("nameserver", listed(&file.nameservers)),
            ("search", file.search.join(" ")),
            ("options", file.options.join(" ")),
        ];
        let parts = parts.iter().filter(|(_, values)| !values.is_empty());
        let parts: Vec<_> = parts.map(|(keyword, values)| format!("{keyword} {values}")).collect();
        if !parts.is_empty() {
            checks.push(Check::new("resolv_conf", Grade::Ok, parts.join("; ")));
        }
        checks
            .extend(file.quirks.iter().map(|quirk| Check::new("resolv_conf", Grade::Note, quirk)));
    }
    checks
}

/// `resolv_conf` is that of the pod which is being explained, if one is.
pub fn of_cluster_dns(
    resolv_conf: Option<&ResolvConfReport>,
    findings: &[Finding],
    reader: &Reader<'_>,
) -> Vec<Check> {
    let pods = match reader.dns_pods() {
        Ok(pods) => pods,
        Err(why) => return vec![Check::skipped("dns_pods", why)],
    };
    let logs = cluster_dns::read_logs(reader);
    let mut checks = of_corefile(resolv_conf, findings, reader);
    checks.extend(
        pods.iter()
            .filter_map(|pod| restarts(pod, reader.question.window.asked_at))
            .take(MAX_RESTARTED),
    );
    if let Some((pod, line)) = cluster_dns::logged(reader, |event| event != LogEvent::LastWords) {
        let message = format!("{pod} {}. Its log has: {}", meaning_of(line.event), line.quote);
        checks.push(Check::new("dns_log", Grade::Note, message));
    }
    checks.extend(logs.err().map(|why| Check::skipped("dns_log", why)));
    checks
}

fn of_corefile(
    resolv_conf: Option<&ResolvConfReport>,
    findings: &[Finding],
    reader: &Reader<'_>,
) -> Vec<Check> {
    let searched = resolv_conf
        .iter()
        .flat_map(|file| &file.search)
        .find_map(|suffix| suffix.strip_prefix("svc."));
    let flaws = match invalid_corefile::flaw(reader) {
        Some(flaw) => vec![(invalid_corefile::CODE, Some(flaw))],
        None => vec![
            (
                cluster_domain::CODE,
                searched.and_then(|domain| cluster_domain::flaw(domain, reader)),
            ),
            (no_upstream::CODE, no_upstream::flaw(reader)),
            (forwarding_loop::CODE, forwarding_loop::flaw(reader)),
            (aaaa_template::CODE, aaaa_template::flaw(reader)),
        ],
    };
    let mut checks = Vec::new();
    for (code, flaw) in flaws {
        checks.extend(flaw.map(|flaw| Check::new("corefile", grade_of(code, findings), flaw)));
    }
    if !checks.is_empty() {
        return checks;
    }

    let file = match cluster_dns::corefile(reader) {
        Ok(Some(file)) => file,
        Ok(None) => return Vec::new(),
        Err(why) => return vec![Check::skipped("corefile", why)],
    };
    let domains = file.cluster_domains();
    let serves = (!domains.is_empty()).then(|| format!("serves {}", listed(&domains)));
    let forwards =
        file.upstreams().map(|(_, upstreams)| format!("forwards to {}", listed(upstreams)));
    let summary = Vec::from_iter(serves.into_iter().chain(forwards)).join(", and ");
    vec![match file.first_opaque() {
        None => Check::new("corefile", Grade::Ok, summary),
        Some(directive) => {
            let what = if directive.is("import") {
                "imports a file that was not read"
            } else {
                "has a directive that whydns does not know"
            };
            let rest = if summary.is_empty() { summary } else { format!(". The rest {summary}") };
            Check::skipped("corefile", format!("line {} {what}{rest}", directive.line))
        }
    }]
}

/// A flaw is a fault only if a finding has been put down to it.
pub fn grade_of(code: &str, findings: &[Finding]) -> Grade {
    let is_a_cause =
        findings.iter().any(|it| it.is_open_fault() && it.root_cause.as_deref() == Some(code));
    if is_a_cause { Grade::Fault } else { Grade::Note }
}

fn meaning_of(event: LogEvent) -> &'static str {
    match event {
        LogEvent::Loop => "found that it forwards to itself",
        LogEvent::ReloadFailed => "has refused a new Corefile",
        LogEvent::InvalidCorefile => "cannot read its Corefile",
        LogEvent::ApiForbidden => "is refused by the API server",
        LogEvent::ApiUnreachable => "cannot read Services from the API server",
        LogEvent::ApiUnsynced => "started without having reached the API server",
        LogEvent::MaxConcurrent => {
            "has more queries waiting for its upstream than max_concurrent allows"
        }
        LogEvent::QueryFailed => "has failed queries",
        LogEvent::Reloaded => "has read a new Corefile",
        LogEvent::LastWords => "has logged",
    }
}

/// Tells of a pod that has lately been started again.
fn restarts(pod: &Pod, now: Timestamp) -> Option<Check> {
    pod.status.container_statuses.iter().find_map(|container| {
        let end = container.last_state.terminated.as_ref()?;
        let time = end.finished_at.filter(|&time| now.duration_since(time) < RECENT)?;
        let how = match end.reason.as_deref() {
            Some("OOMKilled") => "it ran out of memory, so raise its limit".into(),
            _ => format!("it ended with status {}", end.exit_code),
        };
        let message = format!(
            "{} has had {}. At {} UTC {how}",
            pod.metadata.name,
            count(container.restart_count, "restart"),
            time.strftime("%T")
        );
        Some(Check::new("dns_pods", Grade::Note, message))
    })
}
