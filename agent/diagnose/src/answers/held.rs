//! What a pod was last told, and whether it still connects to an address that a name no longer has.

use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use whydns_core::{
    history::{NodeReport, ToldName},
    observe::is_private,
    phrases::listed,
    wire::{dns::Qtype, packet::Endpoint},
};

use crate::{
    case::{Query, Trials},
    model::{HeldAnswer, PodTarget},
    reader::Reader,
    services,
};

/// The most names that are compared with the API, or asked for again.
const MAX_COMPARED: usize = 4;

/// What a name gives now, in words, and which of the pod's connections go elsewhere.
type Present = (String, Vec<IpAddr>);

/// Goes by what other pods on the node were told since, and by the API.
pub fn as_watched(target: &PodTarget, report: &NodeReport, reader: &Reader<'_>) -> Vec<HeldAnswer> {
    compare(report, None, |told| of_the_api(told, target, reader))
}

/// Also asks for each name again. `asked_about` is a name, as it was typed, that the operator has given.
pub fn as_tried(
    target: &PodTarget,
    asked_about: Option<&str>,
    trials: &Trials<'_>,
) -> Vec<HeldAnswer> {
    let answer = target
        .node
        .as_deref()
        .and_then(|node| trials.reader.report_at_hand(node, target.clients()));
    let Some((answer, place)) = answer.zip(target.place()) else { return Vec::new() };
    compare(&answer.report, asked_about, |told| {
        let ip = *answer.report.resolv_conf.as_ref()?.nameservers.first()?;
        let query = Query::new(
            &told.name,
            if told.connected[0].is_ipv4() { Qtype::A } else { Qtype::AAAA },
        );
        let outcome = trials.ask(
            "a name that the pod is connected to",
            &place,
            Endpoint { ip, port: 53 },
            &query,
        )?;
        let now = Vec::from_iter(outcome.addresses());
        (!now.is_empty())
            .then(|| (format!("It now gives {outcome}"), not_among(&told.connected, &now)))
    })
}

fn of_the_api(told: &ToldName, target: &PodTarget, reader: &Reader<'_>) -> Option<Present> {
    let meant = reader
        .service_name(&target.namespace, told.name.contains(".svc.").then_some(&told.name)?)
        .ok()??;
    let (now, _) = services::addresses(meant, reader).filter(|(all, _)| !all.is_empty())?;
    Some((format!("The API server now has {}", listed(&now)), not_among(&told.connected, &now)))
}

fn not_among(connected: &[IpAddr], now: &[IpAddr]) -> Vec<IpAddr> {
    connected
        .iter()
        .copied()
        .filter(|ip| !now.contains(ip) && now.iter().any(|it| it.is_ipv4() == ip.is_ipv4()))
        .collect()
}

fn compare(
    report: &NodeReport,
    asked_about: Option<&str>,
    present: impl Fn(&ToldName) -> Option<Present>,
) -> Vec<HeldAnswer> {
    let mut compared = 0;
    let mut answers = Vec::new();
    for told in &report.told {
        let is_asked_about = asked_about
            .is_some_and(|name| told.name == name || told.name.starts_with(&format!("{name}.")));
        // Public names rotate through many addresses, and a connection outlives an answer as a matter of course.
        let matters = told.connected.iter().any(|ip| is_private(*ip) || is_asked_about);
        compared += usize::from(matters);
        let by_others = || {
            let newer = told.newer.as_ref()?;
            let stale =
                told.connected.iter().copied().filter(|ip| newer.lacks.contains(ip)).collect();
            Some((format!("At {} UTC it gave {}", newer.time.strftime("%T"), newer.address), stale))
        };
        let present = if matters && compared <= MAX_COMPARED {
            present(told).or_else(by_others)
        } else {
            None
        };
        answers.extend(held(told, present, report.now));
    }
    answers.sort_by_key(|it| (it.stale.is_empty(), it.connected.is_empty()));
    answers
}

fn held(told: &ToldName, present: Option<Present>, now: Timestamp) -> Option<HeldAnswer> {
    let &ToldName { time, ttl, .. } = told;
    let address = *told.addresses.first()?;
    let age = SignedDuration::from_secs(now.duration_since(time).as_secs());
    let mut message = format!(
        "It last asked for {} at {} UTC, {age:#} ago, and got {address} with a TTL of {ttl} s",
        told.name,
        time.strftime("%T")
    );
    let stale = match present {
        Some((present, stale)) if !stale.is_empty() => {
            message += &format!(". {present}, but the pod still connects to {}", listed(&stale));
            stale
        }
        _ => Vec::new(),
    };
    Some(HeldAnswer {
        name: told.name.clone(),
        time,
        address,
        ttl,
        connected: told.connected.clone(),
        stale,
        message,
    })
}
