//! Works out what the pod's C library would make of the replies to each name on its search list.

use std::time::Duration;

use whydns_core::{
    probe::ReplyKind,
    wire::{dns::Qtype, packet::Endpoint},
};

use crate::{
    case::{Case, Outcome, Query},
    model::Ending,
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
    /// The first step that no nameserver settled with an answer or a denial.
    pub first_failure: Option<Step<'a>>,
    /// The first bad reply that made the library discard the addresses of the other type.
    pub spoiler: Option<Step<'a>>,
    /// How many names were tried before the last, and how long those took.
    pub detours: usize,
    pub detour_time: Duration,
}

pub fn replay<'a>(case: &Case<'a>) -> Option<Replay<'a>> {
    let main = case.main_type();
    let other =
        case.qtype.is_none().then_some(if main == Qtype::A { Qtype::AAAA } else { Qtype::A });
    let at_each_nameserver = |name: &str, qtype| -> Vec<_> {
        let query = case.query(name, qtype);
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
    let each_type = |name: &str| {
        Vec::from_iter([main].into_iter().chain(other).map(|qtype| at_each_nameserver(name, qtype)))
    };
    // Every name is asked for now, which saves a round for each.
    case.candidates().iter().for_each(|name| drop(each_type(name)));

    let mut stall = None;
    let mut last = None;
    let mut spoiler = None;
    let mut first_failure = None;
    let mut times = Vec::new();
    let mut search = case.search();
    while let Some(name) = search.next_name() {
        let mut deciding = Vec::new();
        for steps in each_type(&name.text()) {
            let steps: Vec<_> = steps.into_iter().collect::<Option<_>>()?;
            let at = steps.iter().position(|step| step.outcome.is_an_answer());
            // musl asks all its nameservers at once, so it waits only if none of them answers.
            let waited_for = match at {
                Some(_) if case.settings.libc.is_musl() => &[][..],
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
        let is_found = search.finds(&replies);
        first_failure =
            first_failure.or(deciding.iter().find(|step| !step.outcome.is_an_answer()).cloned());
        let found = deciding.iter().find(|step| step.outcome.has_data());
        let is_bad = |step: &&Step<'_>| {
            !step.outcome.has_data() && *step.outcome.ending() != Ending::NoRecord
        };
        let bad = deciding
            .iter()
            .find(is_bad)
            .filter(|_| !is_found && (found.is_some() || case.settings.libc.is_musl()));
        spoiler = spoiler.or(found.and(bad).cloned());
        last = bad.or(found).or(deciding.first()).cloned();
        times.extend(deciding.iter().filter_map(|step| step.outcome.quickest()).max());
    }
    times.pop();
    Some(Replay {
        last: last?,
        stall,
        first_failure,
        spoiler,
        detours: times.len(),
        detour_time: times.iter().sum(),
    })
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
