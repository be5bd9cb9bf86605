//! Buffers the JSON lines on their way from capture to one reader, so that capture never waits for
//! the reader.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use tokio::sync::Notify;

/// A bounded stream of lines, which is read by byte offset so that a reader can resume it.
pub struct Backlog {
    state: Mutex<BacklogState>,
    /// Wakes a waiting reader when lines are added or the stream is closed.
    changed: Notify,
    /// The number of unread bytes past which query records are left out.
    capacity: usize,
    /// The number of bytes that are kept after they were read, for a reader whose connection
    /// breaks.
    replay: usize,
}

#[derive(Default)]
struct BacklogState {
    /// Batches of whole lines.
    batches: VecDeque<Bytes>,
    /// The offset in the stream at which the first batch starts.
    start: u64,
    /// The offset that the reader last asked for. Everything before it counts as read.
    read: u64,
    /// The offset at which the last batch ends.
    end: u64,
    closed: bool,
}

impl Backlog {
    pub fn new(capacity: usize, replay: usize) -> Self {
        Self { state: Mutex::default(), changed: Notify::new(), capacity, replay }
    }

    fn state(&self) -> MutexGuard<'_, BacklogState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many more bytes of query records the reader has room for.
    pub fn room(&self) -> usize {
        let state = self.state();
        self.capacity.saturating_sub((state.end - state.read) as usize)
    }

    /// Appends whole lines. If the reader is more than twice the capacity behind, the stream is
    /// closed instead.
    pub fn push(&self, lines: &[u8]) {
        let mut state = self.state();
        state.closed |= (state.end - state.read) as usize > 2 * self.capacity;
        if !state.closed {
            state.end += lines.len() as u64;
            state.batches.push_back(Bytes::copy_from_slice(lines));
        }
        self.changed.notify_waiters();
    }

    /// Ends the stream. Either the writer or the reader may do so.
    pub fn close(&self) {
        self.state().closed = true;
        self.changed.notify_waiters();
    }

    pub fn is_closed(&self) -> bool {
        self.state().closed
    }

    /// Whether reading can go on from `offset`.
    pub fn holds(&self, offset: u64) -> bool {
        let state = self.state();
        !state.closed && (state.start..=state.end).contains(&offset)
    }

    /// Waits for the lines at `offset`, and returns them up to the end of their batch. Returns
    /// `None` at the end of the stream, or if those lines are no longer kept.
    pub async fn read(&self, offset: u64) -> Option<Bytes> {
        loop {
            // This comes before the look at the state, so that no change in between is missed.
            let changed = self.changed.notified();
            {
                let mut state = self.state();
                state.read = offset.clamp(state.start, state.end);
                // Drop the batches that are too far behind the reader to be replayed.
                while let Some(len) = state.batches.front().map(|batch| batch.len() as u64)
                    && state.start + len + self.replay as u64 <= state.read
                {
                    state.batches.pop_front();
                    state.start += len;
                }
                let mut skip = offset.checked_sub(state.start)? as usize;
                for batch in &state.batches {
                    match skip.checked_sub(batch.len()) {
                        Some(rest) => skip = rest,
                        None => return Some(batch.slice(skip..)),
                    }
                }
                if state.closed {
                    return None;
                }
            }
            changed.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reader_can_go_back_only_as_far_as_the_replay() {
        let backlog = Backlog::new(100, 4);
        for line in ["one\n", "two\n", "six\n"] {
            backlog.push(line.as_bytes());
        }
        assert_eq!(backlog.room(), 88);
        assert_eq!(backlog.read(8).await.unwrap(), "six\n");
        assert_eq!(backlog.room(), 96);
        assert!(backlog.holds(4) && !backlog.holds(0));
        assert_eq!(backlog.read(4).await.unwrap(), "two\n");
        backlog.close();
        assert_eq!(backlog.read(12).await, None);
    }
}
