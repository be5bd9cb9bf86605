//! Streams a trace from an agent, and carries on after a broken connection or the agent's restart.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use jiff::Timestamp;
use tokio::sync::mpsc;

use super::{ApiServer, agent::Tunnel};
use crate::api::{
    self, TraceRequest,
    stream::{Gap, GapReason, Record, Summary},
    subscriber::HEARTBEAT,
};

const RETRY: Duration = Duration::from_secs(1);
/// The longest line that is accepted. The largest real record has a few packets of 64 KiB.
const MAX_LINE: usize = 8 << 20;

pub struct RemoteTrace<'a> {
    cluster: &'a ApiServer,
    node: String,
    request: TraceRequest,
    connection: Option<(Incoming, Tunnel)>,
    /// The totals of the sessions that have ended, and those of this session so far.
    earlier: Summary,
    current: Summary,
    last_heard: Timestamp,
    /// Whether a `ready` record has been passed on. Those of later sessions are not.
    is_ready: bool,
    /// A gap that the reader has not been told of.
    gap: Option<Record>,
}

impl<'a> RemoteTrace<'a> {
    /// Connects to the agent. Only this first attempt can fail; later ones are repeated.
    pub async fn start(
        cluster: &'a ApiServer,
        node: String,
        request: TraceRequest,
    ) -> Result<Self> {
        let mut this = Self::new(cluster, node, request);
        this.connect().await?;
        Ok(this)
    }

    pub(super) fn new(cluster: &'a ApiServer, node: String, request: TraceRequest) -> Self {
        Self {
            cluster,
            node,
            request,
            connection: None,
            earlier: Summary::default(),
            current: Summary::default(),
            last_heard: Timestamp::now(),
            is_ready: false,
            gap: None,
        }
    }

    async fn connect(&mut self) -> Result<()> {
        let agent = self.cluster.agent_on(&self.node).await?;
        let token = self.cluster.token(&agent).await?;
        let (response, tunnel) =
            agent.open(self.cluster, &token, &api::url(api::TRACE, &self.request)).await?;
        let session = response
            .headers()
            .get(api::SESSION_HEADER)
            .and_then(|id| id.to_str().ok())
            .context("the agent named no session")?;
        self.join(session);
        self.connection = Some((response.into_body(), tunnel));
        Ok(())
    }

    /// Goes on with the agent's `session`. If that is not the one before, records are missing.
    pub(super) fn join(&mut self, session: &str) {
        if self.request.resume.as_ref().is_none_or(|(known, _)| known != session) {
            if self.request.resume.replace((session.to_owned(), 0)).is_some() {
                self.gap = Some(self.gap_until_now("restarted, or was out of reach for too long"));
            }
            self.earlier.add(std::mem::take(&mut self.current));
        }
    }

    fn gap_until_now(&self, why: &str) -> Record {
        let from = self.last_heard.strftime("%T");
        let to = Timestamp::now().strftime("%T");
        let message =
            format!("no records from {from} to {to} UTC: the agent on {} {why}", self.node);
        Record::Gap(Gap::new(GapReason::Reconnected, None, message))
    }

    /// Sends batches of records to `out` until that closes.
    pub async fn run(&mut self, out: &mpsc::Sender<Vec<Record>>) {
        loop {
            let Err(error) = self.relay(out).await else { return };
            self.connection = None;
            tracing::warn!("lost the agent on {}: {error:#}; reconnecting", self.node);
            let mut told = String::new();
            loop {
                tokio::time::sleep(RETRY).await;
                match self.connect().await.map_err(|error| format!("{error:#}")) {
                    Ok(()) => break,
                    Err(why) if why != told => {
                        tracing::warn!("{}", whydns_core::wire::printable(&why));
                        told = why;
                    }
                    Err(_) => {}
                }
            }
            tracing::info!("reconnected to the agent on {}", self.node);
        }
    }

    async fn relay(&mut self, out: &mpsc::Sender<Vec<Record>>) -> Result<()> {
        let mut pending = Vec::new();
        // Room is reserved first, so that a record is counted only if it will be printed.
        while let Ok(room) = out.reserve().await {
            let (body, _) = self.connection.as_mut().context("not connected")?;
            // Several short waits are used in place of one long one. If this process is suspended,
            // only one of them runs out, and the agent is not taken to be silent.
            let mut missed = 0;
            let frame = loop {
                match tokio::time::timeout(HEARTBEAT, body.frame()).await {
                    Ok(frame) => break frame,
                    Err(_) => missed += 1,
                }
                ensure!(missed < 5, "it has gone silent");
            };
            let frame = frame.context("it has stopped")?.ok().context("the connection broke")?;
            pending.extend(frame.data_ref().into_iter().flatten());
            ensure!(pending.len() < MAX_LINE, "it sent a record that is too long");
            let whole = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            let mut batch = Vec::from_iter(self.gap.take());
            batch.extend(
                pending[..whole]
                    .split_inclusive(|&byte| byte == b'\n')
                    .filter_map(|line| self.take(line)),
            );
            pending.drain(..whole);
            self.last_heard = Timestamp::now();
            room.send(batch);
        }
        Ok(())
    }

    /// Takes in one line, and returns its record if that is one to print.
    pub(super) fn take(&mut self, line: &[u8]) -> Option<Record> {
        self.request.resume.iter_mut().for_each(|(_, offset)| *offset += line.len() as u64);
        match Record::parse(line) {
            Ok(Record::Summary(summary)) => self.current = summary,
            Ok(Record::Ready(_)) if std::mem::replace(&mut self.is_ready, true) => {}
            Ok(record) => return Some(record),
            Err(_) => {
                if self.earlier.records_lost == 0 {
                    tracing::warn!("the agent sends lines that are not JSON records");
                }
                self.earlier.records_lost += 1;
            }
        }
        None
    }

    /// The records that end the trace.
    pub fn finish(mut self) -> Vec<Record> {
        let gap = self
            .gap
            .take()
            .or(self.connection.is_none().then(|| self.gap_until_now("is out of reach")));
        self.earlier.add(self.current);
        gap.into_iter().chain([Record::Summary(self.earlier)]).collect()
    }
}
