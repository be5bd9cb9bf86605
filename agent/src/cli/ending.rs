//! The ways in which a command that runs until stopped comes to its end.

use anyhow::Result;

/// Takes over SIGINT, SIGTERM and a terminal's SIGHUP now, and completes when one comes.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hang_up = signal(SignalKind::hangup())?;
        // Under nohup, a hang-up is meant to be survived.
        let detached = !std::io::IsTerminal::is_terminal(&std::io::stdout());
        Ok(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
                _ = hang_up.recv(), if !detached => {}
            }
        })
    }
    #[cfg(not(unix))]
    Ok(async { _ = tokio::signal::ctrl_c().await })
}

/// Waits for the last output to be written. A reader that has stalled keeps us only until a signal.
pub async fn unless_interrupted(printing: impl Future<Output = Result<()>>) -> Result<()> {
    let interrupted = interruption()?;
    tokio::select! {
        printed = printing => printed,
        () = interrupted => Ok(()),
    }
}

/// Completes when the reader has gone, even if there is nothing to write to it.
pub async fn stdout_closed() {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsFd;

        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        let stdout = std::io::stdout();
        while poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], PollTimeout::ZERO)
            != Ok(1)
        {
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
    }
    #[cfg(not(target_os = "linux"))]
    std::future::pending().await
}
