//! A line of the Corefile gives the wrong answer by itself.
//!
//! The file confirms it only if it predicts the very reply that the DNS pod gives. Otherwise the pod runs
//! on something else than the file says, and no line is blamed.

use whydns_core::facts::BackendRef;

use crate::{
    case::{Case, Query, Site, Trouble},
    cluster_dns,
    model::{Ending, Stage},
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    if let Site::DnsPod(backend) = trouble.site {
        return unserved_port(case, backend);
    }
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
            if !outcome.has_a_reply() && renamed.has_data() {
                let message = format!(
                    "The `rewrite` on {position} turns {query} into {}, and does not turn the reply back, so clients discard it",
                    name.trim_end_matches('.')
                );
                return Some(Weight::confirmed(
                    Stage::Resolver,
                    "Corefile",
                    message,
                    format!(
                        "Add `answer name` or `answer auto` to that rule: {}",
                        cluster_dns::edit_command_for(case.reader, position)
                    ),
                ));
            }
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
        (Some(handler), ..) if handler.hides_pods && !outcome.has_data() => format!(
            "The `kubernetes` block on {} lacks `pods insecure` or `pods verified`, so it has no records for pods' addresses",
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
    let rewrite = route.rewrite.as_ref().filter(|_| !is_predicted).map(|(position, _)| position);
    let handler = route.handler.as_ref().map(|it| &it.position);
    let edit = match rewrite.or(handler).or(route.block.as_ref()) {
        Some(position) => cluster_dns::edit_command_for(case.reader, position),
        None => cluster_dns::edit_command(case.reader),
    };
    Some(Weight::confirmed(
        Stage::Resolver,
        "Corefile",
        message,
        format!("Change that with {edit}"),
    ))
}

/// The Service sends queries to a port that is closed, and that the Corefile has no server block for.
fn unserved_port(case: &Case<'_>, backend: &BackendRef) -> Option<Weight> {
    let (_, outcome) = case.trials.lossy(&case.place_of(backend)?, backend.endpoint())?;
    let is_unserved = case.route(backend, &case.control())?.block.is_none();
    (is_unserved && *outcome.ending() == Ending::PortClosed).then(|| {
        Weight::confirmed(
            Stage::Resolver,
            "Corefile",
            format!("The DNS Service sends queries to port {} of its pods, but the Corefile serves the cluster on another port", backend.port),
            format!("Make the Service's `targetPort` and the port of the server block agree: {}", cluster_dns::edit_command(case.reader)),
        )
    })
}
