//! Tests that every cause has a scenario, an entry in the docs and, if it is a fault, an alert.

use strum::{IntoEnumIterator, VariantNames};
use whydns_core::{
    observe::{
        NoVerdict, Verdict,
        rules::{Kind, Severity, blind_spot::BlindCode},
    },
    phrases::title,
    testing::scenario::Scenario,
};

use super::{check, verdicts};
use crate::causes;

const DOCS: &str = include_str!("../../../../docs/findings.md");
const ALERTS: &str = include_str!("../../../../deploy/chart/files/alerts.yaml");

/// Every title that a kind or a verdict with these reasons can have.
fn titles(word: &str, reasons: &[&str]) -> Vec<String> {
    match reasons {
        [] => vec![title(word, None)],
        _ => reasons.iter().map(|reason| title(word, Some(reason))).collect(),
    }
}

/// A failing verdict has the reasons of the kind that has its name, except that an oversize reply is
/// still `ok`.
fn reasons_of(verdict: Verdict) -> &'static [&'static str] {
    match verdict {
        Verdict::Ok => &[],
        Verdict::Unanswered => NoVerdict::VARIANTS,
        Verdict::BadReply => &["wrong_source", "malformed"],
        _ => Kind::iter().find(|kind| kind.to_string() == verdict.to_string()).unwrap().reasons(),
    }
}

#[test]
fn every_kind_and_reason_opens_in_a_scenario_of_its_own_file() {
    for kind in Kind::iter().filter(|&kind| kind != Kind::Misconfiguration) {
        for title in titles(kind.into(), kind.reasons()) {
            let is_opening = |news: &&str| news.strip_prefix(['+', '~']) == Some(&title);
            let opens = |scenario: &Scenario| scenario.findings.iter().any(is_opening);
            assert!(kind.scenarios().iter().any(opens), "no scenario in {kind}.rs opens {title}");
        }
    }
}

#[test]
fn every_verdict_and_reason_is_given_in_a_scenario() {
    let scenarios = Kind::iter().flat_map(Kind::scenarios).chain(verdicts::SCENARIOS);
    let given: Vec<_> =
        scenarios.flat_map(|scenario| scenario.verdicts).map(|(title, _)| *title).collect();
    for verdict in Verdict::iter() {
        for title in titles(verdict.into(), reasons_of(verdict)) {
            assert!(given.contains(&title.as_str()), "no scenario has the verdict {title}");
        }
    }
}

#[test]
fn every_kind_has_a_section_in_the_docs_that_names_each_of_its_reasons() {
    for kind in Kind::iter() {
        let heading = format!("{kind}\n");
        let section = DOCS.split("\n## ").find(|section| section.starts_with(&heading));
        let section = section.unwrap_or_else(|| panic!("docs/findings.md has no `## {kind}`"));
        for reason in kind.reasons() {
            let is_named = section.contains(&format!("`{reason}`"));
            assert!(is_named, "docs/findings.md does not name `{reason}` under {kind}");
        }
    }
}

#[test]
fn the_docs_begin_with_every_verdict() {
    let introduction = DOCS.split("\n## ").next().unwrap();
    for word in Verdict::iter().map(<&str>::from).chain(NoVerdict::VARIANTS.iter().copied()) {
        assert!(introduction.contains(&format!("`{word}`")), "docs/findings.md lacks `{word}`");
    }
}

#[test]
fn faults_and_blind_spots_have_alerts_that_link_to_their_docs() {
    for kind in Kind::iter() {
        let has_alert = ALERTS.contains(&format!("findings.md#{kind}\n"));
        // Only a command detects a wrong setting, so no metric has one.
        let needs_alert = (kind.severity() == Severity::Fault && kind != Kind::Misconfiguration)
            || kind == Kind::BlindSpot;
        assert_eq!(has_alert, needs_alert, "the alert for {kind}");
    }
}

#[test]
fn a_blind_spot_alerts_only_if_it_hides_outcomes() {
    for code in BlindCode::iter() {
        assert_eq!(ALERTS.contains(<&str>::from(code)), code.hides_outcomes(), "{code}");
    }
}

#[test]
fn every_cause_has_a_row_in_the_docs() {
    for code in causes::CODES {
        assert!(
            DOCS.contains(&format!("\n| `{code}` |")),
            "docs/findings.md has no row for `{code}`"
        );
    }
}

#[test]
fn each_kinds_scenarios_hold_and_are_worded_as_reviewed() {
    for kind in Kind::iter().filter(|kind| !kind.scenarios().is_empty()) {
        let words = check(kind.scenarios());
        insta::with_settings!({snapshot_path => "../signals/snapshots", prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!(kind.to_string(), words);
        });
    }
}
