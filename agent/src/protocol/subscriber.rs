//! One trace: its filter, its counts, and where its records go.

use std::{sync::Arc, time::Duration};

use foldhash::HashSet;
use whydns_core::{
    correlate::{Detail, Journey},
    diagnose::{Asker, Change, Finding, Judged, Update, Verdict},
    facts::Facts,
    phrases::count,
    record::{FindingState, LateReply, Query},
    time::Time,
    wire::dns::ReplyStatus,
};

use super::{
    backlog::Backlog,
    filter::Filter,
    stream::{Gap, GapReason, Record, Summary},
};
use crate::render::output::Output;

/// How often a remote reader hears from us even when nothing happens.
pub const HEARTBEAT: Duration = Duration::from_secs(2);

pub enum Destination {
    /// For a file, whose reading can wait for the output.
    Direct(Box<Output>),
    /// For live capture, which cannot.
    Local(Arc<Backlog>),
    /// The same, with the summary so far after each batch, since the reader can leave at any time.
    Remote(Arc<Backlog>),
}

pub struct Subscriber {
    filter: Filter,
    packets: bool,
    destination: Destination,
    batch: Vec<u8>,
    /// The backlog's room when this batch was begun.
    room: usize,
    summary: Summary,
    summary_sent: (Time, u64),
    /// Records left out that the reader has not been told of.
    untold: u64,
    /// The IDs of the open findings that it has been given.
    told: HashSet<String>,
}

impl Subscriber {
    pub fn new(filter: Filter, packets: bool, destination: Destination) -> Self {
        let mut subscriber = Self {
            filter,
            packets,
            destination,
            batch: Vec::new(),
            room: 0,
            summary: Summary::default(),
            summary_sent: (Time(0), 0),
            untold: 0,
            told: HashSet::default(),
        };
        subscriber.room = subscriber.backlog().map_or(usize::MAX, Backlog::room);
        subscriber
    }

    fn backlog(&self) -> Option<&Backlog> {
        match &self.destination {
            Destination::Direct(_) => None,
            Destination::Local(backlog) | Destination::Remote(backlog) => Some(backlog),
        }
    }

    pub fn detail(&self) -> Detail {
        if self.packets { Detail::Packets } else { Detail::Answers }
    }

    pub fn is_gone(&self) -> bool {
        match &self.destination {
            Destination::Direct(output) => output.has_failed(),
            Destination::Local(backlog) | Destination::Remote(backlog) => backlog.is_closed(),
        }
    }

    pub fn send(&mut self, record: Record) {
        if let Destination::Direct(output) = &mut self.destination {
            output.write(record);
        } else if serde_json::to_writer(&mut self.batch, &record).is_ok() {
            self.batch.push(b'\n');
        }
    }

    fn send_if_room(&mut self, record: impl FnOnce(bool) -> Record) {
        if self.batch.len() < self.room {
            self.send(record(self.packets));
        } else {
            self.untold += 1;
            self.summary.records_lost += 1;
        }
    }

    fn selects(&self, journey: &Journey, facts: &Facts) -> bool {
        self.filter.selects_client(Asker::of(journey), facts)
            && self.filter.selects_name(journey.question.as_ref())
    }

    pub fn query(&mut self, judged: &Judged<'_>, facts: &Facts) {
        if self.selects(judged.journey, facts) {
            self.summary.queries += 1;
            *self.summary.verdicts.entry(judged.outcome.verdict).or_default() += 1;
            if !(self.filter.failures_only() && judged.outcome.verdict == Verdict::Ok) {
                self.send_if_room(|packets| Record::Query(Query::of(judged, packets, facts)));
            }
        }
    }

    pub fn late_reply(
        &mut self,
        journey: &Journey,
        time: Time,
        status: ReplyStatus,
        facts: &Facts,
    ) {
        if self.selects(journey, facts) {
            self.send_if_room(|_| Record::LateReply(LateReply::of(journey, time, status, facts)));
        }
    }

    pub fn finding(&mut self, Update { finding, askers }: &Update, change: Change, facts: &Facts) {
        let involved = || {
            askers.is_empty()
                || askers.iter().any(|&asker| self.filter.selects_client(asker, facts))
        };
        let tell = match finding.state {
            FindingState::Resolved => self.told.remove(&finding.id),
            FindingState::Open if self.told.contains(&finding.id) => change == Change::State,
            FindingState::Open => involved() && self.told.insert(finding.id.clone()),
        };
        if tell {
            self.send(Record::Finding(finding.clone()));
        }
    }

    /// Notes an open finding that the reader has heard of in another way.
    pub fn knows_of(&mut self, finding: &Finding) {
        self.told.insert(finding.id.clone());
    }

    pub fn events_lost(&mut self, count: u64) {
        self.summary.events_lost += count;
    }

    fn tell_of_gap(&mut self) {
        if let lost @ 1.. = std::mem::take(&mut self.untold) {
            let message =
                format!("{} left out because this reader fell behind", count(lost, "record"));
            self.send(Record::Gap(Gap {
                reason: GapReason::SlowReader,
                records_lost: Some(lost),
                message,
            }));
        }
    }

    /// Passes on what has been gathered.
    pub fn flush(&mut self, now: Time) {
        if self.batch.len() < self.room {
            self.tell_of_gap();
            let (sent, queries) = self.summary_sent;
            if matches!(self.destination, Destination::Remote(_))
                && (queries != self.summary.queries || now >= sent + HEARTBEAT)
            {
                self.summary_sent = (now, self.summary.queries);
                self.send(Record::Summary(self.summary.clone()));
            }
        }
        self.pass_on();
    }

    fn pass_on(&mut self) {
        match &mut self.destination {
            Destination::Direct(output) => output.flush(),
            Destination::Local(backlog) | Destination::Remote(backlog) => {
                if !self.batch.is_empty() {
                    backlog.push(&self.batch);
                }
                self.batch.clear();
                self.batch.shrink_to(256 << 10);
                self.room = backlog.room();
            }
        }
    }

    /// Sends the summary and ends the trace.
    pub fn finish(mut self) -> anyhow::Result<()> {
        self.tell_of_gap();
        self.send(Record::Summary(self.summary.clone()));
        self.pass_on();
        match self.destination {
            Destination::Direct(output) => return output.finish(),
            Destination::Local(backlog) | Destination::Remote(backlog) => backlog.close(),
        }
        Ok(())
    }
}
