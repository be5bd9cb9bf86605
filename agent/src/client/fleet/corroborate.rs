//! Asks a backend's agent whether lost queries arrived.
//!
//! From the client's node, four causes look alike: a blocked path, a blocked return path, a drop on
//! the backend's node, and a resolver that does not answer. The backend's counts tell them apart.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use jiff::SignedDuration;
use tokio::time::Instant;
use whydns_core::{
    diagnose::{FindingRecord, Kind, ReportedFinding, causes::lost_in_network::NetworkLoss},
    history::{Arrivals, Claim, NodeReport, ReportRequest, SKEW},
};

use super::{
    Fleet,
    merge::{Corroboration, Merged},
    survey::Survey,
};
use crate::protocol::{answers::LossCause, api};

/// How long all the checks together may take, and how many run at once.
const DEADLINE: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 32;
/// The margin that claims leave for the difference between two nodes' clocks.
const MAX_SKEW: SignedDuration = SignedDuration::from_secs(SKEW);

/// Adds to the survey the nodes of the backends that its findings blame, if they have not been asked.
pub async fn include_backends(
    fleet: &impl Fleet,
    survey: &mut Survey,
    request: &ReportRequest,
) -> Result<()> {
    let blamed = survey.findings().filter_map(|it| it.record.backend.as_ref()?.node.as_deref());
    // A node that has been removed, or can run no agent, must not be listed as silent.
    let is_missing = |node: &&str| fleet.nodes().contains_key(*node) && !survey.has_asked(node);
    let missing: BTreeSet<_> = blamed.filter(is_missing).map(String::from).collect();
    let more = Survey::take(fleet, Vec::from_iter(missing), request).await?;
    survey.reports.extend(more.reports);
    survey.silent.extend(more.silent);
    Ok(())
}

/// Adds what the backends' agents can prove to `findings`. Their nodes must be in the survey.
pub async fn corroborate(fleet: &impl Fleet, survey: &Survey, findings: &mut Vec<Merged>) {
    let check = async |(index, merged)| Some((index, check(fleet, survey, merged).await?));
    let checks = stream::iter(findings.iter().enumerate()).map(check).buffer_unordered(AT_ONCE);
    let in_time: Vec<_> = checks.take_until(tokio::time::sleep(DEADLINE)).collect().await;

    let mut absorbed = Vec::new();
    for (index, corroboration) in in_time.into_iter().flatten() {
        let severity = findings[index].lead.record.severity();
        let counterpart = corroboration.counterpart.as_ref().map(|theirs| &theirs.record);
        let no_worse = counterpart.filter(|theirs| theirs.severity() >= severity);
        absorbed.extend(no_worse.map(|theirs| theirs.id.clone()));
        findings[index].corroboration = Some(corroboration);
    }
    // A counterpart is now told as part of the clients' finding. It stays a finding of its own only
    // if it is more severe than that, or if other nodes have it too.
    findings.retain(|merged| merged.nodes.len() > 1 || !absorbed.contains(&merged.lead.record.id));

    for merged in std::mem::take(findings) {
        match findings.iter_mut().find(|earlier| are_one_fault_of_the_backend(earlier, &merged)) {
            Some(earlier) => earlier.join(&merged, fleet.nodes()),
            None => findings.push(merged),
        }
    }
}

/// Whether two findings that differed in their scope have turned out to be the same fault on the
/// backend's node. The scope then says only which clients happened to ask.
fn are_one_fault_of_the_backend(first: &Merged, second: &Merged) -> bool {
    let fault = |merged: &Merged| {
        let Corroboration { cause, backend, counterpart, .. } = merged.corroboration.as_ref()?;
        let record = &merged.lead.record;
        let is_backends_own =
            matches!(cause, LossCause::DroppedOnBackendNode | LossCause::SilentResolver);
        let theirs = counterpart.as_ref().map(|theirs| theirs.record.id.clone());
        (is_backends_own && record.kind == Kind::PathBlocked).then(|| {
            (
                *cause,
                backend.endpoint(),
                record.transport.clone(),
                record.is_open(),
                record.severity(),
                theirs,
            )
        })
    };
    fault(first).is_some_and(|first| Some(first) == fault(second))
}

async fn check(fleet: &impl Fleet, survey: &Survey, merged: &Merged) -> Option<Corroboration> {
    let record = &merged.lead.record;
    let server = backend_node(record)?;
    let backend = record.backend.as_ref()?;
    let is_about_it = |claim: &&Claim| {
        let is_during = record.is_open() || claim.seconds.0 <= merged.time.as_second();
        claim.backend == backend.ip
            && record.transport.as_ref() == Some(&claim.transport)
            && is_during
    };
    let (client, claim) = merged
        .nodes
        .iter()
        .find_map(|node| Some((node, survey.report_of(node)?.claims.iter().find(is_about_it)?)))?;
    let (cause, explained) =
        conclude(claim, &cross_check(fleet, survey, client, server, claim).await?)?;
    Some(Corroboration {
        cause,
        client_node: client.clone(),
        lost: claim.lost,
        explained: explained.min(claim.lost),
        backend: backend.clone(),
        counterpart: counterpart(merged, cause, survey.report_of(server)?).cloned(),
    })
}

