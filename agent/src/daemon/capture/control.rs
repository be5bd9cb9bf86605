//! Lets other threads reach the capture thread. Its state has no locks, so work is sent to it.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::oneshot;
use whydns_core::{
    engine::Engine,
    history::{History, NodeReport, ReportRequest},
};

use super::Capture;

/// How often a condition is looked at while it is waited for.
const POLL: Duration = Duration::from_millis(50);

/// A piece of work that is to run on the capture thread.
type CaptureJob = Box<dyn FnOnce(&mut Capture) + Send>;

/// A handle by which any thread can send work to the capture thread.
#[derive(Clone)]
pub struct Control {
    jobs: mpsc::Sender<CaptureJob>,
    /// Wakes the capture thread from its `poll` when a job has been sent.
    bell: Arc<EventFd>,
}

/// The capture thread's end of a [`Control`].
pub struct Inbox {
    jobs: mpsc::Receiver<CaptureJob>,
    bell: Arc<EventFd>,
}

pub fn channel() -> Result<(Control, Inbox)> {
    let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
    let (sender, receiver) = mpsc::channel();
    Ok((Control { jobs: sender, bell: bell.clone() }, Inbox { jobs: receiver, bell }))
}

impl Control {
    /// The control of a capture that has ended, so that every job fails.
    #[cfg(test)]
    pub fn stopped() -> Self {
        channel().unwrap().0
    }

    /// Runs `ask` on the capture thread, which owns the history and the engine.
    pub async fn ask_history<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&History, &Engine) -> T + Send + 'static,
    ) -> Result<T> {
        let answer = self.ask(|capture| Some(ask(capture.hub.history.as_ref()?, &capture.engine)));
        answer.await?.ok_or_else(|| anyhow::anyhow!("this agent keeps no history"))
    }

    /// Waits until `condition` holds for the history, but no longer than `patience`.
    pub async fn wait_for_history(
        &self,
        patience: Duration,
        condition: impl Fn(&History, &Engine) -> bool + Clone + Send + 'static,
    ) -> Result<()> {
        let deadline = Instant::now() + patience;
        while !self.ask_history(condition.clone()).await? && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Answers `request` from the history in memory.
    pub async fn report(&self, request: ReportRequest) -> Result<NodeReport> {
        self.ask_history(move |history, engine| history.report(&request, engine.now(), engine))
            .await
    }

    /// Runs `job` on the capture thread, between two passes over the ring.
    pub async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Capture) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        // If capture has ended, the job is dropped and the wait below fails.
        self.tell(move |capture| _ = answer.send(job(capture)));
        answered.await.context("capture has stopped")
    }

    /// Has `job` run on the capture thread, without waiting for it.
    pub fn tell(&self, job: impl FnOnce(&mut Capture) + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
        // This fails only if the counter is full, and then the bell is ringing already.
        let _ = self.bell.write(1);
    }
}

impl Inbox {
    /// Runs every job that is waiting.
    pub fn run(&self, capture: &mut Capture) {
        let _ = self.bell.read();
        self.jobs.try_iter().for_each(|job| job(capture));
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

/// A capture that is under way.
pub struct Running {
    pub control: Control,
    /// Gives the capture thread's result when that thread ends.
    pub(super) ended: oneshot::Receiver<Result<()>>,
}

impl Running {
    /// Runs `work` while capture goes on. Then it stops capture, which gives open queries their
    /// records and detaches everything. If capture fails first, it returns early with the cause.
    pub async fn during<T>(mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = tokio::select! {
            result = work => result,
            ended = &mut self.ended => {
                ended.context("capture crashed")??;
                anyhow::bail!("capture has stopped");
            }
        };
        let _ = self.control.ask(Capture::stop).await;
        self.ended.await.context("capture crashed")??;
        result
    }
}
