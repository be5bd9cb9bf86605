//! Tests the file of `--save`: that it gives the same answers, and what it must never hold.

use std::{collections::BTreeSet, fs, net::IpAddr, os::unix::fs::PermissionsExt, path::Path};

use serde_json::{Value, json};
use whydns_core::testing::scenario::prelude::*;
use whydns_diagnose::{
    model::{Diagnosis, Question, Topic, WeighedCause},
    redact::redact,
};

use super::{
    agreement::{random_cluster, topics},
    fleet::{THREE_LOST, VirtualFleet},
    objects::{COREFILE, crashing},
    text,
};
use crate::{render::answer::Layout, saved::Gathered};

fn error_for(path: &Path) -> String {
    format!("{:#}", Gathered::load(path).err().unwrap())
}

#[tokio::test]
async fn a_saved_file_gives_the_same_answer_and_only_its_owner_can_read_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o644)).unwrap();
    for seed in 0..30 {
        let fleet = random_cluster(seed);
        for (layout, topic) in
            topics().into_iter().chain([(Layout::Names, Topic::Names { nodes: Vec::new() })])
        {
            let gathered = fleet.gather(Question::new(topic, fleet.request())).await;
            gathered.save(file.path()).unwrap();
            let [live, saved] = [gathered, Gathered::load(file.path()).unwrap()]
                .map(|it| layout.json(&it.diagnose()).unwrap());
            assert_eq!(live, saved, "seed {seed}");
        }
    }
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
}

/// All of a diagnosis that is no name and no sentence, in an order that does not depend on names.
pub fn outline(diagnosis: &Diagnosis) -> Vec<String> {
    let codes = |causes: &[WeighedCause]| Vec::from_iter(causes.iter().map(|it| it.cause.clone()));
    let mut parts = vec![json!([
        diagnosis.healthy,
        diagnosis.traffic,
        diagnosis.coverage.nodes_reporting,
        diagnosis.paths.len()
    ])];
    for it in &diagnosis.findings {
        parts.push(json!([
            it.title(),
            it.severity,
            it.confidence,
            it.stage,
            it.root_cause,
            it.caused_by.is_some(),
            codes(&it.candidates),
            codes(&it.ruled_out),
            it.queries,
            it.clients,
            it.nodes().len()
        ]));
    }
    parts.extend(diagnosis.checks.iter().map(|it| json!([it.name, it.status])));
    parts.extend(diagnosis.lookup.iter().map(|it| json!([it.resolved, it.cause])));
    parts.extend(
        diagnosis
            .pod
            .iter()
            .flat_map(|pod| pod.lookups.iter().flatten())
            .map(|it| json!([it.outcome, it.cause, it.count])),
    );
    let mut parts: Vec<_> = parts.iter().map(Value::to_string).collect();
    parts.sort();
    parts
}

/// The addresses in `text` that are not the same in every cluster.
pub fn addresses_in(text: &str) -> BTreeSet<IpAddr> {
    let words = text.split(|it: char| !it.is_ascii_hexdigit() && it != '.');
    words
        .filter_map(|word| word.parse().ok())
        .filter(|ip: &IpAddr| !ip.is_loopback() && !ip.is_unspecified())
        .collect()
}

