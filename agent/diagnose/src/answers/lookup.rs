//! What `resolve` concludes from one lookup, and from asking each backend directly.

use std::net::IpAddr;

use whydns_core::{
    facts::BackendRef,
    observe::{
        Verdict,
        lookups::{LookupOutcome, Miss, MissReason},
        rules::Kind,
    },
    phrases::{count, listed},
    probe::{PathTest, ProbeReport, TypedName, WalkReport},
    versions::Word,
};

use super::pod::failed_query;
use crate::{
    model::{BackendAnswer, Diagnosis, FailedLookup, Finding, LookupDiagnosis},
    reader::Reader,
    signals::miss_words,
    survey::Survey,
};

/// The one cause that the answer ends with.
#[derive(Debug, Default)]
struct Conclusion {
    cause: Option<String>,
    message: String,
    next_step: Option<String>,
    finding: Option<String>,
}

impl Conclusion {
    fn new(
        cause: impl Into<String>,
        message: impl Into<String>,
        next_step: impl Into<String>,
    ) -> Self {
        Self {
            cause: Some(cause.into()),
            message: message.into(),
            next_step: Some(next_step.into()),
            finding: None,
        }
    }

    fn of_finding(finding: &Finding, cause: Option<String>) -> Self {
        let cause = cause.unwrap_or(finding.kind.to_string());
        Self {
            finding: Some(finding.id.clone()),
            ..Self::new(cause, &finding.message, &finding.next_step)
        }
    }
}

pub fn conclude(
    name: &TypedName,
    diagnosis: &Diagnosis,
    survey: &Survey<'_>,
    reader: &Reader<'_>,
) -> Option<LookupDiagnosis> {
    let ProbeReport { walk, tests, notes, .. } = &reader.experiment(survey.pod_node?).ok()?.report;
    let walk = walk.as_ref()?;
    let backends: Vec<_> = tests.iter().filter_map(answer_of).collect();
    let missed = diagnosis.pod.as_ref()?.lookups.iter().flatten().next();
    let Conclusion { cause, message, next_step, finding } =
        choose(walk, &backends, missed, &diagnosis.findings);
    Some(LookupDiagnosis {
        name: name.to_string(),
        libc: walk.libc.clone(),
        resolved: !walk.addresses.is_empty(),
        resolved_as: walk.resolved_as.clone(),
        addresses: walk.addresses.clone(),
        duration_us: walk.duration_us,
        cause,
        message,
        next_step,
        finding,
        tried: walk.tried.iter().map(|sent| sent.record.clone()).collect(),
        backends,
        notes: notes.clone(),
    })
}

fn answer_of(test: &PathTest) -> Option<BackendAnswer> {
    let deciding = &test.failures().next().or(test.tries.first())?.record;
    let failed = test.failures().count();
    Some(BackendAnswer {
        backend: test.server.clone(),
        transport: test.transport.clone(),
        verdict: deciding.verdict.clone(),
        resolved: failed == 0,
        queries: test.tries.len(),
        failed,
        query: deciding.clone(),
    })
}

/// A fault comes first only if it is what the lookup ran into: a blocked backend is not why a misspelt
/// name was denied.
fn choose(
    walk: &WalkReport,
    backends: &[BackendAnswer],
    missed: Option<&FailedLookup>,
    findings: &[Finding],
) -> Conclusion {
    let fault = findings
        .iter()
        .find(|it| it.is_open_fault() && it.caused_by.is_none() && it.kind != Kind::LookupFailed);
    let missed = if walk.addresses.is_empty() { missed } else { None };
    if let Some(fault) = fault.filter(|fault| fault.kind == Kind::WrongNameserver) {
        return Conclusion::of_finding(fault, missed.and_then(|it| it.cause.clone()));
    }
    if let Some(conclusion) =
        disagreement(backends).or_else(|| address_in_vain(walk, backends, missed))
    {
        return conclusion;
    }
    let Some(missed) = missed else {
        return fault.map_or_else(
            || by_the_sockets(walk, backends),
            |fault| Conclusion::of_finding(fault, None),
        );
    };
    let cause = missed.cause.clone().unwrap_or(missed.outcome.to_string());
    let is_of_a_query =
        missed.outcome == LookupOutcome::Failed && Word::<Verdict>::parse(&cause).known().is_some();
    let its_finding =
        findings.iter().find(|it| it.is_fault() && Some(&it.id) == missed.finding.as_ref());
    match its_finding.or(if is_of_a_query { fault } else { None }) {
        Some(finding) => Conclusion::of_finding(finding, Some(cause)),
        None => Conclusion::new(cause, &missed.message, &missed.next_step),
    }
}