/// Asks the agent on the node `server` about a claim of the node `client`.
pub async fn cross_check(
    fleet: &impl Fleet,
    survey: &Survey,
    client: &str,
    server: &str,
    claim: &Claim,
) -> Option<Arrivals> {
    let ours = survey.reports.get(client)?;
    let theirs = survey.reports.get(server)?;
    if ours.ahead_at_least - theirs.ahead_at_most > MAX_SKEW
        || theirs.ahead_at_least - ours.ahead_at_most > MAX_SKEW
    {
        tracing::warn!(
            "the clocks of {client} and {server} are over a second apart, so their counts cannot be compared"
        );
        return None;
    }
    fleet.get(server, &api::url(api::ARRIVALS, claim), Instant::now() + DEADLINE).await.ok()
}

/// What the two agents' counts prove, if anything, and of how many queries.
fn conclude(claim: &Claim, seen: &Arrivals) -> Option<(LossCause, u64)> {
    let not_lost = claim.sent.saturating_sub(claim.lost);
    // The clocks differ, so a few queries that were not lost can fall on either side of the edge of
    // the claim's seconds.
    let slack = if not_lost > 0 { claim.lost / 20 } else { 0 };
    if seen.complete && seen.arrived <= not_lost + slack {
        return Some((LossCause::PathBlocked, claim.lost));
    }
    let fates = [
        (LossCause::DroppedOnBackendNode, seen.dropped),
        (LossCause::SilentResolver, seen.silent),
        (LossCause::ReturnPathBlocked, seen.answered.saturating_sub(not_lost)),
    ];
    fates.into_iter().find(|(_, count)| seen.exact && count * 2 > claim.lost)
}

/// The node that a finding's lost queries were sent to.
fn backend_node(record: &FindingRecord) -> Option<&str> {
    let is_loss = record.kind == Kind::PathBlocked || record.has_reason(NetworkLoss::NoReply);
    record.backend.as_ref().filter(|_| is_loss)?.node.as_deref()
}

/// The finding in the backend's node's report that is about the same queries as `ours`. That node
/// has one only if the fault is its own.
fn counterpart<'a>(
    ours: &Merged,
    cause: LossCause,
    report: &'a NodeReport,
) -> Option<&'a ReportedFinding> {
    let kind = match cause {
        LossCause::SilentResolver => Kind::ResolverUnavailable,
        LossCause::DroppedOnBackendNode => Kind::DroppedOnNode,
        LossCause::PathBlocked | LossCause::ReturnPathBlocked => return None,
    };
    // A query that is dropped on arrival has no backend, but only the address that it came for.
    let server =
        |record: &FindingRecord| record.backend.as_ref().map(|it| it.ip).or(record.nameserver);
    let is_open = ours.lead.record.is_open();
    report.findings.iter().find(|ReportedFinding { record: theirs, .. }| {
        let overlaps = is_open || (theirs.since <= ours.time && ours.since <= theirs.time);
        theirs.kind == kind
            && theirs.is_open() == is_open
            && server(theirs) == server(&ours.lead.record)
            && overlaps
    })
}

#[cfg(test)]
mod tests {
    use super::{LossCause::*, *};

    #[test]
    fn only_whole_and_matching_counts_prove_anything() {
        let whole = || Arrivals { complete: true, exact: true, ..Arrivals::default() };
        for (sent, seen, expected) in [
            (10, whole(), Some(PathBlocked)),
            (10, Arrivals { complete: false, ..whole() }, None),
            // Established flows go on being answered through a security group that blocks new ones.
            (60, Arrivals { arrived: 50, answered: 50, ..whole() }, Some(PathBlocked)),
            (60, Arrivals { arrived: 60, answered: 60, ..whole() }, Some(ReturnPathBlocked)),
            (10, Arrivals { arrived: 600, answered: 600, exact: false, ..whole() }, None),
            (10, Arrivals { arrived: 3, answered: 3, ..whole() }, None),
            (10, Arrivals { arrived: 10, dropped: 10, ..whole() }, Some(DroppedOnBackendNode)),
            (10, Arrivals { arrived: 10, silent: 10, ..whole() }, Some(SilentResolver)),
        ] {
            let claim = Claim::for_test([10, 0, 2, 4].into(), sent, 10);
            assert_eq!(conclude(&claim, &seen), expected.map(|cause| (cause, 10)), "{seen:?}");
        }
        let claim = Claim::for_test([10, 0, 2, 4].into(), 10, 10);
        let most = Arrivals { arrived: 6, silent: 6, ..whole() };
        assert_eq!(conclude(&claim, &most), Some((SilentResolver, 6)));
    }
}
