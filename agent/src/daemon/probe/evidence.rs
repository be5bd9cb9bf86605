//! Joins what a probe's sockets got with what capture saw of the same queries.

use std::time::Duration;

use anyhow::{Context, Result};
use whydns_core::{
    diagnose::{Asker, Leg, NoVerdict, Verdict},
    facts::{BackendRef, Facts, probes::ProbeId},
    history::{ReportRequest, ResolvConfReport},
    probe::Told,
    record::{Asked, Query, QueryClient},
    time::Time,
    wire::dns::{Message, Name, Rcode},
};

use super::{
    exchange::Dialogue,
    paths::{Hope, Tested},
    walk::{MAX_DURATION, Walked},
};
use crate::{
    daemon::capture::{Capture, Control, now},
    protocol::probe::{PathTest, ProbeReport, SentQuery, WalkReport},
};

/// How long after its end a query's record may take. One that has none by then was not captured.
const RECORD_LAG: Duration = Duration::from_millis(500);
/// How long a failure takes to be weighed. That lets a late reply come, and lets the second in which
/// it was lost become old enough for the backend's agent to be asked about it.
const SETTLING: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);

/// A probe that capture is keeping a diagnosis for. Dropping this discards that.
pub struct Docket<'a> {
    control: &'a Control,
    id: ProbeId,
    opened: Time,
}

impl Drop for Docket<'_> {
    fn drop(&mut self) {
        let id = self.id;
        self.control.tell(move |capture| _ = capture.hub.inquests.remove(&id));
    }
}

impl<'a> Docket<'a> {
    pub async fn open(control: &'a Control, id: ProbeId) -> Result<Self> {
        let docket = Self { control, id, opened: now() };
        control.ask(move |capture| capture.hub.open_inquest(id, &mut capture.engine)).await?;
        Ok(docket)
    }

    /// Waits until the probe's queries have been judged, and reports on them.
    pub async fn close(
        self,
        request: ReportRequest,
        walked: Option<Walked>,
        tested: Vec<Tested>,
        mut notes: Vec<String>,
    ) -> Result<ProbeReport> {
        let of_walk = walked.iter().flat_map(|it| &it.dialogues);
        let dialogues = of_walk.chain(tested.iter().flat_map(|it| &it.dialogues));
        self.await_verdicts(&dialogues.collect::<Vec<_>>()).await?;
        if walked.as_ref().is_some_and(|it| it.ran_out_of_time) {
            notes.push(format!("the lookup was cut short after {MAX_DURATION:?}"));
        }
        let Self { id, opened, .. } = self;
        let conclude = move |capture: &mut Capture| {
            let Capture { hub, engine, .. } = capture;
            let facts = &engine.facts;
            let inquest = hub.inquests.remove(&id)?;
            let records = inquest.records();
            let walk = walked.map(|walked| describe_walk(&walked, records, facts));
            let tests = tested.iter().map(|test| describe_test(test, records, facts)).collect();
            let mut report = inquest.conclude(&request, engine.now(), facts);
            // These two stamps show the command how far this node's clock is from its own.
            report.covers_from = facts.calendar.date(opened);
            report.now = facts.calendar.date(now());
            report.covers_until = report.now;
            report.blind_spots = engine.findings.blind_spots();
            // The backend's agent counts all that this node sent, so the claims must cover all too.
            report.claims = hub.history.as_ref()?.claims(opened, engine.now(), facts);
            Some(ProbeReport { report, walk, tests, notes })
        };
        self.control.ask(conclude).await?.context("this agent keeps no history")
    }

