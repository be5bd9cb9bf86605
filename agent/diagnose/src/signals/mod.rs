//! Says in words what each kind of signal has seen, and at which stage.
//!
//! The words state only what was seen, and call what is inferred "likely". They contain no name but
//! those in the configuration: findings go to logs and Events, which more people may read than may trace.

mod allowance_exceeded;
mod bad_reply;
mod blind_spot;
mod circumstances;
mod dropped_on_node;
mod error_answer;
mod lookup_failed;
mod lost_in_network;
mod opaque;
mod path_blocked;
mod resolver_unavailable;
mod search_path;
mod service_not_programmed;
mod slow_resolver;
mod stale_backend;
mod stopped_resolving;
mod unanswered;
mod wrong_answer;
mod wrong_nameserver;

use whydns_core::observe::{Impact, rules::Signal};

use crate::model::Stage;

pub use self::{
    blind_spot::remedy,
    circumstances::{Circumstances, detour_sentence, shared_words, split_in_words, split_sentence},
    dropped_on_node::conntrack_step,
    lookup_failed::{miss_words, miss_words_after},
    stopped_resolving::last_resolved,
};

pub trait Describe {
    /// What was seen, and the next step if no cause knows a better one.
    fn describe(&self, impact: &Impact) -> Words;

    /// Where the fault lies, if the signal shows that.
    fn stage(&self, impact: &Impact) -> Option<Stage>;

    /// Whether what was seen is itself the cause, so that nothing is left to find out.
    fn is_cause(&self) -> bool {
        true
    }
}

#[derive(Clone, Debug, Default)]
pub struct Words {
    pub seen: String,
    /// A guess at the cause. It is kept apart so that better evidence can replace it.
    pub guess: Option<&'static str>,
    pub next_step: String,
}

impl Words {
    pub fn new(seen: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self { seen: seen.into(), guess: None, next_step: next_step.into() }
    }
}

pub fn describer_of(signal: &Signal) -> &dyn Describe {
    match signal {
        Signal::AllowanceExceeded(it) => it,
        Signal::BadReply(it) => it,
        Signal::BlindSpot(it) => it,
        Signal::DroppedOnNode(it) => it,
        Signal::ErrorAnswer(it) => it,
        Signal::LookupFailed(it) => it,
        Signal::LostInNetwork(it) => it,
        Signal::Misconfiguration(it) => it,
        Signal::Opaque(it) => it,
        Signal::PathBlocked(it) => it,
        Signal::ResolverUnavailable(it) => it,
        Signal::SearchPath(it) => it,
        Signal::ServiceNotProgrammed(it) => it,
        Signal::SlowResolver(it) => it,
        Signal::StaleBackend(it) => it,
        Signal::StoppedResolving(it) => it,
        Signal::Unanswered(it) => it,
        Signal::WrongAnswer(it) => it,
        Signal::WrongNameserver(it) => it,
    }
}
