//! Asks a backend's agent whether lost queries arrived, which tells four look-alikes apart.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use jiff::SignedDuration;
use tokio::time::Instant;
use whydns_core::{
    correlate::Direction,
    diagnose::{Finding, Kind},
    history::{Arrivals, Claim, ReportRequest, SKEW},
    phrases::{count, quoted},
    record::{Confidence, FindingState},
};

use super::{
    merge::{Cause, Merged},
    survey::{Fleet, Survey},
};
use crate::protocol::api;

const DEADLINE: Duration = Duration::from_secs(2);
const AT_ONCE: usize = 32;
/// The margin that claims leave for the nodes' clocks.
const MAX_SKEW: SignedDuration = SignedDuration::from_secs(SKEW);

/// What the two agents' counts prove, if anything.
fn conclude(claim: &Claim, seen: &Arrivals) -> Option<Cause> {
    let lost = claim.lost;
    let other = claim.sent.saturating_sub(claim.lost);
    // Clocks differ, so a few of the other queries can fall either side of the window's edge.
    let slack = if other > 0 { lost / 20 } else { 0 };
    let most = |count: u64| count * 2 > lost;
    if seen.complete && seen.arrived <= other + slack {
        Some(Cause::PathBlocked)
    } else if !seen.exact {
        None
    } else if most(seen.dropped) {
        Some(Cause::DroppedOnBackendNode)
    } else if most(seen.silent) {
        Some(Cause::SilentResolver)
    } else {
        most(seen.answered.saturating_sub(other)).then_some(Cause::ReturnPathBlocked)
    }
}

/// Asks the agent on `server` about `client`'s claim.
pub async fn cross_check(
    fleet: &Fleet<'_>,
    survey: &Survey,
    client: &str,
    server: &str,
    claim: &Claim,
) -> Option<Arrivals> {
    let ours = survey.reports.get(client)?.clock;
    let theirs = survey.reports.get(server)?.clock;
    if ours.0 - theirs.1 > MAX_SKEW || theirs.0 - ours.1 > MAX_SKEW {
        tracing::warn!(
            "the clocks of {client} and {server} are over a second apart, so their counts cannot be compared"
        );
        return None;
    }
    fleet.get(server, &api::url(api::ARRIVALS, claim), Instant::now() + DEADLINE).await.ok()
}

/// The node that a finding's lost queries were sent to.
pub fn backend_node(finding: &Finding) -> Option<&str> {
    let lost = finding.kind == Kind::PathBlocked || finding.reason.as_deref() == Some("no_reply");
    finding.backend.as_ref().filter(|_| lost)?.node.as_deref()
}

/// Settles what it can of `findings`. The backends' nodes must be in the survey.
pub async fn corroborate(fleet: &Fleet<'_>, survey: &Survey, findings: &mut Vec<Merged>) {
    let check = async |(at, merged): (usize, &Merged)| {
        let finding = &merged.finding;
        let server = backend_node(&merged.finding)?;
        let fits = |claim: &&Claim| {
            let during =
                finding.state == FindingState::Open || claim.seconds.0 <= finding.time.as_second();
            finding.backend.as_ref().is_some_and(|it| it.ip == claim.backend)
                && finding.transport == Some(claim.transport)
                && during
        };
        let (client, claim) = merged.nodes.iter().find_map(|node| {
            Some((node, survey.reports.get(node)?.report.claims.iter().find(fits)?))
        })?;
        let cause = conclude(claim, &cross_check(fleet, survey, client, server, claim).await?)?;
        Some((at, cause, format!("the last {} that {client} lost", count(claim.lost, "query"))))
    };
    let checks = stream::iter(findings.iter().enumerate()).map(check).buffer_unordered(AT_ONCE);
    let settled: Vec<_> =
        checks.take_until(tokio::time::sleep(DEADLINE)).filter_map(async |it| it).collect().await;

    let mut explained = Vec::new();
    for (at, cause, queries) in settled {
        let server = backend_node(&findings[at].finding).unwrap_or_default().to_owned();
        // The backend's node has a finding of its own for these two, which knows the details.
        let kind = if cause == Cause::SilentResolver {
            Kind::ResolverUnavailable
        } else {
            Kind::DroppedOnNode
        };
        let ours = &findings[at].finding;
        // A query that is dropped on arrival has no backend, only the address that it came for.
        let backend = |finding: &Finding| {
            finding.backend.as_ref().map(|backend| backend.ip).or(finding.nameserver)
        };
        let same = |it: &&Finding| {
            let together = ours.state == FindingState::Open
                || (it.since <= ours.time && ours.since <= it.time);
            (it.kind, it.state, backend(it)) == (kind, ours.state, backend(ours)) && together
        };
        let theirs = survey
            .reports
            .get(&server)
            .and_then(|reported| reported.report.findings.iter().find(same));
        let theirs =
            theirs.filter(|_| matches!(cause, Cause::SilentResolver | Cause::DroppedOnBackendNode));
        explained.extend(theirs.map(|finding| finding.id.clone()));
        rewrite(&mut findings[at], cause, &server, &queries, theirs);
    }
    findings.retain(|merged| merged.nodes.len() > 1 || !explained.contains(&merged.finding.id));
}

