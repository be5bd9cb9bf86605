//! A line of the Corefile gives the wrong answer by itself.
//!
//! The file confirms it only if it predicts the very reply that the DNS pod gives. Otherwise the pod runs
//! on something else than the file says, and no line is blamed.

use crate::{
    diagnose::{
        case::{Case, Query, Site, Trouble},
        cluster_dns,
        weight::Weight,
    },
    model::Stage,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let Site::Resolver { route: Some(route), outcome, .. } = &trouble.site else { return None };
    if let Some(position) = &route.doubt {
        return Some(Weight::Possible(format!(
            "The directive on {position}, which whydns cannot evaluate"
        )));
    }
    let query = &trouble.query;
    let is_predicted = route.rcode.is_some() && route.rcode.as_deref() == outcome.rcode();
    let message = match (&route.handler, &route.rewrite, &route.block) {
        (_, Some((position, name)), _) if !is_predicted => {
            let renamed = case.ask(
                "the name that it is rewritten to",
                case.nameservers().next()?,
                &Query::new(name, query.qtype),
            )?;
            (renamed.rcode() == outcome.rcode()).then(|| {
                format!(
                    "The `rewrite` on {position} turns {query} into {}, which gets {renamed}",
                    name.trim_end_matches('.')
                )
            })?
        }
        (Some(handler), ..) if handler.hides_the_namespace && outcome.is_denial() => format!(
            "The `kubernetes` block on {} serves only the `namespaces` that it lists, and {query} is in another",
            handler.position
        ),
        _ if !is_predicted => return None,
        (Some(handler), ..) => format!(
            "The `{}` on {} answers {query} with {outcome}",
            handler.keyword, handler.position
        ),
        (None, _, Some(block)) => format!(
            "The server block on {block} has no plugin that takes {query}, so CoreDNS answers {outcome}"
        ),
        (None, _, None) => {
            format!("The Corefile has no server block for {query}, so CoreDNS answers {outcome}")
        }
    };
    Some(Weight::confirmed(
        Stage::Resolver,
        "Corefile",
        message,
        format!("Change that with {}", cluster_dns::edit_command(case.reader)),
    ))
}
