//! Words an answer for a command of the first release, which fails on a kind that it does not know.
//!
//! Every later command keeps such words, and says so with [`super::api::READS_HEADER`].

use whydns_core::diagnose::{FindingRecord, Kind};

/// The kinds that the first release knows.
const KINDS: [Kind; 13] = [
    Kind::WrongNameserver,
    Kind::ResolverUnavailable,
    Kind::StaleBackend,
    Kind::DroppedOnNode,
    Kind::BadReply,
    Kind::ServiceNotProgrammed,
    Kind::PathBlocked,
    Kind::AllowanceExceeded,
    Kind::LostInNetwork,
    Kind::SlowResolver,
    Kind::ErrorAnswer,
    Kind::SearchPath,
    Kind::BlindSpot,
];

/// Sends a finding of a later kind as a blind spot, whose words that command prints as they are.
pub fn adapt(record: &mut FindingRecord) {
    if !KINDS.iter().any(|kind| record.kind == *kind) {
        record.kind = Kind::BlindSpot.into();
    }
}
