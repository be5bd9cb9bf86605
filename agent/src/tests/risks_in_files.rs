//! Tests that `audit -f` reads files as people save them, and gives the right line.

use std::fs;

use anyhow::Result;
use serde_json::json;
use whydns_core::history::ReportRequest;
use whydns_diagnose::{
    diagnose,
    model::{Question, RiskSearch, Topic},
};

use super::risks::GOOD;
use crate::gather::files;

/// Each risk's code and line, for a folder with one file.
fn risks_in(text: impl AsRef<[u8]>) -> Result<Vec<(&'static str, usize)>> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("DNS.YAML"), text)?;
    fs::write(folder.path().join("notes.txt"), "{")?;
    let search = RiskSearch { ignored: Vec::new(), is_of_files: true, has_agents: Ok(false) };
    let question = Question::new(Topic::Risks(search), ReportRequest::default());
    let diagnosis = diagnose(
        &files::gather(&[folder.path().into(), folder.path().into()], &question)?,
        &question,
    );
    assert_eq!(diagnosis.not_checked, [""; 0]);
    Ok(diagnosis.risks.into_iter().map(|it| (it.code, it.source.unwrap().line)).collect())
}

fn indented(text: &str, by: &str) -> String {
    text.lines().map(|line| format!("{by}{line}\n")).collect()
}

#[test]
fn every_form_of_a_corefile_gives_the_line_of_its_flaw() {
    let bare = GOOD.replace("forward", "foward");
    let map = format!(
        "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: coredns\n  labels:\ndata:\n  Corefile: |-\n{}",
        indented(&bare, "    ")
    );
    let service = "apiVersion: v1\nkind: Service\nmetadata: {name: a, name: a}\n";
    for text in [
        format!("# Ours: keep it\n\n{bare}"),
        format!("---\n# Source: chart/templates/empty.yaml\n---\n# Source: chart/templates/a.yaml\n{service}--- # next\n{map}...\n"),
        format!("apiVersion: v1\nitems:\n-\n{}-\n{}kind: List\n", indented(service, "  "), indented(&map, "  ")),
        serde_json::to_string_pretty(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {}, "data": {"Corefile": bare}})).unwrap(),
        map,
    ] {
        let line = text.lines().position(|line| line.contains("foward")).unwrap() + 1;
        for text in [format!("\u{feff}{}", text.replace('\n', "\r\n")), text] {
            assert_eq!(risks_in(&text).unwrap(), [("invalid_corefile", line)], "{text}");
            assert_eq!(risks_in(text.replace("foward", "forward")).unwrap(), [], "{text}");
        }
    }
}

#[test]
fn workloads_and_policies_are_judged_and_nothing_follows_from_what_is_absent() {
    let text = "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: out}\nspec:\n  podSelector: {matchLabels: {app: api}}\n  \
        egress: [{ports: [{port: 443}]}]\n---\napiVersion: apps/v1\nkind: StatefulSet\nmetadata: {name: api}\nspec:\n  serviceName: elsewhere\n  \
        template: {metadata: {labels: {app: api}}, spec: {containers: []}}\n---\napiVersion: batch/v1\nkind: CronJob\nmetadata: {name: job}\n\
        spec: {jobTemplate: {spec: {template: {spec: {hostNetwork: true, containers: []}}}}}\n";
    assert_eq!(risks_in(text).unwrap(), [("policy_blocks_dns", 9), ("host_network", 16)]);
    let custom = "kind: ConfigMap\napiVersion: v1\nmetadata: {name: coredns-custom}\ndata:\n  a.override: |\n    log\n    cache 5\n  b.conf: |\n    log\n";
    assert_eq!(risks_in(custom).unwrap(), [("invalid_corefile", 7), ("ignored_import", 9)]);
}

#[test]
fn imports_that_multiply_are_followed_only_so_far() {
    let snippet = |n| format!("(s{n}) {{\n{}}}\n", format!("import s{}\n", n + 1).repeat(30));
    let text = String::from_iter((1..8).map(snippet)) + &GOOD.replace("errors", "import s1");
    assert!(risks_in(text).is_ok());
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let bomb =
        String::from_iter((1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)));
    for (text, cause) in [
        (String::new(), "no Corefile and no Kubernetes object"),
        ("hello there".into(), "neither a Corefile nor a manifest"),
        ("apiVersion: v1\nkind: configmap\n".into(), "line 2: Kubernetes has no kind"),
        ("```yaml\nkind: ConfigMap\ndata: {}\n```\n".into(), "line 1"),
        ("kind: A\n---\nkind: Pod\nname: {{ .Values.name }\n".into(), "helm template"),
        ("kind: A\n---\nkind: [Pod]\n\tname: a\n".into(), "line 4"),
        (
            "apiVersion: v1\nkind: Pod\nmetadata: {labels: {a: 1}}\n".into(),
            "DNS.YAML:2: Kubernetes would refuse",
        ),
        (format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "epth"),
        (format!("a0: &a0 x\n{bomb}"), "line "),
        ("#".repeat(33 << 20), "larger than 32 MiB"),
    ] {
        let error = format!("{:#}", risks_in(&text).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
    assert!(format!("{:#}", risks_in(b"\xff\xfek\0").unwrap_err()).contains("not UTF-8"));
}
