//! Remote traces. One outlives its connection for a moment, and for as long as the API server is
//! away, so that its reader can take it up again without a gap.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use crate::protocol::backlog::Backlog;

pub const MAX_SESSIONS: usize = 8;
/// For each session: about 4,000 unread records, and what a broken connection may have had in flight.
const BACKLOG: usize = 2 << 20;
const REPLAY: usize = 512 << 10;
/// How long a session waits for its reader while the API server is there, and at the most.
const GRACE: Duration = Duration::from_secs(15);
const MAX_WAIT: Duration = Duration::from_secs(600);

struct Session {
    id: String,
    backlog: Arc<Backlog>,
    /// Its connections each hold a copy.
    readers: Arc<()>,
    last_read: Instant,
    last_excused: Instant,
}

/// A connection's hold on a session.
pub struct Reader {
    pub id: String,
    pub backlog: Arc<Backlog>,
    _hold: Arc<()>,
}

impl Session {
    fn reader(&self) -> Reader {
        Reader { id: self.id.clone(), backlog: self.backlog.clone(), _hold: self.readers.clone() }
    }

    fn is_read(&self) -> bool {
        Arc::strong_count(&self.readers) > 1
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.backlog.close();
    }
}

#[derive(Default)]
pub struct Sessions(Mutex<Vec<Session>>);

impl Sessions {
    fn all(&self) -> MutexGuard<'_, Vec<Session>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn resume(&self, id: &str, offset: u64) -> Option<Reader> {
        self.all()
            .iter()
            .find(|session| session.id == id && session.backlog.holds(offset))
            .map(Session::reader)
    }

    /// A new session, unless every place is being read.
    pub fn open(&self) -> Option<Reader> {
        let mut all = self.all();
        if all.len() == MAX_SESSIONS {
            let abandoned = all.iter().position(|session| !session.is_read())?;
            all.remove(abandoned);
        }
        let id = format!("{:016x}", RandomState::new().hash_one(()));
        let now = Instant::now();
        all.push(Session {
            id,
            backlog: Arc::new(Backlog::new(BACKLOG, REPLAY)),
            readers: Arc::default(),
            last_read: now,
            last_excused: now,
        });
        all.last().map(Session::reader)
    }

    /// Ends the sessions whose readers are not coming back.
    pub fn sweep(&self, api_is_away: bool) {
        let now = Instant::now();
        self.all().retain_mut(|session| {
            if session.is_read() {
                session.last_read = now;
            }
            if session.is_read() || api_is_away {
                session.last_excused = now;
            }
            now < session.last_excused + GRACE && now < session.last_read + MAX_WAIT
        });
    }

    pub fn is_any_read(&self) -> bool {
        self.all().iter().any(Session::is_read)
    }
}
