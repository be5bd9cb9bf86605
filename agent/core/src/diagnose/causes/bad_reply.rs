//! A reply reached the client, but the client cannot use it, or need not accept it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    correlate::{Origin, Reply, Stage},
    diagnose::{
        evidence::{Blamed, Evidence, Impact, Subject, Words},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Ended, Judged, Leg, Outcome},
    },
};

/// What is wrong with a reply.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ReplyFlaw {
    /// It came from another address than the one that was asked.
    WrongSource,
    /// It is not valid DNS.
    Malformed,
    /// It is larger than its query offered to take. Some clients take it all the same, so this is
    /// never a query's verdict.
    Oversize,
}

pub(crate) fn judge(ended: &Ended<'_>, reply: &Reply) -> Option<Outcome> {
    let Ended { journey, facts, .. } = *ended;
    // Another TC program can still undo NAT after the last hook that whydns has on the node.
    let source_is_final = match reply.stage {
        Stage::InPod => true,
        Stage::Handed => journey.origin != Origin::Unseen && !facts.node.shares_tc,
        Stage::OnNode => false,
    };
    if source_is_final && reply.source != journey.asked.to {
        Some(Outcome::BadReply(ReplyFlaw::WrongSource))
    } else {
        reply.status.malformed.then_some(Outcome::BadReply(ReplyFlaw::Malformed))
    }
}

#[derive(Default)]
pub struct BadReplyRule;

impl Rule for BadReplyRule {
    type Reason = ReplyFlaw;
    type Detail = ();

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::BadReply(reason) = judged.outcome else { return None };
        Some(Clue::against(judged.journey.asked.to, reason))
    }

    fn observe_other(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let journey = judged.journey;
        let is_oversize = journey.reply.as_ref()?.status.size > journey.offered_size?;
        // The resolver's own node would only repeat what its clients' nodes say.
        (is_oversize && judged.leg != Leg::Server)
            .then(|| Clue::against(journey.asked.to, ReplyFlaw::Oversize))
    }

    fn is_only_a_notice(brief: &Brief<'_, Self>) -> bool {
        brief.reason == ReplyFlaw::Oversize
    }

    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        // Most replies are small, so only the same question can show that the large one is mended.
        let is_comparable = brief.reason != ReplyFlaw::Oversize
            || judged.journey.question == brief.case.example.question;
        is_comparable && brief.is_same_client_and_nameserver(judged)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        let example = &brief.case.example;
        let source = example.reply_source.unwrap_or(example.nameserver);
        Cause::from(BadReply {
            reason: brief.reason,
            server: brief.blamed(),
            source: source.ip,
            skipped_nat: brief.reason == ReplyFlaw::WrongSource && example.backend == Some(source),
            size: example.reply_status.size,
            offered_size: example.offered_size.unwrap_or_default(),
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BadReply {
    reason: ReplyFlaw,
    server: Blamed,
    /// The address that the latest reply came from.
    source: IpAddr,
    /// Whether that is the backend's own address, which the node should have translated back.
    skipped_nat: bool,
    /// The latest reply's size, and the size that its query offered to take.
    size: u16,
    offered_size: u16,
}

impl Evidence for BadReply {
    const REASONS: &[&str] = ReplyFlaw::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        Some(self.reason.into())
    }

    fn subject(record: &FindingRecord) -> Subject {
        Subject::of(record.nameserver)
    }

    fn variant(&self) -> &'static str {
        if self.skipped_nat { "skipped_nat" } else { "" }
    }

    fn words(&self, impact: &Impact) -> Words {
        let Self { server, source, .. } = self;
        let queries = impact.queries();
        match self.reason {
            ReplyFlaw::WrongSource => Words::new(
                format!(
                    "Replies to {queries} came from {source} instead of {server}, so the client \
                     discards them"
                ),
                self.wrong_source_step(impact.node()),
            ),
            ReplyFlaw::Malformed => Words::new(
                format!("{server} sent replies that are not valid DNS to {queries}"),
                "Capture one with `whydns trace --failures --pcap bad.pcapng`, and look for a \
                 middlebox or proxy that rewrites DNS",
            ),
            ReplyFlaw::Oversize => Words::new(
                format!(
                    "{server} sent more than was asked for to {queries}: {} bytes, where the query \
                     offered to take {}. A strict client, such as Go, fails on such a reply",
                    self.size, self.offered_size
                ),
                "The server must truncate such replies. Upgrade it or the proxy in front of it, or \
                 give the pod the dnsConfig option edns0 or use-vc",
            ),
        }
    }
}

impl BadReply {
    fn wrong_source_step(&self, node: &str) -> String {
        if !self.skipped_nat {
            return "Make the resolver answer from the address that it is asked on, by binding it \
                    to that address"
                .into();
        }
        let tables = if self.source.is_ipv4() { "iptables" } else { "ip6tables" };
        format!(
            "The reply skipped the node's NAT, as it does within a bridge without br_netfilter. On \
             {node}: `modprobe br_netfilter` and `sysctl -w net.bridge.bridge-nf-call-{tables}=1`"
        )
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const UNTRANSLATED: Step =
        Ask(Queries { backend: LOCAL_BACKEND, fate: AnsweredFrom(LOCAL_BACKEND), ..ONE });

    fn padded(query: &[u8], size: usize) -> Vec<u8> {
        let mut reply = build::reply(query, 0);
        reply.resize(size, 0);
        reply
    }

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "a reply from the backend's own address has skipped the node's NAT",
            steps: &[UNTRANSLATED],
            verdicts: &[("bad_reply/wrong_source", 1)],
            findings: &["+bad_reply/wrong_source"],
        },
        Scenario {
            name: "a reply from a third address is the resolver's doing",
            steps: &[Ask(Queries { fate: AnsweredFrom("10.0.2.99:53"), ..ONE })],
            verdicts: &[("bad_reply/wrong_source", 1)],
            findings: &["+bad_reply/wrong_source"],
        },
        Scenario {
            name: "the source is not judged where another TC program may still rewrite it",
            steps: &[Given(|facts, _| facts.node.shares_tc = true), UNTRANSLATED],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
        Scenario {
            name: "a reply whose records do not fit in it is malformed",
            steps: &[Ask(Queries { fate: CutShort { marked_truncated: false }, ..ONE })],
            verdicts: &[("bad_reply/malformed", 1)],
            findings: &["+bad_reply/malformed"],
        },
        Scenario {
            name: "a reply of over 512 bytes to a query without EDNS is a notice, and still an answer",
            steps: &[Ask(Queries { fate: Replied(|query| padded(query, 700)), ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &["~bad_reply/oversize"],
        },
        Scenario {
            name: "a reply of exactly 512 bytes is fine",
            steps: &[Ask(Queries { fate: Replied(|query| padded(query, 512)), ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
        Scenario {
            name: "a reply that says that it is truncated is fine",
            steps: &[Ask(Queries { fate: CutShort { marked_truncated: true }, ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
