//! One suffix on the search list ends the search before it gets to the name that was meant.
//!
//! The name working with a final dot confirms it. For a wrong address, a made-up name must resolve under
//! that suffix too.

use whydns_core::phrases::listed;

use crate::{
    case::{Case, Harm, Site, Trouble},
    model::Stage,
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    if matches!(trouble.site, Site::NoSearch) {
        let message = format!(
            "DNS has the name, but the pod's client skipped the search list and asked for {} as it was typed. BusyBox's nslookup, dig and nginx do that",
            case.name
        );
        return Some(Weight::confirmed(
            Stage::SearchList,
            "client",
            message,
            format!("Ask for `{}`, which worked just now", trouble.query.name),
        ));
    }
    let Site::SearchList { last, outcome } = &trouble.site else { return None };
    let meant = &trouble.query;
    let dot = format!("Ask for `{}`, with its final dot", meant.name);
    let real = case.ask("the full name, with a final dot", case.nameservers().next()?, meant)?;
    let tried = if real.has_data() { format!("{dot}, which gave {real} just now") } else { dot };
    if !case.candidates().contains(&meant.name) {
        let message = format!(
            "{} does not search its way to {meant}, with this pod's search list and ndots:{}",
            case.settings.libc.name(),
            case.settings.ndots
        );
        return Some(Weight::confirmed(Stage::SearchList, "ndots", message, tried));
    }
    if trouble.harm == Harm::Stalls && outcome.has_a_reply() {
        let message = format!(
            "With ndots:{}, the name is first tried under each of the search suffixes {}, and those outside the cluster take their time",
            case.settings.ndots,
            listed(&case.settings.search)
        );
        return Some(Weight::confirmed(
            Stage::SearchList,
            "ndots",
            message,
            format!(
                "{tried}. Or lower `ndots` in the pod's `dnsConfig`, or shorten the search list"
            ),
        ));
    }
    let suffix = case.suffix_of(last)?;
    let message = if trouble.harm == Harm::Stalls {
        format!(
            "Names under the search suffix {suffix} get no reply, so each lookup first waits for {last} to time out"
        )
    } else if !outcome.has_data() {
        format!(
            "The search stops at the suffix {suffix}: {last} gets {outcome}, and {} tries no further suffix after that",
            case.settings.libc.name()
        )
    } else if case.is_in_cluster(last) {
        format!(
            "The search suffix {suffix} is tried first, and {last} exists too. So {} gets {outcome}, and not the address of {meant}",
            case.name
        )
    } else {
        format!(
            "The search suffix {suffix} answers for any name, so {} becomes {last} at {outcome}",
            case.name
        )
    };
    Some(Weight::confirmed(
        Stage::SearchList,
        suffix,
        message,
        format!(
            "{tried}. Or take {suffix} off the search list, or lower `ndots` in the pod's `dnsConfig`"
        ),
    ))
}
