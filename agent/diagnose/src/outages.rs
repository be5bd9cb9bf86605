//! Says whose lookups keep failing for what. A log and an Event may name only a zone from the
//! configuration, so only commands get these words.

use std::collections::BTreeSet;

use whydns_core::{
    observe::{
        Leg,
        rules::{Kind, Severity},
    },
    phrases::{count, listed},
};

use super::{causes::service_record, reader::Reader};
use crate::model::Finding;

/// The most findings for which a pod's own report is read.
const MAX_COMPARED: usize = 8;
/// So many failures are more than a slip.
const KEEPS_FAILING: u64 = 3;

pub fn weigh(findings: &mut Vec<Finding>, reader: &Reader<'_>) {
    let is_a_denial = |it: &&mut Finding| {
        it.kind == Kind::LookupFailed && it.is_open() && !it.is_fault() && it.caused_by.is_none()
    };
    for finding in findings.iter_mut().filter(is_a_denial).take(MAX_COMPARED) {
        if let Some(words) = service_record::denied_in_spite_of_the_api(finding, reader) {
            finding.severity = Severity::Fault.into();
            finding.evidence.push(words.seen);
            finding.message = finding.evidence.join(". ");
            finding.next_step = words.next_step;
            finding.candidates.retain(|it| !it.is_likeliest);
        }
    }
    for at in 0..findings.len() {
        if findings[at].kind == Kind::StoppedResolving
            && let Some(clause) = in_words(&findings[at], findings)
        {
            let finding = &mut findings[at];
            let sentence = format!("L{}", &clause[1..]);
            finding.message = format!("{sentence}. {}", finding.message);
            finding.evidence.insert(0, sentence);
        }
    }
    // Among the notices, what used to resolve comes first. A symptom stays behind its cause.
    let ranks = Vec::from_iter(findings.iter().map(|finding| {
        let cause = findings
            .iter()
            .find(|it| Some(&it.id) == finding.caused_by.as_ref())
            .unwrap_or(finding);
        (!cause.is_open(), cause.severity(), !cause.is_fault() && cause.last_answer.is_none())
    }));
    let mut ranked = Vec::from_iter(ranks.into_iter().zip(findings.drain(..)));
    ranked.sort_by_key(|(rank, _)| *rank);
    findings.extend(ranked.into_iter().map(|(_, finding)| finding));
}

/// The clause for the worst outage that is still going on, if the first fault is no other.
pub fn headline(findings: &[Finding]) -> Option<String> {
    let causes = || findings.iter().filter(|it| it.is_open() && it.caused_by.is_none());
    let is_about_names = |it: &&Finding| {
        it.kind == Kind::LookupFailed
            || is_a_dead_domain(it, findings)
            || zone_of(it, findings).is_some()
    };
    if causes().find(|it| it.is_fault()).is_some_and(|fault| !is_about_names(&fault)) {
        return None;
    }
    let mut clauses = causes().filter(is_about_names).filter_map(|it| in_words(it, findings));
    let first = clauses.next()?;
    Some(match clauses.count() {
        0 => first,
        others => format!("{first} (and {})", count(others, "more case")),
    })
}

/// The workloads that a finding and its symptoms have hit, each as `namespace/name`. A resolver is no victim.
pub fn victims(finding: &Finding, findings: &[Finding]) -> BTreeSet<String> {
    let family = findings
        .iter()
        .filter(|it| it.id == finding.id || it.caused_by.as_ref() == Some(&finding.id));
    let clients =
        family.filter(|it| it.leg != Some(Leg::Upstream.into())).flat_map(|it| &it.affected);
    clients
        .filter_map(|it| {
            Some(format!(
                "{}/{}",
                it.namespace.as_ref()?,
                it.workload.as_ref().or(it.pod.as_ref())?
            ))
        })
        .collect()
}

/// Such a notice stays open for a while after its zone has been seen to resolve again.
fn is_a_dead_domain(finding: &Finding, findings: &[Finding]) -> bool {
    let mut recovered =
        findings.iter().filter(|it| it.kind == Kind::StoppedResolving && !it.is_open());
    finding.candidates.iter().any(|it| it.cause == "dead_domain" && it.is_likeliest)
        && finding.queries >= KEEPS_FAILING
        && recovered.all(|it| Some(it.time) < finding.last_seen)
}

/// The finding about the one zone that has stopped resolving: itself, or its symptom if only that zone's forwarder fails.
fn zone_of<'a>(finding: &'a Finding, findings: &'a [Finding]) -> Option<&'a Finding> {
    let has_one_server = finding.leg == Some(Leg::Upstream.into())
        && finding.spread.iter().all(|it| it.backends.len() <= 1);
    let symptoms = findings.iter().filter(|it| {
        has_one_server
            && it.caused_by.as_ref() == Some(&finding.id)
            && it.nameserver == finding.nameserver
    });
    [finding].into_iter().chain(symptoms).find(|it| it.kind == Kind::StoppedResolving)
}

fn in_words(finding: &Finding, findings: &[Finding]) -> Option<String> {
    let is_watched = finding.reason.as_deref() == Some("watched_name");
    let zone = zone_of(finding, findings).and_then(|it| it.zone.as_ref());
    let what = match zone {
        Some(name) if is_watched => name.clone(),
        Some(zone) => format!("names in {zone}"),
        None if finding.names.is_empty() => "some outside names".into(),
        None => listed(&finding.names),
    };
    let verb = if finding.is_open() { "keep failing" } else { "failed" };
    let victims = victims(finding, findings);
    if is_watched || victims.is_empty() {
        return zone.map(|_| format!("lookups of {what} {verb}"));
    }
    Some(format!("lookups of {what} {verb} for {}", listed(victims)))
}
