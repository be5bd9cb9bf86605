//! A reply reached the client, but the client cannot use it, or need not accept it.
//!
//! Where another TC program may undo NAT after whydns's hook, the source is judged only by the hook inside the
//! pod. Without that hook a wrong source is missed.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use strum::VariantNames;

use super::{
    rule::{CaseView, Event, Proof, Rule, RuleContext, RuleMatch},
    signal::{Server, SignalData, Subject},
};
use crate::observe::{
    impact::Impact,
    verdict::{Judged, Leg, Outcome, ReplyFlaw},
};

#[derive(Default)]
pub struct BadReplyRule;

impl Rule for BadReplyRule {
    type Reason = ReplyFlaw;
    type Detail = ();
    type Signal = BadReply;

    #[inline(always)]
    fn observe(&mut self, event: Event<'_>, _: &RuleContext<'_>) -> Option<RuleMatch<Self>> {
        match event {
            Event::Failure(judged) if let Outcome::BadReply(reason) = judged.outcome => {
                Some(RuleMatch::against(judged.journey.asked.to, reason))
            }
            // The resolver's own node would only repeat what its clients' nodes say.
            Event::Other(Judged { journey, leg, .. }) if *leg != Leg::Server => {
                let is_oversize = journey.reply.as_ref()?.status.size > journey.offered_size?;
                is_oversize.then(|| RuleMatch::against(journey.asked.to, ReplyFlaw::Oversize))
            }
            _ => None,
        }
    }

    fn proof(view: &CaseView<'_, Self>) -> Proof {
        if view.reason == ReplyFlaw::Oversize { Proof::Notice } else { Proof::Full }
    }

    fn is_same_traffic(view: &CaseView<'_, Self>, judged: &Judged<'_>) -> bool {
        // Most replies are small, so only the same question can show that the large one is mended.
        let is_comparable = view.reason != ReplyFlaw::Oversize
            || judged.journey.question == view.case.example.question;
        is_comparable && view.is_same_client_and_nameserver(judged)
    }

    fn signal(view: &CaseView<'_, Self>) -> BadReply {
        let example = &view.case.example;
        let source = example.reply_source.unwrap_or(example.nameserver);
        BadReply {
            reason: view.reason,
            server: view.named_server(),
            source: source.ip,
            skipped_nat: view.reason == ReplyFlaw::WrongSource && example.backend == Some(source),
            size: example.reply_status.size,
            offered_size: example.offered_size.unwrap_or_default(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct BadReply {
    pub reason: ReplyFlaw,
    pub server: Server,
    /// The address that the latest reply came from.
    pub source: IpAddr,
    /// Whether that is the backend's own address, which the node should have translated back.
    pub skipped_nat: bool,
    /// The latest reply's size, and the size that its query offered to take.
    pub size: u16,
    pub offered_size: u16,
}

impl SignalData for BadReply {
    const REASONS: &[&str] = ReplyFlaw::VARIANTS;

    fn reason(&self) -> Option<&str> {
        Some(self.reason.into())
    }

    fn subject(&self, impact: &Impact) -> Subject {
        Subject::Nameserver(impact.nameserver)
    }

    fn variant(&self) -> &'static str {
        if self.skipped_nat { "skipped_nat" } else { "" }
    }
}

#[cfg(any(test, feature = "testing"))]
pub mod tests {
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
