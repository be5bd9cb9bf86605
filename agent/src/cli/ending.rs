//! Detects when a command that runs until it is stopped should end: on a signal, or when its output
//! is closed.

use std::time::Duration;

use anyhow::Result;
use futures_util::{FutureExt, future::Shared};
use tokio::signal::unix::{SignalKind, signal};

/// How long the last output may take, once a signal has come.
const LAST_OUTPUT: Duration = Duration::from_secs(3);

/// Installs handlers for SIGINT, SIGTERM and SIGHUP at once, and returns a future that completes
/// when one of them comes. SIGHUP counts only if standard output is a terminal.
pub fn interruption() -> Result<Shared<impl Future<Output = ()>>> {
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
    }
    .shared())
}

/// Waits for `printing` to write the last output. Once the command has been `interrupted`, it waits
/// only for a moment or until the next signal, so that a stalled reader cannot keep it alive.
pub async fn unless_stalled(
    interrupted: impl Future<Output = ()>,
    printing: impl Future<Output = Result<()>>,
) -> Result<()> {
    let patience = async {
        interrupted.await;
        let _ = tokio::time::timeout(LAST_OUTPUT, interruption()?).await;
        tracing::warn!(
            "the reader of the output has stalled, so the last records were not written"
        );
        Ok(())
    };
    tokio::select! {
        printed = printing => printed,
        given_up = patience => given_up,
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
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
    #[cfg(not(target_os = "linux"))]
    std::future::pending().await
}