fn names_of<'a>(backends: impl Iterator<Item = &'a BackendAnswer>) -> Option<String> {
    let mut names: Vec<_> = backends.map(|it| it.backend.to_string()).collect();
    names.dedup();
    (!names.is_empty()).then(|| listed(&names))
}

/// The conclusion if some backends have an address for the name and others deny it.
fn disagreement(backends: &[BackendAnswer]) -> Option<Conclusion> {
    let having = names_of(backends.iter().filter(|it| it.resolved))?;
    let denying = names_of(backends.iter().filter(|it| !it.resolved && it.verdict == Verdict::Ok))?;
    Some(Conclusion::new(
        "inconsistent",
        format!("The name resolves at {having}, but gets NXDOMAIN from {denying}"),
        "if the name is new, ask again in 30 s, when negative caching has run out. Otherwise compare those pods' \
         Corefiles, upstreams and logs",
    ))
}

/// The conclusion if the lookup found nothing although some server gave an address, unless a more exact
/// cause is known. It is then not true that the name is missing.
fn address_in_vain(
    walk: &WalkReport,
    backends: &[BackendAnswer],
    missed: Option<&FailedLookup>,
) -> Option<Conclusion> {
    let says_it_is_missing = missed.is_none_or(|it| {
        matches!(
            it.cause.as_deref(),
            Some(
                "no_such_name"
                    | "no_such_record"
                    | "no_such_service"
                    | "no_ready_pods"
                    | "wrong_namespace"
                    | "stale_record"
            )
        )
    });
    if !walk.addresses.is_empty() || !says_it_is_missing {
        return None;
    }
    let records = || walk.tried.iter().map(|sent| &sent.record);
    if records()
        .flat_map(|query| &query.answers)
        .any(|answer| answer.data.parse::<IpAddr>().is_ok())
    {
        let words = miss_words(&Miss::MixedDenial);
        return Some(Conclusion::new(
            <&str>::from(MissReason::MixedDenial),
            words.seen,
            words.next_step,
        ));
    }

    let having = names_of(backends.iter().filter(|it| it.resolved))?;
    let name = backends.iter().find(|it| it.resolved)?.query.asked.name.as_deref()?;
    Some(match records().find(|query| query.asked.name.as_deref() == Some(name)) {
        Some(query) if query.verdict != Verdict::Ok => return None,
        Some(query) => Conclusion::new(
            "inconsistent",
            format!(
                "{name} resolves at {having}, but the pod's nameserver {} has no address for it",
                query.asked.nameserver
            ),
            "if the name is new, ask again in 30 s, when negative caching has run out. Otherwise look at what \
             answers at that address, such as a cache on the node",
        ),
        None if walk.tried.iter().any(|sent| !sent.succeeded) => return None,
        None => Conclusion::new(
            <&str>::from(MissReason::SearchAborted),
            format!(
                "{name} resolves at {having}, but the pod's library ended its search before that name"
            ),
            format!("ask for {name} with its final dot"),
        ),
    })
}

