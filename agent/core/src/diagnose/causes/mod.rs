//! Everything that whydns can diagnose, with one file for each kind of finding.
//!
//! A file holds all that there is to know about its kind: its reasons, how a query is recognised,
//! the [`Rule`](super::rule::Rule) that gathers queries into cases, the
//! [`Evidence`](super::evidence::Evidence) with its words, and the scenarios that test them.

#[cfg(test)]
mod coverage;
mod register;

// Each line names a file, its evidence, and its rule if it has one of its own. Findings are listed
// in this order, so a kind goes before those that it could cause.
register::causes! {
    wrong_nameserver::WrongNameserver by WrongNameserverRule,
    resolver_unavailable::ResolverUnavailable by ResolverUnavailableRule,
    stale_backend::StaleBackend by StaleBackendRule,
    dropped_on_node::DroppedOnNode by DroppedOnNodeRule,
    bad_reply::BadReply by BadReplyRule,
    service_not_programmed::ServiceNotProgrammed by ServiceNotProgrammedRule,
    path_blocked::PathBlocked by PathBlockedRule,
    allowance_exceeded::AllowanceExceeded by AllowanceRule,
    lost_in_network::LostInNetwork by LossRule,
    unanswered::Unanswered by UnansweredRule,
    slow_resolver::SlowResolver by SlowResolverRule,
    error_answer::ErrorAnswer by ErrorAnswerRule,
    wrong_answer::WrongAnswer by WrongAnswerRule,
    lookup_failed::LookupFailed by LookupFailedRule,
    search_path::SearchPath by SearchPathRule,
    blind_spot::BlindSpot,
}
