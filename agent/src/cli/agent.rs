//! `whydns agent`.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::Result;

use crate::{
    capture::Capture,
    diagnose::{Change, Finding, State},
    options::CaptureOptions,
    report::metrics::Metrics,
    serve::{http, probes},
};

#[derive(clap::Args)]
pub struct Agent {
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, env = "WHYDNS_METRICS_ADDR", value_name = "ADDR:PORT", default_value = "[::]:9653", value_parser = socket_address)]
    metrics_addr: SocketAddr,

    #[command(flatten)]
    capture: CaptureOptions,
}

fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let any = text
        .strip_prefix(':')
        .unwrap_or(text)
        .parse()
        .map(|port| SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), port));
    any.or(text.parse())
        .map_err(|_| "expected an address and a port, such as 0.0.0.0:9653 or :9653".into())
}

impl Agent {
    pub async fn run(self) -> Result<()> {
        let interrupted = super::interruption()?;
        let listener = http::listen(self.metrics_addr, "--metrics-addr")?;
        let running = Capture::start(&self.capture, |capture| {
            capture.hub.metrics = Some(Metrics::default());
            capture.engine.findings.blind_findings().for_each(log);
            capture.hub.listeners.push(Box::new(|update, change, _| {
                if change == Change::State {
                    log(&update.finding);
                }
            }));
        })?;
        tracing::info!(
            "whydns {} is capturing; metrics are on {}",
            crate::VERSION,
            listener.local_addr()?
        );
        let control = running.control.clone();
        tokio::spawn(http::serve(listener, move |request| {
            probes::handle(request, control.clone())
        }));
        running.during(async { Ok(interrupted.await) }).await
    }
}

fn log(finding: &Finding) {
    let (id, kind, confidence) = (&finding.id, finding.title(), finding.confidence);
    match finding.state {
        State::Resolved => tracing::info!(%id, %kind, "resolved"),
        State::Open if finding.kind.is_fault() => {
            tracing::warn!(%id, %kind, %confidence, "{}. Next: {}", finding.message, finding.next_step);
        }
        State::Open => {
            tracing::info!(%id, %kind, "{}. Next: {}", finding.message, finding.next_step)
        }
    }
}
