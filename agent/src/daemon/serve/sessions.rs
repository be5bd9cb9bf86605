//! Keeps the traces that remote readers have open.
//!
//! A trace is a session that outlives its connection, so that its reader can resume it without a
//! gap. Readers connect through the API server, so a session waits longer while that is
//! unreachable.

use std::{
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use crate::api::backlog::Backlog;

/// The most traces that one agent runs at a time.
pub const MAX_SESSIONS: usize = 8;
/// The most bytes of unread query records in a session, which is about 4,000 records.
const BACKLOG: usize = 2 << 20;
/// The bytes that a session keeps after sending them, since a broken connection may have had that
/// much in flight.
const REPLAY: usize = 512 << 10;
/// How long a session waits for its reader while the API server can be reached.
const GRACE: Duration = Duration::from_secs(15);
/// How long a session waits for its reader at the most.
const MAX_WAIT: Duration = Duration::from_secs(600);

/// One remote trace. Dropping it closes its backlog, which ends the trace.
struct Session {
    id: String,
    backlog: Arc<Backlog>,
    /// Counts the session's connections, each of which holds a clone.
    readers: Arc<()>,
    /// When a sweep last found a reader connected.
    last_read: Instant,
    /// When a sweep last found a reader connected or the API server unreachable. [`GRACE`] runs
    /// from then.
    last_excused: Instant,
}

/// One connection's access to a session. The session counts as being read while this exists.
pub struct Reader {
    pub id: String,
    pub backlog: Arc<Backlog>,
    _hold: Arc<()>,
}

impl Session {
    fn reader(&self) -> Reader {
        Reader { id: self.id.clone(), backlog: self.backlog.clone(), _hold: self.readers.clone() }
    }

    fn has_reader(&self) -> bool {
        Arc::strong_count(&self.readers) > 1
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.backlog.close();
    }
}

/// All of the agent's remote traces.
#[derive(Default)]
pub struct Sessions(Mutex<Vec<Session>>);

impl Sessions {
    fn all(&self) -> MutexGuard<'_, Vec<Session>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Joins the session `id`, if it still exists and can go on from `offset`.
    pub fn resume(&self, id: &str, offset: u64) -> Option<Reader> {
        self.all()
            .iter()
            .find(|session| session.id == id && session.backlog.holds(offset))
            .map(Session::reader)
    }

    /// Starts a session. At the limit it replaces one that has no reader, or returns `None` if all
    /// have one.
    pub fn open(&self) -> Option<Reader> {
        let mut all = self.all();
        if all.len() == MAX_SESSIONS {
            let abandoned = all.iter().position(|session| !session.has_reader())?;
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
    pub fn sweep(&self, now: Instant, api_is_unreachable: bool) {
        self.all().retain_mut(|session| {
            if session.has_reader() {
                session.last_read = now;
            }
            if session.has_reader() || api_is_unreachable {
                session.last_excused = now;
            }
            now < session.last_excused + GRACE && now < session.last_read + MAX_WAIT
        });
    }

    pub fn has_any_reader(&self) -> bool {
        self.all().iter().any(Session::has_reader)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_the_limit_only_a_session_without_a_reader_gives_way() {
        let sessions = Sessions::default();
        let mut readers: Vec<_> = (0..MAX_SESSIONS).map(|_| sessions.open().unwrap()).collect();
        assert!(sessions.open().is_none());

        let abandoned = readers.remove(3).backlog;
        assert!(sessions.open().is_some() && abandoned.is_closed());
        assert!(readers.iter().all(|reader| !reader.backlog.is_closed()));
    }

    #[test]
    fn a_session_is_resumed_only_by_its_id_and_from_bytes_that_it_has() {
        let sessions = Sessions::default();
        let reader = sessions.open().unwrap();
        reader.backlog.push(b"{}\n");
        assert!(sessions.resume(&reader.id, 3).is_some());
        assert!(sessions.resume(&reader.id, 4).is_none() && sessions.resume("guess", 0).is_none());
    }

    #[test]
    fn a_session_waits_longer_for_its_reader_while_the_api_server_is_away() {
        let lasts = |absence: Duration, api_is_unreachable: bool| {
            let sessions = Sessions::default();
            let backlog = sessions.open().unwrap().backlog;
            sessions.sweep(Instant::now() + absence, api_is_unreachable);
            !backlog.is_closed()
        };
        assert!(lasts(Duration::ZERO, false) && !lasts(GRACE, false));
        assert!(lasts(GRACE, true) && !lasts(MAX_WAIT, true));

        let sessions = Sessions::default();
        let reader = sessions.open().unwrap();
        sessions.sweep(Instant::now() + MAX_WAIT, false);
        assert!(!reader.backlog.is_closed());
    }
}
