//! The producing end of one trace: its filter, its totals, and the place that its records go to.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use foldhash::HashSet;
use whydns_core::{
    correlate::{Detail, Journey},
    engine::{Engine, Sink},
    facts::{Facts, probes::ProbePurpose},
    observe::{
        Change, ClientId, FindingState, Judged, Observation, Outcome, Update,
        lookups::{Lookup, LookupOutcome},
    },
    phrases::count,
    record::{LateReply, LookupRecord, Query},
    time::Time,
    wire::dns::ReplyStatus,
};
use whydns_diagnose::describe;

use super::{
    backlog::Backlog,
    filter::Filter,
    stream::{Gap, GapReason, Ready, Record, SCHEMA, Summary},
};

/// How often a remote reader hears from the agent even when nothing happens.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// The most memory that the batch keeps between flushes.
const IDLE_BATCH: usize = 256 << 10;

/// Something that takes a trace's records as they are made, and may block while it does.
pub trait RecordWriter: Send {
    fn write(&mut self, record: Record);

    /// Takes an observation that has opened, changed or resolved.
    fn observation(&mut self, observation: &Observation) {
        self.write(Record::Finding(describe(observation)));
    }

    fn flush(&mut self);

    /// Whether writing has failed, as it does when the reader closes the pipe.
    fn has_failed(&self) -> bool;

    /// Completes the output, and returns the first failure.
    fn finish(self: Box<Self>) -> Result<()>;
}

pub enum Destination {
    /// The records are written at once. That suits a capture file, whose reading can wait.
    Direct(Box<dyn RecordWriter>),
    /// The records go to a backlog, because live capture cannot wait.
    Local(Arc<Backlog>),
    /// The same, but each batch ends with the summary so far, because a reader on another machine
    /// can leave at any time.
    Remote(Arc<Backlog>),
}

pub struct Subscriber {
    filter: Filter,
    wants_packets: bool,
    destination: Destination,
    /// The lines that have not been passed on to the backlog yet.
    batch: Vec<u8>,
    /// How much room the backlog had when this batch was begun.
    room: usize,
    summary: Summary,
    /// When the summary was last sent to a remote reader, and how many queries and lookups it had then.
    summary_sent: (Time, u64),
    /// How many records were left out since the reader was last told of a gap.
    untold: u64,
    /// The IDs of the open findings that the reader has been given.
    told: HashSet<String>,
}

impl Subscriber {
    pub fn new(filter: Filter, wants_packets: bool, destination: Destination) -> Self {
        let room = match &destination {
            Destination::Direct(_) => usize::MAX,
            Destination::Local(backlog) | Destination::Remote(backlog) => backlog.room(),
        };
        Self {
            filter,
            wants_packets,
            destination,
            batch: Vec::new(),
            room,
            summary: Summary::default(),
            summary_sent: (Time(0), 0),
            untold: 0,
            told: HashSet::default(),
        }
    }

    /// Starts the trace with its `ready` record and the findings that are open already.
    pub fn begin(&mut self, interfaces: Vec<Arc<str>>, engine: &Engine) {
        self.send(Record::Ready(Ready {
            schema: SCHEMA,
            node: engine.facts.node.name.clone(),
            interfaces,
            blind_spots: engine.tracker.blind_spots(),
        }));
        // That record has told of the blind spots, so the reader must also hear when they end.
        self.told.extend(engine.tracker.blind_observations().map(|it| it.id.clone()));
        let mut open: Vec<_> = engine.tracker.open().collect();
        // The reader hears of a cause before its symptoms name it.
        open.sort_by_key(|update| update.observation.caused_by.is_some());
        for update in open {
            self.observation(update, Change::State, &engine.facts);
        }
    }

    /// How much of each query's packets this trace needs the engine to keep.
    pub fn detail(&self) -> Detail {
        if self.wants_packets { Detail::Packets } else { Detail::Answers }
    }

    /// Whether the reader has left.
    pub fn is_gone(&self) -> bool {
        match &self.destination {
            Destination::Direct(writer) => writer.has_failed(),
            Destination::Local(backlog) | Destination::Remote(backlog) => backlog.is_closed(),
        }
    }

    pub fn events_lost(&mut self, count: u64) {
        self.summary.events_lost = self.summary.events_lost.saturating_add(count);
    }

    /// Passes on what has been gathered since the last time.
    pub fn flush(&mut self, now: Time) {
        if self.has_room() {
            self.tell_of_gap();
            let (sent_at, counted_then) = self.summary_sent;
            let counted = self.summary.queries + self.summary.lookups.values().sum::<u64>();
            let is_due = counted_then != counted || now >= sent_at + HEARTBEAT;
            if is_due && matches!(self.destination, Destination::Remote(_)) {
                self.summary_sent = (now, counted);
                self.send(Record::Summary(self.summary.clone()));
            }
        }
        self.pass_on();
    }

