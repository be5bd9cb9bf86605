//! Tests who is let into the agent's ports, with real HTTP over a pipe in memory.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    auth::Gate,
    http::{Request, Response, serve_connection},
    probes,
    readers::Readers,
};
use crate::{
    api,
    daemon::{capture::Control, probe::Prober},
    tests::api_server,
};

/// The status of a request that was let in. These requests have no parameters, so they are bad ones.
const ADMITTED: u16 = 400;

/// Answers a TokenReview as Kubernetes would, for tokens of the form `ACCOUNT@AUDIENCE`.
fn review(url: &str, review: Value) -> Result<Value, u16> {
    assert!(url.starts_with("/apis/authentication.k8s.io/v1/tokenreviews"), "{url}");
    assert_eq!(review["spec"]["audiences"], json!([api::AUDIENCE]));
    let status = match review["spec"]["token"].as_str().unwrap().split_once('@') {
        Some((_, "outage")) => return Err(500),
        Some((account, audience)) => json!({
            "authenticated": account != "expired",
            "audiences": [audience],
            "user": {"username": format!("system:serviceaccount:{account}")},
        }),
        None => json!({"authenticated": false}),
    };
    Ok(json!({"spec": {}, "status": status}))
}

fn installed(prober: Option<&str>) -> Arc<Readers> {
    let account = |name: &str| ("whydns".to_owned(), name.to_owned());
    let prober = prober.map(account);
    agent(Gate::new(api_server::client(review), &account("reader"), prober.as_ref()))
}

fn agent(gate: Gate) -> Arc<Readers> {
    let control = Control::stopped();
    Readers::new(control.clone(), gate, Prober::new(control, "whydns".into()), None)
}

/// Sends a request, and returns the response's status and all its text.
async fn exchange<F: Future<Output = Response>>(
    handle: impl Fn(Request) -> F,
    line: &str,
    token: &str,
) -> (u16, String) {
    let (mut client, server) = tokio::io::duplex(1 << 20);
    let request = format!("{line} HTTP/1.1\r\nauthorization: Bearer {token}\r\n\r\n");
    client.write_all(request.as_bytes()).await.unwrap();
    serve_connection(server, handle).await;
    let mut response = String::new();
    client.read_to_string(&mut response).await.unwrap();
    (response[9..12].parse().unwrap(), response)
}

async fn ask(agent: &Arc<Readers>, line: &str, token: &str) -> (u16, String) {
    exchange(|request| agent.clone().handle(request), line, token).await
}

#[tokio::test]
async fn each_account_may_do_only_its_own_part() {
    let agent = installed(Some("prober"));
    for (line, token, expected) in [
        ("GET /v1/report", "whydns:reader@whydns", ADMITTED),
        ("POST /v1/probe", "whydns:prober@whydns", ADMITTED),
        ("POST /v1/probe", "whydns:reader@whydns", 403),
        ("POST /v1/resolve", "whydns:reader@whydns", 403),
        ("POST /v1/experiments", "whydns:reader@whydns", 403),
        ("GET /v1/report", "whydns:prober@whydns", 403),
        ("GET /v1/report", "shop:reader@whydns", 403),
        ("GET /v1/report", "whydns:reader@kubernetes", 401),
        ("GET /v1/report", "expired@whydns", 401),
        ("GET /v1/report", "guess", 401),
        ("GET /v1/report", "whydns:reader@outage", 503),
        ("GET /v1/probe", "whydns:reader@whydns", 405),
        ("POST /v1/report", "whydns:prober@whydns", 405),
        ("GET /v1/other", "whydns:reader@whydns", 404),
        ("GET /v1/report", &"x".repeat(200_000), 431),
    ] {
        let (status, response) = ask(&agent, line, token).await;
        assert_eq!(status, expected, "{line} with {token:.40}: {response}");
    }
}

#[tokio::test]
async fn no_route_answers_without_a_token_and_the_refusal_states_the_version() {
    let agent = installed(Some("prober"));
    for route in [
        api::TRACE,
        api::REPORT,
        api::ARRIVALS,
        api::NAMES,
        api::CHECK,
        api::RESOLVE,
        api::PROBE,
        api::EXPERIMENTS,
    ] {
        let method = if api::sends_queries(route) { "POST" } else { "GET" };
        let (status, response) = ask(&agent, &format!("{method} {route}"), "").await;
        assert_eq!(status, 401, "{route}");
        assert!(response.contains(&format!("whydns-protocol: {}\r\n", api::PROTOCOL)));
        assert!(response.contains(&format!("whydns-version: {}\r\n", crate::VERSION)));
    }
}

#[tokio::test]
async fn an_agent_without_a_prober_sends_queries_for_nobody() {
    let (status, response) = ask(&installed(None), "POST /v1/probe", "whydns:reader@whydns").await;
    assert!(status == 403 && response.contains("without --prober"), "{response}");
}

#[tokio::test]
async fn a_temporary_agent_takes_only_its_whole_secret() {
    let agent = agent(Gate::Secret("sesame".into()));
    for (token, expected) in [("sesame", ADMITTED), ("sesam", 401), ("sesame2", 401), ("", 401)] {
        assert_eq!(ask(&agent, "GET /v1/report", token).await.0, expected, "{token}");
    }
}

#[tokio::test]
async fn wrong_tokens_cannot_flood_the_api_server() {
    let agent = installed(None);
    let started = Instant::now();
    let guesses = (0..4).map(|_| ask(&agent, "GET /v1/report", "guess"));
    futures_util::future::join_all(guesses).await;
    assert!(started.elapsed() >= Duration::from_millis(300));
}

#[tokio::test]
async fn the_open_port_has_no_records_and_fails_once_capture_has_stopped() {
    for (route, expected) in
        [("/healthz", 503), ("/readyz", 503), ("/metrics", 503), (api::TRACE, 404)]
    {
        let handle = |request| probes::handle(request, Control::stopped());
        assert_eq!(exchange(handle, &format!("GET {route}"), "").await.0, expected, "{route}");
    }
}
