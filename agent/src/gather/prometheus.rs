//! Reads the agents' metrics from Prometheus, for clusters too large to ask node by node.
//!
//! Metrics have no backend port, so paths from here show 53. Their buckets are too wide for percentiles.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use hyper::{Request, Uri};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, Config, ResourceExt, api::ListParams};
use serde::Deserialize;
use strum::IntoEnumIterator;
use whydns_core::{
    counts::{Counts, Row},
    facts::BackendRef,
    history::ReportRequest,
    observe::{
        Impact, Observation, Verdict,
        rules::{Opaque, OpaqueProvider, Severity, Signal, blind_spot::BlindCode},
    },
    versions::Word,
};
use whydns_diagnose::model::{ClusterNode, ScrapedMetrics};

use crate::gather::remote::{ApiServer, list_with};

/// How long Prometheus may take to answer one query.
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);

/// Parses the URL of a Prometheus server. Without a scheme it is taken to be HTTP.
pub fn url(text: &str) -> Result<Uri, String> {
    let text = text.trim().trim_end_matches('/');
    let url =
        if text.contains("://") { text.parse::<Uri>() } else { format!("http://{text}").parse() };
    url.ok()
        .filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
        .ok_or("expected a URL, such as http://localhost:9090".into())
}

/// The body of an answer from Prometheus's API for instant queries.
#[derive(Deserialize)]
struct PrometheusAnswer {
    data: PrometheusData,
}

#[derive(Deserialize)]
struct PrometheusData {
    result: Vec<PrometheusSeries>,
}

/// One series in the result of an instant query.
#[derive(Deserialize)]
struct PrometheusSeries {
    /// The series's labels.
    metric: BTreeMap<String, String>,
    /// The time of the sample, and its value as text.
    value: (f64, String),
}

impl PrometheusSeries {
    fn label(&self, name: &str) -> Option<&str> {
        self.metric.get(name).map(String::as_str)
    }

    /// The value as a whole number, or zero if it is not a number.
    fn count(&self) -> u64 {
        self.value.1.parse::<f64>().unwrap_or(0.0) as u64
    }

    fn time(&self) -> Timestamp {
        Timestamp::from_second(self.count().cast_signed()).unwrap_or_default()
    }

    /// A node's name and its counts for one path. Metrics have no ports, so the backend's is taken to be 53.
    fn row(&self) -> Option<(String, Row)> {
        let backend = self.label("backend").and_then(|ip| {
            Some(BackendRef { ip: ip.parse().ok()?, port: 53, pod: None, node: None })
        });
        let asked = self.count();
        let failed =
            if Word::<Verdict>::parse(self.label("verdict")?).is_failure() { asked } else { 0 };
        let counts = Counts { asked, failed, ..Counts::default() };
        let transport = Some(Word::parse(self.label("transport")?));
        Some((self.label("node")?.into(), Row { backend, transport, counts, ..Row::default() }))
    }

    /// The fault that began at the time which is this series's value.
    fn fault_until(&self, until: Timestamp) -> Observation {
        let signal = Signal::Opaque(Opaque {
            kind: Word::parse(self.label("kind").unwrap_or_default()),
            reason: self.label("reason").filter(|reason| !reason.is_empty()).map(Into::into),
            provider: OpaqueProvider::Prometheus,
        });
        let impact = Impact {
            node: self.label("node").map(Into::into),
            since: self.time(),
            ..Impact::default()
        };
        let mut fault = Observation::open(self.time(), signal, Severity::Fault, impact);
        fault.resolve(until);
        fault
    }
}

/// Wraps `expression` so that each of its series gains `label` from the `whydns_node_info` of the
/// same agent, which need only have been scraped at some time within `window`.
fn with_node_info(expression: &str, label: &str, window: &str) -> String {
    format!(
        "({expression}) * on (job, instance) group_left ({label}) max by (job, instance, {label}) (last_over_time(whydns_node_info{window}))"
    )
}

/// A Prometheus server, and the way to it.
pub struct PrometheusServer {
    client: Client,
    /// What comes before the paths of its API.
    prefix: String,
    /// Where it is, in words.
    place: String,
}

impl PrometheusServer {
    pub fn at(url: &Uri) -> Result<Self> {
        // kube's client serves as a plain HTTP client here. It is built from the URL alone, so it
        // has no cluster credentials that it could send to Prometheus.
        let client = Client::try_from(Config::new(url.clone()))?;
        Ok(Self { client, prefix: String::new(), place: url.to_string() })
    }

    /// Finds one that the Prometheus Operator runs and that scrapes the agents. It is reached through
    /// the API server.
    pub async fn in_cluster(cluster: &ApiServer) -> Result<Self> {
        let services = Api::<Service>::all(cluster.client.clone());
        let operated = ListParams::default().labels("operated-prometheus=true");
        let behind = |service: Service| {
            let namespace = service.namespace()?;
            let name = service.name_any();
            Some(Self {
                client: cluster.client.clone(),
                prefix: format!("/api/v1/namespaces/{namespace}/services/{name}:9090/proxy"),
                place: format!("service/{name} in {namespace}"),
            })
        };
        let mut failure = anyhow!("the Prometheus Operator runs none");
        for server in
            list_with("list services in all namespaces", &services, operated, behind).await?
        {
            failure = match scraped_nodes(&server).await {
                Ok(nodes) if !nodes.is_empty() => return Ok(server),
                Ok(_) => anyhow!("the one at {} does not scrape the agents", server.place),
                Err(error) => error,
            };
        }
        Err(failure)
    }

