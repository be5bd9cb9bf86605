//! Serves metrics and health checks. This port needs no token, so nothing here may reveal a query's
//! name.

use std::time::Duration;

use hyper::StatusCode;
use tokio::sync::Semaphore;

use super::http::{Request, Response, respond, text};
use crate::daemon::{
    capture::{Capture, Control},
    metrics::Scrape,
};

/// A capture thread that takes longer than this to answer is stuck.
const CAPTURE_TIMEOUT: Duration = Duration::from_secs(4);

/// Runs `job` on the capture thread, once this port has no other job there. A job outlives a caller
/// that hangs up, so anyone could otherwise queue them without end.
async fn ask_in_turn<T: Send + 'static>(
    control: &Control,
    job: impl FnOnce(&mut Capture) -> T + Send + 'static,
) -> anyhow::Result<T> {
    static TURN: Semaphore = Semaphore::const_new(1);
    let turn = TURN.acquire().await?;
    // The turn passes on only when the job has run.
    let (answer, _turn) = control.ask(move |capture| (job(capture), turn)).await?;
    Ok(answer)
}

/// Answers one request. Each route asks the capture thread, and so fails if that thread is stuck.
pub async fn handle(request: Request, control: Control) -> Response {
    let answer = async {
        Ok::<_, anyhow::Error>(match request.uri().path() {
            "/metrics" => {
                let scrape = |capture: &mut Capture| {
                    Scrape::new(
                        capture.hub.metrics.clone().unwrap_or_default(),
                        &capture.engine,
                        capture.interface_counts(),
                    )
                };
                let body = ask_in_turn(&control, scrape).await?.encode();
                respond(
                    StatusCode::OK,
                    "application/openmetrics-text; version=1.0.0; charset=utf-8",
                    body,
                )
            }
            "/healthz" => ask_in_turn(&control, |_| text(StatusCode::OK, "ok")).await?,
            // Readiness does not depend on the API server, because the agent is at its most useful
            // when the cluster is broken.
            "/readyz" => {
                let counts = ask_in_turn(&control, |capture| capture.interface_counts()).await?;
                // Loopback is always there, and shows no pod's queries.
                let mut others = counts.iter().filter(|(role, ..)| *role != "loopback");
                if others.any(|&(_, state, count)| state == "attached" && count > 0) {
                    text(StatusCode::OK, "ok")
                } else {
                    text(StatusCode::SERVICE_UNAVAILABLE, "attached to no interface")
                }
            }
            _ => text(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
        })
    };
    match tokio::time::timeout(CAPTURE_TIMEOUT, answer).await {
        Ok(Ok(response)) => response,
        _ => text(StatusCode::SERVICE_UNAVAILABLE, "capture is not running"),
    }
}
