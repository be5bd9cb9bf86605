//! Decides when history is written, and what happens when the disk fails.

use std::{collections::BTreeMap, fs, io, ops::Range, path::PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::ErrorCode;
use whydns_core::{
    counts::{Grouping, PodName, RowTable},
    history::{Batch, MissedName, ReportRequest},
};

use super::{
    recall::StoredHistory,
    store::{HistoryFile, MINUTE, POD_PERIOD, StoredObservation, end_of},
};

const FILE: &str = "history.db";
/// A corrupt file is kept under this name, in place of any earlier one.
const SET_ASIDE: &str = "history.db.corrupt";
/// These are in seconds. A finding that opens or resolves is written at once.
const WEEK: i64 = 7 * 24 * 3600;
const WRITE_EVERY: i64 = 30;
/// The most paths that are stored for one period of the pods' counts.
const MAX_POD_ROWS: usize = 8192;

/// What has yet to be written.
#[derive(Default)]
struct Unwritten {
    watched: Vec<Range<i64>>,
    /// These two are by the end of their period.
    minutes: BTreeMap<i64, RowTable>,
    pods: BTreeMap<i64, BTreeMap<PodName, RowTable>>,
    findings: BTreeMap<String, (StoredObservation, i64)>,
    misses: BTreeMap<(PodName, String, String), MissedName>,
}

pub struct HistoryWriter {
    folder: PathBuf,
    max_bytes: u64,
    stores_names: bool,
    file: Option<HistoryFile>,
    unwritten: Unwritten,
    /// The IDs of the findings that were open in the last batch.
    open: Vec<String>,
    /// The seconds of the first batch, of the latest, and of the last write.
    started: Option<i64>,
    now: i64,
    written: i64,
    /// Why the last write failed, if it did.
    trouble: Option<String>,
    /// What has been lost for good, if anything.
    loss: Option<String>,
}

impl HistoryWriter {
    pub fn new(folder: PathBuf, max_bytes: u64, stores_names: bool) -> Self {
        Self {
            folder,
            max_bytes,
            stores_names,
            file: None,
            unwritten: Unwritten::default(),
            open: Vec::new(),
            started: None,
            now: 0,
            written: 0,
            trouble: None,
            loss: None,
        }
    }

    pub fn add(&mut self, Batch { now, periods, observations, misses }: Batch) {
        self.now = now.as_second();
        self.started.get_or_insert(self.now);
        let unwritten = &mut self.unwritten;
        for period in periods {
            let from = period.from.as_second();
            unwritten.watched.push(from..period.until.as_second());
            for (pod, row) in period.rows {
                unwritten
                    .minutes
                    .entry(end_of(from, MINUTE))
                    .or_insert_with(|| RowTable::new(Grouping::Backend))
                    .add(&row);
                if let Some(pod) = pod {
                    let pods = unwritten.pods.entry(end_of(from, POD_PERIOD)).or_default();
                    pods.entry(pod).or_insert_with(|| RowTable::new(Grouping::Path)).add(&row);
                }
            }
        }
        let mut open = Vec::new();
        for (mut observation, pods) in observations {
            if !self.stores_names {
                observation.forget_names();
            }
            if observation.is_open() && observation.is_fault() {
                open.push(observation.id.clone());
            }
            let until = if observation.is_open() { self.now } else { observation.time.as_second() };
            unwritten
                .findings
                .insert(observation.id.clone(), (StoredObservation { observation, pods }, until));
        }
        if self.stores_names {
            for (pod, missed) in misses {
                unwritten.misses.insert((pod, missed.name.clone(), missed.qtype.clone()), missed);
            }
        }
        open.sort();
        let has_news = std::mem::replace(&mut self.open, open) != self.open;
        if has_news || (self.now - self.written).abs() >= WRITE_EVERY {
            self.write();
        }
    }

    /// Writes what is waiting. If that fails, it is dropped, and its time shows as a gap.
    pub fn write(&mut self) {
        self.written = self.now;
        let unwritten = std::mem::take(&mut self.unwritten);
        let oldest = self.now - WEEK;
        let run = self.started.unwrap_or_default();
        let outcome = self.with_file(|file| {
            file.prune(oldest)?;
            file.transact(|| unwritten.write(file, run))
        });
        let trouble = outcome.err().map(|error| format!("history is not being stored: {error}"));
        match &trouble {
            Some(new) if trouble != self.trouble => tracing::warn!("{new}"),
            None if self.trouble.is_some() => tracing::info!("history is being stored again"),
            _ => {}
        }
        self.trouble = trouble;
    }

    /// Says what is wrong with the stored history, if anything.
    pub fn notes(&self) -> Vec<String> {
        self.trouble.iter().chain(&self.loss).cloned().collect()
    }

    /// Reads what the disk has for `request`, and says what is wrong with that history.
    pub fn recall(
        &mut self,
        request: &ReportRequest,
        now: Timestamp,
    ) -> (Option<StoredHistory>, Vec<String>) {
        let stores_names = self.stores_names;
        let stored = self.with_file(|file| StoredHistory::read(file, request, now, stores_names));
        let mut notes = self.notes();
        if let (Err(error), true) = (&stored, notes.is_empty()) {
            notes.push(format!("stored history cannot be read: {error}"));
        }
        (stored.ok(), notes)
    }

    /// Does `work` with the file, which is opened if need be, and is set aside if it is corrupt.
    fn with_file<T>(&mut self, work: impl FnOnce(&HistoryFile) -> Result<T>) -> Result<T> {
        let path = self.folder.join(FILE);
        let attempt = || {
            let file = match self.file.take() {
                Some(file) => file,
                None => {
                    // A file that an earlier run set aside may hold names, and cannot be cleaned.
                    if !self.stores_names && self.loss.is_none() {
                        let _ = fs::remove_file(self.folder.join(SET_ASIDE));
                    }
                    let file = HistoryFile::open(&path, self.max_bytes)?;
                    if !self.stores_names {
                        file.forget_names()?;
                    }
                    file
                }
            };
            let outcome = work(&file)?;
            self.file = Some(file);
            Ok(outcome)
        };
        attempt().map_err(|error: anyhow::Error| {
            if is_corruption(&error) && fs::rename(&path, self.folder.join(SET_ASIDE)).is_ok() {
                let loss = format!(
                    "its history file was corrupt ({error}), and has been set aside as {SET_ASIDE}"
                );
                tracing::warn!("{loss}");
                self.loss = Some(loss);
            }
            anyhow::anyhow!("{}: {error}", path.display())
        })
    }
}

fn is_corruption(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
        || matches!(kind, Some(io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput))
        || error.is::<serde_json::Error>()
        || error.is::<rusqlite::types::FromSqlError>()
}

impl Unwritten {
    /// Adds the counts to those that their periods have already, and replaces the rest.
    fn write(self, file: &HistoryFile, run: i64) -> Result<()> {
        self.watched.into_iter().try_for_each(|span| file.add_watched(span))?;
        for (until, mut sums) in self.minutes {
            sums.extend(&file.minute(until)?);
            file.put_minute(until, &sums.into_rows())?;
        }
        for (until, mut pods) in self.pods {
            // A sum takes far more memory than a row, so pods with nothing new are left as rows.
            let mut rows = Vec::new();
            file.pods(&(until - POD_PERIOD..until), "", |_, (pod, path)| {
                match pods.get_mut(&pod) {
                    Some(sums) => sums.add(&path),
                    None => rows.push((pod, path)),
                }
            })?;
            for (pod, sums) in pods {
                rows.extend(sums.into_rows().into_iter().map(|path| (pod.clone(), path)));
            }
            // Rows with failures come first, so that they are the last to be left out.
            rows.sort_by_key(|(_, path)| path.counts.failed == 0);
            rows.truncate(MAX_POD_ROWS);
            file.put_pods(until, &rows)?;
        }
        self.findings.values().try_for_each(|(stored, until)| file.put_finding(stored, *until))?;
        self.misses.iter().try_for_each(|((pod, ..), missed)| file.put_miss(pod, missed, run))
    }
}
