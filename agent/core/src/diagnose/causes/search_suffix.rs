//! One suffix on the search list ends the search before it gets to the name that was meant.
//!
//! The name working with a final dot confirms it. For a wrong address, a made-up name must resolve under
//! that suffix too.

use crate::{
    diagnose::{
        case::{Case, Site, Trouble},
        weight::Weight,
    },
    model::Stage,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::SearchList { last, outcome } = &trouble.site else { return None };
    let meant = &trouble.query;
    let dot = format!("Ask for `{}`, with its final dot", meant.name);
    let real = case.ask("the full name, with a final dot", case.nameservers().next()?, meant)?;
    let tried = if real.has_data() { format!("{dot}, which gave {real} just now") } else { dot };
    if !case.candidates().contains(&meant.name) {
        let message = format!(
            "{} does not search its way to {meant}, with this pod's search list and ndots:{}",
            case.library(),
            case.settings.ndots
        );
        return Some(Weight::confirmed(Stage::SearchList, "ndots", message, tried));
    }
    let suffix = case.suffix_of(last)?;
    let message = if !outcome.has_data() {
        format!(
            "The search stops at the suffix {suffix}: {last} gets {outcome}, and {} tries no further name after that",
            case.library()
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