    async fn await_verdicts(&self, dialogues: &[&Dialogue]) -> Result<()> {
        let id = self.id;
        let read = move |capture: &mut Capture| {
            let records = capture.hub.inquests.get(&id).map(|it| it.records().to_vec());
            (
                records.unwrap_or_default(),
                capture.engine.now(),
                capture.engine.facts.settings.timeout,
            )
        };
        loop {
            let (records, reached, timeout) = self.control.ask(read).await?;
            let is_awaited = |dialogue: &&Dialogue| {
                let silent_until =
                    (dialogue.told() == Told::Nothing).then(|| dialogue.sent + timeout);
                let due = silent_until.unwrap_or_default().max(dialogue.ended) + RECORD_LAG;
                reached < due && record_of(dialogue, &records).is_none()
            };
            if !dialogues.iter().any(is_awaited) {
                if records.iter().any(|record| record.verdict != Verdict::Ok) {
                    tokio::time::sleep(SETTLING).await;
                }
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

/// Capture's record of a query. A connection or a send that failed has one without an ID.
fn record_of<'a>(dialogue: &Dialogue, records: &'a [Query]) -> Option<&'a Query> {
    records.iter().find(|Query { asked, .. }| {
        asked.transport == dialogue.transport
            && asked.client.port == dialogue.from.port
            && asked.nameserver == dialogue.server.ip
            && asked.id.is_none_or(|id| id == dialogue.id)
    })
}

fn describe_walk(walked: &Walked, records: &[Query], facts: &Facts) -> WalkReport {
    let tried = walked.dialogues.iter().map(|it| describe(it, Hope::Answer, records, facts));
    WalkReport {
        libc: walked.libc.into(),
        resolv_conf: ResolvConfReport::inside(&walked.inside, facts),
        is_in_hosts_file: walked.dialogues.is_empty() && !walked.addresses.is_empty(),
        resolved_as: walked.resolved_as.as_ref().map(Name::text),
        addresses: walked.addresses.clone(),
        tried: tried.collect(),
        duration_us: walked.took.as_micros() as u64,
    }
}

fn describe_test(tested: &Tested, records: &[Query], facts: &Facts) -> PathTest {
    let Tested { path, name, hope, dialogues } = tested;
    PathTest {
        from: path.from.clone(),
        role: path.role.into(),
        server: BackendRef::new(path.server, facts),
        transport: path.transport.into(),
        name: name.text(),
        tries: dialogues.iter().map(|it| describe(it, *hope, records, facts)).collect(),
    }
}

fn describe(dialogue: &Dialogue, hope: Hope, records: &[Query], facts: &Facts) -> SentQuery {
    let captured = record_of(dialogue, records).cloned();
    let mut record = captured.unwrap_or_else(|| uncaptured(dialogue, facts));
    // Capture cannot know the question of a connection that was never made.
    record.asked.name.get_or_insert_with(|| dialogue.question.name.text());
    record.asked.qtype.get_or_insert_with(|| dialogue.question.qtype.mnemonic());
    SentQuery { record, succeeded: hope.is_met_by(dialogue), error: dialogue.error.clone() }
}

/// The record of a query that no hook saw, such as one that a sidecar took inside the pod. It has
/// only what the socket got.
fn uncaptured(dialogue: &Dialogue, facts: &Facts) -> Query {
    let (asker, leg) = match dialogue.pod {
        Some(pod) => (Asker::Pod(pod), Leg::Client),
        None => (Asker::Node, Leg::Node),
    };
    let status = dialogue.status();
    let (verdict, reason) = match dialogue.told() {
        Told::Nothing => (Verdict::Unanswered, Some(<&str>::from(NoVerdict::NoVisibility).into())),
        Told::ServerFailure | Told::Refusal => (Verdict::ErrorAnswer, None),
        Told::Data | Told::NoRecord | Told::NoName => (Verdict::Ok, None),
    };
    Query {
        asked: Asked {
            time: facts.calendar.date(dialogue.sent),
            node: facts.node.name.clone(),
            leg: leg.into(),
            transport: dialogue.transport.into(),
            client: QueryClient::new(dialogue.from, asker, None, facts),
            id: Some(dialogue.id),
            name: None,
            qtype: None,
            attempts: 1,
            nameserver: dialogue.server.ip,
            backend: None,
            rcode: status.and_then(|status| status.rcode).map(Rcode::mnemonic),
            latency_us: status.map(|_| dialogue.ended.since(dialogue.sent).as_micros() as u64),
            probe: true,
        },
        answers: dialogue.reply().map(Message::answers).unwrap_or_default(),
        truncated: dialogue.was_truncated(),
        verdict: verdict.into(),
        reason,
        direction: None,
        drop_reason: None,
        answered_from: None,
        upstream: None,
        packets: Vec::new(),
    }
}
