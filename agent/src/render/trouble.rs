//! Says what kind of trouble a finding or a query has, in the words that Kubernetes' users have for it.

use whydns_core::{
    observe::{Leg, Verdict, rules::Kind},
    record::Query,
};
use whydns_diagnose::model::Finding;

/// A clause, such as "a node drops DNS packets".
pub fn clause(finding: &Finding) -> String {
    let Some(kind) = finding.kind.known() else { return finding.title() };
    let is_silence = matches!(kind, Kind::PathBlocked | Kind::LostInNetwork | Kind::Unanswered);
    if let Some(upstream) =
        finding.nameserver.filter(|_| is_silence && finding.leg == Some(Leg::Upstream.into()))
    {
        return format!("cluster DNS gets no reply from its upstream {upstream}");
    }
    match (kind, finding.reason.as_deref()) {
        (Kind::Misconfiguration, _) => "a setting breaks DNS",
        (Kind::WrongNameserver, _) => "queries go to the wrong nameserver",
        (Kind::ResolverUnavailable, Some("no_endpoints")) => "cluster DNS has no ready pod",
        (Kind::ResolverUnavailable, _) => "a DNS server does not answer",
        (Kind::StaleBackend, _) => "queries still go to a DNS pod that has gone",
        (Kind::DroppedOnNode, _) => "a node drops DNS packets",
        (Kind::BadReply, _) => "DNS replies cannot be used",
        (Kind::ServiceNotProgrammed, _) => "a node has no rules for the DNS Service",
        (Kind::PathBlocked, _) => "queries to a DNS server are blocked",
        (Kind::AllowanceExceeded, _) => "a node is over its cloud's limit on packets",
        (Kind::LostInNetwork, _) => "queries are lost in the network",
        (Kind::Unanswered, _) => "queries get no reply",
        (Kind::SlowResolver, _) => "DNS is slow",
        (Kind::ErrorAnswer, _) => "DNS answers with errors",
        (Kind::WrongAnswer, _) => "DNS gives wrong answers",
        (Kind::StoppedResolving, _) => "names have stopped resolving",
        (Kind::LookupFailed, _) => "lookups find no address",
        (Kind::SearchPath, _) => "the search list wastes queries",
        (Kind::BlindSpot, _) => "whydns cannot see everything",
    }
    .into()
}

/// The same with a capital, to head a finding.
pub fn heading(finding: &Finding) -> String {
    let mut text = clause(finding);
    if let Some(first) = text
        .get_mut(..1)
        .filter(|_| finding.kind.known().is_some() && finding.kind != Kind::BlindSpot)
    {
        first.make_ascii_uppercase();
    }
    text
}

/// What became of a query, such as "dropped by a firewall rule".
pub fn fate(query: &Query) -> String {
    let Some(verdict) = query.verdict.known() else { return query.title() };
    match (verdict, query.reason.as_deref().unwrap_or_default()) {
        (Verdict::Ok, _) => "answered",
        (Verdict::WrongNameserver, _) => "wrong nameserver",
        (Verdict::ResolverUnavailable, "no_endpoints") => "no DNS pod is ready",
        (Verdict::ResolverUnavailable, "not_listening") => "nothing listens there",
        (Verdict::ResolverUnavailable, "overloaded") => "server overloaded",
        (Verdict::ResolverUnavailable, _) => "server never answered",
        (Verdict::StaleBackend, _) => "sent to a pod that has gone",
        (Verdict::DroppedOnNode, "netfilter") => "dropped by a firewall rule",
        (Verdict::DroppedOnNode, "tc") => "dropped by a TC program",
        (Verdict::DroppedOnNode, "socket") => "send refused",
        (Verdict::DroppedOnNode, "routing") => "dropped by routing",
        (Verdict::DroppedOnNode, "neighbour") => "next hop unreachable",
        (Verdict::DroppedOnNode, "link_down") => "link down",
        (Verdict::DroppedOnNode, "conntrack_full") => "conntrack table full",
        (Verdict::DroppedOnNode, "conntrack_race") => "lost in a conntrack race",
        (Verdict::DroppedOnNode, "checksum") => "bad checksum",
        (Verdict::DroppedOnNode, "fragment") => "fragment dropped",
        (Verdict::DroppedOnNode, _) => "dropped on the node",
        (Verdict::BadReply, "wrong_source") => "reply from another address",
        (Verdict::BadReply, _) => "unusable reply",
        (Verdict::ErrorAnswer, _) => "error",
        (Verdict::ServiceNotProgrammed, _) => "no rules for the Service",
        (Verdict::LostInNetwork, "icmp_unreachable") => "ICMP unreachable",
        (Verdict::LostInNetwork, _) => "left the node, no reply",
        (Verdict::Unanswered, "capture_loss") => "unknown: events were lost",
        (Verdict::Unanswered, "stopped") => "unknown: cut short",
        (Verdict::Unanswered, _) => "no reply seen",
    }
    .into()
}
