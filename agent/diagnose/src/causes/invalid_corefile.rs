//! CoreDNS refuses its Corefile.
//!
//! A syntax error confirms it, and so does CoreDNS's own log. For pods that crash, a log without such a
//! line refutes it. While the pods still run on an older Corefile, it is a notice.

use whydns_core::observe::{Observation, rules::Severity};

use crate::{
    case::{Case, Site, Trouble},
    cluster_dns,
    model::{LogEvent, Stage, corefile::SyntaxError},
    reader::Reader,
    survey::Survey,
    weight::{Symptom, Weight, detected},
};

pub const CODE: &str = "invalid_corefile";

/// What shows that the Corefile is refused, if anything at hand does.
pub fn flaw(reader: &Reader<'_>) -> Option<String> {
    let syntax = cluster_dns::corefile(reader).ok().flatten().and_then(|file| file.flaw);
    let logged = cluster_dns::logged(reader, |it| {
        matches!(it, LogEvent::InvalidCorefile | LogEvent::ReloadFailed)
    });
    Some(match (syntax, logged) {
        (Some(SyntaxError::UnclosedBlock(line)), _) => format!(
            "CoreDNS cannot parse its Corefile: the block that begins on line {line} is never closed"
        ),
        (Some(SyntaxError::StrayBrace(line)), _) => {
            format!("CoreDNS cannot parse its Corefile: line {line} has a `}}` that closes nothing")
        }
        (None, Some((pod, line))) => {
            format!("CoreDNS cannot parse its Corefile. The log of {pod} has: {}", line.quote)
        }
        (None, None) => return None,
    })
}

pub fn detect(survey: &Survey<'_>, reader: &Reader<'_>) -> Option<Observation> {
    if !survey.needs_dns_service() {
        return None;
    }
    // Only CoreDNS itself can tell a mistyped directive from a plugin that its build has.
    if let Ok(Some(file)) = cluster_dns::corefile(reader)
        && file.directives().any(|directive| directive.keyword.is_none())
    {
        let _ = cluster_dns::read_logs(reader);
    }
    flaw(reader).and(Some(detected(CODE, Severity::Notice, None, reader)))
}

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    let reader = symptom.reader;
    if symptom.is_detected_by(CODE) {
        let message = format!(
            "{}. A pod that runs keeps its old configuration, but none can start",
            flaw(reader)?
        );
        let next_step =
            format!("Mend it before a DNS pod restarts: {}", cluster_dns::edit_command(reader));
        return Some(Weight::confirmed(Stage::Resolver, CODE, message, next_step));
    }
    if !cluster_dns::is_crash(symptom) {
        return None;
    }
    let logs = cluster_dns::read_logs(reader);
    Some(match (flaw(reader), logs) {
        (Some(flaw), _) => Weight::confirmed(
            Stage::Resolver,
            CODE,
            flaw,
            format!("Mend it with {}", cluster_dns::edit_command(reader)),
        ),
        (None, Ok(())) => Weight::RuledOut(
            "The DNS pods' logs have no error about the Corefile that whydns knows".into(),
        ),
        (None, Err(why)) => Weight::Possible(format!("A Corefile that CoreDNS refuses: {why}")),
    })
}

/// A DNS pod that has refused a new Corefile goes on with the old one, so what the new one adds is missing.
pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Resolver { route, .. } = trouble.site else { return None };
    let reader = case.reader;
    let slip = route.and_then(|route| {
        route.misspelt.as_ref().filter(|it| Some(&it.position) == route.doubt.as_ref())
    });
    let flaw = match slip {
        Some(slip) => format!(
            "CoreDNS cannot load its Corefile: {} has a misspelling of `{}`",
            slip.position, slip.keyword
        ),
        None if route.is_some_and(|route| route.rcode.is_some()) => return None,
        None => {
            let _ = cluster_dns::read_logs(reader);
            flaw(reader)?
        }
    };
    let message = format!(
        "{flaw}. The DNS pods still run on the old one, and any that restarts will not come up"
    );
    let edit = match slip {
        Some(slip) => cluster_dns::edit_command_for(reader, &slip.position),
        None => cluster_dns::edit_command(reader),
    };
    Some(Weight::confirmed(
        Stage::Resolver,
        CODE,
        message,
        format!("Do not restart them. Mend it with {edit}"),
    ))
}
