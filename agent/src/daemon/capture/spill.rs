//! Keeps the ring from filling while the capture thread is held up.
//!
//! Much of that thread's work needs the kernel's one lock for network settings, which others can hold for
//! seconds, as they do when a node is drained. A standby thread then moves the ring's events to the heap.

use std::{
    io::{self, PipeReader, PipeWriter},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use whydns_common::Header;

use super::{memory, ring::split};

/// The most bytes of events that wait on the heap while capture is held up. It is about 60,000 answered queries.
const MAX_SPILLED: usize = 32 << 20;
/// How long the capture thread has to answer the bell. It is twice that thread's longest short pause.
const PATIENCE: Duration = Duration::from_millis(100);
/// How many bytes ahead of the record in hand the ring is fetched. Another CPU wrote it, up to a second ago.
const LOOK_AHEAD: usize = 2048;

/// The events that have not been read yet. Those that were spilled are older than those in the ring.
pub struct Unread {
    ring: RingBuf<MapData>,
    /// Each spilled event's header and body, without the padding that it had in the ring.
    spill: Vec<u8>,
    /// Where the next event starts in `spill`.
    next: usize,
    /// How many events there are from there on.
    spilled: usize,
    /// Whether the capture thread has read since the standby began to wait for it.
    was_read: bool,
}

impl Unread {
    pub fn new(ring: RingBuf<MapData>) -> Self {
        Self { ring, spill: Vec::new(), next: 0, spilled: 0, was_read: false }
    }

    pub fn spilled(&self) -> usize {
        self.spilled
    }

    /// Hands the oldest event to `read`, and returns the bytes that this frees in the ring. Returns `None` if
    /// there is no event.
    #[inline(always)]
    pub fn take(&mut self, read: impl FnOnce(&Header, &[u8])) -> Option<usize> {
        self.was_read = true;
        let record;
        let (bytes, freed) = if self.spilled > 0 {
            (&self.spill[self.next..], 0)
        } else {
            record = self.ring.next()?;
            memory::prefetch(record.as_ptr().wrapping_add(LOOK_AHEAD));
            (&record[..], record.len())
        };
        let Some((header, body)) = event(bytes) else { return Some(freed) };
        read(&header, body);
        if self.spilled > 0 {
            self.next += size_of::<Header>() + body.len();
            self.spilled -= 1;
            if self.spilled == 0 {
                (self.spill, self.next) = (Vec::new(), 0);
            }
        }
        Some(freed)
    }

    fn spill(&mut self) {
        while self.spill.len() < MAX_SPILLED
            && let Some(record) = self.ring.next()
        {
            if let Some((_, body)) = event(&record) {
                self.spill.extend_from_slice(&record[..size_of::<Header>() + body.len()]);
                self.spilled += 1;
            }
        }
    }
}

/// Reads the header and the body of the event that `bytes` start with.
#[inline(always)]
fn event(bytes: &[u8]) -> Option<(Header, &[u8])> {
    let (header, rest) = split::<Header>(bytes)?;
    Some((header, rest.get(..header.len.into())?))
}

pub fn lock(unread: &Mutex<Unread>) -> MutexGuard<'_, Unread> {
    unread.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The thread that spills the ring whenever the bell goes unanswered. It ends when this is dropped.
pub struct Standby {
    _stop: PipeWriter,
}

impl Standby {
    pub fn start(unread: Arc<Mutex<Unread>>, bell: OwnedFd) -> io::Result<Self> {
        let (stopped, stop) = io::pipe()?;
        thread::Builder::new().name("standby".into()).spawn(move || {
            while await_bell(&bell, &stopped) {
                lock(&unread).was_read = false;
                thread::sleep(PATIENCE);
                let mut unread = lock(&unread);
                if !unread.was_read {
                    unread.spill();
                }
            }
        })?;
        Ok(Self { _stop: stop })
    }
}

/// Waits for the bell, which goes on ringing until the capture thread answers it. Returns false once `stopped`.
fn await_bell(bell: &OwnedFd, stopped: &PipeReader) -> bool {
    let mut fds = [bell.as_fd(), stopped.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    // A signal that ends the wait early only causes a needless check.
    let _ = poll(&mut fds, PollTimeout::NONE);
    fds[1].any() == Some(false)
}
