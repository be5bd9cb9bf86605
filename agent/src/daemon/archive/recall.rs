//! Makes one report of what the disk has and of what is still only in memory.

use std::{collections::BTreeMap, ops::Range};

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;
use whydns_core::{
    diagnose::{FindingState, Kind, ReportedFinding},
    history::{
        MissedName, NodeReport, PathCount, PathSums, PodPathSums, ReportRequest, Timeline,
        Unwatched,
    },
};

use super::store::{HistoryFile, MINUTE, POD_PERIOD, StoredFinding, end_of};

/// The most gaps that a report lists. The longest are kept.
const MAX_GAPS: usize = 16;
/// The most names that it lists for a pod.
const MAX_MISSES: usize = 64;

/// Whether memory alone has given a whole answer. It keeps older latencies in steps of ten minutes,
/// and the disk keeps each minute's, so the disk is better for a question about certain times.
pub fn is_enough(live: &NodeReport, request: &ReportRequest) -> bool {
    request.is_covered_from(live.covers_from) && request.until.is_none() && request.step.is_none()
}

/// What the disk has for one request.
pub struct Recalled {
    /// The seconds that were asked for, widened to whole periods.
    span: Range<i64>,
    is_about_the_past: bool,
    watched: Vec<Range<i64>>,
    paths: PathSums,
    pod_paths: PodPathSums,
    timeline: Timeline,
    findings: Vec<(i64, StoredFinding)>,
    has_all_findings: bool,
    /// It is `None` if names are not stored.
    misses: Option<Vec<MissedName>>,
}

impl Recalled {
    pub fn read(
        file: &HistoryFile,
        request: &ReportRequest,
        now: Timestamp,
        with_names: bool,
    ) -> Result<Self> {
        let second = |time: Timestamp| time.min(now).as_second().max(0);
        let asked = second(request.since)..second(request.until.unwrap_or(now));
        let owner = request.owner();
        // A pod's line begins with its namespace and its name, as a JSON array in an array.
        let prefix = match (&owner, &request.namespace) {
            (Some(pod), _) => Some(format!("[{}", json!(pod))),
            (None, namespace) => {
                namespace.as_ref().map(|namespace| format!("[[{},", json!(namespace)))
            }
        };
        let period = if prefix.is_some() { POD_PERIOD } else { MINUTE };
        let span = end_of(asked.start, period) - period..end_of(asked.end - 1, period);

        let mut paths = PathSums::default();
        let mut pod_paths = PodPathSums::default();
        let mut timeline = Timeline::new(request.step);
        let mut count = |start: i64, count: PathCount| {
            timeline.add(start, count.queries, count.failed, &count.latencies);
            paths.add(count);
        };
        match &prefix {
            None => {
                file.minutes(&span, |start, all| all.into_iter().for_each(|it| count(start, it)))?
            }
            Some(prefix) => file.pods(&span, prefix, |start, (_, path)| {
                count(start, PathCount::from(&path));
                if owner.is_some() {
                    pod_paths.add(path);
                }
            })?,
        }
        let (findings, has_all_findings) =
            file.findings(&asked, |it| request.wants(&it.finding.record, &it.pods))?;
        let mut misses = with_names.then(Vec::new);
        if let Some((pod, misses)) = owner.as_ref().zip(misses.as_mut()) {
            file.misses(pod, &asked, |missed| {
                misses.extend((missed.last_seen.as_second() >= asked.start).then_some(missed))
            })?;
        }
        Ok(Self {
            watched: file.watched(span.start)?,
            is_about_the_past: request.until.is_some(),
            span,
            paths,
            pod_paths,
            timeline,
            findings,
            has_all_findings,
            misses,
        })
    }

    /// The second from which the disk has nothing more.
    fn stored_until(&self) -> i64 {
        self.watched.iter().map(|span| span.end).fold(self.span.start, i64::max)
    }

    /// The part of `request` that the disk does not have yet.
    pub fn rest_of(&self, request: &ReportRequest) -> ReportRequest {
        ReportRequest {
            since: at(self.stored_until()),
            until: request.until.map(|_| at(self.span.end)),
            is_exact: true,
            ..request.clone()
        }
    }

