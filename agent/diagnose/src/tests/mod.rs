//! Plays the core's scenarios, and checks what is said of them.

mod contrast;
mod coverage;
mod detours;
mod environments;
mod verdicts;

use std::collections::BTreeMap;

use whydns_core::{
    observe::{FindingState, Observation},
    testing::{
        rig::Rig,
        scenario::{Scenario, play},
    },
};

use crate::describe;

/// Plays each scenario on a new node and asserts what it expects. It returns the words of the
/// findings that opened, for a snapshot.
fn check(scenarios: &[Scenario]) -> String {
    let mut text = String::new();
    let mut failures = String::new();
    for scenario in scenarios {
        let name = scenario.name;
        let mut rig = Rig::default();
        play(&mut rig, scenario.steps);

        let opened = rig.heard.observations.iter().filter(|it| it.state == FindingState::Open);
        for observation in opened {
            let record = describe(observation);
            text += &format!(
                "# {name}\n{} ({}, {}, {})\nseen: {}\nnext: {}\n\n",
                record.title(),
                record.severity(),
                record.confidence,
                record.stage.as_ref().map_or("no stage".into(), ToString::to_string),
                record.message,
                record.next_step
            );
            // A command must find the same words in the observation that an agent sends it.
            let sent = serde_json::to_string(observation).unwrap();
            let received: Observation = serde_json::from_str(&sent).unwrap();
            assert_eq!(describe(&received), record, "{name}");
        }

        let verdicts = rig.verdicts();
        let mut counts = BTreeMap::new();
        for verdict in &verdicts {
            *counts.entry(verdict.as_str()).or_default() += 1;
        }
        let expected = BTreeMap::from_iter(scenario.verdicts.iter().copied());
        let news = rig.news();
        if counts != expected || news != scenario.findings {
            failures += &format!("\n{name}\n  gave {counts:?} and {news:?}");
        }
    }
    assert!(failures.is_empty(), "some scenarios expect something else:{failures}");
    text
}
