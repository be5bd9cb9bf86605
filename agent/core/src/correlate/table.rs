//! Holds journeys from their first sighting until their record, and decides when that record is
//! due.
//!
//! A journey is *open* until its record is made. Once a reply, a drop or a refusal concludes it, it
//! is *held* for a moment, in case a later sighting changes the outcome. If nothing concludes it,
//! it times out. A journey that ends with neither a reply nor a drop then *lingers*, so that a late
//! reply can still be matched to it.

use std::{collections::VecDeque, time::Duration};

use super::{
    arena::{Arena, Handle},
    index::Index,
    journey::{Journey, Origin, Refusal, Stage},
    quota::Quota,
};
use crate::{
    facts::Facts,
    time::Time,
    wire::packet::{Endpoint, Transport},
};

/// The most open and lingering journeys together. It is enough for over 10,000 queries a second
/// that all time out.
const CAPACITY: usize = 65_536;
/// The most bytes of answers and packets that are kept for readers. A journey that takes its client
/// past its share of this loses the bytes that it has kept.
const MAX_KEPT: usize = 16 << 20;
/// How long a reply is held, because a drop can follow its last sighting.
const REPLY_HOLD: Duration = Duration::from_millis(30);
/// How long a failure is held, so that the kernel's counters can be read, or its pod can be seen to
/// exit, before it is judged.
const FAILURE_HOLD: Duration = Duration::from_millis(100);
/// How far out of order two sightings can be.
const DISORDER: Duration = Duration::from_millis(1);
/// How long after its record a query can still get a late reply.
pub const LINGER: Duration = Duration::from_secs(30);

/// Why a journey ended.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Ending {
    /// A reply, a drop or a refusal was seen.
    Concluded,
    TimedOut,
    /// It had to make way for others.
    Evicted,
    /// Capture ended.
    Stopped,
}

/// A journey with the table's bookkeeping about it.
struct TrackedJourney {
    journey: Journey,
    /// When its present hold ends, if it is being held.
    due: Option<Time>,
    /// Whether that hold is the longer one for a failure.
    failing: bool,
    /// Whether its record has been made, so that it only lingers.
    closed: bool,
    /// The number of bytes that are charged to its client in `JourneyTable::kept`.
    kept: u32,
    /// The client's address after source NAT, if `by_client` lists that too.
    alias: Option<Endpoint>,
    /// Its key in `in_transit`, while it is listed there.
    transit: Option<u64>,
}

/// Journeys in the order in which they fall due. An entry is not removed when its journey ends or
/// changes, so whoever takes one checks that it still applies.
type Queue = VecDeque<(Time, Handle)>;

/// All open and lingering journeys, with the indexes that find them and the queues that end them.
pub struct JourneyTable {
    entries: Arena<TrackedJourney>,
    /// UDP queries by client and ID.
    by_client: Index<(Endpoint, u16)>,
    /// UDP queries that have entered the node and not left it, by a digest of their content.
    in_transit: Index<u64>,
    /// Each client's share of the places for open journeys.
    quota: Quota,
    /// The number of places that open and lingering journeys take.
    used: usize,
    /// Each client's share of the bytes that are kept for readers.
    kept: Quota,
    timeouts: Queue,
    /// The deadline up to which that queue has been searched for overdue journeys.
    overdue_cut: Time,
    reply_holds: Queue,
    failure_holds: Queue,
    lingering: Queue,
    /// Journeys that were pushed out of `by_client` by newer ones with the same key. They end at
    /// the next opportunity.
    evicted: Vec<Handle>,
    /// The number of queries that were refused, or stripped of their bytes, for lack of room.
    pub shed: u64,
}

impl JourneyTable {
    pub fn new() -> Self {
        Self {
            entries: Arena::default(),
            by_client: Index::default(),
            in_transit: Index::default(),
            quota: Quota::new(CAPACITY),
            used: 0,
            kept: Quota::new(MAX_KEPT),
            timeouts: Queue::new(),
            overdue_cut: Time(0),
            reply_holds: Queue::new(),
            failure_holds: Queue::new(),
            lingering: Queue::new(),
            evicted: Vec::new(),
            shed: 0,
        }
    }

