//! Diagnoses the evidence of the faults that `xtask/src/cluster/breakage` made on the test cluster. Each
//! file's name has the kind with its seed, the stage that was broken, and the cause if whydns should know it.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use whydns_core::{health::Health, wire::dns::Qtype};
use whydns_diagnose::{
    model::{Aspect, Diagnosis, Ending, Inspection, Trial, Unread},
    redact::redact,
};

use crate::{render::answer::Layout, saved::Gathered};

struct Recorded {
    kind: String,
    stage: String,
    cause: String,
    saved: Gathered,
}

pub fn unpacked(path: &Path) -> Gathered {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    io::copy(&mut flate2::read::GzDecoder::new(File::open(path).unwrap()), &mut file).unwrap();
    Gathered::load(file.path()).unwrap()
}

fn all() -> Vec<Recorded> {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/tests/faults")).unwrap();
    let mut paths = Vec::from_iter(files.map(|file| file.unwrap().path()));
    paths.sort();
    assert!(paths.len() >= 200);
    let each = paths.iter().map(|path| {
        let mut parts =
            path.file_name().unwrap().to_str().unwrap().split(['-', '.']).map(String::from);
        let [kind, _seed, stage, cause] = std::array::from_fn(|_| parts.next().unwrap());

        Recorded { kind, stage, cause: cause.replace('+', "/"), saved: unpacked(path) }
    });
    each.collect()
}

fn one_of_each_kind() -> Vec<Recorded> {
    let mut all = all();
    all.dedup_by_key(|it| it.kind.clone());
    all
}

/// The stage and the cause of the first finding, each `none` if it has none.
fn verdict(diagnosis: &Diagnosis) -> [String; 2] {
    let first = diagnosis.findings.first();
    [
        first.and_then(|it| it.stage.as_ref()).map(ToString::to_string),
        first.and_then(|it| it.root_cause.clone()),
    ]
    .map(|word| word.unwrap_or("none".into()))
}

#[test]
fn each_fault_has_its_stage_and_cause_also_once_redacted() {
    for Recorded { kind, stage, cause, saved } in all() {
        let expected = [stage, cause];
        assert_eq!(verdict(&saved.diagnose()), expected, "{kind}");
        assert_eq!(verdict(&redact(&saved, 26).unwrap().diagnose()), expected, "{kind}, redacted");
    }
}

#[test]
fn an_experiment_that_fails_never_leads_to_a_wrong_cause_or_to_health() {
    let mut wrong = std::collections::BTreeSet::new();
    for Recorded { kind, stage, cause, mut saved } in one_of_each_kind() {
        let failed = || Unread::new("it failed");
        let mut check = |saved: &Gathered, missing: &dyn std::fmt::Debug| {
            let diagnosis = saved.diagnose();
            let [_, stated] = verdict(&diagnosis);
            // What is seen without any experiment is still true, although it has a cause behind it.
            let is_true = stated == cause
                || (stage == "pod" && stated.starts_with("wrong_nameserver/"))
                || (kind == "route_in_the_pod" && stated == "dropped_on_node/neighbour")
                || (stated == "dns_pods_down"
                    && ["api_server_blocked", "no_ready_plugin", "readiness_probe_blocked"]
                        .contains(&&*kind));
            if !(is_true || stated == "none") || diagnosis.healthy == Health::Healthy {
                wrong.insert(format!(
                    "{kind} without {missing:?}: {stated}, {:?}",
                    diagnosis.healthy
                ));
            }
        };
        for trial in Vec::from_iter(saved.evidence.trials.0.keys().cloned()) {
            let result = saved.evidence.trials.0.insert(trial.clone(), Err(failed())).unwrap();
            check(&saved, &trial);
            saved.evidence.trials.0.insert(trial, result);
        }
        for inspection in Vec::from_iter(saved.evidence.inspections.0.keys().cloned()) {
            let result =
                saved.evidence.inspections.0.insert(inspection.clone(), Err(failed())).unwrap();
            check(&saved, &inspection);
            saved.evidence.inspections.0.insert(inspection, result);
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// Moves the loss from a name's A queries to its AAAA queries, whose replies all have this `denial`.
fn move_loss_to_aaaa(saved: &mut Gathered, denial: &Ending) {
    let trials = &mut saved.evidence.trials.0;
    for (trial, report) in trials.clone() {
        let Ok(mut report) = report else { continue };
        if trial.qtype != Qtype::A.0 || trial.name.starts_with("kubernetes.") {
            continue;
        }
        let mut lossless = report.clone();
        lossless.attempts.retain(|it| it.ending.is_a_reply());
        trials.insert(trial.clone(), Ok(lossless));

        report.answers.clear();
        for attempt in report.attempts.iter_mut().filter(|it| it.ending == Ending::Data) {
            attempt.ending = denial.clone();
        }
        trials.insert(Trial { qtype: Qtype::AAAA.0, ..trial }, Ok(report));
    }
    let inspections = &mut saved.evidence.inspections.0;
    for (Inspection { place, mut aspect }, route) in inspections.clone() {
        if let Aspect::Corefile { qtype, .. } = &mut aspect {
            *qtype = Qtype::AAAA.0;
            inspections.insert(Inspection { place, aspect }, route);
        }
    }
}

#[test]
fn a_stall_on_a_query_that_is_denied_is_put_down_to_the_loss() {
    let mut lossy = all();
    lossy.retain(|it| it.kind == "lossy_upstream");
    assert_eq!(lossy.len(), 2);
    for (Recorded { mut saved, .. }, denial) in
        lossy.into_iter().zip([Ending::NoRecord, Ending::NoName])
    {
        move_loss_to_aaaa(&mut saved, &denial);
        let diagnosis = saved.diagnose();
        let message = &diagnosis.findings[0].message;
        assert_eq!(verdict(&diagnosis), ["upstream", "none"], "{message}");
        assert!(message.contains("no reply to 20 of 40") && message.contains("AAAA"), "{message}");
    }
}

/// Some of these faults were made just after one that left no DNS pod, whose finding the agents still had open.
#[test]
fn an_outage_that_the_experiments_refute_is_over() {
    let findings = all()
        .into_iter()
        .filter(|it| it.stage == "upstream")
        .flat_map(|it| it.saved.diagnose().findings);
    let outages =
        Vec::from_iter(findings.filter(|it| it.reason.as_deref() == Some("no_endpoints")));
    assert!(!outages.is_empty() && outages.iter().all(|it| !it.is_open()));
}

#[test]
fn the_text_has_what_is_broken_then_the_evidence_and_then_the_fix() {
    let mut all = one_of_each_kind();
    all.retain(|it| {
        ["dead_upstream", "template_denies", "queries_blocked", "legacy_rule", "tunnel_blocked"]
            .contains(&&*it.kind)
    });
    let texts = all.iter().map(|it| super::text(Layout::Diagnose, &it.saved.diagnose()));
    insta::assert_snapshot!(Vec::from_iter(texts).join("\n=====\n"));
}
