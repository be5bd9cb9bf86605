//! Detects when a command that runs until it is stopped should end: on a signal, or when its output
//! is closed.

use anyhow::Result;

/// Installs handlers for SIGINT, SIGTERM and SIGHUP at once, and returns a future that completes
/// when one of them comes. SIGHUP counts only if standard output is a terminal.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hang_up = signal(SignalKind::hangup())?;
        // nohup redirects the output away from the terminal, and its command is meant to survive a
        // hang-up.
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

/// Waits for `printing` to write the last output. A signal ends the wait, so that a stalled reader
/// cannot keep the command alive.
pub async fn unless_interrupted(printing: impl Future<Output = Result<()>>) -> Result<()> {
    let interrupted = interruption()?;
    tokio::select! {
        printed = printing => printed,
        () = interrupted => Ok(()),
    }
}

/// Completes when the reader of standard output has gone, even if nothing is being written to it.
/// On systems other than Linux it never completes.
pub async fn stdout_closed() {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::AsFd;

        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        let stdout = std::io::stdout();
        // No event is asked for, so `poll` reports only an error or a hang-up.
        while poll(&mut [PollFd::new(stdout.as_fd(), PollFlags::empty())], PollTimeout::ZERO)
            != Ok(1)
        {
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        }
    }
    #[cfg(not(target_os = "linux"))]
    std::future::pending().await
}