    /// `live` is what memory has for the whole request, and `rest` its answer to [`Self::rest_of`].
    pub fn complete(mut self, mut live: NodeReport, rest: NodeReport) -> NodeReport {
        let end = self.span.end.min(live.now.as_second());
        self.watched.push(rest.covers_from.as_second()..live.now.as_second());
        let mut reached = self.watched[0].start.max(self.span.start);
        let remembered_from = std::mem::replace(&mut live.covers_from, at(reached));
        live.covers_until = at(end);
        // The disk does not keep how long this node's resolvers took, and a part would pass for the whole.
        if live.covers_from < remembered_from {
            live.served.clear();
        }
        for span in &self.watched {
            // The times are cut to whole seconds, so a difference of one does not prove a gap.
            if span.start.min(end) > reached + 1 {
                live.gaps.push(Unwatched { from: at(reached), until: at(span.start.min(end)) });
            }
            reached = reached.max(span.end);
        }
        live.gaps.sort_by_key(|gap| gap.from.duration_since(gap.until));
        live.gaps.truncate(MAX_GAPS);
        live.gaps.sort_by_key(|gap| gap.from);

        rest.paths.into_iter().for_each(|count| self.paths.add(count));
        rest.pod_paths.into_iter().for_each(|path| self.pod_paths.add(path));
        rest.timeline.iter().for_each(|slice| self.timeline.add_slice(slice));
        live.paths = self.paths.into_vec();
        live.pod_paths = self.pod_paths.into_vec();
        live.timeline = self.timeline.into_vec();

        if self.is_about_the_past {
            live.blind_spots.clear();
        }
        for (until, StoredFinding { finding, .. }) in self.findings {
            if finding.record.kind == Kind::BlindSpot {
                let spot =
                    json!({"code": finding.record.reason, "message": finding.record.message});
                live.blind_spots
                    .extend(serde_json::from_value(spot).ok().filter(|_| self.is_about_the_past));
            } else if live.findings.iter().all(|known| known.record.id != finding.record.id) {
                live.findings.push(ended(finding, at(until)));
            }
        }
        live.blind_spots.sort_by(|a, b| a.code.cmp(&b.code));
        live.blind_spots.dedup_by(|a, b| a.code == b.code);
        if !self.has_all_findings {
            live.history_notes
                .push("it has more findings than it can list: ask about a shorter time".into());
        }

        match (&mut live.lookups, self.misses) {
            (Some(lookups), Some(stored)) => {
                let forgotten = stored.into_iter().filter(|it| it.last_seen < remembered_from);
                *lookups = add_up(forgotten.chain(std::mem::take(lookups)));
            }
            (Some(_), None) if live.covers_from < remembered_from => live.history_notes.push(format!(
                "names that failed before {} UTC are not known; the chart's history.names stores them",
                remembered_from.strftime("%F %T")
            )),
            _ => {}
        }
        live
    }
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap_or_default()
}

/// A stored finding that no agent has open any longer. If it was still open when it was last stored,
/// nobody saw how it ended.
fn ended(mut finding: ReportedFinding, last_stored: Timestamp) -> ReportedFinding {
    let record = &mut finding.record;
    if record.is_open() {
        record.state = FindingState::Resolved.into();
        record.time = last_stored;
        record.is_unfinished = true;
    }
    finding
}

/// Gives each name the sum of its counts and the latest of its words, with the most frequent first.
fn add_up(oldest_first: impl Iterator<Item = MissedName>) -> Vec<MissedName> {
    let mut by_name = BTreeMap::<_, MissedName>::new();
    for mut missed in oldest_first {
        let key = (missed.name.clone(), missed.qtype.clone());
        missed.count += by_name.get(&key).map_or(0, |earlier| earlier.count);
        by_name.insert(key, missed);
    }
    let mut all = Vec::from_iter(by_name.into_values());
    all.sort_by_key(|missed| std::cmp::Reverse(missed.count));
    all.truncate(MAX_MISSES);
    all
}
