//! The name has the wrong form for the Service that it was meant for: another cluster domain, or a part missing.
//!
//! The right form resolving confirms it.

use crate::{
    case::{Case, Site, Trouble},
    model::Stage,
    weight::Weight,
};

pub fn examine(case: &Case<'_>, trouble: &Trouble<'_>) -> Option<Weight> {
    let name = case.name.itself().typed();
    let labels = Vec::from_iter(name.split('.'));
    let front = &labels[..labels
        .iter()
        .position(|it| matches!(*it, "svc" | "cluster" | "local"))
        .filter(|at| *at > 0)?];
    if !matches!(trouble.site, Site::Record { .. } | Site::Upstream { .. })
        || case.last_answer.is_some()
    {
        return None;
    }
    let (home, domain) = (&case.place.pod.as_ref()?.namespace, case.cluster_domain());
    let in_full = [
        format!("{}.svc.{domain}", front.join(".")),
        format!("{}.{home}.svc.{domain}", front.join(".")),
    ];
    let forms = in_full
        .iter()
        .skip(usize::from(front.len() == 1))
        .filter(|it| **it != name)
        .map(|it| case.query(it, case.main_type()));
    let server = case.nameservers().next()?;
    let tried = Vec::from_iter(forms.filter_map(|query| {
        Some((case.ask("the usual form of a Service's name", server, &query)?, query))
    }));
    let (outcome, query) = tried.into_iter().find(|(outcome, _)| outcome.has_data())?;
    let flaw = match name.split_once(".svc.") {
        Some((_, given)) if given != domain => {
            format!("{name} ends in {given}, but this cluster's domain is {domain}")
        }
        _ => format!("{name} is not of the form SERVICE.NAMESPACE.svc.{domain}"),
    };
    Some(Weight::confirmed(
        Stage::Record,
        name,
        flaw,
        format!("Ask for {}, which gave {outcome} just now", query.bare()),
    ))
}