    /// What it has for the time of `request`. `present` has the nodes that the cluster has now.
    pub async fn read(
        &self,
        request: &ReportRequest,
        present: &[ClusterNode],
    ) -> Result<ScrapedMetrics> {
        let (scraped, troubled, counts, firsts, lasts) = tokio::try_join!(
            scraped_nodes(self),
            nodes_with_findings(self, request),
            path_counts(self, request),
            fault_times(self, request, "min"),
            fault_times(self, request, "max"),
        )?;
        let present: BTreeSet<_> = present.iter().map(|it| it.node.as_str()).collect();
        let mut departed = Vec::new();
        for first in &firsts {
            if first.label("node").is_some_and(|node| !present.contains(node)) {
                let last = lasts.iter().find(|last| last.metric == first.metric);
                departed.push(first.fault_until(last.unwrap_or(first).time()));
            }
        }
        let rows = counts.iter().filter_map(PrometheusSeries::row).collect();
        Ok(ScrapedMetrics { place: self.place.clone(), scraped, troubled, rows, departed })
    }

    /// Evaluates a PromQL expression at the present time.
    async fn query(&self, expression: &str) -> Result<Vec<PrometheusSeries>> {
        let ask = async {
            let escaped: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
            let request = Request::get(format!("{}/api/v1/query?query={escaped}", self.prefix));
            let text = self.client.request_text(request.body(Vec::new())?).await?;
            let answer: PrometheusAnswer =
                serde_json::from_str(&text).context("that is not Prometheus's query API")?;
            anyhow::Ok(answer.data.result)
        };
        let answer = tokio::time::timeout(QUERY_TIMEOUT, ask)
            .await
            .unwrap_or_else(|_| Err(anyhow!("it does not answer")));
        answer.map_err(|error| {
            anyhow!("cannot query Prometheus at {}: {}", self.place, error.root_cause())
        })
    }
}

/// The nodes whose agents are being scraped now.
async fn scraped_nodes(server: &PrometheusServer) -> Result<Vec<String>> {
    nodes(server, "whydns_node_info").await
}

/// The nodes that have had a finding in the time of `request`, other than a blind spot that hides nothing.
async fn nodes_with_findings(
    server: &PrometheusServer,
    request: &ReportRequest,
) -> Result<Vec<String>> {
    let window = window(request, "");

    let harmless: Vec<&str> =
        BlindCode::iter().filter(|code| !code.hides_outcomes()).map(Into::into).collect();
    let findings =
        format!("max_over_time(whydns_findings{{reason!~\"{}\"}}{window})", harmless.join("|"));
    // A finding can open and resolve between two scrapes, but its queries stay counted.
    let failures =
        format!("{} > 0", growth("whydns_queries_total{verdict!~\"ok|unanswered\"}", request));
    nodes(
        server,
        &with_node_info(
            &format!("count by (job, instance) ({findings} or {failures})"),
            "node",
            &window,
        ),
    )
    .await
}

/// The distinct values of the `node` label among the series of `expression`.
async fn nodes(server: &PrometheusServer, expression: &str) -> Result<Vec<String>> {
    let series = server.query(&format!("count by (node) ({expression})")).await?;
    Ok(series.iter().filter_map(|series| series.label("node")).map(Into::into).collect())
}

/// The range selector for the time of `request`. With a `resolution` such as `:15s`, it is a subquery's.
fn window(request: &ReportRequest, resolution: &str) -> String {
    let until = request.until.map_or(0, seconds_ago);
    let range = format!("[{}s{resolution}]", (seconds_ago(request.since) - until).max(1));
    if until == 0 { range } else { format!("{range} offset {until}s") }
}

/// Prometheus is asked with offsets from its own present, so that its clock need not agree with this one.
fn seconds_ago(time: Timestamp) -> i64 {
    Timestamp::now().duration_since(time).as_secs().max(0)
}

/// Builds the PromQL for how much `counter` grew in the time of `request`. A series that is new, or
/// lower than it was, counts with its whole value. That is exact unless its agent has restarted, and
/// only then is `increase` used, which misses the first queries of a new series and extrapolates.
fn growth(counter: &str, request: &ReportRequest) -> String {
    let within = format!("{counter}{}", window(request, ""));
    let last = format!("(last_over_time({within}) + 0)");
    let before = format!("{counter} offset {}s", seconds_ago(request.since).max(1));
    format!("((increase({within}) and resets({within}) > 0) or ({last} - {before}) >= 0 or {last})")
}

/// The numbers of queries in the time of `request`, by node, backend, transport and verdict.
async fn path_counts(
    server: &PrometheusServer,
    request: &ReportRequest,
) -> Result<Vec<PrometheusSeries>> {
    let growth = growth("whydns_path_queries_total{leg!=\"server\"}", request);
    let counts = with_node_info(&growth, "node", &window(request, ""));
    server.query(&format!("sum by (node, backend, transport, verdict) ({counts}) > 0")).await
}

/// When each node first or last had each fault as a cause, in Unix seconds. `edge` is `min` or `max`.
async fn fault_times(
    server: &PrometheusServer,
    request: &ReportRequest,
    edge: &str,
) -> Result<Vec<PrometheusSeries>> {
    let faults = "whydns_findings{severity=\"fault\", role!=\"symptom\"}";
    let resolution = format!(":{}s", (seconds_ago(request.since) / 10_000).max(1));
    let times = format!("{edge}_over_time(timestamp({faults}){})", window(request, &resolution));
    let times = with_node_info(&times, "node", &window(request, ""));
    server.query(&format!("{edge} by (node, kind, reason) ({times})")).await
}