#[tokio::test]
async fn a_redacted_file_gives_the_same_diagnosis_and_has_no_name_or_address() {
    const NAMES: [&str; 14] = [
        "shop",
        "api-",
        "\"api\"",
        "node-a\"",
        "node-b\"",
        "node-c\"",
        "node-a ",
        "coredns",
        "lockdown",
        "fortress",
        "storefront",
        "frontline",
        "ledger",
        "corp",
    ];
    let mut seen = BTreeSet::new();
    for seed in 0..100 {
        let fleet = random_cluster(seed);
        for (layout, topic) in
            topics().into_iter().chain([(Layout::Names, Topic::Names { nodes: Vec::new() })])
        {
            let gathered = fleet.gather(Question::new(topic, fleet.request())).await;
            let redacted = redact(&gathered, seed).unwrap();
            assert_eq!(
                outline(&gathered.diagnose()),
                outline(&redacted.diagnose()),
                "seed {seed}:\n{}\n{}",
                text(layout, &gathered.diagnose()),
                text(layout, &redacted.diagnose())
            );
            let [before, after] = [gathered, redacted].map(|it| json!(it).to_string());
            seen.extend(NAMES.into_iter().filter(|name| before.contains(name)));
            assert_eq!(
                NAMES.into_iter().find(|name| after.contains(name)),
                None,
                "seed {seed}: {after}"
            );
            assert!(
                addresses_in(&before).is_disjoint(&addresses_in(&after)),
                "seed {seed}: {after}"
            );
        }
    }
    assert!(seen.len() >= NAMES.len() - 1, "only {seen:?} were there to be replaced");
}

#[tokio::test]
async fn no_secret_of_a_corefile_a_log_or_a_pod_is_saved() {
    let mut fleet = VirtualFleet::default()
        .node("node-a", &[Ask(Queries { fate: Answered(2), count: 9, ..ONE })]);
    let plugins = "route53 example.org.:Z1 {\n aws_access_key AKIAhunter2 hunter2\n}\netcd {\n credentials root hunter2\n}\nmysql root:hunter2@tcp(db)/dns\nhunter2\nloop";
    fleet.objects.set_corefile(&COREFILE.replace("loop", plugins));
    fleet.objects.set_dns_pods(&[crashing()]);
    fleet.objects.log = [
        "[ERROR] plugin/errors: 2 a.example. A: dial https://root:hunter2@db.example/?token=hunter2: refused",
        "/etc/coredns/Corefile:7 - Error during parsing: Wrong argument count or unexpected line ending after 'hunter2'",
        "[INFO] password=hunter2",
    ].join("\n");
    for (_, topic) in topics() {
        let gathered = fleet.gather(Question::new(topic, fleet.request())).await;
        assert!(!gathered.evidence.corefiles.0.is_empty() && !gathered.evidence.logs.0.is_empty());
        let saved = json!(gathered).to_string();
        assert!(!saved.contains("hunter2"), "{saved}");
    }
}

#[tokio::test]
async fn a_file_that_cannot_be_read_gets_an_error_that_says_why() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let fleet = VirtualFleet::default().node("node-a", THREE_LOST);
    fleet.gather(Question::new(Topic::Cluster, fleet.request())).await.save(file.path()).unwrap();
    let good = fs::read_to_string(&file).unwrap();
    for (contents, expected) in [
        (String::new(), "it is empty"),
        ("apiVersion: v1\n".into(), "not a file that --save wrote"),
        ("{\"type\":\"ready\"}\n{\"type\":\"query\"}\n".into(), "not a file that --save wrote"),
        (good[..good.len() / 2].into(), "it is cut short"),
        (good.replace("\"whydns_evidence\":1", "\"whydns_evidence\":2"), "upgrade this command"),
        (good.replace("\"10.0.2.4\"", "\"10.0.2\""), "it is damaged"),
        (
            good.replace("\"dns_service\":", &format!("\"objects\":{}", "[".repeat(100_000))),
            "it is damaged",
        ),
    ] {
        fs::write(&file, contents).unwrap();
        assert!(error_for(file.path()).contains(expected), "{}", error_for(file.path()));
    }
    file.as_file().set_len(1 << 40).unwrap();
    assert!(error_for(file.path()).contains("larger than 256 MiB"));
    assert!(error_for("/dev/zero".as_ref()).contains("not a file that --save wrote"));

    // An editor may add a byte order mark, indentation and CRLF.
    let pretty =
        serde_json::to_string_pretty(&serde_json::from_str::<Value>(&good).unwrap()).unwrap();
    fs::write(&file, format!("\u{feff}\r\n{}", pretty.replace('\n', "\r\n"))).unwrap();
    assert_eq!(Gathered::load(file.path()).unwrap().diagnose().findings[0].title(), "path_blocked");
}
