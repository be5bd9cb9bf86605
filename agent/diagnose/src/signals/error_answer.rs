//! Describes an error that a resolver answered with.

use whydns_core::observe::{
    ErrorCode, Impact, Leg,
    rules::error_answer::{ErrorAnswer, ErrorSource},
};

use super::{Circumstances, Describe, Words};
use crate::model::Stage;

impl Describe for ErrorAnswer {
    fn describe(&self, impact: &Impact) -> Words {
        if self.is_by_policy {
            return Words::new(
                format!(
                    "{} {} REFUSED on {} without leaving it, as Cilium's DNS proxy does for a name \
                     that no policy allows",
                    impact.queries(),
                    impact.were(),
                    impact.node()
                ),
                "Add the names that `whydns trace --failures` shows to the dns rules of these pods' \
                 CiliumNetworkPolicy. `cilium-dbg monitor --type l7` shows each denial",
            );
        }
        let code = match self.reason {
            ErrorCode::Other => "an error".into(),
            code => <&str>::from(code).to_uppercase(),
        };
        let next_step = match (self.reason, self.leg) {
            (ErrorCode::Servfail, Leg::Client | Leg::Server) if self.is_in_cluster => {
                "These names are in the cluster and need no upstream, so the resolver likely cannot \
                 reach the API server. Read its log, and check its way to the kubernetes Service"
                    .into()
            }
            (ErrorCode::Servfail, Leg::Client | Leg::Server) => format!(
                "The path to the resolver works; it could not get the answer. Trace on {} and \
                 look at the upstream leg, or read the resolver's log",
                self.backend.host()
            ),
            (ErrorCode::Refused, _) => "The resolver does not serve this client or this zone: \
                 check its ACLs and forwarding rules"
                .into(),
            _ => "The path works, so read the resolver's log; `whydns trace --failures` shows the \
                  names"
                .into(),
        };
        let why =
            self.extended_error.map(|code| format!(" ({})", meaning_of(code))).unwrap_or_default();
        let words = Words::new(
            format!("{} answered {code} to {}{why}", self.server, impact.queries()),
            next_step,
        );
        match self.source {
            Some(source) => reword(source, words, impact.node()),
            None => words,
        }
    }

    fn stage(&self, impact: &Impact) -> Option<Stage> {
        Some(match self.source {
            _ if self.is_by_policy => Stage::Proxy,
            Some(ErrorSource::PassedOn(_) | ErrorSource::SilenceOf(_) | ErrorSource::Cache) => {
                Stage::Upstream
            }
            // Unless the resolver's node shows where an outside name's error came from, either could have made it.
            None if impact.hints.is_outside && impact.server_stage() != Stage::Upstream => {
                return None;
            }
            _ => impact.server_stage(),
        })
    }

    fn is_cause(&self) -> bool {
        self.is_by_policy
    }
}

/// What an Extended DNS Error says, by the codes of RFC 8914.
fn meaning_of(extended_error: u16) -> String {
    let meaning = match extended_error {
        1 | 2 | 5..=12 => "DNSSEC validation failed",
        3 | 19 => "only a stale answer was left",
        13 => "the error was cached",
        14 => "the server is not ready",
        15..=17 => "the name is blocked by policy",
        18 => "this client is prohibited",
        20 => "the server does not recurse for this client",
        22 => "none of the name's own servers could be reached",
        23 => "the server met a network error",
        _ => return format!("extended error {extended_error}"),
    };
    format!("extended error {extended_error}: {meaning}")
}

/// Adds to a finding's words where its latest error came from.
fn reword(source: ErrorSource, words: Words, node: &str) -> Words {
    let (seen, next_step) = match source {
        ErrorSource::PassedOn(upstream) => (
            format!("It passed the latest on from its upstream {upstream}"),
            format!("The error is the upstream's: try `dig @{upstream}` for that name on {node}"),
        ),
        ErrorSource::SilenceOf(upstream) => (
            format!("For the latest it had asked its upstream {upstream}, which did not reply"),
            format!("Try `dig @{upstream}` for that name on {node}, and for another name"),
        ),
        ErrorSource::Despite(upstream) => (
            format!("For the latest its upstream {upstream} had answered well"),
            "The resolver made the error itself, so read its log".into(),
        ),
        ErrorSource::Cache => {
            ("The latest was an upstream's, from its cache".into(), words.next_step)
        }
        ErrorSource::ClusterZone => {
            ("It asked no upstream about the latest".into(), words.next_step)
        }
    };
    Words::new(format!("{}. {seen}", words.seen), next_step)
}
