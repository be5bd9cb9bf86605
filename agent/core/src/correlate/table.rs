//! Holds journeys from their first sighting until their record, and decides when that is due.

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

/// Open queries, and closed ones kept for a late reply: over 10,000 a second, all timing out.
const CAPACITY: usize = 65_536;
/// Bytes of answers and packets that are kept for readers. Past its client's part of this, a
/// journey that adds more loses its own.
const MAX_KEPT: usize = 16 << 20;
/// How long a reply is held, because a drop can follow its last sighting.
const REPLY_HOLD: Duration = Duration::from_millis(30);
/// How long a failure is held: for the kernel's counters to be read, or its pod to be seen exiting.
const FAILURE_HOLD: Duration = Duration::from_millis(100);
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

struct TrackedJourney {
    journey: Journey,
    /// When its present hold ends, and whether that is a failure's.
    due: Option<Time>,
    failing: bool,
    closed: bool,
    /// Its part of `Table::kept`.
    kept: u32,
    /// The client's address after source NAT, if `by_client` lists that too.
    alias: Option<Endpoint>,
    /// Its key in `in_transit`, while it is listed there.
    transit: Option<u64>,
}

type Queue = VecDeque<(Time, Handle)>;

pub struct JourneyTable {
    entries: Arena<TrackedJourney>,
    /// UDP queries by client and ID.
    by_client: Index<(Endpoint, u16)>,
    /// UDP queries that have entered the node and not left it, by a digest of their content.
    in_transit: Index<u64>,
    quota: Quota,
    /// The places that open and lingering journeys take.
    used: usize,
    kept: Quota,
    timeouts: Queue,
    reply_holds: Queue,
    failure_holds: Queue,
    lingering: Queue,
    evicted: Vec<Handle>,
    /// Queries refused, or stripped of their bytes, for lack of room.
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
            reply_holds: Queue::new(),
            failure_holds: Queue::new(),
            lingering: Queue::new(),
            evicted: Vec::new(),
            shed: 0,
        }
    }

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
        let handle = self.entries.insert(TrackedJourney {
            journey,
            due: None,
            failing: false,
            kept: 0,
            closed: false,
            alias: None,
            transit: None,
        });
        if let Some(key) = key {
            self.evicted.extend(self.by_client.insert(key, handle));
            if let all @ [_, _, ..] = self.by_client.get(&key)
                && self.journeys(all).any(|(_, journey)| journey.asked.to != server)
            {
                for &sibling in all {
                    self.entries
                        .get_mut(sibling)
                        .into_iter()
                        .for_each(|it| it.journey.fanned_out = true);
                }
            }
        }
        // One long wait at the front would otherwise keep every answered query's entry behind it.
        if self.timeouts.len() >= 2 * CAPACITY {
            self.timeouts
                .retain(|&(_, handle)| self.entries.get(handle).is_some_and(|entry| !entry.closed));
        }
        self.timeouts.push_back((deadline, handle));
        Some(handle)
    }

    fn key(journey: &Journey) -> Option<(Endpoint, u16)> {
        let udp = journey.transport == Transport::Udp;
        journey.id.filter(|_| udp).map(|id| (journey.asked.from, id))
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

    pub fn in_transit(
        &self,
        digest: u64,
    ) -> impl DoubleEndedIterator<Item = (Handle, &Journey)> + Clone {
        self.journeys(self.in_transit.get(&digest))
    }

    fn journeys<'a>(
        &'a self,
        handles: &'a [Handle],
    ) -> impl DoubleEndedIterator<Item = (Handle, &'a Journey)> + Clone {
        handles.iter().filter_map(|&handle| Some((handle, self.get(handle)?)))
    }

    /// Lists the journey as on its way through the node, or with `None` as no longer so.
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
        let origin = entry.journey.origin;
        let kept = entry.journey.kept_bytes();
        if kept != entry.kept as usize {
            self.kept.give_back(origin, std::mem::replace(&mut entry.kept, kept as u32) as usize);
            if !self.kept.take(origin, kept) {
                entry.journey.forget_bytes();
                entry.kept = 0;
                self.shed += 1;
            }
        }
        let journey = &entry.journey;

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
            _ if journey.dropped.is_some() || journey.unroutable => {
                (FAILURE_HOLD, &mut self.failure_holds)
            }
            Some(reply) if reply.stage > Stage::OnNode => (REPLY_HOLD, &mut self.reply_holds),
            // No further sighting can be expected.
            Some(_) if matches!(journey.origin, Origin::Pod(pod) if hidden(pod)) => {
                (REPLY_HOLD, &mut self.reply_holds)
            }
            None if journey.refusal == Some(Refusal::Closed) => {
                (FAILURE_HOLD, &mut self.failure_holds)
            }
            _ => {
                entry.due = None;
                return;
            }
        };
        // Only a longer hold moves the time, so that repeats cannot put the record off.
        if entry.due.is_none() || (hold == FAILURE_HOLD && !entry.failing) {
            entry.failing = hold == FAILURE_HOLD;
            entry.due = Some(now + hold);
            queue.push_back((now + hold, handle));
        }
    }

    /// Removes a journey without a record.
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
            match self.entries.get(handle).filter(|entry| !entry.closed).map(|entry| entry.due) {
                Some(_) if deadline > now => break,
                Some(None) => return Some((handle, Ending::TimedOut)),
                // A hold is running; look again when it ends, in case it is called off.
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

    /// The next journey whose hold ends by `now`.
    pub fn next_held(&mut self, now: Time) -> Option<Handle> {
        for queue in [&mut self.reply_holds, &mut self.failure_holds] {
            while let Some((due, handle)) = queue.pop_front_if(|(due, _)| *due <= now) {
                if self
                    .entries
                    .get(handle)
                    .is_some_and(|entry| !entry.closed && entry.due == Some(due))
                {
                    return Some(handle);
                }
            }
        }
        None
    }

    /// Ends a journey whose record has been made.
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

    /// Whether any record is still to come.
    pub fn is_busy(&self) -> bool {
        !self.timeouts.is_empty()
    }

    /// Frees the room that a flood has left empty, and returns whether there was any.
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

/// How much of the capacity a journey takes: more, if its name is longer than real ones are.
fn places(journey: &Journey) -> usize {
    1 + journey.question.as_ref().map_or(0, |question| question.name.wire_len() / 128)
}