    /// Adds a journey, unless its client has used up its share of the table. The oldest lingering
    /// journeys make way for it if need be.
    #[inline(always)]
    pub fn open(&mut self, journey: Journey, facts: &Facts) -> Option<Handle> {
        let places = places(&journey);
        if !self.quota.take(journey.origin, places) {
            self.shed += 1;
            return None;
        }
        self.used += places;
        while self.used > CAPACITY
            && let Some((_, oldest)) = self.lingering.pop_front()
        {
            self.release(oldest);
        }
        let deadline = journey.sent + facts.settings.timeout;
        let key = Self::key(&journey);
        let server = journey.asked.to;
        let handle = self.entries.insert_with(|| TrackedJourney {
            journey,
            due: None,
            failing: false,
            kept: 0,
            closed: false,
            alias: None,
            transit: None,
        });
        self.list(handle, key, server, deadline);
        Some(handle)
    }

    /// Enters a new journey, which asks `server`, in the index and in the queue of timeouts.
    fn list(
        &mut self,
        handle: Handle,
        key: Option<(Endpoint, u16)>,
        server: Endpoint,
        deadline: Time,
    ) {
        if let Some(key) = key {
            let (evicted, siblings) = self.by_client.insert_among(key, handle);
            self.evicted.extend(evicted);
            // If this socket has used the same ID for another nameserver, all those queries are
            // marked as fanned out.
            let asks_another = |&sibling: &Handle| {
                self.entries.get(sibling).is_some_and(|entry| entry.journey.asked.to != server)
            };
            if siblings.len() > 1 && siblings.iter().any(asks_another) {
                for &sibling in siblings {
                    if let Some(entry) = self.entries.get_mut(sibling) {
                        entry.journey.fanned_out = true;
                    }
                }
            }
        }
        // Entries leave this queue only at the front, so one query that waits long would keep the
        // entries of all the answered queries behind it. They are cleared out here.
        if self.timeouts.len() >= 2 * CAPACITY {
            self.timeouts
                .retain(|&(_, handle)| self.entries.get(handle).is_some_and(|entry| !entry.closed));
        }
        self.timeouts.push_back((deadline, handle));
    }

    /// The journey's key in `by_client`. Only UDP queries have one.
    fn key(journey: &Journey) -> Option<(Endpoint, u16)> {
        let udp = journey.transport == Transport::Udp;
        udp.then_some((journey.asked.from, journey.id?))
    }

    /// The journey, whether open or lingering.
    pub fn get(&self, handle: Handle) -> Option<&Journey> {
        self.entries.get(handle).map(|entry| &entry.journey)
    }

    pub fn is_open(&self, handle: Handle) -> bool {
        self.entries.get(handle).is_some_and(|entry| !entry.closed)
    }

    /// The journey, if it is open. A change that may conclude it belongs in [`Self::update`].
    pub fn open_mut(&mut self, handle: Handle) -> Option<&mut Journey> {
        self.entries.get_mut(handle).filter(|entry| !entry.closed).map(|entry| &mut entry.journey)
    }

    /// UDP journeys from `client`, before or after source NAT, oldest first.
    pub fn asked_by(
        &self,
        client: Endpoint,
        id: u16,
    ) -> impl DoubleEndedIterator<Item = (Handle, &Journey)> + Clone {
        self.journeys(self.by_client.get(&(client, id)))
    }

    /// The UDP journeys with this digest that have entered the node and not left it, oldest first.
    pub fn in_transit(
        &self,
        digest: u64,
    ) -> impl DoubleEndedIterator<Item = (Handle, &Journey)> + Clone {
        self.journeys(self.in_transit.get(&digest))
    }

