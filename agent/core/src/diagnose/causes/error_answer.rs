//! The path works, but the resolver answered with an error.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

use super::Cause;
use crate::{
    correlate::Reply,
    diagnose::{
        evidence::{Blamed, Evidence, Impact, Subject, Words},
        published::FindingRecord,
        rule::{Brief, Clue, Rule, Scene},
        verdict::{Judged, Leg, Outcome},
    },
    facts::BackendRef,
    wire::dns::Rcode,
};

/// The reply code of an error.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[derive(Deserialize, Serialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ErrorCode {
    Servfail,
    Refused,
    Formerr,
    Notimp,
    Other,
}

pub(crate) fn judge(reply: &Reply) -> Option<Outcome> {
    Some(Outcome::ErrorAnswer(match reply.status.rcode? {
        // A client that gets BADCOOKIE simply asks again with the server's cookie.
        Rcode::NOERROR | Rcode::NXDOMAIN | Rcode::BADCOOKIE => return None,
        Rcode::SERVFAIL => ErrorCode::Servfail,
        Rcode::REFUSED => ErrorCode::Refused,
        Rcode::FORMERR => ErrorCode::Formerr,
        Rcode::NOTIMP => ErrorCode::Notimp,
        _ => ErrorCode::Other,
    }))
}

#[derive(Default)]
pub struct ErrorAnswerRule;

impl Rule for ErrorAnswerRule {
    type Reason = ErrorCode;
    type Detail = ();

    fn observe_failure(&mut self, judged: &Judged<'_>, _: &Scene<'_>) -> Option<Clue<Self>> {
        let Outcome::ErrorAnswer(reason) = judged.outcome else { return None };
        Some(Clue::against(judged.journey.asked.to, reason))
    }

    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        brief.is_same_client_and_nameserver(judged)
    }

    fn conclude(brief: &Brief<'_, Self>) -> Cause {
        Cause::from(ErrorAnswer {
            reason: brief.reason,
            server: brief.blamed(),
            backend: brief.destination(),
            leg: brief.case.example.leg,
        })
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ErrorAnswer {
    reason: ErrorCode,
    server: Blamed,
    backend: BackendRef,
    leg: Leg,
}

impl Evidence for ErrorAnswer {
    const REASONS: &[&str] = ErrorCode::VARIANTS;

    fn reason(&self) -> Option<&'static str> {
        Some(self.reason.into())
    }

    /// The resolver that answered. A client's node knows cluster DNS by its Service's address and a
    /// DNS pod's node by the pod's, so all of those count as one resolver.
    fn subject(record: &FindingRecord) -> Subject {
        match &record.backend {
            Some(backend) if backend.pod.is_some() => Subject::default(),
            _ => Subject::of(record.nameserver),
        }
    }

    fn words(&self, impact: &Impact) -> Words {
        let code = match self.reason {
            ErrorCode::Other => "an error".into(),
            code => <&str>::from(code).to_uppercase(),
        };
        let next_step = match (self.reason, self.leg) {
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
        Words::new(format!("{} answered {code} to {}", self.server, impact.queries()), next_step)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use crate::testing::scenario::prelude::*;

    const fn answered(rcode: u8) -> Step {
        Ask(Queries { fate: Answered(rcode), ..ONE })
    }

    pub const SCENARIOS: &[Scenario] = &[
        Scenario {
            name: "SERVFAIL points to the upstream leg, until the pod gets an answer",
            steps: &[Given(kubernetes), answered(2), Wait(200), Ask(ONE), Wait(8000)],
            verdicts: &[("error_answer/servfail", 1), ("ok", 1)],
            findings: &["+error_answer/servfail", "-error_answer/servfail"],
        },
        Scenario {
            name: "SERVFAIL on the upstream leg points to that resolver's log",
            steps: &[
                Given(kubernetes),
                Ask(Queries { pod: RESOLVER_POD, fate: Answered(2), ..direct(VPC_RESOLVER) }),
            ],
            verdicts: &[("error_answer/servfail", 1)],
            findings: &["+error_answer/servfail"],
        },
        Scenario {
            name: "each other error is a finding of its own",
            steps: &[answered(5), answered(1), answered(4), answered(9)],
            verdicts: &[
                ("error_answer/formerr", 1),
                ("error_answer/notimp", 1),
                ("error_answer/other", 1),
                ("error_answer/refused", 1),
            ],
            findings: &[
                "+error_answer/refused",
                "+error_answer/formerr",
                "+error_answer/notimp",
                "+error_answer/other",
            ],
        },
        Scenario {
            name: "a name that does not exist is no error",
            steps: &[Ask(Queries { fate: NXDOMAIN, ..ONE })],
            verdicts: &[("ok", 1)],
            findings: &[],
        },
    ];
}
