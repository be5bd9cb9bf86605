//! A journey and the known facts give a verdict; verdicts over time give findings.
//!
//! [`judge`] is the first step and [`Findings`] the second. Neither reads a clock or does I/O.

mod advice;
mod answering;
mod blind;
mod case;
pub(crate) mod finding;
mod findings;
mod nameserver;
mod paths;
mod search;
mod verdict;

pub use advice::misconfigured;
pub use blind::{BlindCode, BlindSpot};
pub use case::Asker;
pub use finding::{Finding, Kind};
pub use findings::{Change, Findings, Update};
pub use nameserver::{misdirection, wrongly_given};
pub use verdict::{Judged, Leg, Reason, Verdict, judge};

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn everything_that_can_be_said_is_documented_and_every_fault_has_an_alert() {
        let docs = include_str!("../../../../docs/findings.md");
        let alerts = include_str!("../../../../deploy/chart/files/alerts.yaml");
        for kind in Kind::iter() {
            assert!(docs.contains(&format!("\n## {kind}\n")), "{kind}");
            assert_eq!(
                alerts.contains(&format!("findings.md#{kind}\n")),
                kind != Kind::SearchPath,
                "{kind}"
            );
        }
        let words = Verdict::iter().map(<&str>::from).chain(Reason::iter().map(Into::into));
        for word in words.chain(BlindCode::iter().map(Into::into)) {
            assert!(docs.contains(&format!("`{word}`")), "{word}");
        }
        for code in BlindCode::iter() {
            assert_eq!(alerts.contains(<&str>::from(code)), code.hides_outcomes(), "{code}");
        }
    }
}