fn rewrite(
    merged: &mut Merged,
    cause: Cause,
    server: &str,
    queries: &str,
    theirs: Option<&Finding>,
) {
    let finding = &mut merged.finding;
    let Some(backend) = finding.backend.clone() else { return };
    let blocked = finding.kind == Kind::PathBlocked;
    let opening = finding.observation().to_owned();
    let (kind, reason, direction, message) = match cause {
        Cause::PathBlocked => (
            None,
            None,
            Direction::Query,
            format!("{opening}. Of {queries}, the agent on {server} saw none arrive"),
        ),
        Cause::ReturnPathBlocked => {
            finding.next_step = if blocked {
                format!(
                    "Security groups always let replies back, so check the network ACLs of both subnets: out of {server}'s and into the clients', from port {} to ports 1024-65535",
                    backend.port
                )
            } else {
                format!(
                    "Look at the path back from {server}: its routes, and its interface's drop and allowance counters"
                )
            };
            (
                None,
                None,
                Direction::Reply,
                format!(
                    "The replies are lost on their way back: the agent on {server} saw {backend} answer {queries}"
                ),
            )
        }
        Cause::DroppedOnBackendNode => {
            finding.next_step = format!(
                "Run `whydns trace --node {} --failures` to see what drops them",
                quoted(server)
            );
            let message = format!(
                "The network is not at fault: {queries} reached {server}, whose kernel dropped them or their replies"
            );
            (Some(Kind::DroppedOnNode), Some("other"), Direction::Query, message)
        }
        Cause::SilentResolver => {
            finding.next_step = "Read that resolver's log: it is stuck, or waiting for an upstream that does not answer".into();
            let message = format!(
                "The network is not at fault: {queries} reached {backend} on {server}, which never answered"
            );
            (Some(Kind::ResolverUnavailable), Some("silent"), Direction::Query, message)
        }
    };
    finding.message = message;
    finding.direction = Some(direction).filter(|_| cause != Cause::SilentResolver);
    if let Some(kind) = kind {
        finding.kind = kind;
        finding.reason = reason.map(Into::into);
        finding.scope = None;
        finding.confidence = Confidence::Observed;
    } else if blocked {
        finding.confidence = Confidence::Corroborated;
    }
    if let Some(theirs) = theirs {
        let Finding { reason, direction, drop_reason, next_step, .. } = theirs.clone();
        finding.reason = reason;
        finding.direction = direction;
        finding.drop_reason = drop_reason;
        finding.next_step = next_step;
    }
    merged.cause = Some(cause);
}

/// Asks the nodes that the findings so far blame for loss and that have not been asked yet.
pub async fn include_backends(
    fleet: &Fleet<'_>,
    survey: &mut Survey,
    request: &ReportRequest,
) -> Result<()> {
    let blamed = survey
        .reports
        .values()
        .flat_map(|reported| &reported.report.findings)
        .filter_map(backend_node);
    let asked = |node: &&str| {
        survey.reports.contains_key(*node)
            || survey.silent.iter().any(|silent| silent.node == *node)
    };
    let missing: BTreeSet<_> = blamed.filter(|node| !asked(node)).map(String::from).collect();
    let more = fleet.survey(Vec::from_iter(missing), request).await?;
    survey.reports.extend(more.reports);
    survey.silent.extend(more.silent);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use whydns_core::wire::packet::Transport;

    #[test]
    fn only_whole_and_matching_counts_prove_anything() {
        let claim = |sent| Claim {
            backend: [10, 0, 2, 4].into(),
            port: 53,
            transport: Transport::Udp,
            sources: vec![],
            seconds: (0, 9),
            sent,
            lost: 10,
        };
        let whole = Arrivals { complete: true, exact: true, ..Arrivals::default() };
        for (sent, seen, expected) in [
            (10, whole, Some(Cause::PathBlocked)),
            (10, Arrivals { complete: false, ..whole }, None),
            // Established flows go on being answered through a security group that blocks new ones.
            (60, Arrivals { arrived: 50, answered: 50, ..whole }, Some(Cause::PathBlocked)),
            (60, Arrivals { arrived: 60, answered: 60, ..whole }, Some(Cause::ReturnPathBlocked)),
            (10, Arrivals { arrived: 600, answered: 600, exact: false, ..whole }, None),
            (10, Arrivals { arrived: 3, answered: 3, ..whole }, None),
            (10, Arrivals { arrived: 10, dropped: 10, ..whole }, Some(Cause::DroppedOnBackendNode)),
            (10, Arrivals { arrived: 10, silent: 10, ..whole }, Some(Cause::SilentResolver)),
        ] {
            assert_eq!(conclude(&claim(sent), &seen), expected, "{seen:?}");
        }
    }
}