/// The conclusion when no finding has anything to say, from what the queries themselves got.
fn by_the_sockets(walk: &WalkReport, backends: &[BackendAnswer]) -> Conclusion {
    let of_walk = walk
        .tried
        .iter()
        .filter(|sent| !sent.succeeded)
        .map(|sent| (&sent.record, sent.error.as_ref()));
    let of_backends =
        backends.iter().filter(|it| it.verdict != Verdict::Ok).map(|it| (&it.query, None));
    if let Some((query, error)) = of_walk.chain(of_backends).next() {
        let nameserver = BackendRef { ip: query.asked.nameserver, port: 53, pod: None, node: None };
        let server = query.asked.backend.as_ref().unwrap_or(&nameserver);
        let words = failed_query(
            query.verdict.known().unwrap_or(Verdict::Unanswered),
            Some(server),
            query.asked.rcode.as_deref(),
        );
        let error =
            error.map(|error| format!(", and its socket said: {error}")).unwrap_or_default();
        return Conclusion::new(query.verdict.to_string(), words.seen + &error, words.next_step);
    }
    if walk.addresses.is_empty() {
        return Conclusion::new(
            <&str>::from(MissReason::NoSuchName),
            "No server that was asked has an address for it",
            "check its spelling, and which server should know it",
        );
    }
    let message = if walk.is_in_hosts_file {
        "The pod's /etc/hosts has it, so no query was sent".into()
    } else if backends.is_empty() {
        "It resolves for the pod. No backend was asked directly".into()
    } else if backends.iter().all(|it| it.resolved) {
        format!(
            "It resolves for the pod, and on {} to backends",
            count(backends.len(), "direct path")
        )
    } else {
        "It resolves at the pod's own nameserver, although cluster DNS does not know it".into()
    };
    Conclusion { message, ..Conclusion::default() }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    const NAME: &str = "db.shop.svc.cluster.local.";

    fn sent(pod: &str, name: &str, verdict: &str, has_address: bool, succeeded: bool) -> Value {
        let answers = if has_address {
            json!([{"type": "A", "ttl": 5, "data": "10.1.1.1"}])
        } else {
            json!([])
        };
        let record = json!({
            "time": "2026-03-02T03:02:11Z", "leg": "client", "transport": "udp", "attempts": 1, "name": name,
            "client": {"ip": "10.0.1.2", "port": 4000}, "nameserver": "169.254.20.10",
            "backend": {"ip": "10.0.2.2", "port": 53, "pod": pod},
            "answers": answers, "truncated": false, "verdict": verdict,
        });
        json!({"record": record, "succeeded": succeeded})
    }

    fn asked(pod: &str, verdict: &str, has_address: bool) -> BackendAnswer {
        let query = sent(pod, NAME, verdict, has_address, has_address);
        let test = json!({"role": "backend", "server": query["record"]["backend"], "transport": "udp", "name": NAME, "tries": [query]});
        answer_of(&from_value(test).unwrap()).unwrap()
    }

    fn walk(addresses: &[&str], tried: &[Value]) -> WalkReport {
        from_value(json!({"libc": "musl", "is_in_hosts_file": false, "addresses": addresses, "tried": tried, "duration_us": 1})).unwrap()
    }

    #[test]
    fn a_name_that_resolved_has_a_cause_if_any_backend_differs() {
        let walk = walk(&["10.1.1.1"], &[]);
        let with = |second| choose(&walk, &[asked("first", "ok", true), second], None, &[]);
        assert_eq!(with(asked("second", "ok", true)).cause, None);
        assert_eq!(
            with(asked("second", "lost_in_network", false)).cause.as_deref(),
            Some("lost_in_network")
        );
        let denying = with(asked("second", "ok", false));
        assert_eq!(denying.cause.as_deref(), Some("inconsistent"));
        assert!(denying.message.ends_with("NXDOMAIN from second (10.0.2.2)"), "{denying:?}");
        // A pod may have a nameserver of its own, which knows names that cluster DNS does not.
        assert_eq!(choose(&walk, &[asked("first", "ok", false)], None, &[]).cause, None);
    }

    #[test]
    fn no_server_is_said_to_lack_an_address_that_a_row_shows() {
        let having = [asked("first", "ok", true), asked("second", "ok", true)];
        let cause = |tried: &[Value], backends: &[BackendAnswer]| {
            choose(&walk(&[], tried), backends, None, &[]).cause.unwrap()
        };
        let denial = sent("first", NAME, "ok", false, true);
        let elsewhere = sent("first", "db.other.test.", "ok", false, true);
        assert_eq!(
            cause(&[sent("first", NAME, "ok", true, true), denial.clone()], &having),
            "mixed_denial"
        );
        assert_eq!(cause(std::slice::from_ref(&denial), &having), "inconsistent");
        assert_eq!(cause(&[elsewhere], &having), "search_aborted");
        assert_eq!(
            cause(&[sent("first", NAME, "error_answer", false, false)], &having),
            "error_answer"
        );
        assert_eq!(cause(&[denial], &[asked("first", "ok", false)]), "no_such_name");
    }
}
