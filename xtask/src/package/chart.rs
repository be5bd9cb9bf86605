//! Checks the Helm chart, and generates the plain manifest from it.

use std::fs;

use anyhow::{Result, ensure};

use crate::{
    process::{Run, command},
    root,
    setup::tools,
};

const MANIFEST: &str = "deploy/whydns.yaml";

/// Makes a helm command whose last argument is the chart.
fn helm(arguments: &str) -> std::process::Command {
    let mut helm = command(&format!("helm {arguments}"));
    helm.arg(root().join("deploy/chart")).env("PATH", tools::path());
    helm
}

fn render_manifest() -> Result<String> {
    tools::for_chart()?;
    let namespace = "apiVersion: v1\nkind: Namespace\nmetadata:\n  name: whydns\n  labels:\n    pod-security.kubernetes.io/enforce: privileged\n";
    let rendered = helm("template --namespace whydns whydns").read()?;
    Ok(format!("# Generated from deploy/chart by `cargo xtask manifest`.\n{namespace}{rendered}"))
}

pub fn write_manifest() -> Result<()> {
    Ok(fs::write(root().join(MANIFEST), render_manifest()?)?)
}

/// Checks that the manifest is current, and that the chart lints and renders with its options on.
pub fn check() -> Result<()> {
    ensure!(
        fs::read_to_string(root().join(MANIFEST))? == render_manifest()?,
        "{MANIFEST} differs from the chart: run `cargo xtask manifest`"
    );
    let options = "--set podMonitor.enabled=true,alerts.enabled=true,alerts.docsURL=https://docs.example,dashboard.enabled=true";
    helm(&format!("lint --strict {options} --set users[0].kind=Group,users[0].name=on-call"))
        .run()?;
    let rendered = helm(&format!("template {options} whydns")).read()?;
    for text in [
        "honorLabels: true",
        "runbook_url: https://docs.example/findings.md#path_blocked",
        "grafana_dashboard",
        "\"schemaVersion\"",
    ] {
        ensure!(rendered.contains(text), "with its options on, the chart lacks {text}");
    }
    Ok(())
}
