//! Adds up the records of a capture file, for the page of `report`.

use std::{collections::BTreeMap, sync::mpsc, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use whydns_core::{
    diagnose::{FindingRecord, Kind, NoVerdict, Verdict},
    facts::BackendRef,
    history::{Latencies, PathCount, PathSums, Timeline},
    phrases::count,
    record::Asked,
};

use crate::protocol::{
    answers::{FleetFinding, MatrixCell},
    review::{PostMortem, step_for},
    stream::Record,
    subscriber::RecordWriter,
};

/// The most findings that are kept.
const MAX_FINDINGS: usize = 1024;

pub struct Digest {
    file: String,
    /// The times of the earliest query and of the latest.
    span: Option<(Timestamp, Timestamp)>,
    step: Duration,
    timeline: Timeline,
    paths: PathSums,
    findings: BTreeMap<String, FindingRecord>,
    caveats: Vec<String>,
    done: mpsc::Sender<PostMortem>,
}

impl Digest {
    /// Returns a digest, and where its result will come once it has been given every record.
    pub fn new(file: String) -> (Self, mpsc::Receiver<PostMortem>) {
        let (done, result) = mpsc::channel();
        let step = Duration::from_secs(1);
        let digest = Self {
            file,
            span: None,
            step,
            timeline: Timeline::new(Some(step)),
            paths: PathSums::default(),
            findings: BTreeMap::new(),
            caveats: Vec::new(),
            done,
        };
        (digest, result)
    }

    /// Keeps the latest state of a finding. If there are too many, a notice makes way for a fault.
    fn keep(&mut self, finding: FindingRecord) {
        if self.findings.len() == MAX_FINDINGS && !self.findings.contains_key(&finding.id) {
            let caveat = format!("only {MAX_FINDINGS} findings were kept, faults first");
            if !self.caveats.contains(&caveat) {
                self.caveats.push(caveat);
            }
            let mut notices = self.findings.extract_if(.., |_, kept| !kept.is_fault());
            if !finding.is_fault() || notices.next().is_none() {
                return;
            }
        }
        self.findings.insert(finding.id.clone(), finding);
    }

    fn count(&mut self, asked: &Asked, queries: u64, failed: bool) {
        let (first, last) = self.span.unwrap_or((asked.time, asked.time));
        let span = (first.min(asked.time), last.max(asked.time));
        self.span = Some(span);
        let step = step_for(span.1.duration_since(span.0).unsigned_abs(), self.step);
        if std::mem::replace(&mut self.step, step) != step {
            let finer = std::mem::replace(&mut self.timeline, Timeline::new(Some(step)));
            finer.into_vec().iter().for_each(|slice| self.timeline.add_slice(slice));
        }
        let mut latencies = Latencies::default();
        asked.latency_us.into_iter().for_each(|time| latencies.add(Duration::from_micros(time)));
        self.timeline.add(asked.time.as_second(), queries, failed.into(), &latencies);
        let nameserver = BackendRef { ip: asked.nameserver, port: 53, pod: None, node: None };
        self.paths.add(PathCount {
            backend: Some(asked.backend.clone().unwrap_or(nameserver)),
            transport: asked.transport.clone(),
            queries,
            failed: failed.into(),
            latencies,
        });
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
            Record::Finding(finding) if finding.kind != Kind::BlindSpot => self.keep(finding),
            Record::Summary(summary) if summary.events_lost > 0 => {
                self.caveats.push(format!(
                    "{} did not fit into whydns's tables",
                    count(summary.events_lost, "query")
                ));
            }
            _ => {}
        }
    }

    fn flush(&mut self) {}

    fn has_failed(&self) -> bool {
        false
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let (first, last) = self.span.unwrap_or_default();
        let mut records = Vec::from_iter(self.findings.into_values());
        records.sort_by_key(|it| (it.severity(), it.since));
        let alone = |record| FleetFinding {
            record,
            nodes: Vec::new(),
            group: None,
            shared: None,
            cause: None,
        };
        let cells = self
            .paths
            .into_vec()
            .into_iter()
            .map(|count| MatrixCell::new("all clients".into(), count));
        let page = PostMortem {
            source: self.file,
            span: first..last,
            step: self.step,
            timeline: self.timeline.into_vec(),
            findings: records.into_iter().map(alone).collect(),
            paths: cells.collect(),
            changes: None,
            caveats: self.caveats,
            unchecked: Vec::new(),
        };
        self.done.send(page).map_err(|_| anyhow::anyhow!("nobody waits for the report"))
    }
}

#[cfg(test)]
mod tests {
    use whydns_core::diagnose::{Severity, Words};

    use super::*;

    #[test]
    fn a_fault_is_kept_however_many_notices_came_first() {
        let (mut digest, _) = Digest::new("long.pcap".into());
        let finding = |id: usize, severity: Severity| {
            let words = Words::new("seen", "next");
            let mut record =
                FindingRecord::without_queries(Timestamp::UNIX_EPOCH, Kind::ErrorAnswer, "", words);
            record.id = id.to_string();
            record.severity = severity.into();
            record
        };
        (1..MAX_FINDINGS + 10).for_each(|id| digest.keep(finding(id, Severity::Notice)));
        digest.keep(finding(0, Severity::Fault));
        assert_eq!(digest.findings.len(), MAX_FINDINGS);
        assert!(digest.findings["0"].is_fault());
        assert_eq!(digest.caveats.len(), 1);
    }
}
