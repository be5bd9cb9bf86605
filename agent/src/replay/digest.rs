//! Adds up the records of a capture file, for the page of `report`.

use std::{collections::BTreeMap, sync::mpsc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use whydns_core::{
    counts::{Counts, Grouping, Row, RowTable, step_for},
    facts::BackendRef,
    history::NodeReport,
    observe::{NoVerdict, Observation, Verdict, rules::Kind},
    phrases::count,
    record::Asked,
};

use crate::api::{stream::Record, subscriber::RecordWriter};

/// The most observations that are kept.
const MAX_OBSERVATIONS: usize = 1024;

/// What a capture file comes to.
pub struct Digested {
    /// The same report that an agent would have made of those packets.
    pub report: NodeReport,
    /// The length of the steps in its timeline.
    pub step: Duration,
    /// What could not be seen or kept, in words.
    pub caveats: Vec<String>,
}

pub struct Digest {
    /// The times of the earliest query and of the latest.
    span: Option<(Timestamp, Timestamp)>,
    step: Duration,
    timeline: RowTable,
    paths: RowTable,
    observations: BTreeMap<String, Observation>,
    has_overflowed: bool,
    caveats: Vec<String>,
    done: mpsc::Sender<Digested>,
}

impl Digest {
    /// Returns a digest, and where its result will come once it has been given every record.
    pub fn new() -> (Self, mpsc::Receiver<Digested>) {
        let (done, result) = mpsc::channel();
        let step = Duration::from_secs(1);
        let digest = Self {
            span: None,
            step,
            timeline: RowTable::new(Grouping::Time(step)),
            paths: RowTable::new(Grouping::Backend),
            observations: BTreeMap::new(),
            has_overflowed: false,
            caveats: Vec::new(),
            done,
        };
        (digest, result)
    }

    fn count(&mut self, asked: &Asked, queries: u64, failed: bool) {
        let (first, last) = self.span.unwrap_or((asked.time, asked.time));
        let span = (first.min(asked.time), last.max(asked.time));
        self.span = Some(span);
        let step = step_for(span.1.duration_since(span.0).unsigned_abs(), self.step);
        if std::mem::replace(&mut self.step, step) != step {
            let finer = std::mem::replace(&mut self.timeline, RowTable::new(Grouping::Time(step)));
            self.timeline.extend(&finer.into_rows());
        }
        let nameserver = BackendRef { ip: asked.nameserver, port: 53, pod: None, node: None };
        let mut row = Row {
            start: Some(asked.time),
            backend: Some(asked.backend.clone().unwrap_or(nameserver)),
            transport: Some(asked.transport.clone()),
            counts: Counts { asked: queries, failed: failed.into(), ..Counts::default() },
            ..Row::default()
        };
        if let Some(latency) = asked.latency_us {
            row.latencies.add(Duration::from_micros(latency));
        }
        self.timeline.add(&row);
        self.paths.add(&row);
    }
}

impl RecordWriter for Digest {
    fn write(&mut self, record: Record) {
        match record {
            Record::Ready(ready) => {
                self.caveats.extend(ready.blind_spots.into_iter().map(|it| it.message))
            }
            // A file shows only the lack of a reply, and never its cause, so that counts as a failure.
            Record::Query(query) => {
                let is_cut_off = query.reason.as_deref() == Some(NoVerdict::Stopped.into());
                self.count(&query.asked, 1, query.verdict != Verdict::Ok && !is_cut_off);
            }
            Record::LateReply(late) => self.count(&late.asked, 0, false),

            Record::Summary(summary) if summary.events_lost > 0 => {
                self.caveats.push(format!(
                    "{} did not fit into whydns's tables",
                    count(summary.events_lost, "query")
                ));
            }
            _ => {}
        }
    }

    /// Keeps the latest state of each. If there are too many, a notice makes way for a fault.
    fn observation(&mut self, observation: &Observation) {
        if observation.signal.kind() == Kind::BlindSpot {
            return;
        }
        if self.observations.len() == MAX_OBSERVATIONS
            && !self.observations.contains_key(&observation.id)
        {
            self.has_overflowed = true;
            let mut notices = self.observations.extract_if(.., |_, kept| !kept.is_fault());
            if !observation.is_fault() || notices.next().is_none() {
                return;
            }
        }
        self.observations.insert(observation.id.clone(), observation.clone());
    }

    fn flush(&mut self) {}

    fn has_failed(&self) -> bool {
        false
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        let (first, last) = self.span.unwrap_or_default();
        if self.has_overflowed {
            self.caveats.push(format!("only {MAX_OBSERVATIONS} findings were kept, faults first"));
        }
        let report = NodeReport {
            now: last,
            covers_from: first,
            covers_until: last,
            timeline: self.timeline.into_rows(),
            paths: self.paths.into_rows(),
            observations: self.observations.into_values().collect(),
            ..NodeReport::default()
        };
        let digested = Digested { report, step: self.step, caveats: self.caveats };
        self.done.send(digested).map_err(|_| anyhow::anyhow!("nobody waits for the report"))
    }
}

#[cfg(test)]
mod tests {
    use whydns_core::observe::{
        Impact,
        rules::{Opaque, OpaqueProvider, Severity, Signal},
    };

    use super::*;

    #[test]
    fn a_fault_is_kept_however_many_notices_came_first() {
        let (mut digest, result) = Digest::new();
        let observation = |id: usize, severity: Severity| {
            let signal = Opaque {
                kind: Kind::ErrorAnswer.into(),
                reason: None,
                provider: OpaqueProvider::NewerAgent,
            };
            let opened = Observation::open(
                Timestamp::UNIX_EPOCH,
                Signal::Opaque(signal),
                severity,
                Impact::default(),
            );
            Observation { id: id.to_string(), ..opened }
        };
        (1..MAX_OBSERVATIONS + 10)
            .for_each(|id| digest.observation(&observation(id, Severity::Notice)));
        digest.observation(&observation(0, Severity::Fault));
        Box::new(digest).finish().unwrap();
        let Digested { report, caveats, .. } = result.recv().unwrap();
        assert_eq!((report.observations.len(), caveats.len()), (MAX_OBSERVATIONS, 1));
        assert!(report.observations[0].is_fault());
    }
}