    /// Looks up each of `handles`, and skips those that are stale.
    fn journeys<'a>(
        &'a self,
        handles: &'a [Handle],
    ) -> impl DoubleEndedIterator<Item = (Handle, &'a Journey)> + Clone {
        handles.iter().filter_map(|&handle| Some((handle, self.get(handle)?)))
    }

    /// Lists the journey under `digest` as being on its way through the node, or with `None` takes
    /// it off that list.
    pub fn set_transit(&mut self, handle: Handle, digest: Option<u64>) {
        let Some(entry) = self.entries.get_mut(handle).filter(|entry| entry.transit != digest)
        else {
            return;
        };
        if let Some(old) = std::mem::replace(&mut entry.transit, digest) {
            self.in_transit.remove(old, handle);
        }
        if let Some(digest) = digest {
            self.in_transit.insert(digest, handle);
        }
    }

    /// Changes an open journey, and schedules its record if that concludes it.
    pub fn update(
        &mut self,
        handle: Handle,
        now: Time,
        facts: &Facts,
        change: impl FnOnce(&mut Journey),
    ) {
        let Some(entry) = self.entries.get_mut(handle).filter(|entry| !entry.closed) else {
            return;
        };
        change(&mut entry.journey);
        // Charge the client for the bytes that the journey now keeps.
        let origin = entry.journey.origin;
        let kept = entry.journey.kept_bytes();
        if kept != entry.kept as usize {
            self.kept.give_back(origin, entry.kept as usize);
            entry.kept = kept as u32;
            if !self.kept.take(origin, kept) {
                entry.journey.forget_bytes();
                entry.kept = 0;
                self.shed += 1;
            }
        }
        let journey = &entry.journey;

        // After source NAT the reply goes to the translated address, so the journey must be found
        // by that address too.
        let alias =
            journey.forwarded.map(|route| route.from).filter(|&from| from != journey.asked.from);
        if alias != entry.alias
            && let Some((_, id)) = Self::key(journey)
        {
            if let Some(old) = std::mem::replace(&mut entry.alias, alias) {
                self.by_client.remove((old, id), handle);
            }
            self.evicted.extend(alias.and_then(|alias| self.by_client.insert((alias, id), handle)));
        }

        let hidden = |pod| facts.pods.get(&pod).is_some_and(|pod| journey.sent < pod.hidden_until);
        let (hold, queue) = match &journey.reply {
            _ if journey.dropped.is_some() || journey.unsent.is_some() => {
                (FAILURE_HOLD, &mut self.failure_holds)
            }
            Some(reply) if reply.stage > Stage::OnNode => (REPLY_HOLD, &mut self.reply_holds),
            // The reply can reach this pod without passing a hook, so no further sighting can be
            // expected.
            Some(_) if matches!(journey.origin, Origin::Pod(pod) if hidden(pod)) => {
                (REPLY_HOLD, &mut self.reply_holds)
            }
            None if journey.refusal == Some(Refusal::Closed) => {
                (FAILURE_HOLD, &mut self.failure_holds)
            }
            // The journey is not concluded, or no longer is, so any hold is called off.
            _ => {
                entry.due = None;
                return;
            }
        };
        // A running hold is replaced only when a reply turns into a failure. Otherwise repeated
        // sightings could put the record off for ever.
        if entry.due.is_none() || (hold == FAILURE_HOLD && !entry.failing) {
            entry.failing = hold == FAILURE_HOLD;
            entry.due = Some(now + hold);
            queue.push_back((now + hold, handle));
        }
    }

    /// Removes a journey from the table and its indexes, without making a record.
    pub fn release(&mut self, handle: Handle) {
        self.set_transit(handle, None);
        let Some(entry) = self.entries.get(handle) else { return };
        if !entry.closed {
            self.quota.give_back(entry.journey.origin, places(&entry.journey));
        }
        self.used -= places(&entry.journey);
        self.kept.give_back(entry.journey.origin, entry.kept as usize);
        if let Some((client, id)) = Self::key(&entry.journey) {
            for client in [Some(client), entry.alias].into_iter().flatten() {
                self.by_client.remove((client, id), handle);
            }
        }
        self.entries.remove(handle);
    }

    /// The next journey whose record is due by `now`. The caller must [`Self::close`] it.
    pub fn next_due(&mut self, now: Time) -> Option<(Handle, Ending)> {
        while let Some(handle) = self.evicted.pop() {
            if self.is_open(handle) {
                return Some((handle, Ending::Evicted));
            }
        }
        if let Some(handle) = self.next_held(now) {
            return Some((handle, Ending::Concluded));
        }
        while let Some(&(deadline, handle)) = self.timeouts.front() {
            let open_entry = self.entries.get(handle).filter(|entry| !entry.closed);
            match open_entry.map(|entry| entry.due) {
                Some(_) if deadline > now => break,
                Some(None) => return Some((handle, Ending::TimedOut)),
                // The timeout has passed, but the journey is being held. It is queued again for the
                // end of the hold, because the hold may yet be called off.
                Some(Some(due)) => {
                    self.timeouts.pop_front();
                    let due = due.max(now + Duration::from_nanos(1));
                    let at = self.timeouts.partition_point(|&(deadline, _)| deadline < due);
                    self.timeouts.insert(at, (due, handle));
                }
                None => _ = self.timeouts.pop_front(),
            }
        }
        while let Some((_, handle)) = self.lingering.pop_front_if(|(until, _)| *until <= now) {
            self.release(handle);
        }
        None
    }

    /// Hands each open journey that was sent by `sent_by` to `take`, once.
    pub fn overdue(&mut self, sent_by: Time, facts: &Facts, mut take: impl FnMut(&Journey)) {
        let cut = sent_by + facts.settings.timeout;
        // Sightings from different CPUs can be a little out of order, so the look overlaps the last.
        let looked_at = std::mem::replace(&mut self.overdue_cut, cut).min(cut).before(DISORDER);
        let end = self.timeouts.partition_point(|&(deadline, _)| deadline <= cut);
        let recent = self.timeouts.range(..end).rev();
        for &(_, handle) in recent.take_while(|(deadline, _)| *deadline > looked_at) {
            if let Some(entry) = self.entries.get_mut(handle).filter(|entry| !entry.closed)
                && !std::mem::replace(&mut entry.journey.was_overdue, true)
            {
                take(&entry.journey);
            }
        }
    }

    /// The next journey whose hold ends by `now`.
    pub fn next_held(&mut self, now: Time) -> Option<Handle> {
        for queue in [&mut self.reply_holds, &mut self.failure_holds] {
            while let Some((due, handle)) = queue.pop_front_if(|(due, _)| *due <= now) {
                let entry = self.entries.get(handle);
                if entry.is_some_and(|entry| !entry.closed && entry.due == Some(due)) {
                    return Some(handle);
                }
            }
        }
        None
    }

    /// Ends a journey whose record has been made. It lingers if a late reply could still come, and
    /// is removed otherwise.
    pub fn close(&mut self, handle: Handle, now: Time) {
        match self.entries.get_mut(handle) {
            Some(entry) if entry.journey.reply.is_none() && entry.journey.dropped.is_none() => {
                entry.closed = true;
                entry.journey.forget_bytes();
                self.kept.give_back(entry.journey.origin, std::mem::take(&mut entry.kept) as usize);
                self.quota.give_back(entry.journey.origin, places(&entry.journey));
                if self.lingering.len() >= 2 * CAPACITY {
                    self.lingering.retain(|&(_, handle)| self.entries.get(handle).is_some());
                }
                self.lingering.push_back((now + LINGER, handle));
            }
            _ => self.release(handle),
        }
    }

    /// Every open journey, oldest first.
    pub fn all_open(&mut self) -> Vec<Handle> {
        let mut open: Vec<_> = self.entries.iter_mut().filter(|(_, entry)| !entry.closed).collect();
        open.sort_by_key(|(_, entry)| entry.journey.sent);
        open.into_iter().map(|(handle, _)| handle).collect()
    }

    /// When the oldest open journey was sent. Those that are due by `now` must have been closed.
    pub fn oldest_open(&self, now: Time) -> Option<Time> {
        // The queue is in order of age, except for held journeys whose timeout has passed. Those
        // are due within one hold.
        let in_order = self.timeouts.partition_point(|&(due, _)| due <= now + FAILURE_HOLD);
        let sent = |&(_, handle): &(Time, Handle)| {
            let entry = self.entries.get(handle).filter(|entry| !entry.closed)?;
            Some(entry.journey.sent)
        };
        let first_in_order = self.timeouts.range(in_order..).find_map(sent);
        self.timeouts.range(..in_order).filter_map(sent).chain(first_in_order).min()
    }

    /// Whether any record may still be to come.
    pub fn is_busy(&self) -> bool {
        !self.timeouts.is_empty()
    }

    /// Frees the memory that a flood has left unused, and returns whether there was any.
    pub fn shrink(&mut self) -> bool {
        let shrunk = self.entries.shrink();
        if shrunk {
            self.by_client.shrink();
            self.in_transit.shrink();
            for queue in [
                &mut self.timeouts,
                &mut self.reply_holds,
                &mut self.failure_holds,
                &mut self.lingering,
            ] {
                queue.shrink_to_fit();
            }
        }
        shrunk
    }
}

/// The number of places in the table that a journey takes. A name that is longer than real ones are
/// takes more memory, and so counts for more than one.
fn places(journey: &Journey) -> usize {
    1 + journey.question.as_ref().map_or(0, |question| question.name.wire_len() / 128)
}
