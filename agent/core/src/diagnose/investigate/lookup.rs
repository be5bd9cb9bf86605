//! Works out what the pod's C library would make of the replies to each name on its search list.

use crate::{
    diagnose::case::{Case, Outcome, Query},
    model::Ending,
    probe::{ReplyKind, ends_search},
    wire::{dns::Qtype, packet::Endpoint},
};

/// One query of the lookup at one nameserver.
#[derive(Clone)]
pub struct Step<'a> {
    pub query: Query,
    pub server: Endpoint,
    pub outcome: Outcome<'a>,
}

pub struct Replay<'a> {
    /// The step that ended the search.
    pub last: Step<'a>,
    /// The first step that got no reply, which costs the application a timeout.
    pub stall: Option<Step<'a>>,
}

pub fn replay<'a>(case: &Case<'a>) -> Option<Replay<'a>> {
    let main = case.main_type();
    let other =
        case.qtype.is_none().then_some(if main == Qtype::A { Qtype::AAAA } else { Qtype::A });
    let at_each_nameserver = |name: &str, qtype| -> Vec<_> {
        let query = Query::new(name, qtype);
        case.nameservers()
            .map(|server| {
                Some(Step {
                    outcome: case.ask("nothing", server, &query)?,
                    query: query.clone(),
                    server,
                })
            })
            .collect()
    };
    let asked: Vec<Vec<_>> = case
        .candidates()
        .iter()
        .map(|name| {
            [main].into_iter().chain(other).map(|qtype| at_each_nameserver(name, qtype)).collect()
        })
        .collect();

    let mut stall = None;
    let mut last = None;
    for types in asked {
        let mut deciding = Vec::new();
        for steps in types {
            let steps: Vec<_> = steps.into_iter().collect::<Option<_>>()?;
            let at = steps.iter().position(|step| step.outcome.is_an_answer());
            // musl asks all its nameservers at once, so it waits only if none of them answers.
            let waited_for = match at {
                Some(_) if case.settings.has_musl => &[][..],
                Some(at) => &steps[..=at],
                None => &steps[..],
            };
            stall = stall.or_else(|| {
                waited_for
                    .iter()
                    .find(|step| {
                        step.outcome.loses() && *step.outcome.ending() != Ending::PortClosed
                    })
                    .cloned()
            });
            deciding.push(steps.get(at.unwrap_or(0))?.clone());
        }
        let replies: Vec<_> = deciding.iter().map(|step| reply_kind(step.outcome)).collect();
        last = deciding.iter().find(|step| step.outcome.has_data()).or(deciding.first()).cloned();
        if ends_search(case.library(), &replies) {
            break;
        }
    }
    Some(Replay { last: last?, stall })
}

fn reply_kind(outcome: Outcome<'_>) -> ReplyKind {
    match outcome.ending() {
        Ending::Data | Ending::Truncated => ReplyKind::Data,
        Ending::NoRecord => ReplyKind::NoRecord,
        Ending::NoName => ReplyKind::NoName,
        Ending::Error { rcode } if rcode == "SERVFAIL" => ReplyKind::ServerFailure,
        Ending::Error { .. } => ReplyKind::Refusal,
        _ => ReplyKind::Nothing,
    }
}
