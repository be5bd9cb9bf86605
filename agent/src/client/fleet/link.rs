//! Puts each symptom under its cause, which may be a finding of another node.

use std::{cmp::Reverse, collections::BTreeSet};

use whydns_core::diagnose::{FindingRecord, ReportedFinding, Ties, causes_of};

use super::{
    NodeGroups,
    merge::{Merged, merge},
};

/// Gives each symptom the ID of its cause, and sorts it behind that cause with the worst first.
pub fn link(findings: &mut Vec<Merged>) {
    // What the backends' agents have added can change a finding's kind, so the final records count.
    let records: Vec<_> = findings.iter().map(|merged| merged.in_words().record).collect();
    let outlines = findings.iter().zip(&records).map(|(merged, record)| {
        record.outline(merged.nodes.iter().map(String::as_str).collect(), ties(merged))
    });
    let mut causes = causes_of(&outlines.collect::<Vec<_>>());
    for at in 0..findings.len() {
        let is_a_cause = causes.contains(&Some(at));
        if causes[at].is_none() && !is_a_cause {
            let named = named_by_its_nodes(at, findings, &records);
            causes[at] =
                named.map(|cause| causes[cause].unwrap_or(cause)).filter(|&cause| cause != at);
        }
    }

    let mut placed: Vec<_> = std::mem::take(findings).into_iter().enumerate().collect();
    placed.sort_by_key(|(at, merged)| {
        (
            causes[*at].unwrap_or(*at),
            causes[*at].is_some(),
            records[*at].severity(),
            Reverse(merged.queries),
        )
    });
    for (at, merged) in placed {
        findings.push(Merged {
            caused_by: causes[at].map(|cause| records[cause].id.clone()),
            ..merged
        });
    }
}

fn ties(merged: &Merged) -> Ties {
    let mut all = merged.lead.ties();
    for ties in merged.others.iter().map(|other| other.ties()) {
        all.is_cluster_dns |= ties.is_cluster_dns;
        all.is_outside &= ties.is_outside;
        all.resolvers.extend(ties.resolvers);
        all.feeds_cluster_dns |= ties.feeds_cluster_dns;
        all.is_relayed &= ties.is_relayed;
        all.is_of_the_node |= ties.is_of_the_node;
    }
    all
}

/// The cause that every node of a finding has named for it, perhaps by a rule that this version
/// lacks. A cause that has resolved cannot stand for a symptom that has not.
fn named_by_its_nodes(at: usize, findings: &[Merged], records: &[FindingRecord]) -> Option<usize> {
    let is_named_by_all = |cause: &Merged| {
        findings[at].members().all(|member| {
            cause.members().any(|it| member.record.caused_by.as_ref() == Some(&it.record.id))
        })
    };
    findings[at].lead.record.caused_by.as_ref()?;
    let cause = findings.iter().position(is_named_by_all)?;
    let can_stand_for_it = records[cause].severity() <= records[at].severity()
        && (records[cause].is_open() || !records[at].is_open());
    can_stand_for_it.then_some(cause)
}

/// Adds those of the `others` that are the causes of some clients' `findings`. A resolver's trouble with
/// its upstream is such a cause, although none of their own queries is in it.
pub fn add_causes<'a>(
    findings: &mut Vec<Merged>,
    others: impl Iterator<Item = &'a ReportedFinding>,
) {
    let own: BTreeSet<_> =
        findings.iter().flat_map(Merged::members).map(|it| it.record.id.clone()).collect();
    let counterparts =
        findings.iter().filter_map(|it| it.corroboration.as_ref()?.counterpart.as_ref());
    let told: BTreeSet<_> =
        counterparts.map(|it| it.record.id.clone()).chain(own.clone()).collect();
    let own_titles: BTreeSet<_> =
        findings.iter().map(|merged| merged.lead.record.title()).collect();
    // Other clients' findings of the same title are fellow victims, and not the cause.
    let may_be_cause = |it: &&ReportedFinding| {
        let is_upstream = !it.ties().resolvers.is_empty();
        !told.contains(&it.record.id) && (is_upstream || !own_titles.contains(&it.record.title()))
    };
    findings.extend(merge(others.filter(may_be_cause), &NodeGroups::new()));
    link(findings);
    let is_own = |merged: &Merged| own.contains(&merged.lead.record.id);
    let causes: BTreeSet<_> =
        findings.iter().filter(|it| is_own(it)).filter_map(|it| it.caused_by.clone()).collect();
    findings.retain(|merged| is_own(merged) || causes.contains(&merged.lead.record.id));
}
