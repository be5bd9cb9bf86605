//! Keeps a week of history on the node's disk, so that it outlives the agent.
//!
//! Only one thread touches the disk, and nothing waits long for it. A disk that is full, read-only,
//! corrupt or stuck costs this history and nothing else, and every report then says so.

#![forbid(unsafe_code)]

mod keeper;
mod recall;
mod store;
#[cfg(test)]
mod tests;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, SyncSender},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::sync::{Mutex, oneshot, watch};
use whydns_core::history::{Bookmark, EXCERPT, NodeReport, ReportRequest};

use self::keeper::Keeper;
use super::capture::Control;

/// How long a reader, or the agent's exit, waits for the disk.
const PATIENCE: Duration = Duration::from_millis(2500);
/// The most jobs that may wait for it. Further history is dropped, and shows as a gap.
const BACKLOG: usize = 8;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "History on disk")]
pub struct ArchiveOptions {
    /// Keep a week of findings and counts in this folder [default: only the last hour, in memory]
    #[arg(long, env = "WHYDNS_HISTORY_DIR", value_name = "FOLDER", requires = "reader")]
    pub history_dir: Option<PathBuf>,

    /// The most that its file may take; the oldest history goes first
    #[arg(long, env = "WHYDNS_HISTORY_MIB", value_name = "MIB", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=4096))]
    pub history_mib: u32,

    /// Also store the names that did not resolve
    #[arg(long, env = "WHYDNS_HISTORY_NAMES", value_parser = clap::builder::BoolishValueParser::new())]
    pub history_names: bool,
}

type DiskJob = Box<dyn FnOnce(&mut Keeper) + Send>;

pub struct Archive {
    control: Control,
    jobs: SyncSender<DiskJob>,
    /// What the disk's thread last found wrong, for the answers that need not wait for it.
    notes: watch::Receiver<Vec<String>>,
    /// It is `None` once the last chapter has been taken.
    bookmark: Mutex<Option<Bookmark>>,
}

impl Archive {
    /// Starts copying history to the disk, if `options` ask for that.
    pub fn start(options: &ArchiveOptions, control: Control) -> Result<Option<Arc<Self>>> {
        let Some(folder) = options.history_dir.clone() else { return Ok(None) };
        let max_bytes = u64::from(options.history_mib) << 20;
        let mut keeper = Keeper::new(folder, max_bytes, options.history_names);
        let (jobs, queue) = mpsc::sync_channel::<DiskJob>(BACKLOG);
        let (publish, notes) = watch::channel(Vec::new());
        let work = move || {
            for job in queue {
                job(&mut keeper);
                publish.send_replace(keeper.notes());
            }
        };
        std::thread::Builder::new().name("archive".into()).spawn(work)?;

        let archive = Arc::new(Self {
            control,
            jobs,
            notes,
            bookmark: Mutex::new(Some(Bookmark::default())),
        });
        let copier = archive.clone();
        tokio::spawn(async move {
            while copier.copy_chapter(false).await.is_some() {
                tokio::time::sleep(EXCERPT).await;
            }
        });
        Ok(Some(archive))
    }

    /// Hands the latest history to the disk's thread. It returns `None` once capture has ended.
    async fn copy_chapter(&self, is_last: bool) -> Option<()> {
        let mut saved = self.bookmark.lock().await;
        let mut bookmark = saved.take()?;
        let taken = self.control.ask(move |capture| {
            let chapter =
                capture.hub.history.as_ref()?.chapter(&mut bookmark, is_last, &capture.engine);
            Some((chapter, bookmark))
        });
        let (chapter, bookmark) = taken.await.ok()??;
        *saved = Some(bookmark).filter(|_| !is_last);
        let _ = self.jobs.try_send(Box::new(|keeper| keeper.add(chapter)));
        Some(())
    }

    /// Writes all that is still in memory. Capture must still be running.
    pub async fn finish(&self) {
        self.copy_chapter(true).await;
        if let Err(error) = self.on_disk(Keeper::write).await {
            tracing::warn!("the last history was not stored: {error}");
        }
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Keeper) -> T + Send + 'static,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        let _ = self.jobs.try_send(Box::new(|keeper| _ = sender.send(work(keeper))));
        let answer = tokio::time::timeout(PATIENCE, answer).await.ok().and_then(Result::ok);
        answer.context("the node's disk does not answer in time")
    }

    /// Answers `request`, from the disk as far as memory cannot.
    pub async fn report(&self, request: ReportRequest) -> Result<NodeReport> {
        let mut live = self.control.report(request.clone()).await?;
        if recall::is_enough(&live, &request) {
            live.history_notes.extend_from_slice(&self.notes.borrow());
            return Ok(live);
        }
        let asked = request.clone();
        let now = live.now;
        let (recalled, notes) = match self.on_disk(move |keeper| keeper.recall(&asked, now)).await {
            Ok(answer) => answer,
            Err(error) => (None, vec![error.to_string()]),
        };
        if let Some(recalled) = recalled {
            let rest = recalled.rest_of(&request);
            let rest = self.control.report(rest).await?;
            live = recalled.complete(live, rest);
        }
        live.history_notes.extend(notes);
        Ok(live)
    }
}