    /// Sends the summary and ends the trace.
    pub fn finish(mut self) -> Result<()> {
        self.tell_of_gap();
        self.send(Record::Summary(self.summary.clone()));
        self.pass_on();
        match self.destination {
            Destination::Direct(writer) => return writer.finish(),
            Destination::Local(backlog) | Destination::Remote(backlog) => backlog.close(),
        }
        Ok(())
    }

    fn selects(&self, journey: &Journey, facts: &Facts) -> bool {
        self.filter.selects_client(ClientId::of(journey), facts)
            && self.filter.selects_name(journey.question.as_ref().map(|question| &question.name))
    }

    fn has_room(&self) -> bool {
        self.batch.len() < self.room
    }

    fn send(&mut self, record: Record) {
        match &mut self.destination {
            Destination::Direct(writer) => writer.write(record),
            // Writing to memory cannot fail.
            _ => _ = record.write_line(&mut self.batch),
        }
    }

    /// Sends a record that may be left out if the reader is behind. It is then not even made.
    fn send_if_room(&mut self, record: impl FnOnce() -> Record) {
        if self.has_room() {
            self.send(record());
        } else {
            self.untold += 1;
            self.summary.records_lost += 1;
        }
    }

    fn tell_of_gap(&mut self) {
        let lost = std::mem::take(&mut self.untold);
        if lost > 0 {
            let message =
                format!("{} left out because this reader fell behind", count(lost, "record"));
            self.send(Record::Gap(Gap::new(GapReason::SlowReader, Some(lost), message)));
        }
    }

    fn pass_on(&mut self) {
        match &mut self.destination {
            Destination::Direct(writer) => writer.flush(),
            Destination::Local(backlog) | Destination::Remote(backlog) => {
                if !self.batch.is_empty() {
                    backlog.push(&self.batch);
                }
                self.batch.clear();
                self.batch.shrink_to(IDLE_BATCH);
                self.room = backlog.room();
            }
        }
    }
}

impl Sink for Subscriber {
    fn query(&mut self, judged: &Judged<'_>, facts: &Facts) {
        if !self.selects(judged.journey, facts) {
            return;
        }
        self.summary.queries += 1;
        *self.summary.verdicts.entry(judged.outcome.verdict().into()).or_default() += 1;
        let is_wanted = judged.outcome != Outcome::Ok || !self.filter.failures_only();
        if is_wanted && !self.filter.wants_lookups() {
            let wants_packets = self.wants_packets;
            self.send_if_room(|| Record::Query(Query::of(judged, wants_packets, facts)));
        }
    }

    fn probe(&mut self, judged: &Judged<'_>, _: ProbePurpose, _: Time, facts: &Facts) {
        if !judged.is_handshake() {
            self.query(judged, facts);
        }
    }

    /// A lookup is selected by the name that was typed, or by any that was asked for.
    fn lookup(
        &mut self,
        lookup: &Lookup<'_>,
        _: Option<&whydns_core::observe::LastAnswer>,
        facts: &Facts,
    ) {
        let filter = &self.filter;
        let has_selected_name = || {
            filter.selects_name(Some(&lookup.name()))
                || lookup.names().any(|name| filter.selects_name(Some(name)))
        };
        if !(filter.wants_lookups()
            && filter.selects_client(lookup.client_id, facts)
            && has_selected_name())
        {
            return;
        }
        let outcome = lookup.end.outcome();
        *self.summary.lookups.entry(outcome.into()).or_default() += 1;
        if outcome != LookupOutcome::Resolved || !filter.failures_only() {
            self.send_if_room(|| Record::Lookup(LookupRecord::of(lookup, facts)));
        }
    }

    fn late_reply(&mut self, journey: &Journey, time: Time, status: ReplyStatus, facts: &Facts) {
        if self.selects(journey, facts) && !self.filter.wants_lookups() {
            self.send_if_room(|| Record::LateReply(LateReply::of(journey, time, status, facts)));
        }
    }

    /// The reader hears of a finding once that involves a selected client, and then of each change
    /// to its state.
    fn observation(
        &mut self,
        Update { observation, client_ids }: &Update,
        change: Change,
        facts: &Facts,
    ) {
        let is_selected = || {
            client_ids.is_empty()
                || client_ids.iter().any(|&client_id| self.filter.selects_client(client_id, facts))
        };
        let is_news = match observation.state {
            FindingState::Resolved => self.told.remove(&observation.id),
            FindingState::Open if self.told.contains(&observation.id) => change == Change::State,
            FindingState::Open => is_selected() && self.told.insert(observation.id.clone()),
        };
        match &mut self.destination {
            _ if !is_news => {}
            Destination::Direct(writer) => writer.observation(observation),
            _ => self.send(Record::Finding(describe(observation))),
        }
    }
}
