//! Finds where lost queries ended, from the counts of the backend's agent.
//!
//! From the client's node, four causes look alike: a blocked path, a blocked return path, a drop on the
//! backend's node, and a resolver that does not answer.

use jiff::SignedDuration;
use whydns_core::{
    facts::BackendRef,
    history::{Arrivals, Claim, NodeReport, SKEW},
    observe::{
        NetworkLoss, Observation,
        rules::{Kind, Signal},
    },
};

use super::{reader::Reader, survey::NodeView};
use crate::model::{Clients, LossCause};

/// The margin that claims leave for the difference between two nodes' clocks.
const MAX_SKEW: SignedDuration = SignedDuration::from_secs(SKEW);

/// What the agent on a backend's node saw of the queries that another node lost.
#[derive(Clone, Copy)]
pub struct Loss<'a> {
    pub cause: LossCause,
    pub lost: u64,
    /// How many of those the cause accounts for, which is more than half.
    pub explained: u64,
    pub backend: &'a BackendRef,
    /// The backend's node's own observation of those queries, which has the details.
    pub counterpart: Option<&'a Observation>,
}

impl<'a> Loss<'a> {
    pub fn locate(
        observation: &'a Observation,
        client: &NodeView<'a>,
        reader: &Reader<'a>,
    ) -> Option<Self> {
        let is_loss = match &observation.signal {
            Signal::LostInNetwork(signal) => signal.reason == NetworkLoss::NoReply,
            signal => signal.kind() == Kind::PathBlocked,
        };
        if !is_loss {
            return None;
        }
        let backend = observation.impact.backend.as_ref()?;
        let claim = client.report.claims.iter().find(|claim| {
            claim.backend == backend.ip
                && claim.transport.known() == observation.impact.transport
                && (observation.is_open() || claim.seconds.0 <= observation.time.as_second())
        })?;
        let (seen, theirs) = arrivals(claim, client, backend.node.as_deref()?, reader)?;
        let (cause, explained) = conclude(claim, seen)?;
        Some(Self {
            cause,
            lost: claim.lost,
            explained: explained.min(claim.lost),
            backend,
            counterpart: counterpart(observation, cause, theirs),
        })
    }

    /// Whether the queries got as far as the backend's node.
    pub fn arrived(&self) -> bool {
        self.cause != LossCause::PathBlocked
    }

    /// Whether the fault is on the backend's node, and not in the network.
    pub fn is_at_the_backend(&self) -> bool {
        matches!(self.cause, LossCause::DroppedOnBackendNode | LossCause::SilentResolver)
    }
}

/// What the agent on the node `server` saw of a claim's queries, with that node's report. It is `None`
/// if the two nodes' clocks are too far apart for their counts to be compared.
pub fn arrivals<'a>(
    claim: &Claim,
    client: &NodeView<'_>,
    server: &str,
    reader: &Reader<'a>,
) -> Option<(&'a Arrivals, &'a NodeReport)> {
    let theirs = reader.report_at_hand(server, Clients::All)?;
    let (our_least, our_most) = client.clock_bounds;
    let (their_least, their_most) = theirs.clock_bounds;
    if our_least.saturating_sub(their_most) > MAX_SKEW
        || their_least.saturating_sub(our_most) > MAX_SKEW
    {
        reader.note_unread(format!("the clocks of {} and {server} are over a second apart, so their counts cannot be compared", client.node));
        return None;
    }
    Some((reader.arrivals(server, claim).ok()?, &theirs.report))
}

/// What the two agents' counts prove, if anything, and of how many queries.
fn conclude(claim: &Claim, seen: &Arrivals) -> Option<(LossCause, u64)> {
    let not_lost = claim.sent.saturating_sub(claim.lost);
    // The clocks differ, so a few queries that were not lost can fall on either side of the edge of the
    // claim's seconds.
    let slack = if not_lost > 0 { claim.lost / 20 } else { 0 };
    if seen.complete && seen.arrived <= not_lost.saturating_add(slack) {
        return Some((LossCause::PathBlocked, claim.lost));
    }
    let fates = [
        (LossCause::DroppedOnBackendNode, seen.dropped),
        (LossCause::SilentResolver, seen.silent),
        (LossCause::ReturnPathBlocked, seen.answered.saturating_sub(not_lost)),
    ];
    fates.into_iter().find(|(_, count)| seen.exact && *count > claim.lost / 2)
}

/// The observation in the report of the backend's node that is about the same queries as `ours`. That
/// node has one only if the fault is its own.
fn counterpart<'a>(
    ours: &Observation,
    cause: LossCause,
    report: &'a NodeReport,
) -> Option<&'a Observation> {
    let kind = match cause {
        LossCause::SilentResolver => Kind::ResolverUnavailable,
        LossCause::DroppedOnBackendNode => Kind::DroppedOnNode,
        LossCause::PathBlocked | LossCause::ReturnPathBlocked => return None,
    };
    report.observations.iter().find(|theirs| {
        let overlaps = ours.is_open()
            || (theirs.impact.since <= ours.time && ours.impact.since <= theirs.time);
        theirs.signal.kind() == kind
            && theirs.state == ours.state
            && theirs.impact.destination() == ours.impact.destination()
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
