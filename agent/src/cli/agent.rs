//! `whydns agent`.

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, ensure};
use whydns_core::{
    counts::Totals,
    history::History,
    observe::{Change, FindingState, Observation},
    probe::TypedName,
};
use whydns_diagnose::describe;

use crate::{
    daemon::{
        archive::{Archive, ArchiveOptions},
        capture::now,
        changes,
        cluster::events,
        options::CaptureOptions,
        probe::Prober,
        query_log::{QueryLog, QueryLogOptions},
        serve::{auth::Gate, http, probes, readers::Readers},
    },
    flags::{duration, qualified},
};

const MAX_WATCHED: usize = 32;

#[derive(clap::Args)]
pub struct AgentCommand {
    /// Where to serve /metrics, /healthz and /readyz
    #[arg(long, env = "WHYDNS_METRICS_ADDR", value_name = "ADDR:PORT", default_value = "[::]:9653", value_parser = socket_address)]
    metrics_addr: SocketAddr,

    /// Keep history, and serve the cluster commands to whoever can get a token for this ServiceAccount [default: nobody]
    #[arg(long, env = "WHYDNS_READER", value_name = "NAMESPACE/NAME", value_parser = qualified, requires = "node_name")]
    reader: Option<(String, String)>,

    /// Run `diagnose`, `resolve` and `probe` for whoever can get a token for this ServiceAccount [default: nobody]
    #[arg(long, env = "WHYDNS_PROBER", value_name = "NAMESPACE/NAME", value_parser = qualified, requires = "reader")]
    prober: Option<(String, String)>,

    /// Test the DNS Service and its backends this often, from 5s to 4m [default: never]
    #[arg(long, env = "WHYDNS_PROBE_EVERY", value_name = "DURATION", value_parser = period, requires = "reader")]
    probe_every: Option<Duration>,

    /// A name outside the cluster for those tests to ask for too
    #[arg(long, env = "WHYDNS_PROBE_NAME", value_name = "NAME", requires = "probe_every")]
    probe_name: Option<TypedName>,

    /// A full name for those tests to ask the DNS Service for, whose failing is a fault; up to 32 times
    #[arg(long, value_name = "NAME", requires = "probe_every")]
    watch_name: Vec<TypedName>,

    /// The loopback port that the cluster commands are served on
    #[arg(long, env = "WHYDNS_API_PORT", value_name = "PORT", default_value_t = 9654)]
    api_port: u16,

    #[command(flatten)]
    archive: ArchiveOptions,

    #[command(flatten)]
    query_log: QueryLogOptions,

    #[command(flatten)]
    capture: CaptureOptions,
}

/// Reads an address and a port, or a port alone, which then means every address.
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

/// Reads the time between scheduled probes. A finding resolves after five minutes without traffic, so
/// a longer one would let it lapse between two probes.
fn period(text: &str) -> Result<Duration, String> {
    let range = Duration::from_secs(5)..=Duration::from_secs(240);
    Some(duration(text)?).filter(|period| range.contains(period)).ok_or("expected 5s to 4m".into())
}

impl AgentCommand {
    pub async fn run(self) -> Result<()> {
        let watched = BTreeSet::from_iter(self.watch_name.iter().map(|name| name.itself().clone()));
        ensure!(watched.len() <= MAX_WATCHED, "at most {MAX_WATCHED} names can be watched");
        let interrupted = super::interruption()?;
        let listener = http::listen(self.metrics_addr, "--metrics-addr")?;
        let for_readers = self
            .reader
            .as_ref()
            .map(|_| http::listen((Ipv4Addr::LOCALHOST, self.api_port).into(), "--api-port"))
            .transpose()?;
        let query_log = QueryLog::start(self.query_log)?;
        let (running, client) = super::node::start(&self.capture, |capture, client| {
            capture.hub.metrics = Some(Totals::default());
            capture.hub.query_log = query_log;
            capture.engine.set_detail(capture.hub.detail());
            capture.engine.facts.settings.watched_names = Vec::from_iter(watched);
            capture.hub.history =
                self.reader.is_some().then(|| History::new(now(), &capture.engine.facts));
            capture.engine.tracker.blind_observations().for_each(log);
            capture.hub.listeners.push(Box::new(|update, change, _| {
                if change == Change::State {
                    log(&update.observation);
                }
            }));
            if let Some(client) = client {
                capture.hub.listeners.push(events::listener(client.clone(), now));
            }
        })
        .await?;
        tracing::info!(
            "whydns {} is capturing; metrics are on {}",
            crate::VERSION,
            listener.local_addr()?
        );
        let control = running.control.clone();
        tokio::spawn(http::serve(listener, move |request| {
            probes::handle(request, control.clone())
        }));
        let archive = Archive::start(&self.archive, running.control.clone())?;
        if self.reader.is_some() {
            changes::watch(&running.control, client.clone());
        }
        let readers = match (self.reader, client, for_readers) {
            (Some(reader), Some(client), Some(listener)) => {
                let gate = Gate::new(client, &reader, self.prober.as_ref());
                let (namespace, _) = reader;
                let prober = Prober::new(running.control.clone(), namespace);
                if let Some(every) = self.probe_every {
                    let prober = prober.clone();
                    tokio::spawn(
                        async move { prober.follow_schedule(every, self.probe_name).await },
                    );
                }
                Some(Readers::serve(
                    listener,
                    running.control.clone(),
                    gate,
                    prober,
                    archive.clone(),
                ))
            }
            _ => None,
        };

        let until_interrupted = async {
            interrupted.await;
            if let Some(archive) = archive {
                archive.finish().await;
            }
            Ok(())
        };
        running.during(until_interrupted).await?;
        if let Some(readers) = readers {
            readers.see_off().await;
        }
        Ok(())
    }
}

fn log(observation: &Observation) {
    let record = describe(observation);
    let id = &record.id;
    let kind = record.title();
    let confidence = &record.confidence;
    let severity = observation.severity;
    let text = format!("{}. Next: {}", record.message, record.next_step);
    match (observation.state, &observation.caused_by) {
        (FindingState::Resolved, _) => tracing::info!(%id, %kind, "resolved"),
        (FindingState::Open, Some(caused_by)) => {
            tracing::info!(%id, %kind, %severity, %caused_by, "{}", record.message)
        }
        (FindingState::Open, None) if record.is_fault() => {
            tracing::warn!(%id, %kind, %confidence, %severity, "{text}")
        }
        (FindingState::Open, None) => tracing::info!(%id, %kind, %severity, "{text}"),
    }
}
