//! Reads the agents' metrics from Prometheus, for clusters too large to ask node by node.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow};
use hyper::{Request, Uri};
use kube::{Client, Config};
use serde::Deserialize;

const PATIENCE: Duration = Duration::from_secs(30);

pub fn url(text: &str) -> Result<Uri, String> {
    let text = text.trim().trim_end_matches('/');
    let url =
        if text.contains("://") { text.parse::<Uri>() } else { format!("http://{text}").parse() };
    url.ok()
        .filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
        .ok_or("expected a URL, such as http://localhost:9090".into())
}

#[derive(Deserialize)]
struct PrometheusAnswer {
    data: PrometheusData,
}

#[derive(Deserialize)]
struct PrometheusData {
    result: Vec<PrometheusSeries>,
}

#[derive(Deserialize)]
pub struct PrometheusSeries {
    metric: BTreeMap<String, String>,
    value: (f64, String),
}

impl PrometheusSeries {
    pub fn label(&self, name: &str) -> Option<&str> {
        self.metric.get(name).map(String::as_str)
    }

    pub fn count(&self) -> u64 {
        self.value.1.parse::<f64>().unwrap_or(0.0) as u64
    }
}

/// Gives the series of `expression` their agent's `label`.
fn with_node_info(expression: &str, label: &str) -> String {
    format!(
        "({expression}) * on (job, instance) group_left ({label}) max by (job, instance, {label}) (whydns_node_info)"
    )
}

async fn query(url: &Uri, expression: &str) -> Result<Vec<PrometheusSeries>> {
    let ask = async {
        // kube's client is an HTTP client like any other; this one has no credentials to give away.
        let client = Client::try_from(Config::new(url.clone()))?;
        let escaped: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let text = client
            .request_text(Request::get(format!("/api/v1/query?query={escaped}")).body(Vec::new())?)
            .await?;
        anyhow::Ok(
            serde_json::from_str::<PrometheusAnswer>(&text)
                .context("that is not Prometheus's query API")?
                .data
                .result,
        )
    };
    let answer = tokio::time::timeout(PATIENCE, ask)
        .await
        .unwrap_or_else(|_| Err(anyhow!("it does not answer")));
    answer.map_err(|error| anyhow!("cannot query Prometheus at {url}: {}", error.root_cause()))
}

/// The nodes whose agents are being scraped now.
pub async fn scraped_nodes(url: &Uri) -> Result<Vec<String>> {
    nodes(url, "whydns_node_info").await
}

/// The nodes that have had a finding within `since`, other than a blind spot that hides nothing.
pub async fn nodes_with_findings(url: &Uri, since: Duration) -> Result<Vec<String>> {
    use strum::IntoEnumIterator;
    let harmless: Vec<&str> = whydns_core::diagnose::BlindCode::iter()
        .filter(|code| !code.hides_outcomes())
        .map(Into::into)
        .collect();
    let findings = format!(
        "max_over_time(whydns_findings{{reason!~\"{}\"}}[{}s])",
        harmless.join("|"),
        since.as_secs().max(1)
    );
    // A finding can open and resolve between two scrapes, but its queries stay counted.
    let failures =
        format!("{} > 0", growth("whydns_queries_total{verdict!~\"ok|unanswered\"}", since));
    nodes(
        url,
        &with_node_info(&format!("count by (job, instance) ({findings} or {failures})"), "node"),
    )
    .await
}

async fn nodes(url: &Uri, expression: &str) -> Result<Vec<String>> {
    let series = query(url, &format!("count by (node) ({expression})")).await?;
    Ok(series.iter().filter_map(|series| series.label("node")).map(Into::into).collect())
}

/// How much a counter has grown. `increase` would miss a series's first queries, and extrapolate.
fn growth(counter: &str, since: Duration) -> String {
    format!("(({counter} - {counter} offset {}s) >= 0 or {counter} + 0)", since.as_secs().max(1))
}

/// Queries within `since`, by node, backend, transport and verdict.
pub async fn path_counts(url: &Uri, since: Duration) -> Result<Vec<PrometheusSeries>> {
    let counts =
        with_node_info(&growth("whydns_path_queries_total{leg!=\"server\"}", since), "node");
    query(url, &format!("sum by (node, backend, transport, verdict) ({counts}) > 0")).await
}
